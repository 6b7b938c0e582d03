"""Runs several ordinary training steps in one XLA call.

Keras's `steps_per_execution` saves the returns to Python, but still launches XLA once per step,
and for a small network the launch costs several times as much as the step.
"""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import keras
import tensorflow as tf

MOST_FUSED_PARAMETERS = 200_000  # above this the launch no longer matters


def fuse_steps(model: keras.Model, stock_function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A `train_function` that takes the same steps on the same batches as `stock_function`."""
    pull = tf.function(_pull, autograph=False)
    runners: dict[str, Callable[..., Any]] = {}

    def train_function(iterator: Any) -> Any:
        steps, specs = model.steps_per_execution, getattr(iterator, "element_spec", None)
        if steps == 1 or not all(map(_can_be_stacked, tf.nest.flatten(specs))):
            return stock_function(iterator)
        if (key := f"{steps} of {specs}") not in runners:
            runners[key] = _step_runner(model, specs, steps)
        rows, sizes = pull(iterator, steps)
        start, logs = 0, None
        for size, alike in groupby(sizes.numpy().tolist()):
            count = len(list(alike))
            logs = runners[key](rows, tf.constant([start, count, size]))
            start += count * size
        if logs is None:
            raise StopIteration
        return logs

    return train_function


def _can_be_stacked(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.shape.rank and spec.shape[1:].is_fully_defined()


def _pull(iterator: tf.data.Iterator, most: int) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Up to `most` batches, joined along their rows, and the size of each."""

    def store(count: tf.Tensor, batch: tf.experimental.Optional, arrays: Any) -> Any:
        parts = tf.nest.flatten(batch.get_value())
        parts.append(tf.shape(parts[0])[:1])
        return [array.write(count, part) for array, part in zip(arrays, parts, strict=True)]

    # The loop fetches one batch ahead, so it stops one short: a batch too many would be lost.
    specs = [*tf.nest.flatten(iterator.element_spec), tf.TensorSpec((1,), "int32")]
    count, last, arrays = tf.while_loop(
        lambda count, batch, _: (count < most - 1) & batch.has_value(),
        lambda count, *rest: (count + 1, iterator.get_next_as_optional(), store(count, *rest)),
        (0, iterator.get_next_as_optional(), list(map(_growing_array, specs))),
    )
    *rows, sizes = tf.cond(
        last.has_value(),
        lambda: [array.concat() for array in store(count, last, arrays)],
        lambda: [array.concat() for array in arrays],
    )
    return rows, sizes


def _growing_array(spec: tf.TensorSpec) -> tf.TensorArray:
    shape = (None, *spec.shape[1:])
    return tf.TensorArray(spec.dtype, 0, dynamic_size=True, infer_shape=False, element_shape=shape)


def _step_runner(model: keras.Model, specs: Any, steps: int) -> Callable[..., Any]:
    """Trains on `count` batches of `size` rows, which begin at row `start` of `rows`."""
    shapes = [spec.shape[1:].as_list() for spec in tf.nest.flatten(specs)]

    @tf.function(autograph=False, jit_compile=True)
    def train(blocks: list[tf.Tensor], count: tf.Tensor) -> Any:
        def step(index: tf.Tensor) -> tuple[tf.Tensor]:
            batch = [tf.gather(block, index) for block in blocks]
            model.train_step(tf.nest.pack_sequence_as(specs, batch))
            return (index + 1,)

        tf.while_loop(lambda index: index < count, step, (0,))
        return model.get_metrics_result()

    def run(rows: list[tf.Tensor], span: tf.Tensor) -> Any:
        start, count, size = tf.unstack(span)
        # Always a full block, padded with rows that no step reads: one shape, one compilation.
        index = start + tf.reshape(tf.range(steps * size) % (count * size), (steps, size))
        return train([tf.gather(part, index) for part in rows], count)

    signature = [
        tf.TensorSpec((None, *shape), spec.dtype)
        for shape, spec in zip(shapes, tf.nest.flatten(specs), strict=True)
    ]
    return tf.function(run, (signature, tf.TensorSpec((3,), "int32")), autograph=False)
