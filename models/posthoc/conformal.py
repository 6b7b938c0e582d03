"""Split conformal prediction: sets of classes and intervals that hold a chosen share of targets.

Coverage is exact for one network whose scales were fitted on other rows than these scores.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.posthoc.held_out import HeldOut

LEVEL_STEPS = 1000  # scores are kept for the levels 0.001, 0.002, ...
_ROUNDING = 1e-5  # so that a row that ties with a threshold stays in, whatever float32 does


@dataclass(frozen=True)
class ConformalSets:
    """Prediction sets for a classifier (Sadinle, Lei and Wasserman, 2019).

    Attributes:
        level: The coverage that sets have unless another is asked for.
        set_scores: The held-out rows' probabilities of their true class, descending. There is
            one list, or one for each class.
        set_thresholds: For each class, the least probability that puts it in a set at `level`.
        holds_likeliest: Whether every set has the likeliest class.
    """

    level: float
    set_scores: tuple[tuple[float, ...], ...] = ()
    set_thresholds: tuple[float, ...] = ()
    holds_likeliest: bool = False

    @classmethod
    def fit(
        cls,
        held: HeldOut,
        probabilities: np.ndarray,
        level: float,
        per_class: bool = False,
        holds_likeliest: bool = True,
    ) -> Self:
        """Fits the scores to the held-out rows and their `(rows, classes)` probabilities."""
        scores, classes = probabilities[np.arange(len(held.y)), held.y], probabilities.shape[1]
        if holds_likeliest:  # such a row is covered at any threshold
            scores[probabilities.argmax(axis=1) == held.y] = 1.0
        groups = [held.y == index for index in range(classes)] if per_class else [slice(None)]
        falling = (-_ranked(-scores[rows], held[rows].weights) for rows in groups)
        sets = cls(level, tuple(tuple(x.tolist()) for x in falling), (), holds_likeliest)
        thresholds = np.broadcast_to(sets.thresholds(level), classes)
        return replace(sets, set_thresholds=tuple(thresholds.tolist()))

    def apply(
        self, probabilities: Tensor, unfamiliar: Tensor | None = None, level: Tensor | None = None
    ) -> Tensor:
        """Returns whether each class, along the last axis, is in the conformal set.

        An unfamiliar row's set also takes all classes but those too unlikely to add up to
        `1 - level`. Its flatter probabilities would otherwise empty it.
        """
        level = self.level if level is None else level
        probabilities = ops.convert_to_tensor(probabilities)
        sets = ops.greater_equal(probabilities, _look_up(self.thresholds, level))
        if self.holds_likeliest:
            sets |= probabilities >= ops.max(probabilities, axis=-1, keepdims=True)
        if unfamiliar is None:
            return sets
        is_possible = probabilities >= (1 - level) / probabilities.shape[-1]
        return sets | (is_possible & ops.reshape(unfamiliar, (-1, *[1] * (len(sets.shape) - 1))))

    def thresholds(self, level: float) -> tuple[float, ...]:
        """Returns the least probability that puts a class in a set: one for all, or for each."""
        if self.set_scores:
            return tuple(order_statistic(x, level, 0.0) * (1 - _ROUNDING) for x in self.set_scores)
        if level != self.level:
            raise ValueError(
                f"This model keeps prediction sets only for the level {self.level:g}. Train or "
                "calibrate it again, and it will keep them for every level."
            )
        return self.set_thresholds


@dataclass(frozen=True)
class ConformalIntervals:
    """Intervals and quantiles for a regressor, from errors in predictive standard deviations.

    Attributes:
        half_widths: The half-width for each of the levels 0.001, 0.002, ..., up to the highest
            that the held-out rows can support.
        signed_scores: The held-out rows' errors, ascending, for quantiles.
    """

    half_widths: tuple[float, ...] = ()
    signed_scores: tuple[float, ...] = ()

    @classmethod
    def fit(cls, held: HeldOut, locations: np.ndarray, scales: np.ndarray, level: float) -> Self:
        """Fits the scores to the held-out rows and their mixtures, each `(rows, components)`.

        With too few rows for the level it keeps none, and intervals are then the mixture's own.
        """
        # A count k is covered if the interval overlaps [k - 0.5, k + 0.5].
        edge = held.family.step / 2
        low, high = (
            held.family.mixture_score_of(held.y + side, locations, scales) for side in (-edge, edge)
        )
        # Bounds are raised to the floor, so no upper bound falls short of a target that is at it.
        above = low if held.floor is None else np.where(held.y > held.floor, low, 0)
        sizes = _ranked(np.maximum(np.maximum(above, -high), 0), held.weights)
        if conformal_rank(len(sizes), level) > len(sizes):
            return cls()
        signed = _ranked(low, held.weights)
        return cls(tuple(_at_each_level(sizes).tolist()), tuple(signed.tolist()))

    def apply(self, value_at: Callable[[Tensor], Tensor], level: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the lower and upper bounds, given the function from a score to its target."""
        half_width = _look_up(self.half_width, level)
        return value_at(-half_width), value_at(half_width)

    def half_width(self, level: float) -> float:
        """Returns the conformal half-width for at least `level`."""
        index = math.ceil(round(level * LEVEL_STEPS, 6)) - 1
        return self.half_widths[index] if index < len(self.half_widths) else math.inf

    def signed_score(self, probability: float) -> float:
        """Returns the quantile of the signed scores at that probability."""
        if not self.signed_scores:  # a model of format 1 knows only the errors' sizes
            level = abs(2 * probability - 1)
            return math.copysign(self.half_width(level), probability - 0.5) if level else 0.0
        if probability < 0.5:
            return order_statistic(self.signed_scores[::-1], 1 - probability, -math.inf)
        return order_statistic(self.signed_scores, probability, math.inf)


def highest_level(rows: int) -> float:
    """Returns the highest of the kept levels that so many conformal scores can support."""
    return math.floor(LEVEL_STEPS * rows / (rows + 1)) / LEVEL_STEPS


def conformal_rank(rows: int, level: float) -> int:
    """Returns the rank, from 1, of the held-out score that gives coverage at `level`."""
    return math.ceil(round((rows + 1) * level, 9))


def order_statistic(scores: Sequence[float], level: float, beyond: float) -> float:
    """Returns the sorted score at the conformal rank, or `beyond` if there are too few scores."""
    rank = conformal_rank(len(scores), level)
    return scores[rank - 1] if rank <= len(scores) else beyond


def _look_up(function: Callable[[float], Any], level: Tensor) -> Tensor:
    """Calls a function of the level. In an export the level is a tensor, so it reads a table."""
    if isinstance(level, Real):
        return ops.array(function(float(level)), "float32")
    table = np.array([function(step / LEVEL_STEPS) for step in range(1, LEVEL_STEPS)], "float32")
    step = ops.cast(ops.ceil(level * LEVEL_STEPS - 1e-3), "int32")
    return ops.take(table, ops.maximum(step, 1) - 1, axis=0)


def _ranked(scores: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Returns the scores sorted, and thinned to at most one for each level.

    Weighted scores are replaced by their quantiles, as many as their effective sample size.
    """
    if weights is not None and len(scores):
        worth = round(weights.sum() ** 2 / np.square(weights).sum())
        places = (np.arange(worth) + 0.5) / worth
        scores = np.quantile(scores, places, weights=weights, method="inverted_cdf")
    return _at_each_level(np.sort(scores)) if len(scores) >= LEVEL_STEPS else np.sort(scores)


def _at_each_level(scores: np.ndarray) -> np.ndarray:
    ranks = (conformal_rank(len(scores), step / LEVEL_STEPS) for step in range(1, LEVEL_STEPS))
    return scores[[rank - 1 for rank in ranks if rank <= len(scores)]]
