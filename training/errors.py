"""The one error that the command line shows without a traceback, and ways to word it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_MAX_SUGGESTED = 12


class UserError(ValueError):
    """A mistake in the user's input. The message names the cause and the fix."""


@contextmanager
def as_user_error(before: str = "") -> Iterator[None]:
    """For a model's refusal of the user's rows, such as rows of another shape."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{before}{error}") from error


def check_limit(amount: int, limit: int, what: str, fix: str) -> None:
    """Refuses `amount` if it is past `limit`. `what` is the plural of what is counted."""
    if amount > limit:
        raise UserError(f"There are more than {limit:,} {what}, which is the limit. {fix}")


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with the known name nearest to `name`, or else the first few known names."""
    by_lower_case = {option.lower(): option for option in known}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    shown = ", ".join(map(repr, list(by_lower_case.values())[:_MAX_SUGGESTED]))
    return f"Choose from {shown}{', ...' if len(by_lower_case) > _MAX_SUGGESTED else '.'}"
