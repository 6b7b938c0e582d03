"""The distance variance: uncertainty that grows away from the training rows.

Dropout's variance follows the size of the activations, so it can vanish where there was no data.
A Gaussian process's variance follows distance. As in SNGP (Liu et al., 2020), random Fourier
features (Rahimi and Recht, 2007) reduce that process to one small matrix.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor

MAX_ARRAY_FEATURES = 255  # an array with more is taken for an image, whose pixels say too little

# For the Gaussian process.
_MAX_FREQUENCIES, _ROWS_PER_FREQUENCY, _MIN_FREQUENCIES = 128, 4, 4
_MAX_ROWS, _MAX_OUTPUTS = 2000, 8
_LENGTH_SCALES = 2.0 ** np.arange(-3, 4)  # in standard deviations of the weighted inputs
_NOISE_RATIOS = 10 ** np.arange(-5, 1.1, 0.5)  # of the noise's variance to the prior's
_RELEVANCE_ROUNDS = 2
_MIN_PROBABILITY_STD = 0.2  # so that a rare class's probability does not count like a common one's
_USUAL_SHARE = 0.95  # of ordinary rows, to which it adds nothing
_LIMIT_FACTOR = 4.0  # on the largest variance of any ordinary row

# These were chosen on tables with a gap in one column, and on corrupted validation rows.
_PROCESS_GAIN = 4.0  # few random features, fitted without noise, give too small a variance
_OVERLAP = 0.7  # of the hidden features' excess, which the process accounts for already
_TAIL_POWER = 4
_MEDIAN_DISTANCE = math.exp(-1)
_CLASS_VARIANCE_AT_THRESHOLD, _CLASS_EXCESS_UNIT, _MAX_CLASS_VARIANCE = 0.3, 12.0, 1000.0

_MAX_PRIOR_WEIGHT = 0.999  # so that float32 still shows which class was likeliest
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # its multiples spread evenly between 0 and 1
_SMALL = 0.02  # below this, three terms of a series beat `log(1 + x) / x` in float32


class Distance(NamedTuple):
    """How far each row is from the training rows.

    Attributes:
        novelty: The detector's distance from hidden features and limits. 1 is its threshold.
        process_variance: The Gaussian process's variance beyond that of ordinary rows, in units of
            the predictions' own. It is None for a model of format 2, which has no distance variance
            and changes only its unfamiliar rows.
        hidden_excess: For a model with a process, the part of `excess` from the hidden features.
    """

    novelty: Tensor
    process_variance: Tensor | None
    hidden_excess: Tensor = 0.0

    @property
    def excess(self) -> Tensor:
        """How far each row is past the threshold."""
        return ops.relu(self.novelty - 1)

    def of_numbers(self) -> Tensor:
        """Returns the variance to add to a predicted number, in units of the target's."""
        variance = ops.square(self.excess - _OVERLAP * self.hidden_excess)
        if self.process_variance is not None:
            variance = variance + _PROCESS_GAIN * self.process_variance
        # This is the variance itself while that is small, and grows very slowly past 1.
        return ops.sqrt(prior_weight(variance) * ops.log(1 + variance))

    def component_factors(self, like: Tensor) -> Tensor:
        """Returns a factor on that variance for each component along the first axis of `like`.

        How much to doubt is itself uncertain, so the factors run from 0 to 5, with a mean of 1.
        That gives the mixture heavy tails, and keeps its peak where the network is right after all.
        """
        if self.process_variance is None:
            return 1.0
        steps = (ops.arange(ops.shape(like)[0], dtype="float32") + 1) * (_GOLDEN_RATIO - 1)
        factors = (steps - ops.floor(steps)) ** _TAIL_POWER
        return ops.reshape(factors / ops.mean(factors), (-1, *[1] * (len(like.shape) - 1)))

    def of_logits(self) -> Tensor:
        """Returns the variance of the factor on a classifier's logits, for `soften`."""
        unusual = ops.clip((self.novelty - _MEDIAN_DISTANCE) / (1 - _MEDIAN_DISTANCE), 0, 1)
        # A few broken limits leave most of a row's evidence intact, so the excess counts late.
        far = (self.excess / _CLASS_EXCESS_UNIT) ** 3
        variance = _CLASS_VARIANCE_AT_THRESHOLD * ops.square(unusual) + far + self.process_variance
        return ops.minimum(variance, _MAX_CLASS_VARIANCE)


def prior_weight(variance: Tensor) -> Tensor:
    """Returns a weight that rises from 0 to nearly 1 with the variance."""
    return _MAX_PRIOR_WEIGHT * variance / (1 + variance)


def soften(probabilities: Tensor, variance: Tensor) -> Tensor:
    """Returns the class probabilities when the logits have a random factor with that variance.

    The factor is gamma-distributed with mean 1. A class whose logit is `gap` below the largest then
    has the weight `E[exp(-factor * gap)] = (1 + variance * gap) ** (-1 / variance)`. The classes
    keep their order, and the largest gaps shrink most, which a temperature would not do.
    """
    logits = ops.log(ops.maximum(probabilities, 1e-30))
    gaps = ops.max(logits, axis=-1, keepdims=True) - logits
    x = variance * gaps
    shrinkage = ops.where(
        x < _SMALL, 1 - x / 2 + x * x / 3, ops.log(1 + x) / ops.maximum(x, _SMALL)
    )
    return ops.where(variance > 0, ops.softmax(-gaps * shrinkage), probabilities)


@dataclass(frozen=True)
class GaussianProcess:
    """The posterior variance of a Gaussian process on a network's inputs, with an RBF kernel.

    Attributes:
        centre: The inputs' mean; `(features,)`.
        frequencies: `(features, frequencies)`. A feature that does not count has zeros.
        root: A square root of the posterior covariance of the random features' weights.
        usual: The variance that nearly all ordinary rows stay under.
        limit: The variance past which a row is unfamiliar.
    """

    centre: np.ndarray
    frequencies: np.ndarray
    root: np.ndarray
    usual: np.ndarray
    limit: np.ndarray

    @classmethod
    def fit(
        cls, x: np.ndarray, predictions: np.ndarray, held_out: np.ndarray, counts: np.ndarray
    ) -> Self | None:
        """Fits it to a network's predictions, or returns None if they or the inputs are constant.

        Args:
            x: The training rows' inputs; `(rows, features)`.
            predictions: The network's for those rows. They show how fast its function varies, and
                along which features. `(rows, outputs)`.
            held_out: The inputs of other rows, which show what variance is ordinary.
            counts: For each feature, whether it counts.
        """
        rows = slice(None, None, math.ceil(len(x) / _MAX_ROWS))
        centre = x[rows].mean(axis=0, dtype="float64").astype("float32")
        x, y = x[rows].astype("float64") - centre, _standardised_outputs(predictions[rows])
        # A rare flag has a small standard deviation, which would make its rows seem far.
        is_flag = ((x == x.min(axis=0)) | (x == x.max(axis=0))).all(axis=0)
        scales = np.where(is_flag, np.ptp(x, axis=0), x.std(axis=0))
        used = counts & (np.ptp(x, axis=0) > 0)
        if y is None or not used.any():
            return None
        count = np.clip(len(x) // _ROWS_PER_FREQUENCY, _MIN_FREQUENCIES, _MAX_FREQUENCIES)
        directions = np.random.default_rng(0).normal(size=(used.sum(), count))
        best = _likeliest(x[:, used], y, directions / scales[used, None])
        for _ in range(_RELEVANCE_ROUNDS):
            best = _likeliest(x[:, used], y, directions * best.relevance()[:, None])

        frequencies = np.zeros((len(centre), count), "float32")
        frequencies[used] = best.frequencies
        process = cls(centre, frequencies, best.root.astype("float32"), *np.zeros((2,)))
        each = best.leave_one_out_variances(), ops.convert_to_numpy(process.variance(held_out))
        usual, largest = np.max([np.quantile(x, [_USUAL_SHARE, 1]) for x in each], axis=0)
        return replace(process, usual=np.array(usual), limit=np.array(_LIMIT_FACTOR * largest))

    def variance(self, x: Tensor) -> Tensor:
        """Returns each row's posterior variance, in units of the predictions' variance."""
        angles = ops.matmul(ops.subtract(ops.cast(x, "float32"), self.centre), self.frequencies)
        features = ops.concatenate([ops.cos(angles), ops.sin(angles)], axis=1)
        variance = ops.sum(ops.square(ops.matmul(features, self.root)), axis=1)
        return ops.where(variance < 1e30, variance, float(self.limit))  # replaces NaN

    def apply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's variance beyond the usual, and a distance that is 1 at the limit.

        The distance is 0 for ordinary rows, so that it leaves their novelty alone.
        """
        variance = self.variance(x)
        distance = ops.relu(2 * ops.sqrt(variance / float(self.limit)) - 1)
        return ops.relu(variance - float(self.usual)), distance

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns its arrays, by the names that a stored detector has them under."""
        return {f"process_{name}": array for name, array in vars(self).items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self | None:
        """Restores it from the output of `to_arrays`, or returns None if that is not among them."""
        if "process_root" not in arrays:
            return None
        return cls(*(arrays[f"process_{each.name}"] for each in fields(cls)))


class _Posterior:
    """Bayesian linear regression on random features, at the likeliest prior and noise variances.

    Attributes:
        cost: Minus twice the log marginal likelihood for each output, up to a constant.
        root: As in `GaussianProcess`.
    """

    def __init__(self, x: np.ndarray, y: np.ndarray, frequencies: np.ndarray) -> None:
        self.frequencies, norm = frequencies, math.sqrt(frequencies.shape[1])
        angles = x @ frequencies
        self._features = np.hstack([np.cos(angles), np.sin(angles)]) / norm
        values, vectors = np.linalg.eigh(self._features.T @ self._features)
        projected = vectors.T @ (self._features.T @ y)
        precisions = np.maximum(values, 0) + _NOISE_RATIOS[:, None]
        explained = (np.square(projected).sum(axis=1) / precisions).sum(axis=1)
        noises = np.maximum(np.square(y).sum() - explained, 1e-12) / y.size
        costs = len(y) * np.log(noises) + np.log(precisions / _NOISE_RATIOS[:, None]).sum(axis=1)
        best = costs.argmin()
        self.cost, self._noise = costs[best], noises[best]
        self._weights = vectors @ (projected / precisions[best, :, None])
        self._covariance_root = vectors * np.sqrt(self._noise / precisions[best])
        self.root = self._covariance_root / norm

    def relevance(self) -> np.ndarray:
        """Returns the root mean square slope of the posterior mean along each input.

        Weighting the inputs by it learns the kernel's metric (Radhakrishnan et al., 2024).
        """
        cos, sin = np.split(self._features, 2, axis=1)
        by_angle = (
            cos * b - sin * a for a, b in zip(*np.split(self._weights.T, 2, 1), strict=True)
        )
        second_moments = sum(slopes.T @ slopes for slopes in by_angle)
        squares = ((self.frequencies @ second_moments) * self.frequencies).sum(axis=1)
        return np.sqrt(np.maximum(squares, 1e-300))

    def leave_one_out_variances(self) -> np.ndarray:
        """Returns the variance that each training row would have, had it been left out."""
        variances = np.square(self._features @ self._covariance_root).sum(axis=1)
        return variances / np.maximum(1 - variances / self._noise, 1e-6)


def _likeliest(x: np.ndarray, y: np.ndarray, frequencies: np.ndarray) -> _Posterior:
    """Returns the posterior whose length scale has the highest marginal likelihood."""
    unit = frequencies / math.sqrt((x.var(axis=0) @ np.square(frequencies)).mean())
    return min((_Posterior(x, y, unit / scale) for scale in _LENGTH_SCALES), key=lambda x: x.cost)


def _standardised_outputs(predictions: np.ndarray) -> np.ndarray | None:
    """Returns the main components of the predictions, with a mean variance of 1."""
    y = predictions.astype("float64")
    if not (np.isfinite(y).all() and np.ptp(y, axis=0).any()):
        return None
    are_probabilities = (y.min(axis=0) >= 0) & (y.max(axis=0) <= 1)
    floor = np.where(are_probabilities, _MIN_PROBABILITY_STD, 1e-30)
    y = (y - y.mean(axis=0)) / np.maximum(y.std(axis=0), floor)
    left, sizes, _ = np.linalg.svd(y, full_matrices=False)
    y = (left * sizes)[:, sizes > 1e-4 * sizes[0]][:, :_MAX_OUTPUTS]
    return y / math.sqrt(np.square(y).mean())
