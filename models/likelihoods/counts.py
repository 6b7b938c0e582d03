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
    """Each output is the log of a mean count. The spread beyond a Poisson's is a learned constant.

    Args:
        log_usual: Is added to the outputs, so that a new network starts at the usual count.
    """

    kind = "negative_binomial"
    family = Counts()
    output_initializer = "zeros"  # a random start would be off by a factor of ten for some rows
    _NOISE_GAIN = 10.0
    _NOISE_FLOOR = 0.01

    def __init__(self, log_usual: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.log_usual = float(log_usual)

    def build(self, output_shape: Shape) -> None:
        super().build(output_shape)
        self.log_noise = self.add_weight((self.width,), "zeros", autocast=False, name="log_noise")

    def parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        noise = ops.exp(self._NOISE_GAIN * self.log_noise) + self._NOISE_FLOOR
        return outputs + self.log_usual, noise * ops.ones_like(outputs)

    def check_targets(self, y: np.ndarray) -> None:
        if (wrong := y[(y < 0) | (y % 1 != 0)]).size:
            raise ValueError(f"Counts must be whole numbers from 0 upwards. Received: {wrong[0]}")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"log_usual": self.log_usual}
