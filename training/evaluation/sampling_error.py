"""How far a test score could be from the true one, because the test rows are only a sample."""

import math

import numpy as np
from scipy.special import stdtrit

from keras_lbd.training.data.dataset import Rows

Interval = tuple[float, float]  # at 95%

_UPPER_TAIL, _Z = 0.975, 1.96
_BLOCKS_OF_TIME = 20


def mean_interval(values: np.ndarray, rows: Rows | None = None) -> Interval:
    """Returns an interval for the mean of one value for each row, or NaNs if there are too few.

    Rows count by their weights. Those of one group, or of one stretch of time, tend to err
    together, so they count as one observation.
    """
    mean, variance, units = _mean_and_variance(values, rows)
    half = float(stdtrit(units - 1, _UPPER_TAIL)) * math.sqrt(variance)
    return mean - half, mean + half


def share_interval(hits: np.ndarray, rows: Rows | None = None) -> Interval:
    """Returns Wilson's interval for a share, which stays honest near 0 and 1."""
    share, variance, units = _mean_and_variance(hits, rows)
    if units < 2:
        return math.nan, math.nan
    count = min(share * (1 - share) / variance, len(hits)) if variance > 1e-15 else units
    low, high = wilson(share, count * (_Z / stdtrit(units - 1, _UPPER_TAIL)) ** 2)
    return float(low), float(high)


def wilson(share: float | np.ndarray, count: float | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ends of Wilson's interval for shares of so many independent rows."""
    extra = _Z**2 / count
    half = np.sqrt(np.maximum(extra * share * (1 - share), 0) + extra**2 / 4)
    low, high = ((share + extra / 2 + each) / (1 + extra) for each in (-half, half))
    return np.clip(low, 0, share), np.clip(high, share, 1)


def lead(gains: np.ndarray, rows: Rows | None = None) -> int:
    """Returns 1 if the rows' gains are clearly above 0 on average, -1 if below, and else 0."""
    low, high = mean_interval(gains, rows)
    return int(low > 0) - int(high < 0)


def _mean_and_variance(values: np.ndarray, rows: Rows | None) -> tuple[float, float, int]:
    """Returns the mean, its cluster-robust variance, and the number of independent units."""
    values, units = np.asarray(values, "float64").ravel(), np.arange(np.size(values))
    weights = np.ones(len(values)) if rows is None or rows.weights is None else rows.weights
    if rows is not None and rows.groups is not None:
        distinct, units = np.unique(rows.groups, return_inverse=True)
        if rows.ordered and len(distinct) > _BLOCKS_OF_TIME:
            units = units * _BLOCKS_OF_TIME // len(distinct)
        elif rows.ordered and len(distinct) < _BLOCKS_OF_TIME // 4:  # such as one month's rows
            units = np.arange(len(values))
    mean = float(np.average(values, weights=weights))
    sums = np.bincount(units, weights * (values - mean)) / weights.sum()
    count = len(sums)
    return mean, float(sums @ sums) * count / (count - 1) if count > 1 else math.nan, count
