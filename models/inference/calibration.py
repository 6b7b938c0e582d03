"""Corrections to a model's predictive distribution, fitted on held-out rows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_lbd.layers.noise import Tensor

LEVEL_STEPS = 1000


class Scales(NamedTuple):
    """The scales as an input of a traced function, so that new values need no new trace."""

    temperature: Tensor
    spread: Tensor
    noise: Tensor
    overall: Tensor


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
        set_thresholds: For each class, the least probability that puts it in a prediction set.
    """

    temperature: float = 1.0
    spread_scale: float = 1.0
    noise_scale: float = 1.0
    overall_scale: float = 1.0
    level: float = 0.9
    half_widths: tuple[float, ...] = ()
    set_thresholds: tuple[float, ...] = ()

    def scales(self) -> Scales:
        """The scales, in float32."""
        scales = self.temperature, self.spread_scale, self.noise_scale, self.overall_scale
        return Scales(*map(np.float32, scales))

    def half_width(self, level: float) -> float | None:
        """The conformal half-width for at least `level`, or None if none was fitted."""
        if not self.half_widths:
            return None
        index = math.ceil(round(level * LEVEL_STEPS, 6)) - 1
        return self.half_widths[index] if index < len(self.half_widths) else math.inf

    def prediction_sets(self, probabilities: Tensor, unfamiliar: Tensor | None = None) -> Tensor:
        """Says whether each class is in each row's conformal set; `(rows, classes)`.

        An unfamiliar row's set also takes all classes but those too unlikely to add up to
        `1 - level`. Its flatter probabilities would otherwise empty it.
        """
        sets = probabilities >= np.array(self.set_thresholds, "float32")
        if unfamiliar is None:
            return sets
        is_possible = probabilities >= (1 - self.level) / len(self.set_thresholds)
        return sets | (is_possible & unfamiliar[:, None])
