"""The base class of all likelihoods, which always compute in float32."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.base import Shape
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.engine.sampling import Samplers
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.distance import Distance
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.models.predictions import Prediction

Tensors = dict[str, Tensor]


class BaseLikelihood(keras.layers.Layer):
    """The distribution of the target, given a network's raw outputs."""

    kind: str  # the name that users give
    final_activation: str | None = None  # which `mean` applies, so the network need not
    ignore_label: int | None = None
    keeps_samples = False  # whether `summarise` holds all samples of a batch at once

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})

    def build(self, output_shape: Shape) -> None:
        self.rank, self.width = len(output_shape), output_shape[-1] or 1

    def attach(self, output_shape: Shape) -> None:
        """Prepares it for a network's output shape, and builds it unless it is built already."""
        self.rank, self.width = len(output_shape), output_shape[-1] or 1
        if not self.built:
            self.build(output_shape)

    def parts(self) -> Sequence["BaseLikelihood"]:
        """Returns the likelihood of each of the network's outputs."""
        return (self,)

    @property
    def is_single_target(self) -> bool:
        """Whether a row's target is one class or one number."""
        return False

    def predicted_width(self) -> int:
        """Returns the length of the last axis of `mean`."""
        return self.width

    def split(self, structure: Any) -> list[Any]:
        """Splits targets or predictions, in the user's structure, into a list by output."""
        return [structure]

    def pack(self, parts: Sequence[Any]) -> Any:
        """Undoes `split`."""
        return parts[0]

    def manifest_entries(self) -> dict[str, Any]:
        """Returns the entries that describe the outputs in an export's manifest."""
        return {}

    def scales(self, calibration: Calibration) -> Any:
        """Returns the scales that `summarise` and `add_distance_variance` take."""
        return calibration.scales()

    def mean(self, outputs: Tensor) -> Tensor:
        """Returns the probabilities, or the predicted value."""
        raise NotImplementedError

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        """Returns `-log p(y | outputs)` in nats, in the shape of `outputs` less its last axis."""
        raise NotImplementedError

    def nll_at_temperature(self, y: Tensor, outputs: Tensor, temperature: Tensor) -> Tensor:
        """Returns `nll` for sampled `(samples, rows, ...)` outputs, at a temperature."""
        samples, as_rows = outputs.shape[0], (-1, *ops.shape(outputs)[2:])
        nlls = self.nll(ops.concatenate([y] * samples), ops.reshape(outputs / temperature, as_rows))
        return ops.reshape(nlls, (samples, -1, *ops.shape(nlls)[1:]))

    def check_targets(self, y: np.ndarray) -> None:
        """Raises a ValueError for finite targets that this likelihood cannot have produced."""

    def held_out(self, y: np.ndarray, outputs: np.ndarray) -> HeldOut:
        """Returns one calibration row for each target, from `(rows, samples, ...)` outputs."""
        raise NotImplementedError

    def summarise(self, samplers: Samplers, scales: Any, samples: Tensor, seed: Tensor) -> Tensors:
        """Reduces the sampled networks of all members to tensors with one entry for each row."""
        raise NotImplementedError

    def sample_predictions(
        self, samplers: Samplers, scales: Any, samples: Tensor, seed: Tensor
    ) -> Any:
        """Returns the predictions that `summarise` averages, as `(rows, networks, ...)`."""
        raise NotImplementedError

    def add_distance_variance(self, summary: Tensors, distance: Distance, scales: Any) -> Tensors:
        """Raises each row's uncertainty by its distance from the training rows."""
        return summary

    def drift_outputs(
        self, points: np.ndarray, class_names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Returns the named columns that drift tests compare, from `(rows, width)` predictions.

        A column of text is treated as categorical.
        """
        if points.shape[1] == 1:
            return {"prediction": points[:, 0]}
        return {f"prediction_{index}": values for index, values in enumerate(points.T)}

    def result(self, summary: dict[str, Any], calibration: Calibration) -> Prediction:
        """Turns the summary of all rows into what `predict_distribution` returns."""
        raise NotImplementedError

    def export_outputs(self, summary: Tensors, calibration: Calibration, level: Tensor) -> Tensors:
        """Turns a summary into the outputs of an export."""
        return summary


def shaped_like(y: Tensor, outputs: Tensor) -> Tensor:
    """Returns the targets in float32 and the outputs' shape. It refuses to broadcast them."""
    y = ops.cast(y, "float32")
    if len(y.shape) < len(outputs.shape):
        y = ops.expand_dims(y, -1)
    if len(y.shape) != len(outputs.shape) or y.shape[-1] not in (None, outputs.shape[-1]):
        raise ValueError(
            f"Targets must have the shape of the network's prediction, {tuple(outputs.shape)}. "
            f"Received: {tuple(y.shape)}"
        )
    return y
