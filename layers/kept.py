"""The inputs that a pruned network still reads."""

from typing import Any

import keras
from keras import ops

from keras_lbd.layers.noise import Tensor


@keras.saving.register_keras_serializable("keras_lbd")
class KeptFeatures(keras.layers.Layer):
    """Picks `count` features. Their positions are a weight, since each member has its own."""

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
