"""Intervals for forecasts: calibrated for each step ahead, and adapted as actual values arrive.

A value's score is its place among the forecast's quantiles, on the scale of a standard normal. An
interval holds the values whose scores lie within a half-width of 0, so intervals are nested.

Each logged MLflow model of a forecaster gets a copy of this file, so it must not import keras-lbd.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import special

_LEVELS = np.arange(1, 1000) / 1000
NORMAL_HALF_WIDTHS = special.ndtri((1 + _LEVELS) / 2)

_MAX_SCORE, _TYPICAL_SCORE = 30.0, 3.5  # means over steps ignore how far past the second one lies
_PRIOR_ERRORS, _PRIOR_WIDENING = 6, 1.1  # with few errors, the network's own quantiles count too
_ERRORS_TO_NARROW = 15  # one calm period is weak evidence that the next will be calm
_SMOOTHING_WINDOWS = 100  # with fewer, neighbouring steps share their errors
_MIN_CORRELATION = 0.01  # between two series' misses at one time
_TRACKED_LEVEL, _STEP_SIZE, _OWN_STEP_SHARE = 0.8, 0.3, 0.3
_FULL_HORIZON = 8  # a shorter window's share of misses is noisier, and gets a smaller step
_LOG_WIDENING_BOUNDS = (-0.7, 3.0)


@dataclass(frozen=True)
class Forecasts:
    """The predictive distributions of windows, for each step ahead.

    Attributes:
        quantiles: The network's own, at equally spaced probabilities; `(windows, steps, 15)`.
        widths: The calibrated factors on the half-widths; `(windows, steps)`.
        resolution: 1 where the values are whole numbers, and else 0; `(windows, 1)`.
        zero_below: Values under this are 0. It is -inf if they may be negative; `(windows, 1)`.
        half_widths: For each of the levels 0.001, 0.002, ..., 0.999.
    """

    quantiles: Any
    widths: Any
    resolution: Any
    zero_below: Any
    half_widths: Sequence[float] = ()

    @property
    def median(self) -> np.ndarray:
        """The point forecasts; `(windows, steps)`."""
        return self.value_at(0.0)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bounds that should hold the share `level` of the values."""
        half_width = self.half_width(level)
        return self.value_at(-half_width), self.value_at(half_width)

    def quantile(self, probability: float) -> np.ndarray:
        """Returns the values that should not be exceeded with that probability."""
        level = round(abs(2 * probability - 1), 9)
        return self.value_at(level and math.copysign(self.half_width(level), probability - 0.5))

    def half_width(self, level: float) -> float:
        """Returns the half-width for at least `level`."""
        return self.half_widths[min(math.ceil(round(level * 1000, 6)), len(_LEVELS)) - 1]

    def value_at(self, score: Any, ops: Any = np) -> Any:
        """Returns the values at a calibrated score. In a graph, `ops` is `keras.ops`."""
        knots, low, high = _segments(self.quantiles.shape[-1])
        shares = ((self.widths * score)[..., None] - knots[:-1]) / np.diff(knots)
        gaps = self.quantiles[..., 1:] - self.quantiles[..., :-1]
        shares = ops.minimum(ops.maximum(shares, low), high)
        values = self.quantiles[..., 0] + ops.sum(gaps * shares, axis=-1)
        values = ops.where(self.resolution > 0, ops.floor(values + 0.5), values)
        return ops.where(values < self.zero_below, ops.zeros_like(values), values)

    def scores(self, actuals: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Returns the actual values' scores, before any calibration, with NaN for a missing one.

        A whole number or a 0 stands for a range of scores. `draws`, from 0 to 1, pick one in it,
        so that right quantiles give standard normal scores (Dunn and Smyth, 1996).
        """
        knots, low, high = _segments(self.quantiles.shape[-1])
        gaps = np.maximum(np.diff(self.quantiles), 1e-200)

        def score_of(values: np.ndarray) -> np.ndarray:
            shares = np.clip((values[..., None] - self.quantiles[..., :-1]) / gaps, low, high)
            return np.clip(knots[0] + shares @ np.diff(knots), -_MAX_SCORE, _MAX_SCORE)

        is_zero = (actuals == 0) & (self.zero_below >= 0)
        lower, upper = actuals - self.resolution / 2, actuals + self.resolution / 2
        lower = np.where(is_zero, -_MAX_SCORE, score_of(lower))
        upper = score_of(np.where(is_zero, np.maximum(upper, self.zero_below), upper))
        drawn = special.ndtri((1 - draws) * special.ndtr(lower) + draws * special.ndtr(upper))
        return np.clip(drawn, lower, upper)

    def adapted(self, scores: np.ndarray, series: np.ndarray) -> Self:
        """Widens each window by how often its series' earlier windows missed, or narrows it.

        It is adaptive conformal inference (Gibbs and Candès, 2021), with the steps taken in the
        logarithm of the width, so that no interval becomes infinite or empty.

        Args:
            scores: Of the windows' actual values. No window may have one past the next's origin.
            series: Each window's series, ascending. A series' windows are in the order of time.
        """
        widths, steps = self.widths.copy(), scores.shape[1]
        rank = np.arange(len(series)) - np.searchsorted(series, series)
        log_widening = np.zeros((series.max() + 1, steps))
        step_size = _STEP_SIZE * min(math.sqrt(steps / _FULL_HORIZON), 1)
        for number in range(rank.max() + 1):
            rows = np.flatnonzero(rank == number)
            widths[rows] *= np.exp(log_widening[series[rows]])
            missed = np.abs(scores[rows]) > widths[rows] * self.half_width(_TRACKED_LEVEL)
            excess = np.where(np.isnan(scores[rows]), 0, missed - (1 - _TRACKED_LEVEL))
            shared = excess.mean(axis=1, keepdims=True)
            change = step_size * (shared + _OWN_STEP_SHARE * (excess - shared))
            moved = log_widening[series[rows]] + change
            log_widening[series[rows]] = np.clip(moved, *_LOG_WIDENING_BOUNDS)
        return replace(self, widths=widths)


def independent_windows(scores: np.ndarray, origins: np.ndarray) -> float:
    """Returns how many independent windows the scored ones are worth.

    A series' windows must not overlap. Those that share a number in `origins` are of one time, and
    count for less the more their errors move together (Kish's design effect).
    """
    is_scored = ~np.isnan(scores)
    if not is_scored.any():
        return 0.0
    typical = np.clip(np.nan_to_num(scores), -_TYPICAL_SCORE, _TYPICAL_SCORE)
    codes = np.unique(origins, return_inverse=True)[1]
    sums, counts = np.zeros((2, codes.max() + 1, scores.shape[1]))
    np.add.at(sums, codes, typical)
    np.add.at(counts, codes, is_scored)
    squares, pairs = np.square(typical).sum(), (counts * (counts - 1)).sum()
    products = (np.square(sums).sum() - squares) / max(pairs, 1)
    # Misses on either side are about as correlated as the squares of the scores.
    correlation = np.clip(products * counts.sum() / max(squares, 1e-9), 0, 1) ** 2
    effect = 1 + pairs / counts.sum() * max(correlation, _MIN_CORRELATION)
    return float(counts.sum() / scores.shape[1] / effect)


def independent_errors(windows: float, steps: int) -> float:
    """Returns how many independent errors so many windows are worth. Their steps err together."""
    return windows * math.sqrt(steps)


def fit_widths(
    scores: np.ndarray, windows: float, prior: Sequence[float] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the half-width for each level, and the factor on it for each variant and step.

    Args:
        scores: Of the backtests, as `(variants, windows, steps)`. Variants differ in their inputs.
        windows: How many independent windows they are worth.
        prior: The half-widths to stay near if those are few. By default, about the network's own.
    """
    sizes, steps = np.abs(scores), np.arange(scores.shape[-1])
    start = NORMAL_HALF_WIDTHS * _PRIOR_WIDENING if prior is None else np.asarray(prior)
    errors = independent_errors(windows, len(steps))
    # A width that is estimated from few errors needs Student's t in place of the normal.
    allowance = special.stdtrit(errors + 2 * _PRIOR_ERRORS, (1 + _LEVELS) / 2) / NORMAL_HALF_WIDTHS
    if not windows:
        return start * allowance, np.ones((len(scores), len(steps)))

    typical = np.minimum(sizes, _TYPICAL_SCORE) + 1e-3
    kernel = np.exp(-np.abs(steps - steps[:, None]) * windows / _SMOOTHING_WINDOWS) + 1e-9
    means = (np.nansum(typical, axis=1) @ kernel) / ((~np.isnan(typical)).sum(axis=1) @ kernel)
    factors = means / np.nanmean(typical)

    # Past the highest level that the errors show, the half-widths grow as a normal's do.
    shown = np.minimum(_LEVELS, max(errors / (errors + 2), _TRACKED_LEVEL))
    found = np.nanquantile(sizes / factors[:, None], shown) + 1e-6
    found *= NORMAL_HALF_WIDTHS / special.ndtri((1 + shown) / 2)
    trust = errors / (errors + np.where(found < start, _ERRORS_TO_NARROW, _PRIOR_ERRORS))
    return np.maximum.accumulate(found**trust * start ** (1 - trust) * allowance), factors


def _segments(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the quantiles' scores, and bounds on each gap's share. The outer gaps have no end."""
    low, high = np.zeros(count - 1), np.ones(count - 1)
    low[0], high[-1] = -1e30, 1e30
    return special.ndtri((np.arange(count) + 0.5) / count), low, high
