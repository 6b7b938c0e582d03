"""Checks on the arguments of the models."""

import inspect
from collections.abc import Callable
from typing import Any


def require(name: str, value: Any, holds: bool, expected: str) -> None:
    """Raises a ValueError that says what the argument must be, unless `holds` is true."""
    if not holds:
        raise ValueError(f"`{name}` must be {expected}. Received: {value!r}")


def named_arguments(function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Returns every argument of a call by name, defaults included."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def check_file_name(path: Any) -> None:
    """Refuses Keras's old format, which it would write and then fail to read."""
    if str(path).endswith((".h5", ".hdf5")) and not str(path).endswith(".weights.h5"):
        raise ValueError(
            "The old .h5 format cannot hold this model. End the name in .keras, or in .weights.h5 "
            f"for `save_weights`. Received: {str(path)!r}"
        )
