"""Keeps repeated rows from distorting the novelty threshold.

A new row is either a copy of a training row or a row never seen. Distinct held-out rows stand for
the second kind, and set the threshold. It is then raised, if need be, to let in the first kind.
"""

import hashlib
from typing import Any

import numpy as np
from keras import tree

_FEW_PATTERNS = 20
_COMMON_SHARE, _MIN_COMMON_COPIES = 0.01, 10
_REPEATED_PART = 0.5  # of the share to flag, that copies of training rows may take at most
_PAST_TIES = 0.01  # of the step from the median, so that rounding cannot flag a row at the limit


def row_keys(x: Any) -> np.ndarray:
    """Returns a number for each row of one or several arrays, which only its copies share."""
    keys = []
    for parts in zip(*map(np.asarray, tree.flatten(x)), strict=True):
        digest = hashlib.blake2b(digest_size=8)
        for part in map(np.asarray, parts):
            digest.update(repr(part.tolist()).encode() if part.dtype == object else part.tobytes())
        keys.append(digest.digest())
    return np.frombuffer(b"".join(keys), "int64")


def separate_copies(
    keys: np.ndarray, fit: np.ndarray, held: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows to fit the clouds to, and for each of `held` whether it sets the threshold.

    Each distinct row goes to the side of its first copy, and counts once towards the threshold.
    A common row is in the clouds whichever side it is on, since new data will be full of it.
    Inputs with only a few combinations stay as they are, since all new rows will repeat them.

    Args:
        keys: What `row_keys` gave for all rows.
        fit, held: The positions of the rows on each side.
    """
    _, first, pattern, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    is_judged = first[pattern[held]] == held
    is_common = counts[pattern] >= max(_COMMON_SHARE * len(keys), _MIN_COMMON_COPIES)
    unseen = fit[~np.isin(pattern[fit], pattern[held[is_judged]])]
    if len(counts) <= _FEW_PATTERNS or not (is_judged.any() and len(unseen)):
        return fit, np.ones(len(held), bool)
    return np.concatenate([unseen, np.setdiff1d(np.flatnonzero(is_common), unseen)]), is_judged


def repeated_rows(keys: np.ndarray, share: float) -> tuple[np.ndarray, float]:
    """Returns the positions of the rows that have a copy, and the share of them to let in.

    There are none if they are so few that flagging them all would do no harm.
    """
    _, pattern, counts = np.unique(keys, return_inverse=True, return_counts=True)
    rows, may_flag = np.flatnonzero(counts[pattern] > 1), _REPEATED_PART * share * len(keys)
    return (rows, 1 - may_flag / len(rows)) if len(rows) > may_flag else (rows[:0], 0.0)


def raised_limit(
    usual: np.ndarray, limit: np.ndarray, scores: np.ndarray, familiar_share: float
) -> np.ndarray:
    """Raises each score's threshold until that share of the `(rows, scores)` is below it."""
    needed = usual + (1 + _PAST_TIES) * (np.quantile(scores, familiar_share, axis=0) - usual)
    return np.fmax(limit, needed, dtype="float32")
