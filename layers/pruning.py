"""Layers for pruning: a mask that learns which units to remove, and a selection of inputs."""

from typing import Any

import keras
from keras import ops

from keras_lbd.layers.base import BayesianDropout, Shape
from keras_lbd.layers.noise import Tensor, current_pass

_START, _BOUND = 2.0, 8.0  # the initial logit, and the largest


class PruningMask(BayesianDropout):
    """Returns `x * z` in training, with no `1 / p`, and otherwise `x * p`.

    Each unit has a logit of its own, as in L0-ARM (Li and Ji, 2019). It lasts only for the search,
    and so is never stored.

    Args:
        gain: Multiplies the optimizer's steps on the logits, so that units separate quickly.
    """

    samples_at_prediction = False

    def __init__(self, gain: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gain = gain

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.offsets = self.add_weight(self.rate_shape, "zeros", "float32", autocast=False)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        active = current_pass()
        if training and active:
            return active.masked(self, inputs)
        return inputs * self.keep_probability()

    @property
    def needs_estimator(self) -> bool:
        return True

    def logits(self) -> Tensor:
        """Returns the log-odds of keeping each unit."""
        return _BOUND * ops.tanh((_START + self.gain * self.offsets) / _BOUND)

    def keep_probability(self) -> Tensor:
        return ops.sigmoid(self.logits())

    def mask(self, noise: Tensor, keep: Tensor) -> Tensor:
        return ops.cast(noise < keep, "float32")


@keras.saving.register_keras_serializable("keras_lbd")
class KeptFeatures(keras.layers.Layer):
    """Selects `count` features. Their indices are a weight, since they differ between members."""

    def __init__(self, count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.count = count
        # TensorFlow keeps an int32 variable on the CPU, where XLA on a GPU cannot read it.
        dtype = "int64" if keras.backend.backend() == "tensorflow" else "int32"
        self.positions = self.add_weight(
            (count,), "zeros", dtype, trainable=False, name="positions"
        )
        self.built = True

    def call(self, inputs: Tensor) -> Tensor:
        return ops.take(inputs, self.positions, axis=-1)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], self.count)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"count": self.count}
