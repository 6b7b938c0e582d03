"""The `concrete` strategy."""

from typing import Any

import keras
from keras import ops

from keras_lbd.layers.learnable import LearnableDropout
from keras_lbd.layers.noise import Tensor


@keras.saving.register_keras_serializable("keras_lbd")
class ConcreteDropout(LearnableDropout):
    """Dropout with a relaxed mask (Gal, Hron and Kendall, 2017).

    Returns `x * sigmoid((logit(p) - logit(u)) / temperature) / p` for uniform `u`. Gradients reach
    `p` by backpropagation, and are biased for the Bernoulli objective at any temperature above 0.
    """

    def __init__(self, initial_rate: float = 0.2, *, temperature: float = 0.1, **kwargs: Any):
        super().__init__(initial_rate, **kwargs)
        if not temperature > 0:
            raise ValueError(f"`temperature` must be positive. Received: {temperature!r}")
        self.temperature = temperature

    def mask(self, noise: Tensor, keep: Tensor) -> Tensor:
        noise = ops.clip(noise, 1e-7, 1 - 1e-7)
        margin = ops.log(keep / (1 - keep)) - ops.log(noise / (1 - noise))
        return ops.sigmoid(margin / self.temperature) / keep

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"temperature": self.temperature}
