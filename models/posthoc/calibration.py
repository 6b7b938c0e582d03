"""Corrections to a model's predictive distribution, fitted on held-out rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor

LEVEL_STEPS = 1000
ROUNDING = 1e-5  # so that a row that ties with a threshold stays in, whatever float32 does


class Scales(NamedTuple):
    """The scales as an input of a traced function, so that new values need no new trace."""

    temperature: Tensor
    spread: Tensor
    noise: Tensor
    overall: Tensor
    target_mean: Tensor
    target_std: Tensor
    widening: Tensor


@dataclass(frozen=True)
class Calibration:
    """The defaults change nothing.

    Attributes:
        temperature: Divides the logits of every sampled network.
        spread_scale: Stretches the sampled means about their average.
        noise_scale: Multiplies the noise.
        overall_scale: Then stretches the whole distribution, the members' disagreement too.
        level: The coverage of the exported intervals, and of the prediction sets.
        half_widths: Conformal half-widths in predictive standard deviations, for the levels
            0.001, 0.002, ... up to the highest that the held-out rows can vouch for.
        set_thresholds: For each class, the least probability that puts it in a set at `level`.
        signed_scores: The held-out rows' errors in those deviations, rising, for quantiles.
        set_scores: The probabilities of their classes, falling, for sets at other levels. There
            is one list, or one for each class.
        holds_likeliest: Whether every set has the likeliest class.
        costs: What it costs to miss each class, if the model makes decisions.
        target_mean, target_std: Of the held-out targets, on the scale that the network models.
        parts: For a model with several outputs, the calibration of each.
        one_pass: The same, fitted to the answers of one pass.
        widening: Multiplies the spread of one pass, which lacks what hidden units vary together.
    """

    temperature: float = 1.0
    spread_scale: float = 1.0
    noise_scale: float = 1.0
    overall_scale: float = 1.0
    level: float = 0.9
    half_widths: tuple[float, ...] = ()
    set_thresholds: tuple[float, ...] = ()
    signed_scores: tuple[float, ...] = ()
    set_scores: tuple[tuple[float, ...], ...] = ()
    holds_likeliest: bool = False
    costs: tuple[float, ...] = ()
    target_mean: float = 0.0
    target_std: float = 1.0
    parts: tuple["Calibration", ...] = ()
    one_pass: "Calibration | None" = None
    widening: float = 1.0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Reads what `dataclasses.asdict` gave."""
        parts: Any = tuple(map(cls.from_json, stored.get("parts", ())))
        one_pass: Any = stored.get("one_pass") and cls.from_json(stored["one_pass"])
        return cls(**stored | {"parts": parts, "one_pass": one_pass})

    @classmethod
    def joined(cls, parts: Sequence["Calibration"]) -> "Calibration":
        """Makes a model's calibration from those of its outputs."""
        if not parts[1:]:
            return parts[0]
        of_one_pass = [part.one_pass for part in parts if part.one_pass]
        one_pass = cls.joined(of_one_pass) if of_one_pass else None
        own = tuple(replace(part, one_pass=None) for part in parts)
        return cls(level=parts[0].level, parts=own, one_pass=one_pass)

    def of(self, output: int) -> "Calibration":
        """Gives the calibration of one of the model's outputs."""
        return self.parts[output] if self.parts else self

    def suited(self, one_pass: bool) -> "Calibration":
        """Gives the calibration for that way of predicting, or else the one that there is."""
        return self.one_pass if one_pass and self.one_pass else self

    @property
    def has_every_level(self) -> bool:
        """Whether it keeps the conformal scores, so that the level can be chosen later."""
        return all(part.half_widths or part.set_scores for part in self.parts or [self])

    def conformal_rows(self, class_index: int | None = None) -> int | None:
        """Counts the rows behind the conformal scores, or gives None if there are no scores.

        It is a lower bound where the model keeps fewer scores than it had rows.

        Args:
            class_index: Counts that class's rows alone, if each class has scores of its own.
        """
        if len(self.set_scores) > 1 and class_index is not None:
            return len(self.set_scores[class_index])
        if self.set_scores or self.signed_scores:
            return sum(map(len, self.set_scores)) + len(self.signed_scores)
        if not (self.half_widths or self.set_thresholds):
            return None
        # A model of format 1 keeps no scores, but n rows vouch for no level above n / (n + 1).
        highest = len(self.half_widths) / LEVEL_STEPS or self.level
        return math.ceil(round(highest / (1 - highest), 6))

    def scales(self) -> Scales:
        """The scales, in float32."""
        scales = self.temperature, self.spread_scale, self.noise_scale, self.overall_scale
        return Scales(*map(np.float32, (*scales, self.target_mean, self.target_std, self.widening)))

    def half_width(self, level: float) -> float:
        """Gives the conformal half-width for at least `level`."""
        index = math.ceil(round(level * LEVEL_STEPS, 6)) - 1
        return self.half_widths[index] if index < len(self.half_widths) else math.inf

    def signed_score(self, probability: float) -> float:
        """Gives the score that a new row's stays below with that probability."""
        if not self.signed_scores:  # a model of format 1 knows only the errors' sizes
            level = abs(2 * probability - 1)
            return math.copysign(self.half_width(level), probability - 0.5) if level else 0.0
        if probability < 0.5:
            return order_statistic(self.signed_scores[::-1], 1 - probability, -math.inf)
        return order_statistic(self.signed_scores, probability, math.inf)

    def thresholds(self, level: float) -> tuple[float, ...]:
        """Gives the least probability that puts a class in a set: one for all, or for each."""
        if self.set_scores:
            return tuple(order_statistic(x, level, 0.0) * (1 - ROUNDING) for x in self.set_scores)
        if level != self.level:
            raise ValueError(
                f"This model keeps prediction sets only for the level {self.level:g}. Train or "
                "calibrate it again, and it will keep them for every level."
            )
        return self.set_thresholds

    def prediction_sets(
        self, probabilities: Tensor, unfamiliar: Tensor | None = None, level: Tensor | None = None
    ) -> Tensor:
        """Says whether each class, along the last axis, is in the conformal set.

        An unfamiliar row's set also takes all classes but those too unlikely to add up to
        `1 - level`. Its flatter probabilities would otherwise empty it.
        """
        level = self.level if level is None else level
        sets = probabilities >= look_up(self.thresholds, level)
        if self.holds_likeliest:
            sets |= probabilities >= ops.max(probabilities, axis=-1, keepdims=True)
        if unfamiliar is None:
            return sets
        is_possible = probabilities >= (1 - level) / probabilities.shape[-1]
        return sets | (is_possible & ops.reshape(unfamiliar, (-1, *[1] * (len(sets.shape) - 1))))

    def decisions(self, probabilities: Tensor) -> Tensor:
        """Gives the class whose expected cost is least: the one that would cost most to miss."""
        return argmax(probabilities * np.array(self.costs, "float32"))

    def unscaled(self) -> "Calibration":
        """Gives a calibration that corrects nothing, at the same level."""
        return Calibration(level=self.level)


def argmax(values: Tensor) -> Tensor:
    """Is `argmax` over the last axis. Keras's own has operations that ONNX and LiteRT lack."""
    return ops.top_k(values, 1)[1][..., 0]


def conformal_rank(rows: int, level: float) -> int:
    """The rank, from 1, of the score that a new row's stays within with probability `level`."""
    return math.ceil(round((rows + 1) * level, 9))


def order_statistic(scores: Sequence[float], level: float, beyond: float) -> float:
    """Gives the sorted score of that rank, or `beyond` if they are too few to vouch for it."""
    rank = conformal_rank(len(scores), level)
    return scores[rank - 1] if rank <= len(scores) else beyond


def look_up(function: Callable[[float], Any], level: Tensor) -> Tensor:
    """Calls a function of the level. In an export the level is a tensor, so it reads a table."""
    if isinstance(level, Real):
        return np.array(function(float(level)), "float32")
    table = np.array([function(step / LEVEL_STEPS) for step in range(1, LEVEL_STEPS)], "float32")
    step = ops.cast(ops.ceil(level * LEVEL_STEPS - 1e-3), "int32")
    return ops.take(table, ops.maximum(step, 1) - 1, axis=0)
