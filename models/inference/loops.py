"""Loops over samples. Keras's own trace their body twice, which doubles a cold start's work."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from keras_lbd.layers.noise import Tensor

_ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


def stacked(function: Callable[[Tensor], Any], count: Tensor, outputs: int) -> Any:
    """Stacks what the function gives for each index: a float32 tensor, or a tuple of several."""
    indices = ops.arange(count, dtype="int32")
    if not _ON_TENSORFLOW:
        return ops.map(function, indices)
    types = (tf.float32,) * outputs if outputs > 1 else tf.float32
    return tf.map_fn(function, indices, fn_output_signature=types)


def summed(function: Callable[[Tensor], tuple[Tensor, Tensor]], count: Tensor) -> Any:
    """Sums each of the two float32 tensors that the function gives for each index."""
    shapes: list[Any] = []

    def add(index: Tensor, sums: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        first, second = function(index)
        shapes[:] = first.shape, second.shape
        return sums[0] + first, sums[1] + second

    if not _ON_TENSORFLOW:
        return ops.fori_loop(1, count, add, function(0))
    _, sums = tf.while_loop(
        lambda index, _: index < count,
        lambda index, sums: (index + 1, add(index, sums)),
        (0, (0.0, 0.0)),
        shape_invariants=(tf.TensorShape(()), (tf.TensorShape(None),) * 2),
    )
    return tuple(map(tf.ensure_shape, sums, shapes))
