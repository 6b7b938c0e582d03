"""What a decoder's outputs say about the very rows that were encoded, which arrive flat."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.base import Shape
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.likelihoods import Bernoulli, ClassLikelihood, Likelihood


@keras.saving.register_keras_serializable("keras_lbd")
class Pixels(Bernoulli):
    """Values from 0 to `max_value`, as the probabilities of independent pixels."""

    def __init__(self, max_value: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_value = float(max_value)

    def mean(self, outputs: Tensor) -> Tensor:
        return super().mean(outputs) * self.max_value

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        # Out of range, a pixel would seem likelier the further out it is.
        return super().nll(ops.clip(y / self.max_value, 0, 1), outputs)

    def binarised(self, x: Tensor, noise: Tensor) -> Tensor:
        """Each pixel fully on or off, by uniform `noise`."""
        return ops.cast(noise * self.max_value < x, "float32") * self.max_value

    def check_targets(self, y: np.ndarray) -> None:
        if y.min() < 0 or y.max() > self.max_value:
            raise ValueError(
                f"The 'bernoulli' likelihood needs values from 0 to `max_value`, "
                f"{self.max_value:g}, but these run from {y.min():g} to {y.max():g}. Set "
                "`max_value`, or use likelihood='gaussian'."
            )

    def check_scale(self, x: np.ndarray) -> None:
        """Refuses new rows that are so far out of range that they must be on another scale."""
        if x.size and (x.min() < -self.max_value / 4 or x.max() > 2 * self.max_value):
            raise ValueError(
                f"This VAE models pixels from 0 to {self.max_value:g}, but these run from "
                f"{x.min():g} to {x.max():g}. Scale them as its training rows were."
            )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"max_value": self.max_value}


@keras.saving.register_keras_serializable("keras_lbd")
class Measurements(Likelihood):
    """Independent Gaussians, each with its own learned noise, in the data's units.

    Args:
        shift, scale: The decoder models `(x - shift) / scale`; one value, or one per feature.
        indicators: For each feature, whether it is 0 or 1, and so a Bernoulli instead.
    """

    kind = "gaussian"
    _NOISE_GAIN = 10.0
    _NOISE_FLOOR = 0.05  # or a feature that is nearly constant would outweigh all the others

    def __init__(
        self, shift: Any = 0.0, scale: Any = 1.0, indicators: Sequence[bool] = (), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.shift, self.scale = (np.ravel(part).astype("float32") for part in (shift, scale))
        self.indicators = np.array(indicators or [False])

    def build(self, output_shape: Shape) -> None:
        super().build(output_shape)
        self.log_noise = self.add_weight(name="log_noise", shape=(self.width,), initializer="zeros")

    def mean(self, outputs: Tensor) -> Tensor:
        return ops.where(self.indicators, ops.sigmoid(outputs), outputs * self.scale + self.shift)

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        # Starting at the data's own spread, the decoder could explain all as noise.
        std = ops.exp(self._NOISE_GAIN * self.log_noise) / 2 + self._NOISE_FLOOR
        error = ((y - self.shift) / self.scale - outputs) / std
        gaussian = (ops.square(error) + math.log(2 * math.pi)) / 2 + ops.log(std * self.scale)
        if not self.indicators.any():
            return ops.sum(gaussian, axis=-1)
        return ops.sum(
            ops.where(self.indicators, ops.softplus(outputs) - y * outputs, gaussian), -1
        )

    def get_config(self) -> dict[str, Any]:
        names = ("shift", "scale", "indicators")
        return super().get_config() | {name: getattr(self, name).tolist() for name in names}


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
