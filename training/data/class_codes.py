"""Decides whether numeric targets are the codes of classes.

An array's type says whether its values are integers, which a text file does not, so the two have
rules of their own. A note tells the user whenever that makes a difference.
"""

import numpy as np

from keras_lbd.training.data.limits import MAX_CLASSES

MOST_CLASS_CODES = 20


def are_classes_in_a_table(y: np.ndarray) -> bool:
    """Two values are classes, and so are a few that count up from 0 or 1."""
    labels = np.unique(y)
    are_few = len(labels) <= min(MOST_CLASS_CODES, len(y) / 2)
    return len(labels) == 2 or (are_few and _count_up(labels))


def are_classes_in_arrays(y: np.ndarray) -> bool:
    """Two values are classes, and so are repeated ones that count up or are a few integers."""
    labels = np.unique(y)
    if labels.dtype.kind not in "iuf" or len(labels) == 2:
        return True
    are_few_integers = labels.dtype.kind != "f" and len(labels) <= MOST_CLASS_CODES
    return len(labels) <= min(MAX_CLASSES, len(y) // 3) and (_count_up(labels) or are_few_integers)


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
        f" As {other_form}, the same targets would be {task}: a table's classes must count up from "
        f"0 or 1 and be at most {MOST_CLASS_CODES}, while an array's must repeat, and count up or "
        f"be at most {MOST_CLASS_CODES} integers. For that, pass --task {task}."
    )


def _count_up(labels: np.ndarray) -> bool:
    return bool(labels[0] in (0, 1) and (np.diff(labels) == 1).all())
