"""Learns each column's limits, and how often an ordinary row would break them.

That rate comes from leaving out one group of training rows at a time.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from keras_lbd.models.novelty.limits import ColumnLimits, find_gaps
from keras_lbd.models.serving.table_encoder import TableEncoder, TableValues
from keras_lbd.models.serving.vocabulary import MISSING, UNSEEN, gap_code

_LEAST_MARGIN, _MOST_MARGIN = 0.25, 2.0  # beyond a column's range, as a share of that range
_TYPO_MARGIN = 5.0  # a lone value this far out does not widen the range
_BELOW_A_FLOOR = 0.25  # of a positive column's least value, which a change of units goes under
_LEAST_YEARS = 20  # before or after its training rows, for a date or a year to be far
_OFTEN_NEW = 0.05
_RANGE_PART, _CATEGORY_PART = 0.25, 0.5  # of the rows that may be flagged

Ranges = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class FittedLimits(NamedTuple):
    """The limits, with what follows from them.

    Attributes:
        surprising: For each training row, whether it breaks the limits of the other rows.
        changing: The names of the columns in which new values are usual.
        as_new: The rows as they would read if they were new, with their own categories unseen.
    """

    limits: ColumnLimits
    surprising: np.ndarray
    changing: set[str]
    as_new: TableValues


def fit_limits(
    encoder: TableEncoder,
    values: TableValues,
    groups: np.ndarray,
    share: float,
    timelines: Collection[str],
) -> FittedLimits:
    """Finds limits that fewer than `share` of ordinary rows break.

    Args:
        groups: Rows with the same number are alike, so they are left out together.
        timelines: The columns that tell the time.
    """
    numbers, codes = np.asarray(values.numbers), np.asarray(values.codes)
    is_timeline = np.array([column.name in timelines for column in encoder.measured], bool)
    year = np.array([365 if column.kind == "date" else 1 for column in encoder.measured])
    time_margins = is_timeline * _LEAST_YEARS * year
    ranges, is_far = _fit_ranges(numbers, groups, share * _RANGE_PART, time_margins)

    gap_codes = np.array([gap_code(column) for column in encoder.coded], "int32")
    is_new = _new_levels(codes, groups) & (codes != gap_codes)
    is_new &= np.array([column.kind == "category" for column in encoder.coded], bool)
    is_closed = _closed_columns(is_new, share * _CATEGORY_PART)

    gaps = np.asarray(find_gaps(values, gap_codes))
    counts = gaps.sum(axis=1)
    is_only_gap = (gaps & (gaps.sum(axis=0) == 1)).any(axis=1)
    limits = ColumnLimits(
        *ranges,
        is_timeline,
        is_closed,
        gap_codes,
        _level_shares(codes),
        gaps.sum(axis=0) > 0,
        counts.max(),
    )
    surprising = is_far | is_new[:, is_closed].any(axis=1) | is_only_gap
    surprising |= counts > np.sort(counts)[-2]

    is_changing = [*is_timeline, *(is_new.mean(axis=0) > _OFTEN_NEW)]
    columns = zip(encoder.read_order, is_changing, strict=True)
    changing = {column.name for column, flag in columns if flag}
    as_new = TableValues(numbers, np.where(is_new, UNSEEN, codes))
    return FittedLimits(limits, surprising, changing, as_new)


def _fit_ranges(
    numbers: np.ndarray, groups: np.ndarray, share: float, time_margins: np.ndarray
) -> tuple[Ranges, np.ndarray]:
    """Gives `low`, `high`, `floor` and `ceiling`, and which rows are far from the others."""
    low, high, has_floor = np.zeros((3, numbers.shape[1]))
    overshoot = np.zeros(len(numbers))
    for index, column in enumerate(numbers.T):
        if np.isnan(column).all():
            continue
        usual = _without_typos(column)
        low[index], high[index] = usual[0], usual[-1]
        # Unless the least value is far from 0 beside the next, values near 0 are to be expected.
        has_floor[index] = len(usual) > 1 and usual[0] > 10 * (usual[1] - usual[0])
        if not time_margins[index]:
            overshoot = np.fmax(overshoot, _overshoot(column, groups, usual))
    margin = np.clip(
        np.quantile(overshoot, 1 - share, method="higher"), _LEAST_MARGIN, _MOST_MARGIN
    )
    width = np.where(high > low, high - low, np.maximum(np.abs(high), 1))
    is_timeline = time_margins > 0
    room = np.where(is_timeline, np.maximum(10 * width, time_margins), margin * width)
    floor = np.maximum(low - room, np.where(has_floor > is_timeline, low * _BELOW_A_FLOOR, -np.inf))
    return (low, high, floor, high + room), overshoot > margin


def _without_typos(column: np.ndarray) -> np.ndarray:
    """Gives the different values in order, less the few that are far from all the rest."""
    present = column[~np.isnan(column)]
    low = np.quantile(present, 0.001, method="higher")
    high = np.quantile(present, 0.999, method="lower")
    room = _TYPO_MARGIN * (high - low) if high > low else np.inf
    return np.unique(present[(present >= low - room) & (present <= high + room)])


def _overshoot(column: np.ndarray, groups: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Says how far each row lies outside the range of the other groups, as a share of it."""
    is_usual = (column >= usual[0]) & (column <= usual[-1])
    overshoot = np.where(is_usual | np.isnan(column), 0.0, np.inf)
    for extreme in (usual[0], usual[-1]):
        own = groups == groups[np.argmax(column == extreme)]
        if len(others := column[is_usual & ~own]):
            beyond = np.maximum(column[own] - others.max(), others.min() - column[own])
            width = np.ptp(others) or max(abs(others[0]), 1)
            overshoot[own] = np.fmax(overshoot[own], beyond / width)
    return overshoot


def _new_levels(codes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Says of each cell whether no other group has its category, after Good and Turing."""
    is_new = codes == UNSEEN
    for index, column in enumerate(codes.T - MISSING):
        first = np.full(column.max() + 1, np.inf)
        last = np.full(column.max() + 1, -np.inf)
        np.minimum.at(first, column, groups.astype(float))
        np.maximum.at(last, column, groups.astype(float))
        is_new[:, index] |= (first == last)[column]
    return is_new


def _closed_columns(is_new: np.ndarray, share: float) -> np.ndarray:
    """Takes columns, those with the fewest new categories first, while few rows are flagged."""
    is_closed, flagged = np.zeros(is_new.shape[1], bool), np.zeros(len(is_new), bool)
    for index in np.argsort(is_new.sum(axis=0), kind="stable"):
        flagged |= is_new[:, index]
        is_closed[index] = flagged.mean() <= share
    return is_closed


def _level_shares(codes: np.ndarray) -> np.ndarray:
    # One more than was seen, since a boolean has two levels even if training saw only one.
    width = codes.max(initial=0) + 2 - MISSING
    counts = [np.bincount(column, minlength=width) for column in codes.T - MISSING]
    return np.reshape(counts, (-1, width)) / len(codes)
