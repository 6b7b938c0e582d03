"""The predictive distribution of a regressor: one Gaussian for each sampled network."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.inference.calibration import Calibration
from keras_lbd.models.inference.target_scale import TargetScale

_BISECTIONS = 22  # as many as float32 can use


@dataclass(frozen=True)
class Mixture:
    """`means` and `stds` are standardised, with the components along the first axis."""

    means: Tensor
    stds: Tensor
    target: TargetScale

    def moments(self) -> dict[str, Tensor]:
        """`mean`, `std` and `epistemic_std`, in the target's units."""
        means, variances = self.target.moments(self.means, self.stds)
        spread = ops.var(means, axis=0)
        return {
            "mean": self.target.absolute(ops.mean(means, axis=0)),
            "std": ops.sqrt(spread + ops.mean(variances, axis=0)),
            "epistemic_std": ops.sqrt(spread),
        }

    def standardised_moments(self) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation on the scale that the network models."""
        moments = Mixture(self.means, self.stds, TargetScale()).moments()
        return moments["mean"], moments["std"]

    def interval(self, level: float, calibration: Calibration) -> tuple[Tensor, Tensor]:
        """The conformal interval if one was fitted, or else the central one; target's units."""
        if (half_width := calibration.half_width(level)) is None:
            lower, upper = self._quantile((1 - level) / 2), self._quantile((1 + level) / 2)
        else:
            mean, std = self.standardised_moments()
            lower, upper = mean - half_width * std, mean + half_width * std
        lower, upper = self.target.restore(lower), self.target.restore(upper)
        return self.target.absolute(lower), self.target.absolute(upper)

    def _quantile(self, probability: float) -> Tensor:
        # The mixture's quantile lies between the lowest and highest of its components'.
        each = self.means + NormalDist().inv_cdf(probability) * self.stds
        precision = 1 / (self.stds * math.sqrt(2))

        def bisect(_: Tensor, bounds: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            low, high = bounds
            middle = (low + high) / 2
            short = ops.mean(ops.erf((middle - self.means) * precision), 0) < 2 * probability - 1
            return ops.where(short, middle, low), ops.where(short, high, middle)

        low, high = ops.fori_loop(0, _BISECTIONS, bisect, (ops.min(each, 0), ops.max(each, 0)))
        return (low + high) / 2
