"""The trainable rates that the `lbd`, `concrete` and `gaussian` strategies share."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_lbd.layers.base import BayesianDropout, Shape
from keras_lbd.layers.noise import Tensor

# Stored weights mean what these constants say, so changing one needs a migration.
LOGIT_BOUND = 10.0
SHARED_GAIN = 30.0
OFFSET_GAIN = 3.0

LEAST_START, MOST_START = 1e-4, 1 - 1e-4  # of a rate; inside what the bound allows


class LearnableDropout(BayesianDropout):
    """Dropout whose keep probabilities are `sigmoid(logits)`, with

        logits = bound * tanh((start + 30 * shared + 3 * offsets) / bound)

    One unit's gradient is mostly noise and a layer's is not, so the layer has one `shared` weight
    that moves fast, and each unit an offset that moves slowly. The gains let an optimiser tuned
    for the kernels carry a rate across its range. The bound keeps `1 / p` and `log p` finite.
    """

    def __init__(
        self,
        initial_rate: float = 0.2,
        *,
        rate_sharing: str = "unit",
        noise_shape: Sequence[int | None] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.update(rate_sharing=rate_sharing, noise_shape=noise_shape, seed=seed)
        super().__init__(initial_rate, **kwargs)
        if not LEAST_START <= initial_rate <= MOST_START:
            raise ValueError(
                "A learned `initial_rate` must lie between 0.0001 and 0.9999. "
                f"Received: {initial_rate!r}"
            )
        logit = math.log((1 - initial_rate) / initial_rate)
        self._start = LOGIT_BOUND * math.atanh(logit / LOGIT_BOUND)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.shared = self._add_zeros("shared", ())
        self.offsets = self._add_zeros("offsets", self.rate_shape) if self.rate_shape else None

    def logits(self) -> Tensor:
        """The log-odds of keeping each unit."""
        free = self._start + SHARED_GAIN * self.shared
        if self.offsets is not None:
            free += OFFSET_GAIN * self.offsets
        return LOGIT_BOUND * ops.tanh(free / LOGIT_BOUND)

    def keep_probability(self) -> Tensor:
        return ops.sigmoid(self.logits())

    def _call_alone(self, inputs: Tensor) -> Tensor:
        if self.trainable:
            warnings.warn(
                f"The dropout rates of {self.name!r} cannot learn in a plain Keras model, so they "
                "stay fixed. Train `keras_lbd.models.BayesianModel(network, likelihood=...)` "
                "instead, or set `trainable=False` on the layer to keep its rates.",
                stacklevel=2,
            )
        return super()._call_alone(inputs)

    def _add_zeros(self, name: str, shape: tuple[int, ...]) -> keras.Variable:
        return self.add_weight(
            name=name, shape=shape, initializer="zeros", dtype="float32", autocast=False
        )
