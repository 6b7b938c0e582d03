"""The `gaussian` strategy."""

import math

import keras
from keras import ops

from keras_lbd.layers.learnable import LearnableDropout
from keras_lbd.layers.noise import Tensor


def to_normal(noise: Tensor) -> Tensor:
    """Standard normal noise from uniform noise."""
    return math.sqrt(2) * ops.erfinv(ops.clip(2 * noise - 1, -1 + 2e-7, 1 - 2e-7))


@keras.saving.register_keras_serializable("keras_lbd")
class LearnableGaussianDropout(LearnableDropout):
    """Multiplies by `N(1, v)` with a learned variance (Kingma, Salimans and Welling, 2015).

    `v = rate / (1 - rate)` is the variance of Bernoulli dropout at that rate, so the mask's mean
    square is `1 / p` here too and the KL keeps its weight term. Its entropy term is the Gaussian's,
    `log(2 pi e v) / 2`, up to `v = 1`. Gradients reach `v` by backpropagation.
    """

    def mask(self, noise: Tensor, keep: Tensor) -> Tensor:
        return 1 + ops.sqrt((1 - keep) / keep) * to_normal(noise)

    def entropy(self, keep: Tensor) -> Tensor:
        # Rewarded without bound, the variance would run away on small data and drown the signal.
        variance = ops.minimum((1 - keep) / keep, 1.0)
        return ops.log(2 * math.pi * math.e * variance) / 2
