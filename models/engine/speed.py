"""Compile settings and fused steps, which make training fast without changing what it computes.

Keras's `steps_per_execution` saves the returns to Python, but still launches XLA once per step,
and for a small network the launch costs several times as much as the step.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import keras
import tensorflow as tf
from keras import layers, tree

from keras_lbd.layers.graph import Graph, is_transparent, nested_layers
from keras_lbd.models.engine.replicas import has_strategy
from keras_lbd.models.engine.tracing import ON_TENSORFLOW, compiles_with_xla

_MAX_STEPS_PER_EXECUTION = 32

_BATCH_HOOKS = [
    f"on_{phase}batch_{moment}" for phase in ("", "train_", "test_") for moment in ("begin", "end")
]
# These hook into batches, but do not mind how many pass between two calls.
_INDIFFERENT_CALLBACKS = (keras.callbacks.ProgbarLogger, keras.callbacks.TerminateOnNaN)
_STOCK_LAYERS = (
    layers.InputLayer, layers.Dense, layers.Flatten, layers.Normalization,
    layers.BatchNormalization, layers.Activation, layers.ELU, layers.LeakyReLU, layers.PReLU,
    layers.ReLU, layers.Softmax,
)  # fmt: skip


def steps_per_execution(
    model: keras.Model, callbacks: Any, step_limits: Sequence[int | None]
) -> int:
    """How many steps may run between two returns to Python.

    Keras overshoots a step limit that this does not divide, and calls batch hooks only once per
    execution. Under `tf.distribute` it fails on more than one.
    """
    if has_strategy(model) or any(map(_watches_batches, listed(callbacks))):
        return 1
    limits = [limit for limit in step_limits if limit]
    candidates = range(_MAX_STEPS_PER_EXECUTION, 0, -1)
    return next(steps for steps in candidates if all(limit % steps == 0 for limit in limits))


def should_use_xla(model: keras.Model, graph: Graph) -> bool:
    """Whether XLA can compile the model, and is likely to be faster."""
    if not ON_TENSORFLOW:
        return True
    if has_strategy(model):
        return False  # XLA cannot compile a step that spans devices
    parts = nested_layers(model)
    if any(None in x.shape[1:] for x in tree.flatten(graph.inputs)):
        return False  # every new length would be compiled afresh
    if not all(layer.supports_jit for layer in parts):
        return False
    if not tf.config.list_physical_devices("GPU") and any(map(_is_slow_under_cpu_xla, parts)):
        return False
    operations = [*parts, *(step.operation for step in graph.steps)]
    trusted = all(_is_stock(operation) for operation in operations if operation is not model)
    return trusted or compiles_with_xla(model, graph.inputs)


def _is_stock(operation: keras.Operation) -> bool:
    """Whether it is of a kind known to compile, so that the cost of a trial can be saved."""
    activation = getattr(operation, "activation", keras.activations.linear)
    is_ours = type(operation).__module__.startswith("keras_lbd.")
    return activation.__module__.startswith("keras.") and (
        is_ours or type(operation) in _STOCK_LAYERS or is_transparent(operation)
    )


def _is_slow_under_cpu_xla(layer: keras.Layer) -> bool:
    return isinstance(layer, layers.RNN) or "Conv" in type(layer).__name__


def listed(callbacks: Any) -> list[keras.callbacks.Callback]:
    """Lists the callbacks, in whatever form `fit` was given them."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks.callbacks
    return tree.flatten(callbacks or [])


def _watches_batches(callback: keras.callbacks.Callback) -> bool:
    if isinstance(callback, _INDIFFERENT_CALLBACKS) or getattr(callback, "takes_blocks", False):
        return False
    if getattr(callback, "save_freq", 0) == "epoch":
        return False
    return any(
        getattr(getattr(callback, hook), "__func__", None)
        is not getattr(keras.callbacks.Callback, hook)
        for hook in _BATCH_HOOKS
    )


MAX_FUSED_PARAMETERS = 200_000  # above this the launch no longer matters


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
