"""Resizes images inside a model, in the way that image files are resized as they are read."""

from typing import Any

import keras
from keras import ops

from keras_lbd.layers.noise import Tensor


@keras.saving.register_keras_serializable("keras_lbd")
class AntialiasedResizing(keras.layers.Layer):
    """Stretches `(rows, height, width, channels)` images with Pillow's bilinear filter.

    Keras's `Resizing(antialias=True)` gives the same values, with an operation that ONNX and LiteRT
    lack. This layer multiplies by one matrix for each axis.

    Args:
        rounds: Whether to round to whole levels after each axis, as Pillow does with 8-bit images.
    """

    def __init__(self, height: int, width: int, rounds: bool = False, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.height, self.width, self.rounds = int(height), int(width), rounds
        self.built = True

    def call(self, images: Tensor) -> Tensor:
        _, height, width, _ = ops.shape(images)
        x = self._resize_last_axis(ops.transpose(images, (0, 3, 1, 2)), width, self.width)
        x = self._resize_last_axis(ops.transpose(x, (0, 1, 3, 2)), height, self.height)
        return ops.transpose(x, (0, 3, 2, 1))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (input_shape[0], self.height, self.width, input_shape[3])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "height": self.height,
            "width": self.width,
            "rounds": self.rounds,
        }

    def _resize_last_axis(self, x: Tensor, old_size: Tensor, new_size: int) -> Tensor:
        x = ops.matmul(x, _filter(old_size, new_size))
        return ops.floor(x + 0.5) if self.rounds else x


def _filter(old_size: Tensor, new_size: int) -> Tensor:
    """Returns the weight of each old pixel in each new one, as `(old_size, new_size)`.

    The weights form a triangle around the new pixel's centre, which widens as the image shrinks.
    """
    scale = ops.cast(old_size, "float32") / new_size
    old_centres = ops.cast(ops.arange(old_size, dtype="int32"), "float32") + 0.5
    new_centres = (ops.arange(new_size, dtype="float32") + 0.5) * scale
    distances = ops.abs(ops.expand_dims(old_centres, 1) - new_centres)
    weights = ops.relu(1 - distances / ops.maximum(scale, 1.0))
    return weights / ops.sum(weights, axis=0)
