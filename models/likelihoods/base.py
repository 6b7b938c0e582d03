"""What all likelihoods share. They are always computed in float32."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.base import Shape
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.inference.calibration import Calibration, Scales
from keras_lbd.models.inference.results import ClassPrediction, Prediction
from keras_lbd.models.inference.sampling import Sampler

Tensors = dict[str, Tensor]

_MOST_DOUBT = 0.999  # so that float32 still tells which class was likeliest


class Likelihood(keras.layers.Layer):
    """The distribution of the target, given a network's raw outputs."""

    kind: str  # the name that users give
    squash: str | None = None  # the final activation that `mean` applies, so the network need not
    ignore_label: int | None = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})

    def build(self, output_shape: Shape) -> None:
        self.rank, self.width = len(output_shape), output_shape[-1] or 1

    def mean(self, outputs: Tensor) -> Tensor:
        """Probabilities, or the predicted value."""
        raise NotImplementedError

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        """`-log p(y | outputs)` in nats, with the shape of `outputs` less its last axis."""
        raise NotImplementedError

    def softened_nll(self, y: Tensor, outputs: Tensor, softness: Tensor) -> Tensor:
        """Gives `nll` for sampled `(samples, rows, ...)` outputs, made less sure by a factor."""
        return ops.stack([self.nll(y, each / softness) for each in ops.unstack(outputs)])

    def check_targets(self, y: np.ndarray) -> None:
        """Raises a ValueError for finite targets that this likelihood cannot have produced."""

    def summarise(
        self, samplers: Sequence[Sampler], scales: Scales, samples: Tensor, seed: Tensor
    ) -> Tensors:
        """Reduces the sampled networks of all members to tensors with one entry for each row."""
        raise NotImplementedError

    def humbled(self, summary: Tensors, excess: Tensor) -> Tensors:
        """Makes the summary less sure, the more a row's distance exceeds the threshold."""
        return summary

    def result(self, summary: dict[str, Any], calibration: Calibration) -> Prediction:
        """Turns the summary of all rows into what `predict_distribution` returns."""
        raise NotImplementedError

    def served(self, summary: Tensors, calibration: Calibration) -> Tensors:
        """Turns a summary into the outputs of an export."""
        return summary


class ClassLikelihood(Likelihood):
    """A likelihood whose outputs are logits."""

    def entropy(self, probabilities: Tensor) -> Tensor:
        """In nats; removes the last axis."""
        return -ops.sum(probabilities * ops.log(ops.maximum(probabilities, 1e-30)), axis=-1)

    def summarise(
        self, samplers: Sequence[Sampler], scales: Scales, samples: Tensor, seed: Tensor
    ) -> Tensors:
        def member_sums(member: int) -> tuple[Tensor, Tensor]:
            def one(index: Tensor) -> tuple[Tensor, Tensor]:
                logits = samplers[member].draw(seed, member * samples + index)
                probabilities = self.mean(logits / scales.temperature)
                return probabilities, self.entropy(probabilities)

            def add(index: Tensor, sums: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
                probabilities, entropy = one(index)
                return sums[0] + probabilities, sums[1] + entropy

            return ops.fori_loop(1, samples, add, one(0))

        count = ops.cast(samples, "float32") * len(samplers)
        sums = [member_sums(member) for member in range(len(samplers))]
        mean, mean_entropy = (sum(parts) / count for parts in zip(*sums, strict=True))
        entropy = self.entropy(mean)
        information = ops.relu(entropy - mean_entropy)
        return {"mean": mean, "entropy": entropy, "mutual_information": information}

    def humbled(self, summary: Tensors, excess: Tensor) -> Tensors:
        """Mixes in networks that are each sure of a random class, which keeps the likeliest."""
        mean, entropy = summary["mean"], summary["entropy"]
        doubt = ops.reshape(doubt_at(excess), (-1, *[1] * (len(entropy.shape) - 1)))
        mean += doubt[..., None] * (self.mean(ops.zeros((self.width,))) - mean)
        new_entropy = ops.where(doubt > 0, self.entropy(mean), entropy)
        information = summary["mutual_information"]
        information += new_entropy - entropy + doubt * (entropy - information)
        return {"mean": mean, "entropy": new_entropy, "mutual_information": ops.relu(information)}

    def result(self, summary: dict[str, Any], calibration: Calibration) -> ClassPrediction:
        return ClassPrediction(**summary)

    def served(self, summary: Tensors, calibration: Calibration) -> Tensors:
        if not calibration.set_thresholds:
            return summary
        sets = calibration.prediction_sets(summary["mean"], summary.get("unfamiliar"))
        return summary | {"prediction_set": sets}


def doubt_at(excess: Tensor) -> Tensor:
    """Rises from 0 to nearly 1, slowly at first, since many rows just past a threshold are fine."""
    return _MOST_DOUBT * ops.square(excess) / (1 + ops.square(excess))


def shaped_like(y: Tensor, outputs: Tensor) -> Tensor:
    """Targets in float32 with the outputs' shape; broadcasting here would be a silent mistake."""
    y = ops.cast(y, "float32")
    if len(y.shape) < len(outputs.shape):
        y = ops.expand_dims(y, -1)
    if len(y.shape) != len(outputs.shape) or y.shape[-1] not in (None, outputs.shape[-1]):
        raise ValueError(
            f"Targets must have the shape of the network's prediction, {tuple(outputs.shape)}. "
            f"Received: {tuple(y.shape)}"
        )
    return y
