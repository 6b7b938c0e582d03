"""The one error that the command line shows without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake in the user's input. The message names the cause and the fix."""


def suggest(name: str, known: Iterable[str], most: int = 12) -> str:
    """A sentence with the known name nearest to `name`, or else the first few known names."""
    by_lower_case = {option.lower(): option for option in known}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    shown = ", ".join(map(repr, list(by_lower_case.values())[:most]))
    return f"Choose from {shown}{', ...' if len(by_lower_case) > most else '.'}"
