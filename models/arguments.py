"""Checks on the arguments of the models."""

from typing import Any


def require(name: str, value: Any, holds: bool, expected: str) -> None:
    """Refuses an argument unless `holds`."""
    if not holds:
        raise ValueError(f"`{name}` must be {expected}. Received: {value!r}")
