"""The one error that the command line shows without a traceback, and ways to word it."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_MAX_SUGGESTED = 12


class UserError(ValueError):
    """A mistake in the user's input. The message names the cause and the fix."""


@contextmanager
def as_user_error(before: str = "") -> Iterator[None]:
    """Turns a `ValueError`, such as a model's refusal of a shape, into a `UserError`."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{before}{error}") from error


def check_limit(amount: int, limit: int, what: str, fix: str) -> None:
    """Refuses `amount` if it is past `limit`. `what` is the plural of what is counted."""
    if amount > limit:
        raise UserError(f"There are more than {limit:,} {what}, which is the limit. {fix}")


def check_registered_name(name: str, built_in: Collection[str]) -> None:
    """Refuses to register a name that is built in, or that a flag could not select."""
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise UserError(
            f"Cannot register {name!r}. Begin with a lower-case letter, and use only such letters, "
            "digits, - and _."
        )
    if name in built_in:
        raise UserError(f"{name!r} is built in, and cannot be replaced. Choose another name.")


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the nearest known name, or else lists the first few."""
    by_lower_case = {option.lower(): option for option in known}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    shown = ", ".join(map(repr, list(by_lower_case.values())[:_MAX_SUGGESTED]))
    return f"Choose from {shown}{', ...' if len(by_lower_case) > _MAX_SUGGESTED else '.'}"
