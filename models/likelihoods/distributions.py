"""The families of a regressor's aleatoric noise: normal, Student's t, counts and any shape.

Each sampled network gives a location and a scale for each target, and the family says what those
mean. Methods that take a `Tensor` run inside exports too. Those that take arrays score rows.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops
from scipy import special

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.backend import backend
from keras_lbd.models.backend.arithmetic import erf

_BISECTIONS = 22  # as many as float32 can use
_MAX_LOG_COUNT = 30.0
_MAX_SKEW = 0.25
_MAX_SCORE = 4.0  # further out, float32 cannot tell a probability from 1


@dataclass(frozen=True)
class Normal:
    """Gaussian noise: the location is the mean, and the scale the standard deviation."""

    step = 0.0  # between two values that the target can have
    has_a_component_per_sample = True

    def moments(self, locations: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each component's mean and standard deviation."""
        return locations, scales

    def widened(self, locations: Tensor, scales: Tensor, variance: Tensor) -> Tensor:
        """Returns the scales after adding `variance` to each component."""
        return ops.sqrt(ops.square(scales) + variance)

    def value_at(self, score: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """Returns the target whose conformal score is `score`. It inverts `score_of`."""
        return mean + score * std

    def score_of(self, y: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        """Returns a target's conformal score, which is roughly a standard normal."""
        return (y - mean) / std

    def mixture_value_at(self, score: Tensor, locations: Tensor, scales: Tensor) -> Tensor:
        """Returns `value_at` for the mixture whose components lie along the first axis."""
        means, stds = self.moments(locations, scales)
        std = ops.sqrt(ops.var(means, axis=0) + ops.mean(ops.square(stds), axis=0))
        return self.value_at(score, ops.mean(means, axis=0), std)

    def mixture_score_of(self, y: np.ndarray, locations: Any, scales: Any) -> np.ndarray:
        """Returns `score_of` for the mixtures whose components are `(rows, components)`."""
        means, stds = map(ops.convert_to_numpy, self.moments(locations, scales))
        std = np.sqrt(means.var(axis=1) + np.square(stds).mean(axis=1))
        return self.score_of(y, means.mean(axis=1), std)

    def quantile(self, probability: float, locations: Tensor, scales: Tensor) -> Tensor:
        """Returns the quantile of the mixture whose components lie along the first axis."""
        standard = float(self._standard_quantile(probability))
        return self._bisect(standard, 2 * probability - 1, locations, scales)

    def _bisect(self, standard: Any, wanted: Any, locations: Tensor, scales: Tensor) -> Tensor:
        """Finds where the mixture's `2 * cdf - 1` is `wanted`, as a standard one's is there."""
        # It lies between the lowest and the highest of the components' own quantiles.
        each = locations + standard * scales

        def bisect(_: Tensor, bounds: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            low, high = bounds
            middle = (low + high) / 2
            signed_cdf = ops.mean(self._signed_cdf((middle - locations) / scales), axis=0)
            is_too_low = signed_cdf < wanted
            return ops.where(is_too_low, middle, low), ops.where(is_too_low, high, middle)

        low, high = ops.fori_loop(0, _BISECTIONS, bisect, (ops.min(each, 0), ops.max(each, 0)))
        return (low + high) / 2

    def nll(self, y: Tensor, location: Tensor, scale: Tensor) -> Tensor:
        """Returns each target's `-log` density, for training."""
        return (ops.square((y - location) / scale) + math.log(2 * math.pi)) / 2 + ops.log(scale)

    def log_density(self, y: np.ndarray, locations: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Returns the log density under each component."""
        return -(np.square((y - locations) / scales) + math.log(2 * math.pi)) / 2 - np.log(scales)

    def cdf(self, y: np.ndarray, locations: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Returns each component's probability of a value up to `y`."""
        return special.ndtr((y - locations) / scales)

    def points(self, locations: np.ndarray, scales: np.ndarray, each: int) -> np.ndarray:
        """Returns `each` representative values of every component; `(rows, each, components)`."""
        count = each * locations.shape[-1]
        standard = self._standard_quantile((np.arange(count) + 0.5) / count).reshape(each, -1)
        standard[1::2] = standard[1::2, ::-1]  # so that no component gets only lower neighbours
        return locations[:, None] + scales[:, None] * standard

    def rough_scale(self, errors: np.ndarray) -> float:
        """Returns a first estimate of the factor on the scales, from the errors over them."""
        return math.sqrt(np.mean(np.square(errors)))

    def _standard_quantile(self, probability: Tensor) -> np.ndarray:
        return special.ndtri(probability)

    def _signed_cdf(self, standard: Tensor) -> Tensor:
        """Returns `2 * cdf - 1` at a standardised value."""
        return erf(standard / math.sqrt(2))


@dataclass(frozen=True)
class Kernels(Normal):
    """Normal kernels on a network's quantiles, whose mixture may have any shape.

    A conformal score is the normal score of the mixture's distribution function, so that intervals
    keep that shape (Chernozhukov, Wüthrich and Zhu, 2021). Far out it grows linearly.
    """

    has_a_component_per_sample = False

    def mixture_value_at(self, score: Tensor, locations: Tensor, scales: Tensor) -> Tensor:
        score = ops.cast(score, "float32")
        near = ops.clip(score, -_MAX_SCORE, _MAX_SCORE)
        value = self._bisect(near, self._signed_cdf(near), locations, scales)
        return value + (score - near) * ops.max(scales, axis=0)

    def mixture_score_of(self, y: np.ndarray, locations: Any, scales: Any) -> np.ndarray:
        scores = special.ndtri(self.cdf(y[:, None], locations, scales).mean(axis=1))
        for edge in (-_MAX_SCORE, _MAX_SCORE):
            if (is_far := scores / edge > 1).any():
                far = (ops.array(each[is_far].T, "float32") for each in (locations, scales))
                beyond = y[is_far] - ops.convert_to_numpy(self.mixture_value_at(edge, *far))
                scores[is_far] = edge + beyond / scales[is_far].max(axis=1)
        return scores


@dataclass(frozen=True)
class Student(Normal):
    """Student's t with 4 degrees of freedom, as Lange, Little and Taylor (1989) advise."""

    def moments(self, locations: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        return locations, scales * math.sqrt(2)

    def widened(self, locations: Tensor, scales: Tensor, variance: Tensor) -> Tensor:
        return super().widened(locations, scales, variance / 2)

    def nll(self, y: Tensor, location: Tensor, scale: Tensor) -> Tensor:
        return 2.5 * ops.log1p(ops.square((y - location) / scale) / 4) + ops.log(scale * 8 / 3)

    def log_density(self, y: np.ndarray, locations: np.ndarray, scales: np.ndarray) -> np.ndarray:
        return -2.5 * np.log1p(np.square((y - locations) / scales) / 4) - np.log(scales * 8 / 3)

    def cdf(self, y: np.ndarray, locations: np.ndarray, scales: np.ndarray) -> np.ndarray:
        return special.stdtr(4, (y - locations) / scales)

    def rough_scale(self, errors: np.ndarray) -> float:
        return float(np.median(np.abs(errors)))

    def _standard_quantile(self, probability: Tensor) -> np.ndarray:
        return special.stdtrit(4, probability)

    def _signed_cdf(self, standard: Tensor) -> Tensor:
        sine = standard / ops.sqrt(4 + ops.square(standard))
        return sine * (3 - ops.square(sine)) / 2


@dataclass(frozen=True)
class Counts(Normal):
    """The negative binomial, whose variance is `mean + (scale * mean)^2`.

    The location is the log of the mean. Scores are on the cube root of the count, which is close
    to normal (Wilson and Hilferty, 1931), so that intervals are skewed as the counts are.
    """

    step = 1.0

    def moments(self, locations: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        means = ops.exp(ops.clip(locations, -_MAX_LOG_COUNT, _MAX_LOG_COUNT))
        return means, ops.sqrt(means + ops.square(ops.multiply(scales, means)))

    def widened(self, locations: Tensor, scales: Tensor, variance: Tensor) -> Tensor:
        means, _ = self.moments(locations, scales)
        return super().widened(locations, scales, variance / ops.square(means))

    def value_at(self, score: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        spread = std / (3 * (mean + 0.5))
        root = 1 - ops.minimum(ops.square(spread), _MAX_SKEW) + score * spread
        return ops.floor((mean + 0.5) * ops.square(root) * ops.relu(root))

    def score_of(self, y: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        spread = std / (3 * (mean + 0.5))
        root = np.cbrt((y + 0.5) / (mean + 0.5))
        return (root - 1 + np.minimum(spread**2, _MAX_SKEW)) / spread

    def quantile(self, probability: float, locations: Tensor, scales: Tensor) -> Tensor:
        """Approximates the quantile from the mixture's mean and variance."""
        return self.mixture_value_at(float(special.ndtri(probability)), locations, scales)

    def nll(self, y: Tensor, location: Tensor, scale: Tensor) -> Tensor:
        y, size = _in_widest_float(y), 1 / ops.square(_in_widest_float(scale))
        log_odds = _in_widest_float(location) - ops.log(size)
        log_coefficient = (
            backend.log_gamma(y + size) - backend.log_gamma(size) - backend.log_gamma(y + 1)
        )
        return ops.cast(
            size * ops.softplus(log_odds) + y * ops.softplus(-log_odds) - log_coefficient, "float32"
        )

    def log_density(self, y: np.ndarray, locations: np.ndarray, scales: np.ndarray) -> np.ndarray:
        size = np.asarray(scales, "float64") ** -2
        log_odds = locations - np.log(size)
        log_coefficient = special.gammaln(y + size) - special.gammaln(size) - special.gammaln(y + 1)
        return log_coefficient - size * np.logaddexp(0, log_odds) - y * np.logaddexp(0, -log_odds)

    def cdf(self, y: np.ndarray, locations: np.ndarray, scales: np.ndarray) -> np.ndarray:
        size = np.asarray(scales, "float64") ** -2
        below = special.betainc(size, np.maximum(y, 0) + 1, special.expit(np.log(size) - locations))
        return np.where(y < 0, 0.0, below)

    def points(self, locations: np.ndarray, scales: np.ndarray, each: int) -> np.ndarray:
        """Returns random draws, since a count's quantiles are slow to compute."""
        random, size = np.random.default_rng(0), np.asarray(scales[:, None], "float64") ** -2
        means = np.exp(np.minimum(locations[:, None], _MAX_LOG_COUNT))
        rates = random.gamma(size, means / size, (len(locations), each, locations.shape[-1]))
        return random.poisson(np.minimum(rates, 1e15)).astype("float64")

    def rough_scale(self, errors: np.ndarray) -> float:
        return 1.0


def _in_widest_float(x: Tensor) -> Tensor:
    """Casts to float64 where the backend has it, since a large count's terms nearly cancel."""
    return ops.cast(x, backend.widest_float)


def mixture_nlls(
    family: Normal, y: np.ndarray, locations: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Returns each target's `-log` density under an equal mixture, whose components come last."""
    densities = family.log_density(y[..., None], locations, scales)
    return np.log(locations.shape[-1]) - special.logsumexp(densities, axis=-1)
