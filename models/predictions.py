"""The classes that `predict_distribution` returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.likelihoods.distributions import Normal
from keras_lbd.models.likelihoods.target_scale import TargetScale
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.risk import Bounds, RiskControl

_CHUNK_ROWS = 8192


@dataclass(frozen=True, kw_only=True)
class Familiarity:
    """The out-of-distribution scores of a prediction. All are None for an uncalibrated model.

    Attributes:
        novelty: A score from 0 to 1 that rises with the distance from the training rows; `(rows,)`.
        unfamiliar: Whether the row is past the threshold, where `novelty` is 0.5; `(rows,)`.
        unfamiliar_because: For a table, text that names the columns; empty for a familiar row.
    """

    novelty: np.ndarray | None = None
    unfamiliar: np.ndarray | None = None
    unfamiliar_because: np.ndarray | None = None
    blamed: np.ndarray | None = field(default=None, repr=False)  # (rows, columns)


@dataclass(frozen=True)
class ClassPrediction(Familiarity):
    """The predictive distribution of a classifier, segmenter or recommender.

    A segmenter's or a sequence model's arrays have its positions as further axes after the rows.

    Attributes:
        mean: The class probabilities, averaged over the sampled networks; `(rows, classes)`.
        entropy: The entropy of `mean` in nats, which is the total uncertainty; `(rows,)`.
        mutual_information: The part of it that is the sampled networks' disagreement; `(rows,)`.
        distance_entropy: For a calibrated model, the part that the distance from the training rows
            adds; `(rows,)`. These two parts are epistemic, and the rest is aleatoric.
        new_group: For a model that learned an id, whether the row's is new to it; `(rows,)`.

    Example:
        >>> import numpy as np
        >>> from keras_lbd.models import mlp_classifier
        >>> model = mlp_classifier(4, num_classes=3, hidden=(8,))
        >>> result = model.predict_distribution(np.ones((5, 4)))
        >>> result.mean.shape, result.entropy.shape, result.mutual_information.shape
        ((5, 3), (5,), (5,))
    """

    mean: np.ndarray
    entropy: np.ndarray
    mutual_information: np.ndarray
    distance_entropy: np.ndarray | None = field(default=None, kw_only=True)
    network_mean: np.ndarray | None = field(default=None, repr=False, kw_only=True)  # for the sets
    calibration: Calibration = field(default_factory=Calibration, repr=False, kw_only=True)
    has_labels: bool = field(default=False, repr=False, kw_only=True)  # each yes or no
    new_group: np.ndarray | None = field(default=None, repr=False, kw_only=True)

    def sets(self, level: float | None = None) -> np.ndarray:
        """Returns whether each class is in each row's conformal prediction set.

        Args:
            level: The share of the true classes that the sets should hold. By default it is the
                level that the model was calibrated for.

        Returns:
            Booleans in the shape of `mean`. A yes-or-no output gets a last axis for no and yes.

        Example:
            >>> import numpy as np
            >>> from keras_lbd.models import mlp_classifier
            >>> x = np.random.default_rng(0).normal(size=(100, 3))
            >>> model = mlp_classifier(3, num_classes=3, hidden=(8,))
            >>> model.calibrate(x, x.argmax(axis=1))
            >>> sets = model.predict_distribution(x[:5]).sets(0.8)
            >>> sets.shape, sets.dtype.name
            ((5, 3), 'bool')
        """
        if not self.calibration.set_thresholds:
            raise ValueError("Only a calibrated model has sets. Call `model.calibrate(x, y)`.")
        if level is not None:
            check_level("level", level)
        mean = for_sets(self.mean, self.network_mean, self.unfamiliar, self.has_labels)
        sets = ops.convert_to_numpy(self.calibration.sets.apply(mean, self.unfamiliar, level))
        if self.new_group is not None and (other := self.calibration.new_groups):
            of_new = ops.convert_to_numpy(other.sets.apply(mean, self.unfamiliar, level))
            sets[self.new_group] = of_new[self.new_group]
        return sets

    def accept(self, max_error: float | None = None, confidence: float | None = None) -> np.ndarray:
        """Returns whether to accept each row's likeliest class, so that few of those are wrong.

        An unfamiliar row is never accepted, and none is if the held-out rows cannot show the bound.

        Args:
            max_error: The highest share of accepted rows that may be wrong; by default, the run's.
            confidence: The probability that the bound is true; by default the run's, or else 0.9.

        Returns:
            Booleans of the shape `(rows,)`.

        Example:
            >>> import numpy as np
            >>> from keras_lbd.models import mlp_classifier
            >>> x = np.random.default_rng(0).normal(size=(100, 3))
            >>> model = mlp_classifier(3, num_classes=3, hidden=(8,))
            >>> model.calibrate(x, x.argmax(axis=1))
            >>> model.predict_distribution(x[:2]).accept(0.01).tolist()  # it is not trained
            [False, False]
        """
        return accepted(self, _changed(self, max_error=max_error, confidence=confidence))

    def decision(
        self, min_recall: Mapping[int, float] | None = None, confidence: float | None = None
    ) -> np.ndarray:
        """Returns each row's class under the model's costs and recall, or else its likeliest.

        Args:
            min_recall: One class's index, and the share of it to catch; by default, the run's.
            confidence: As in `accept`.

        Returns:
            Class indices of the shape `(rows,)`.

        Example:
            >>> import numpy as np
            >>> from keras_lbd.models import mlp_classifier
            >>> x = np.random.default_rng(0).normal(size=(300, 2))
            >>> model = mlp_classifier(2, num_classes=2, hidden=(8,))
            >>> model.calibrate(x, x.argmax(axis=1))
            >>> decisions = model.predict_distribution(x).decision({1: 0.9})
            >>> bool(decisions[x.argmax(axis=1) == 1].mean() > 0.9)
            True
        """
        bounds = _changed(self, confidence=confidence)
        if min_recall is not None:
            classes = range(max(self.mean.shape[-1], 2))
            if len(min_recall) != 1 or (index := next(iter(min_recall))) not in classes:
                raise ValueError(
                    "`min_recall` must have one class's index and its share, such as {1: 0.95}. "
                    f"Received: {min_recall!r}"
                )
            bounds = _changed(self, min_recall=min_recall[index], confidence=confidence)
            bounds = replace(bounds, recall_class=int(index))
        return _by_rule(self, bounds, RiskControl.preferences).argmax(axis=-1)


@dataclass(frozen=True)
class RegressionPrediction(Familiarity):
    """The predictive distribution of a regressor, in the target's units.

    Each array has the shape `(rows,)`, or `(rows, targets)` for several targets.

    Attributes:
        mean: The predicted value.
        std: The total uncertainty: `epistemic_std` and the aleatoric noise, added as variances.
        epistemic_std: The sampled networks' spread and `distance_std`, added as variances.
        distance_std: For a calibrated model, what the distance from the training rows adds.
        new_group: For a model that learned an id, whether the row's is new to it; `(rows,)`.

    Example:
        >>> import numpy as np
        >>> from keras_lbd.models import mlp_regressor
        >>> result = mlp_regressor(4, hidden=(8,)).predict_distribution(np.ones((5, 4)))
        >>> result.mean.shape, bool((result.epistemic_std < result.std).all())
        ((5,), True)
    """

    mean: np.ndarray
    std: np.ndarray
    epistemic_std: np.ndarray
    locations: np.ndarray = field(repr=False)  # standardised; (rows, ..., components)
    scales: np.ndarray = field(repr=False)
    target: TargetScale = field(repr=False)
    calibration: Calibration = field(repr=False)
    family: Normal = field(default_factory=Normal, repr=False)
    distance_std: np.ndarray | None = field(default=None, kw_only=True)
    new_group: np.ndarray | None = field(default=None, repr=False, kw_only=True)

    def interval(self, level: float | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `(lower, upper)` bounds that should hold the share `level` of the targets.

        They are conformal for a calibrated model, and otherwise the mixture's quantiles.

        Args:
            level: A probability between 0 and 1. By default it is the level that the model was
                calibrated for, or else 0.9.

        Returns:
            Two arrays in the shape of `mean`.

        Example:
            >>> import numpy as np
            >>> from keras_lbd.models import mlp_regressor
            >>> result = mlp_regressor(4, hidden=(8,)).predict_distribution(np.ones((5, 4)))
            >>> lower, upper = result.interval(0.9)
            >>> lower.shape, bool((lower < upper).all())
            ((5,), True)
        """
        level = self.calibration.level if level is None else level
        check_level("level", level)
        lower, upper = self._bounds(lambda each, calibration: each.interval(level, calibration))
        return lower, upper

    def quantile(self, probability: float) -> np.ndarray:
        """Returns the value that the target should stay below with that probability.

        Args:
            probability: A probability between 0 and 1, such as 0.5 for the median.

        Returns:
            An array in the shape of `mean`.

        Example:
            >>> import numpy as np
            >>> from keras_lbd.models import mlp_regressor
            >>> result = mlp_regressor(4, hidden=(8,)).predict_distribution(np.ones((5, 4)))
            >>> bool((result.quantile(0.5) < result.quantile(0.95)).all())
            True
        """
        check_level("probability", probability)
        return self._bounds(lambda each, calibration: [each.quantile(probability, calibration)])[0]

    def accept(
        self,
        max_error: float | None = None,
        tolerance: float | None = None,
        confidence: float | None = None,
        *,
        relative: bool = False,
    ) -> np.ndarray:
        """Returns whether to accept each row's `mean`, so that few of those are far off.

        An unfamiliar row is never accepted, and none is if the held-out rows cannot show the bound.

        Args:
            max_error: The highest share of accepted rows that may be wrong; by default, the run's.
            tolerance: How far off a right answer may be; by default, the run's.
            confidence: The probability that the bound is true; by default the run's, or else 0.9.
            relative: Whether `tolerance` is a share of the true value, and not in its units.

        Returns:
            Booleans of the shape `(rows,)`.

        Example:
            >>> import numpy as np
            >>> from keras_lbd.models import mlp_regressor
            >>> x = np.random.default_rng(0).normal(size=(100, 3))
            >>> model = mlp_regressor(3, hidden=(8,))
            >>> model.calibrate(x, x[:, 0])
            >>> bool(model.predict_distribution(x).accept(0.1, tolerance=50).mean() > 0.8)
            True
        """
        bounds = _changed(self, max_error=max_error, confidence=confidence)
        if tolerance is not None:
            bounds = replace(bounds, tolerance=tolerance, is_relative=relative)
        if not (bounds.tolerance or 0) > 0:
            raise ValueError(
                f"`tolerance` is how far off is wrong, and must be above 0. Received: {tolerance!r}"
            )
        return accepted(self, bounds)

    def _bounds(self, bounds_of: Callable[["Mixture", Calibration], Any]) -> np.ndarray:
        """Returns `(bounds, rows, ...)`, with each row under the calibration for its group."""
        bounds = self._in_chunks(lambda each: bounds_of(each, self.calibration))
        if self.new_group is not None and (other := self.calibration.new_groups):
            of_new = self._in_chunks(lambda each: bounds_of(each, other))
            bounds[:, self.new_group] = of_new[:, self.new_group]
        return bounds

    def _in_chunks(self, bounds_of: Callable[["Mixture"], Any]) -> np.ndarray:
        chunks = []
        for start in range(0, max(len(self.mean), 1), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            locations, scales = (
                ops.moveaxis(x[rows], -1, 0) for x in (self.locations, self.scales)
            )
            bounds = bounds_of(Mixture(locations, scales, self.target, self.family))
            chunks.append(list(map(ops.convert_to_numpy, bounds)))
        return np.concatenate(chunks, axis=1)


@dataclass(frozen=True)
class VaePrediction(Familiarity):
    """A VAE's reconstructions, anomaly scores and latent codes.

    Attributes:
        mean: The reconstruction, averaged over samples; for a table, of its encoded features.
        anomaly_score: `-log p(x)` in nats, by importance sampling; `(rows,)`. For a run on a
            table, it also has half the sum of the squared standardised numbers.
        bound: The semi-implicit lower bound on `log p(x)`; `(rows,)`.
        latent, latent_std: The posterior's mean and spread; `(rows, latent units)`.

    Example:
        >>> import numpy as np
        >>> from keras_lbd.models import vae
        >>> model = vae(6, latent=2, hidden=(8,))
        >>> result = model.predict_distribution(np.ones((5, 6)), samples=4)
        >>> result.mean.shape, result.anomaly_score.shape, result.latent.shape
        ((5, 6), (5,), (5, 2))
    """

    mean: np.ndarray
    anomaly_score: np.ndarray
    bound: np.ndarray
    latent: np.ndarray
    latent_std: np.ndarray
    nll: np.ndarray | None = field(default=None, repr=False)  # `-log p(x)` alone


Prediction = ClassPrediction | RegressionPrediction | VaePrediction
Predictions = Prediction | dict[str, Prediction] | list[Prediction]  # for several outputs


@dataclass(frozen=True)
class Mixture:
    """A regressor's predictive distribution: an equal mixture over the sampled networks.

    `locations` and `scales` are standardised, with the components along the first axis.
    """

    locations: Tensor
    scales: Tensor
    target: TargetScale
    family: Normal = field(default_factory=Normal)

    def moments(self) -> dict[str, Tensor]:
        """Returns `mean`, `std` and `epistemic_std`, in the target's units."""
        means, variances = self.target.moments(*self.family.moments(self.locations, self.scales))
        spread = ops.var(means, axis=0)
        return {
            "mean": self.target.absolute(ops.mean(means, axis=0)),
            "std": ops.sqrt(spread + ops.mean(variances, axis=0)),
            "epistemic_std": ops.sqrt(spread),
        }

    def standardised_moments(self) -> tuple[Tensor, Tensor]:
        """Returns the mean and standard deviation on the scale that the network models."""
        moments = replace(self, target=TargetScale()).moments()
        return moments["mean"], moments["std"]

    def interval(self, level: Tensor, calibration: Calibration) -> tuple[Tensor, Tensor]:
        """Returns the conformal interval if one was fitted, or else the central interval."""
        if not calibration.half_widths:
            return self._mixture_quantile((1 - level) / 2), self._mixture_quantile((1 + level) / 2)
        return calibration.intervals.apply(self._value_at, level)

    def quantile(self, probability: float, calibration: Calibration) -> Tensor:
        """Returns the conformal quantile if one was fitted, or else the mixture's own."""
        if not calibration.half_widths:
            return self._mixture_quantile(probability)
        return self._value_at(calibration.intervals.signed_score(probability))

    def _value_at(self, score: Tensor) -> Tensor:
        standardised = self.family.mixture_value_at(score, self.locations, self.scales)
        return self._in_target_units(standardised)

    def _mixture_quantile(self, probability: float) -> Tensor:
        return self._in_target_units(self.family.quantile(probability, self.locations, self.scales))

    def _in_target_units(self, standardised: Tensor) -> Tensor:
        return self.target.absolute(self.target.restore(standardised))


def as_fields(summary: dict[str, Any]) -> dict[str, Any]:
    """Returns a summary's arrays by field name, without the `_` that hides some from exports."""
    return {name.removeprefix("_"): values for name, values in summary.items()}


def check_level(name: str, level: float) -> None:
    """Raises a ValueError unless `level` lies strictly between 0 and 1."""
    if not 0 < level < 1:
        raise ValueError(f"`{name}` must lie between 0 and 1, such as 0.9. Received: {level!r}")


def accepted(prediction: ClassPrediction | RegressionPrediction, bounds: Bounds) -> np.ndarray:
    """Returns whether each row is accepted under the bounds."""
    if bounds.max_error is None:
        raise ValueError("This model was trained with no `max_error`. Give one, such as 0.02.")
    return _by_rule(prediction, bounds, RiskControl.accept)


def _changed(prediction: Any, **shares: float | None) -> Bounds:
    """Returns the prediction's bounds, with those of the shares that are given."""
    given: Any = {name: share for name, share in shares.items() if share is not None}
    for name, share in given.items():
        check_level(name, share)
    return replace(prediction.calibration.bounds, **given)


def _by_rule(prediction: Any, bounds: Bounds, rule: Callable[..., Any]) -> np.ndarray:
    """Applies a method of `RiskControl`, with each row under the calibration for its group."""
    if bounds.is_set:
        prediction.calibration.check_risk_counts()
    calibration = prediction.calibration.with_bounds([bounds])
    values = rule(calibration.risk, vars(prediction))
    if prediction.new_group is None or not calibration.new_groups:
        return values
    of_new = rule(calibration.new_groups.risk, vars(prediction))
    return np.where(prediction.new_group, of_new.T, values.T).T


def binary_probabilities(yes: Any) -> Any:
    """Returns the probabilities of no and yes along a last axis, given those of yes.

    `(..., labels)` becomes `(..., labels, 2)`, and `(..., 1)` becomes `(..., 2)`.
    """
    both = ops.stack([1 - yes, yes], axis=-1)
    return both[..., 0, :] if yes.shape[-1] == 1 else both


def for_sets(mean: Any, network_mean: Any, unfamiliar: Any, has_labels: bool) -> Tensor:
    """Returns the probabilities from which to make prediction sets.

    The conformal scores were fitted without the distance variance. So a familiar row's set comes
    from `network_mean`, which lacks it too, and the sets' guarantee holds exactly.
    """
    if network_mean is not None:
        by_row = (-1, *[1] * (len(mean.shape) - 1))
        is_far = ops.reshape(False if unfamiliar is None else unfamiliar, by_row)
        mean = ops.where(is_far, mean, network_mean)
    return binary_probabilities(mean) if has_labels else mean


def components_of(prediction: RegressionPrediction) -> Mixture:
    """Returns the mixture as arrays, with its components along the last axis."""
    components = prediction.locations, prediction.scales
    return Mixture(*components, prediction.target, prediction.family)


def selected(prediction: Any, choose: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Returns a prediction of the chosen rows or positions, without their novelty scores."""
    dropped = dict.fromkeys(vars(Familiarity()))
    arrays = (name for name, x in vars(prediction).items() if isinstance(x, np.ndarray))
    chosen = {name: choose(getattr(prediction, name)) for name in arrays if name not in dropped}
    return replace(prediction, **chosen | dropped)
