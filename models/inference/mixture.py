"""The predictive distribution of a regressor: one component for each sampled network."""

from dataclasses import dataclass, field, replace

import numpy as np
from keras import ops
from scipy.special import logsumexp

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.inference.calibration import Calibration, look_up
from keras_lbd.models.inference.families import Normal
from keras_lbd.models.inference.target_scale import TargetScale


@dataclass(frozen=True)
class Mixture:
    """`locations` and `scales` are standardised, with the components along the first axis."""

    locations: Tensor
    scales: Tensor
    target: TargetScale
    family: Normal = field(default_factory=Normal)

    def moments(self) -> dict[str, Tensor]:
        """`mean`, `std` and `epistemic_std`, in the target's units."""
        means, variances = self.target.moments(*self.family.moments(self.locations, self.scales))
        spread = ops.var(means, axis=0)
        return {
            "mean": self.target.absolute(ops.mean(means, axis=0)),
            "std": ops.sqrt(spread + ops.mean(variances, axis=0)),
            "epistemic_std": ops.sqrt(spread),
        }

    def standardised_moments(self) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation on the scale that the network models."""
        moments = replace(self, target=TargetScale()).moments()
        return moments["mean"], moments["std"]

    def interval(self, level: Tensor, calibration: Calibration) -> tuple[Tensor, Tensor]:
        """The conformal interval if one was fitted, or else the central one; target's units."""
        if not calibration.half_widths:
            return self._own_quantile((1 - level) / 2), self._own_quantile((1 + level) / 2)
        half_width, moments = look_up(calibration.half_width, level), self.standardised_moments()
        lower, upper = (self.family.value_at(x, *moments) for x in (-half_width, half_width))
        return self._in_units(lower), self._in_units(upper)

    def quantile(self, probability: float, calibration: Calibration) -> Tensor:
        """Gives the conformal quantile if one was fitted, or else the mixture's own."""
        if not calibration.half_widths:
            return self._own_quantile(probability)
        score = calibration.signed_score(probability)
        return self._in_units(self.family.value_at(score, *self.standardised_moments()))

    def _own_quantile(self, probability: float) -> Tensor:
        return self._in_units(self.family.quantile(probability, self.locations, self.scales))

    def _in_units(self, standardised: Tensor) -> Tensor:
        return self.target.absolute(self.target.restore(standardised))


def mixture_nlls(
    family: Normal, y: np.ndarray, locations: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Gives each target's `-log` density under an equal mixture, whose components come last."""
    densities = family.log_density(y[..., None], locations, scales)
    return np.log(locations.shape[-1]) - logsumexp(densities, axis=-1)
