"""Temperature scaling for classes (Guo et al., 2017), and variance scaling for numbers.

Each is fitted by minimising the negative log-likelihood of held-out rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy  # which loads `optimize` only when it is used
from keras import ops
from scipy.special import softmax

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.likelihoods.distributions import mixture_nlls
from keras_lbd.models.posthoc.held_out import HeldOut

_LOG_SCALE_BOUNDS = (-3.0, 3.0)
_MAX_SHARPENING = 0.75  # the lowest factor on the temperature that a pair of members may show
_MAX_INDEPENDENT_SHARE = 0.75  # of a member's squared error, that averaging may be taken to remove


@dataclass(frozen=True)
class TemperatureScaling:
    """Divides the logits of every sampled network by one temperature."""

    temperature: Tensor = 1.0

    @classmethod
    def fit(cls, held: HeldOut, members: int = 1) -> Self:
        """Fits the temperature for an ensemble, from the held-out outputs of single members.

        An ensemble's average is less sure than its members. Rows that two members held out show
        by what factor, for K = 2. To first order its log grows as `1 - 1/K`, which leaves members
        that differ widely a little too soft.
        """
        temperature = best_temperature(held.thinned())
        first, second = held.pairs()
        if not len(first.y):
            return cls(temperature)
        together = replace(first, outputs=np.concatenate([first.outputs, second.outputs], axis=1))
        factor = best_temperature(together) / best_temperature(HeldOut.join([first, second]))
        sharpening = float(np.clip(factor, _MAX_SHARPENING, 1)) ** (2 * (1 - 1 / members))
        return cls(temperature * sharpening)

    def apply(self, logits: Tensor) -> Tensor:
        """Returns the scaled logits."""
        return logits / self.temperature

    def probabilities(self, held: HeldOut) -> np.ndarray:
        """Returns the held-out rows' probabilities, averaged over samples; `(rows, classes)`."""
        return softmax(self.apply(held.outputs), axis=-1).mean(axis=1, dtype="float64")

    def nll(self, held: HeldOut) -> float:
        """Returns the mean negative log-likelihood of the held-out rows."""
        of_truth = self.probabilities(held)[np.arange(len(held.y)), held.y]
        return held.average(-np.log(np.maximum(of_truth, 1e-30)))


def best_temperature(held: HeldOut) -> float:
    """Returns the temperature that minimises the held-out negative log-likelihood."""
    # The classes come first, since NumPy is slow to sum over a short last axis.
    of_truth = held.outputs[np.arange(len(held.y)), :, held.y]
    margins = np.ascontiguousarray(np.moveaxis(held.outputs, -1, 0)) - of_truth

    def loss(log_temperature: float) -> float:
        with np.errstate(over="ignore"):  # the true class then has a probability of 0
            sampled = 1 / np.exp(margins * math.exp(-log_temperature)).sum(axis=0)
        nll = held.average(-np.log(np.maximum(sampled.mean(axis=1, dtype="float64"), 1e-30)))
        # Worth about one row, this keeps a set with no mistakes from asking for total certainty.
        return nll + log_temperature**2 / len(held.y)

    best = scipy.optimize.minimize_scalar(loss, bounds=_LOG_SCALE_BOUNDS, options={"xatol": 1e-3})
    return math.exp(best.x)


@dataclass(frozen=True)
class VarianceScaling:
    """Scales a regressor's epistemic and aleatoric uncertainty.

    Attributes:
        spread: Stretches each member's sampled means about their average.
        noise: Multiplies the noise.
        overall: Then stretches the whole distribution, the members' disagreement too.
    """

    spread: Tensor = 1.0
    noise: Tensor = 1.0
    overall: Tensor = 1.0

    @classmethod
    def fit(cls, held: HeldOut, members: int = 1) -> Self:
        """Fits the scales for an ensemble, from the held-out outputs of single members."""
        rows = held.thinned()
        # An overfitted network's noise can be far too small, so the search starts at its size.
        errors = rows.y[:, None] - rows.outputs.mean(axis=1, keepdims=True)
        start = rows.family.rough_scale(errors / rows.noise) or 1.0

        def scaling(logs: np.ndarray) -> Any:
            return cls(math.exp(logs[0]), start * math.exp(logs[1]))

        def loss(logs: np.ndarray) -> float:
            return scaling(logs).nll(rows) + float(logs @ logs) / (2 * len(rows.y))

        best = scipy.optimize.minimize(loss, [0, 0], bounds=[_LOG_SCALE_BOUNDS] * 2, tol=1e-6)
        fitted = scaling(best.x)
        return replace(fitted, overall=_ensemble_scale(held, fitted, members))

    def apply(self, members: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Scales each member's `(samples, rows, ...)` locations and noise, and joins them."""
        locations = ops.concatenate([stretch(values, self.spread) for values, _ in members])
        noise = ops.concatenate([values * self.noise for _, values in members])
        return stretch(locations, self.overall), noise * self.overall

    def moments(self, held: HeldOut) -> tuple[np.ndarray, np.ndarray]:
        """Returns each held-out row's mean and standard deviation under its own member."""
        means, stds = map(ops.convert_to_numpy, held.family.moments(*self.components(held)))
        return means.mean(axis=1), np.sqrt(means.var(axis=1) + np.square(stds).mean(axis=1))

    def nll(self, held: HeldOut) -> float:
        """Returns the mean negative log-likelihood of the held-out, standardised targets."""
        return held.average(mixture_nlls(held.family, held.y, *self.components(held)))

    def components(self, held: HeldOut) -> tuple[np.ndarray, np.ndarray]:
        """Returns the held-out rows' scaled locations and noise, each `(rows, components)`."""
        locations = held.outputs.astype("float64")
        centre = locations.mean(axis=1, keepdims=True)
        noise = np.asarray(held.noise, "float64")
        return centre + self.spread * (locations - centre), self.noise * noise


def stretch(locations: Tensor, factor: Tensor) -> Tensor:
    """Moves samples, which lie along the first axis, away from their mean by a factor."""
    centre = ops.mean(locations, axis=0)
    return centre + (locations - centre) * factor


def _ensemble_scale(held: HeldOut, scaling: VarianceScaling, members: int) -> float:
    """Returns the factor that carries one member's scales over to the ensemble.

    A share of each member's squared error is its own. Averaging removes `c = share * (1 - 1/K)` of
    the error, while the members' disagreement adds as much to the predicted variance, so the scale
    is `sqrt((1 - c) / (1 + c))`. Rows that two members held out show it for K = 2, and so
    the share.
    """
    first, second = held.pairs()
    if not len(first.y):
        return 1.0
    (mean_a, std_a), (mean_b, std_b) = scaling.moments(first), scaling.moments(second)
    alone = np.abs(first.y - mean_a) / std_a + np.abs(first.y - mean_b) / std_b
    together = np.abs(2 * first.y - mean_a - mean_b) / np.sqrt(
        (std_a**2 + std_b**2) / 2 + np.square(mean_a - mean_b) / 4
    )
    squared = (first.average(together) / max(first.average(alone), 1e-12)) ** 2  # for K = 2
    share = np.clip(2 * (1 - squared) / (1 + squared), 0, _MAX_INDEPENDENT_SHARE)
    removed = share * (1 - 1 / members)
    scale = math.sqrt((1 - removed) / (1 + removed))
    # Counts get half of the step, so that their whole bounds err towards covering more.
    return math.sqrt(scale) if held.family.step else scale
