"""Numbers with Gaussian noise, or with the heavier tails of Student's t."""

from dataclasses import asdict
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.base import Shape
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.inference.families import Student
from keras_lbd.models.inference.target_scale import TargetScale
from keras_lbd.models.likelihoods.numbers import NumberLikelihood


@keras.saving.register_keras_serializable("keras_lbd")
class Gaussian(NumberLikelihood):
    """Gaussian noise around each output, with a learned constant standard deviation."""

    kind = "gaussian"
    _NOISE_GAIN = 10.0  # lets the noise keep up with the fit at the kernels' step size
    _NOISE_FLOOR = 1e-4

    def __init__(self, target: TargetScale | dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target = target if isinstance(target, TargetScale) else TargetScale(**target or {})

    def build(self, output_shape: Shape) -> None:
        super().build(output_shape)
        self.log_noise = self.add_weight((self.width,), "zeros", autocast=False, name="log_noise")

    def parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        noise = ops.exp(self._NOISE_GAIN * self.log_noise) + self._NOISE_FLOOR
        return outputs, noise * ops.ones_like(outputs)

    def check_targets(self, y: np.ndarray) -> None:
        if self.target.log and y.min() + self.target.lift <= 0:
            raise ValueError(f"A log-transformed target must be positive. Received: {y.min()}")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"target": asdict(self.target)}


@keras.saving.register_keras_serializable("keras_lbd")
class Heteroscedastic(Gaussian):
    """Input-dependent noise. The outputs are all the means, then each noise before a softplus."""

    kind = "heteroscedastic"
    outputs_per_target = 2
    output_initializer = "zeros"  # a noise near zero would give a first loss that stalls Adam

    def build(self, output_shape: Shape) -> None:
        NumberLikelihood.build(self, output_shape)
        if self.width % 2:
            raise ValueError(
                "A heteroscedastic network needs two outputs per target, a mean and a noise. "
                f"Received: {self.width} output(s)"
            )

    def parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, noise = outputs[..., : self.width // 2], outputs[..., self.width // 2 :]
        return mean, ops.softplus(noise) + self._NOISE_FLOOR


@keras.saving.register_keras_serializable("keras_lbd")
class StudentT(Gaussian):
    """Heavy-tailed noise of a learned constant scale, so that outliers barely move the fit."""

    kind = "student_t"
    family = Student()
