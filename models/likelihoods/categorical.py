"""Likelihoods of classes: one out of several, or the items that a user picks."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.backend import backend
from keras_lbd.models.engine.sampling import Sampler, Samplers
from keras_lbd.models.likelihoods.base import BaseLikelihood, Tensors
from keras_lbd.models.posthoc.calibration import Calibration, Scales, argmax
from keras_lbd.models.posthoc.distance import Distance, prior_weight, soften
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.models.posthoc.temperature import TemperatureScaling
from keras_lbd.models.predictions import ClassPrediction, as_fields, for_sets


class ClassLikelihood(BaseLikelihood):
    """A likelihood whose outputs are logits."""

    has_labels = False  # whether each output is a yes-or-no label of its own

    def entropy(self, probabilities: Tensor) -> Tensor:
        """Returns the entropy over the last axis, in nats."""
        return -ops.sum(probabilities * ops.log(ops.maximum(probabilities, 1e-30)), axis=-1)

    def summarise(
        self, samplers: Samplers, scales: Scales, samples: Tensor, seed: Tensor
    ) -> Tensors:
        scaling = TemperatureScaling(scales.temperature)

        def of_logits(logits: Tensor) -> tuple[Tensor, Tensor]:
            probabilities = self.mean(scaling.apply(logits))
            return probabilities, self.entropy(probabilities)

        def member_sums(sampler: Sampler) -> tuple[Tensor, Tensor]:
            first = sampler.member * samples
            return backend.sum_map(lambda i: of_logits(sampler.draw(seed, first + i)), samples)

        if samplers.drawn:
            sums = [tuple(ops.sum(x, axis=0) for x in of_logits(each)) for each in samplers.drawn]
        else:
            sums = samplers.map(member_sums)
        count = ops.cast(samples, "float32") * len(sums)
        mean, mean_entropy = (sum(parts) / count for parts in zip(*sums, strict=True))
        entropy = self.entropy(mean)
        information = ops.relu(entropy - mean_entropy)
        return {"mean": mean, "entropy": entropy, "mutual_information": information}

    def sample_predictions(
        self, samplers: Samplers, scales: Scales, samples: Tensor, seed: Tensor
    ) -> Any:
        drawn = list(samplers.stacks(samples, seed))
        logits = TemperatureScaling(scales.temperature).apply(ops.concatenate(drawn))
        return ops.moveaxis(self.mean(logits), 0, 1)

    def add_distance_variance(
        self, summary: Tensors, distance: Distance, scales: Scales
    ) -> Tensors:
        """Softens the probabilities. The classes' order and the mutual information stay."""
        if distance.process_variance is None:
            return self._as_in_format_2(summary, distance.excess)
        mean, entropy = summary["mean"], summary["entropy"]
        variance = ops.reshape(distance.of_logits(), (-1, *[1] * (len(mean.shape) - 1)))
        softened = self.soften(mean, variance)
        gained = ops.relu(self.entropy(softened) - self.entropy(mean))
        return summary | {
            "mean": softened,
            "entropy": entropy + gained,
            "distance_entropy": gained,
            "_network_mean": mean,
        }

    def soften(self, probabilities: Tensor, variance: Tensor) -> Tensor:
        """Returns the probabilities when the logits have a random factor with that variance."""
        return soften(probabilities, variance)

    def _as_in_format_2(self, summary: Tensors, excess: Tensor) -> Tensors:
        """Mixes the uniform distribution into unfamiliar rows, as that format's models do."""
        mean, entropy = summary["mean"], summary["entropy"]
        weight = ops.reshape(
            prior_weight(ops.square(excess)), (-1, *[1] * (len(entropy.shape) - 1))
        )
        mean = mean + weight[..., None] * (self.mean(ops.zeros((self.width,))) - mean)
        new_entropy = ops.where(weight > 0, self.entropy(mean), entropy)
        information = summary["mutual_information"]
        information = information + new_entropy - entropy + weight * (entropy - information)
        return {"mean": mean, "entropy": new_entropy, "mutual_information": ops.relu(information)}

    def result(self, summary: dict[str, Any], calibration: Calibration) -> ClassPrediction:
        return ClassPrediction(
            **as_fields(summary), calibration=calibration, has_labels=self.has_labels
        )

    def export_outputs(self, summary: Tensors, calibration: Calibration, level: Tensor) -> Tensors:
        mean, outputs = summary["mean"], dict(summary)
        if calibration.set_thresholds:
            unfamiliar = summary.get("unfamiliar")
            scored = for_sets(mean, summary.get("_network_mean"), unfamiliar, self.has_labels)
            outputs["prediction_set"] = calibration.sets.apply(scored, unfamiliar, level)
        fields = as_fields(summary)
        if calibration.risk_counts:  # from which a served model applies other bounds
            outputs["network_mean"] = ops.copy(fields.get("network_mean", mean))
        if calibration.decides:
            outputs["decision"] = argmax(calibration.risk.preferences(fields, ops))
        if calibration.bounds.max_error is not None:
            outputs["accept"] = calibration.risk.accept(fields, ops)
        return outputs


@keras.saving.register_keras_serializable("keras_lbd")
class Categorical(ClassLikelihood):
    """A softmax over the last axis, for class indices or one-hot targets.

    A single output is one sigmoid unit: the log-odds of the second of two classes.
    Positions whose class index is `ignore_label` cost nothing.
    """

    kind = "categorical"

    def __init__(self, ignore_label: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_label = ignore_label

    @property
    def final_activation(self) -> str:  # type: ignore[override]
        """A sigmoid for a single output, and otherwise a softmax."""
        return "sigmoid" if self.width == 1 else "softmax"

    @property
    def is_single_target(self) -> bool:
        return self.rank == 2

    def predicted_width(self) -> int:
        return max(self.width, 2)

    def mean(self, outputs: Tensor) -> Tensor:
        return ops.softmax(self.logits(outputs))

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        logits = self.logits(outputs)
        y, labelled = self.labelled(y, logits)
        if len(y.shape) < len(logits.shape):
            # An index out of range would otherwise be a row of zeros, and cost nothing.
            valid = ops.logical_and(y >= 0, y < logits.shape[-1])
            y = ops.one_hot(ops.cast(y, "int32"), logits.shape[-1], dtype="float32")
            y = ops.where(ops.expand_dims(valid, -1), y, math.nan)
        return -ops.sum(ops.cast(y, "float32") * ops.log_softmax(logits), axis=-1) * labelled

    def labelled(self, y: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the targets with 0 in place of `ignore_label`, and a mask of the labelled."""
        if len(y.shape) == len(outputs.shape) and y.shape[-1] == 1:
            y = ops.squeeze(y, -1)
        y = ops.cast(y, "float32")
        if self.ignore_label is None or len(y.shape) == len(outputs.shape):
            return y, ops.ones_like(outputs[..., 0], "float32")
        labelled = ops.cast(ops.not_equal(y, self.ignore_label), "float32")
        return y * labelled, labelled

    def check_targets(self, y: np.ndarray) -> None:
        classes = max(self.width, 2)
        one_hot = y.ndim > 1 and y.shape[-1] == classes and np.allclose(y.sum(-1), 1, atol=1e-3)
        wrong = y[(y < 0) | (y >= classes) | (y % 1 != 0)]
        wrong = wrong[wrong != self.ignore_label]
        if not one_hot and wrong.size:
            raise ValueError(
                f"The network has {classes} classes, so targets must be one-hot or whole numbers "
                f"from 0 to {classes - 1}. Received: {wrong[0]}"
            )

    def held_out(self, y: np.ndarray, outputs: np.ndarray) -> HeldOut:
        logits = ops.convert_to_numpy(self.logits(outputs))
        return HeldOut.of(self.class_indices(y, logits.ndim - 1), logits)

    def drift_outputs(
        self, points: np.ndarray, class_names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        if (
            not self.is_single_target
        ):  # the points are averages over an image's or sequence's places
            return {f"share_{name}": x for name, x in zip(class_names, points.T, strict=True)}
        likeliest = np.array(class_names, str)[points.argmax(axis=1)]
        return {"prediction": likeliest, "raw confidence": points.max(axis=1)}

    def class_indices(self, y: np.ndarray, rank: int) -> np.ndarray:
        """Returns the targets as class indices. `rank` is that of the prediction."""
        if y.ndim == rank:
            y = y[..., 0] if y.shape[-1] == 1 else y.argmax(axis=-1)
        return y.astype(int)

    def logits(self, outputs: Tensor) -> Tensor:
        """Returns one logit for each class, even for a single sigmoid unit."""
        if self.width > 1:
            return outputs
        return ops.concatenate([ops.zeros_like(outputs), outputs], axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"ignore_label": self.ignore_label}


@keras.saving.register_keras_serializable("keras_lbd")
class Multinomial(ClassLikelihood):
    """Each of a user's items is one draw from a softmax over all items."""

    kind = "multinomial"

    def mean(self, outputs: Tensor) -> Tensor:
        return ops.softmax(outputs)

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        return ops.sum(y, -1) * ops.logsumexp(outputs, -1) - ops.sum(y * outputs, -1)

    def check_targets(self, y: np.ndarray) -> None:
        if y.size and y.min() < 0:
            raise ValueError(f"Interactions must be 0, 1 or counts. Received: {y.min()}")
