"""Counts, which vary more the larger they are."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.base import Shape
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.inference.families import Counts
from keras_lbd.models.likelihoods.numbers import NumberLikelihood


@keras.saving.register_keras_serializable("keras_lbd")
class NegativeBinomial(NumberLikelihood):
    """Each output is the log of a mean count.

    The variance is a Poisson's, plus a learned multiple of a learned power of the mean.

    Args:
        log_usual: Is added to the outputs, so that a new network starts at the usual count.
    """

    kind = "negative_binomial"
    family = Counts()
    output_initializer = "zeros"  # a random start would be off by a factor of ten for some rows
    _NOISE_GAIN, _SLOPE_GAIN = 10.0, 2.0
    _NOISE_FLOOR = 0.01

    def __init__(self, log_usual: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.log_usual = float(log_usual)

    def build(self, output_shape: Shape) -> None:
        super().build(output_shape)
        self.log_noise = self.add_weight((self.width,), "zeros", autocast=False, name="log_noise")
        self.slope = self.add_weight((self.width,), "zeros", autocast=False, name="slope")

    def parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        # The power stays between 1 and 3. Far from the usual count it stops having an effect.
        slope = ops.tanh(self._SLOPE_GAIN * self.slope) / 2
        log_noise = self._NOISE_GAIN * self.log_noise + slope * ops.clip(outputs, -10, 10)
        return outputs + self.log_usual, ops.exp(log_noise) + self._NOISE_FLOOR

    def check_targets(self, y: np.ndarray) -> None:
        if (wrong := y[(y < 0) | (y % 1 != 0)]).size:
            raise ValueError(f"Counts must be whole numbers from 0 upwards. Received: {wrong[0]}")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"log_usual": self.log_usual}
