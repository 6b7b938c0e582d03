"""Takes fewer rows at a time as the samples grow, so that a regressor's memory does not."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_MOST_VALUES = 2**20  # of rows times samples
_LEAST_ROWS = 32  # with fewer, drawing the masks would take most of the time

Outputs = dict[str, tf.Tensor]


def rows_at_once(values_per_row: Any) -> tf.Tensor:
    """Says how many rows to summarise together, if each keeps that many numbers."""
    return tf.cast(tf.maximum(_MOST_VALUES // tf.maximum(values_per_row, 1), _LEAST_ROWS), "int32")


def in_chunks(
    function: Callable[[list[tf.Tensor]], Outputs], inputs: list[tf.Tensor], size: tf.Tensor
) -> Outputs:
    """Calls the function on `size` rows at a time, inside a graph, and joins what it gives."""
    any_rows = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in inputs]
    traced = tf.function(function, autograph=False).get_concrete_function(any_rows)
    count = tf.maximum(-(-tf.shape(inputs[0])[0] // size), 1)
    shapes = {name: (None, *x.shape[1:]) for name, x in traced.structured_outputs.items()}
    parts = {
        name: tf.TensorArray(x.dtype, count, infer_shape=False, element_shape=shapes[name])
        for name, x in traced.structured_outputs.items()
    }

    def add(index: tf.Tensor, parts: dict[str, tf.TensorArray]) -> Any:
        outputs = traced([x[index * size : (index + 1) * size] for x in inputs])
        return index + 1, {name: parts[name].write(index, x) for name, x in outputs.items()}

    _, parts = tf.while_loop(lambda index, _: index < count, add, (0, parts), parallel_iterations=1)
    return {name: tf.ensure_shape(each.concat(), shapes[name]) for name, each in parts.items()}
