"""Limits on numeric inputs: the range that each has had, and how far beyond it is too far.

The margin is chosen by leaving out one group of rows at a time, so that few ordinary rows pass it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor

_MIN_MARGIN, _MAX_MARGIN = 0.25, 2.0  # beyond a column's range, as a share of that range
_TYPO_MARGIN = 5.0  # a lone value this far out does not widen the range
_FLOOR_SHARE = 0.25  # of a positive column's least value, which a change of units goes under
# An array's feature may be a flag or a pixel that is nearly always 0, so its range says less.
_MAX_ARRAY_MARGIN = 20.0
_ARRAY_PART = 0.25  # of the rows that may be flagged
_MIN_PIXELS = 36

Ranges = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class ArrayLimits:
    """The limits of each feature of an array, along its last axis.

    Pixels in a flat array share one limit, since a pixel's own range says little.

    Attributes:
        low, high: The range of the values that were seen.
        floor, ceiling: Beyond these, a value is far out of that range.
    """

    low: np.ndarray
    high: np.ndarray
    floor: np.ndarray
    ceiling: np.ndarray

    @classmethod
    def fit(cls, extremes: np.ndarray, share: float) -> tuple[Self, np.ndarray]:
        """Returns limits that under `share` of rows exceed, and which of these rows do.

        Args:
            extremes: What `row_extremes` gave for the rows.
        """
        if _are_pixels(extremes):
            extremes = row_extremes(extremes[..., None])
        rows, each, width = extremes.shape
        numbers, groups = extremes.reshape(-1, width), np.repeat(np.arange(rows), each)
        ranges, is_far = fit_ranges(
            numbers, groups, share * _ARRAY_PART / each, np.zeros(width), _MAX_ARRAY_MARGIN
        )
        return cls(*ranges), is_far.reshape(rows, each).max(axis=1)

    def distances(self, x: Tensor) -> Tensor:
        """Returns `(rows, limits)`: 0 within the range, and above 1 far out of it."""
        x = ops.cast(x, "float32")
        highest = lowest = x
        if len(self.low) == 1 or len(x.shape) > 2:
            by_feature = x[..., None] if len(self.low) == 1 else x
            positions = tuple(range(1, len(by_feature.shape) - 1))
            highest, lowest = ops.max(by_feature, positions), ops.min(by_feature, positions)
        low, high = np.float32(self.low), np.float32(self.high)
        above = ops.divide(ops.subtract(highest, high), np.float32(self.ceiling - self.high))
        below = ops.divide(ops.subtract(low, lowest), np.float32(self.low - self.floor))
        return ops.relu(ops.maximum(above, below))


def row_extremes(x: np.ndarray) -> np.ndarray:
    """Returns each row's least and greatest values, as `(rows, 1 or 2, features)`."""
    if x.ndim == 2:
        return x[:, None]
    positions = tuple(range(1, x.ndim - 1))
    return np.stack([x.min(axis=positions), x.max(axis=positions)], axis=1)


def _are_pixels(extremes: np.ndarray) -> bool:
    """Returns whether there are many features, and most of them span much the same range."""
    low, high = (f(extremes, axis=(0, 1)).astype("float64") for f in (np.min, np.max))
    return len(low) >= _MIN_PIXELS and np.median(high - low) >= (high.max() - low.min()) * 0.75


def fit_ranges(
    numbers: np.ndarray,
    groups: np.ndarray,
    share: float,
    time_margins: np.ndarray,
    max_margin: float = _MAX_MARGIN,
) -> tuple[Ranges, np.ndarray]:
    """Returns `low`, `high`, `floor` and `ceiling`, and which rows are far from the others.

    Args:
        numbers: `(rows, columns)`, with NaN for missing.
        groups: Rows with the same number are alike, so they are left out together.
        share: The share of ordinary rows that may be far.
        time_margins: For a date or time column, the least margin; otherwise 0.
        max_margin: The most that the limits may lie beyond a range, as a share of it.
    """
    low, high, has_floor = np.zeros((3, numbers.shape[1]))
    overshoot = np.zeros(len(numbers))
    for index in range(numbers.shape[1]):
        column = numbers[:, index].astype("float64")
        if np.isnan(column).all():
            continue
        inliers = _without_outliers(column)
        low[index], high[index] = inliers[0], inliers[-1]
        # Unless the least value is far from 0 beside the next, values near 0 are to be expected.
        has_floor[index] = len(inliers) > 1 and inliers[0] > 10 * (inliers[1] - inliers[0])
        if not time_margins[index]:
            overshoot = np.fmax(overshoot, _overshoot(column, groups, inliers))
    margin = np.clip(np.quantile(overshoot, 1 - share, method="higher"), _MIN_MARGIN, max_margin)
    width = np.where(high > low, high - low, np.maximum(np.abs(high), 1))
    is_timeline = time_margins > 0
    allowance = np.where(is_timeline, np.maximum(10 * width, time_margins), margin * width)
    floor = np.maximum(
        low - allowance, np.where(has_floor > is_timeline, low * _FLOOR_SHARE, -np.inf)
    )
    return (low, high, floor, high + allowance), overshoot > margin


def _without_outliers(column: np.ndarray) -> np.ndarray:
    """Returns the sorted distinct values, without the few that are far from all the rest."""
    present = column[~np.isnan(column)]
    low = np.quantile(present, 0.001, method="higher")
    high = np.quantile(present, 0.999, method="lower")
    allowance = _TYPO_MARGIN * (high - low) if high > low else np.inf
    return np.unique(present[(present >= low - allowance) & (present <= high + allowance)])


def _overshoot(column: np.ndarray, groups: np.ndarray, inliers: np.ndarray) -> np.ndarray:
    """Returns how far each row lies outside the range of the other groups, as a share of it."""
    is_inlier = (column >= inliers[0]) & (column <= inliers[-1])
    overshoot = np.where(is_inlier | np.isnan(column), 0.0, np.inf)
    for extreme in (inliers[0], inliers[-1]):
        in_group = groups == groups[np.argmax(column == extreme)]
        if len(others := column[is_inlier & ~in_group]):
            beyond = np.maximum(column[in_group] - others.max(), others.min() - column[in_group])
            width = np.ptp(others) or max(abs(others[0]), 1)
            overshoot[in_group] = np.fmax(overshoot[in_group], beyond / width)
    return overshoot
