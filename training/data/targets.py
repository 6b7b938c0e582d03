"""Checks on numeric targets: whether they are class codes, and whether a likelihood can model them.

An array's type says whether its values are integers, which a text file does not, so the two have
rules of their own. A note tells the user whenever that makes a difference.
"""

import numpy as np

from keras_lbd.training.data.limits import MAX_CLASSES
from keras_lbd.training.errors import UserError

MAX_CLASS_CODES = 20
_MAX_SCATTERED_CODES = 10
_MIN_CODE_ROWS = 5

COUNTS = "negative_binomial"


def are_classes_in_a_table(y: np.ndarray) -> bool:
    """Returns whether a table's numeric target holds class codes.

    It does if it has two values, or a few that count up from -1, 0 or 1, or that skip numbers.
    """
    labels, counts = np.unique(y, return_counts=True)
    are_few = len(labels) <= min(MAX_CLASS_CODES, len(y) / 2)
    return len(labels) == 2 or (are_few and (_count_up(labels) or _are_codes(labels, counts)))


def are_classes_in_arrays(y: np.ndarray) -> bool:
    """Returns whether an array's target holds class codes.

    It does if it has two values, or repeated ones that count up or are a few integers.
    """
    labels = np.unique(y)
    if labels.dtype.kind not in "iuf" or len(labels) == 2:
        return True
    are_few_integers = labels.dtype.kind != "f" and len(labels) <= MAX_CLASS_CODES
    are_codes = _count_up(labels) or are_few_integers or are_classes_in_a_table(y)
    return len(labels) <= min(MAX_CLASSES, len(y) // 3) and are_codes


def unlike_note(y: np.ndarray, other_form: str) -> str:
    """Explains it if `"arrays"` or `"a table"` with these targets would get the other task."""
    if y.dtype.kind not in "iuf":
        return ""
    if other_form == "arrays" and (y % 1 == 0).all() and np.abs(y).max() < 2**62:
        y = y.astype("int64")
    in_table, in_arrays = are_classes_in_a_table(y), are_classes_in_arrays(y)
    if in_table == in_arrays:
        return ""
    task = "classification" if (in_arrays if other_form == "arrays" else in_table) else "regression"
    return (
        f" As {other_form}, the same targets would be {task}, because an array's type says whether "
        f"they are integers and a table's does not. For that, pass --task {task}."
    )


def _count_up(labels: np.ndarray) -> bool:
    return bool(labels[0] in (0, 1) and (np.diff(labels) == 1).all())


def _are_codes(labels: np.ndarray, counts: np.ndarray) -> bool:
    """Returns whether labels look like codes (-1, 0, 1 or 1, 2, 3, 5), and not like counts."""
    if (labels % 1).any():
        return False
    gaps = np.flatnonzero(np.diff(labels) > 1)
    if not len(gaps):
        return bool(labels[0] == -1 or (labels[0] == -2 and labels[-1] == 2))
    is_dense = labels[0] in (0, 1) and labels[-1] < 1.5 * len(labels)
    if len(labels) > _MAX_SCATTERED_CODES and not is_dense:
        return False
    # A count skips a number only by chance, out in its tail, where the rows have thinned out.
    before, after = counts[gaps[0]], np.median(counts[gaps[0] + 1 :])
    is_abrupt = before >= max(2 * _MIN_CODE_ROWS, counts.sum() / 10) and is_dense
    return bool(min(before, after) >= max(_MIN_CODE_ROWS, counts.sum() / 200) or is_abrupt)


def check_values(y: np.ndarray, likelihood: str | None, transform: str, name: str = "") -> None:
    """Refuses targets that the likelihood or the transform cannot take.

    `name` is for the message.
    """
    one = f"one {name!r}" if name else "one"
    if transform == "log" and y.min() <= 0:
        fix = "Use log1p, which takes zeros" if y.min() == 0 else "Train without it"
        raise UserError(
            f"--target-transform log needs positive targets, but {one} is {y.min():g}. "
            f"{fix}, or leave those rows out."
        )
    if transform == "log1p" and y.min() < 0:
        raise UserError(
            f"--target-transform log1p needs targets of 0 or more, but {one} is {y.min():g}. "
            "Train without it, or leave those rows out."
        )
    if likelihood == COUNTS and (wrong := y[(y < 0) | (y % 1 != 0)]).size:
        raise UserError(
            f"--likelihood {COUNTS} needs whole numbers from 0 upwards, but {one} is "
            f"{wrong[0]:g}. For amounts, use --target-transform log1p."
        )


def crowds_zero(y: np.ndarray) -> bool:
    """Returns whether a target is never negative, and comes within a standard deviation of 0."""
    return bool(0 <= y.min() < y.std())
