"""What `predict_distribution` returns."""

from dataclasses import dataclass, field

import numpy as np
from keras import ops

from keras_lbd.models.inference.calibration import Calibration
from keras_lbd.models.inference.mixture import Mixture
from keras_lbd.models.inference.target_scale import TargetScale

_CHUNK_ROWS = 8192


@dataclass(frozen=True, kw_only=True)
class Familiarity:
    """What every answer says of its rows. All are None for a model that has no threshold.

    Attributes:
        novelty: From 0 to 1, rising with the distance from the training rows; `(rows,)`.
        unfamiliar: Whether the row is past the threshold, where `novelty` is a half.
        unfamiliar_because: For a table, text that names the columns; empty for a familiar row.
    """

    novelty: np.ndarray | None = None
    unfamiliar: np.ndarray | None = None
    unfamiliar_because: np.ndarray | None = None
    _blamed: np.ndarray | None = field(default=None, repr=False)  # (rows, columns)


@dataclass(frozen=True)
class ClassPrediction(Familiarity):
    """A classifier's answer.

    Attributes:
        mean: Class probabilities, averaged over the sampled networks; `(rows, classes)`.
        entropy: Of `mean`, in nats: the total uncertainty; `(rows,)`.
        mutual_information: The part of it that comes from the networks' disagreement.
    """

    mean: np.ndarray
    entropy: np.ndarray
    mutual_information: np.ndarray


@dataclass(frozen=True)
class RegressionPrediction(Familiarity):
    """A regressor's answer, in the target's units; `(rows,)`, or `(rows, targets)` for several.

    Attributes:
        mean: The predicted value.
        std: The total uncertainty: the sampled networks' spread and the noise.
        epistemic_std: The spread alone.
    """

    mean: np.ndarray
    std: np.ndarray
    epistemic_std: np.ndarray
    _means: np.ndarray = field(repr=False)  # standardised; (rows, ..., components)
    _stds: np.ndarray = field(repr=False)
    _target: TargetScale = field(repr=False)
    _calibration: Calibration = field(repr=False)

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `(lower, upper)` bounds that should hold the share `level` of the targets.

        They are conformal for a calibrated model, and otherwise the mixture's quantiles.
        """
        if not 0 < level < 1:
            raise ValueError(f"`level` must lie between 0 and 1, such as 0.9. Received: {level!r}")
        lower, upper = np.empty_like(self.mean), np.empty_like(self.mean)
        for start in range(0, len(lower), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            means, stds = (ops.moveaxis(x[rows], -1, 0) for x in (self._means, self._stds))
            bounds = Mixture(means, stds, self._target).interval(level, self._calibration)
            lower[rows], upper[rows] = map(ops.convert_to_numpy, bounds)
        return lower, upper


@dataclass(frozen=True)
class VaePrediction(Familiarity):
    """A VAE's answer.

    Attributes:
        mean: The reconstruction, averaged over samples; for a table, of its encoded features.
        anomaly_score: `-log p(x)` in nats, by importance sampling; `(rows,)`. For a run on a
            table, it also has half the sum of the squared standardised numbers.
        bound: The semi-implicit lower bound on `log p(x)`; `(rows,)`.
        latent, latent_std: The posterior's mean and spread; `(rows, latent units)`.
    """

    mean: np.ndarray
    anomaly_score: np.ndarray
    bound: np.ndarray
    latent: np.ndarray
    latent_std: np.ndarray
    _nll: np.ndarray | None = field(default=None, repr=False)  # `-log p(x)` alone


Prediction = ClassPrediction | RegressionPrediction | VaePrediction


def components_of(prediction: RegressionPrediction) -> tuple[np.ndarray, np.ndarray, TargetScale]:
    """The mixture's standardised means and noise, components last, and the target's scale."""
    return prediction._means, prediction._stds, prediction._target
