"""The likelihood of the flat rows of numbers and flags that a VAE reconstructs."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.base import Shape
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.likelihoods.base import BaseLikelihood


@keras.saving.register_keras_serializable("keras_lbd")
class Measurements(BaseLikelihood):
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
        self.log_noise = self.add_weight((self.width,), "zeros", autocast=False, name="log_noise")

    def standardise(self, y: Tensor) -> Tensor:
        """Returns the rows on the scale that the decoder models."""
        return ops.divide(ops.subtract(y, self.shift), self.scale)

    def mean(self, outputs: Tensor) -> Tensor:
        values = ops.add(ops.multiply(outputs, self.scale), self.shift)
        return ops.where(self.indicators, ops.sigmoid(outputs), values)

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        at_best = math.log(2 * math.pi) / 2 + ops.log(ops.multiply(self._std(), self.scale))
        return ops.sum(
            self.feature_errors(y, outputs) + ops.where(self.indicators, 0.0, at_best), axis=-1
        )

    def feature_errors(self, y: Tensor, outputs: Tensor) -> Tensor:
        """Returns each feature's `-log` density, less what a perfect fit would have."""
        gaussian = ops.square((self.standardise(y) - outputs) / self._std()) / 2
        if not self.indicators.any():
            return gaussian
        return ops.where(self.indicators, ops.softplus(outputs) - y * outputs, gaussian)

    def _std(self) -> Tensor:
        # Starting at the data's own spread, the decoder could explain all as noise.
        return ops.exp(self._NOISE_GAIN * self.log_noise) / 2 + self._NOISE_FLOOR

    def get_config(self) -> dict[str, Any]:
        names = ("shift", "scale", "indicators")
        return super().get_config() | {name: getattr(self, name).tolist() for name in names}
