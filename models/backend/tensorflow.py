"""The TensorFlow backend: traced graphs, fused training steps and `tf.distribute`."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial, wraps
from itertools import groupby
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops, tree

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.backend import xla_memory
from keras_lbd.models.backend.arithmetic import is_plain
from keras_lbd.models.backend.base import Backend, Function


def _always_traced(loop: Function) -> Function:
    """Traces a loop over samples even in an untraced step, where Python would run each turn."""

    @wraps(loop)
    def traced(*arguments: Any) -> Any:
        call = partial(loop, *arguments)
        return _new_function(call)() if tf.executing_eagerly() else call()

    return traced


class TensorFlowBackend(Backend):
    """Uses TensorFlow's own loops, since Keras's trace their body twice and slow a cold start."""

    builds_state_lazily = True
    xla_is_optional = True
    keeps_batches_sparse = True
    widest_float = "float64"

    @property
    def shares_traces(self) -> bool:  # type: ignore[override]
        """Not for other runtimes, since LiteRT's converter gets such calls wrong."""
        return not is_plain()

    def spec(self, shape: Sequence[int | None], dtype: Any, name: str | None = None) -> Any:
        return tf.TensorSpec(shape, dtype, name)

    def trace(self, function: Function, specs: Sequence[Any], model: keras.Model) -> Function:
        # XLA would compile again for each batch size, and is no faster at large matrix products.
        return _new_function(function, input_signature=list(specs))

    def untraced(self, function: Function, specs: Sequence[Any], model: keras.Model) -> Function:
        def convert(spec: tf.TensorSpec, value: Any) -> tf.Tensor:
            return tf.convert_to_tensor(value, spec.dtype)

        return lambda *inputs: function(*tree.map_structure(convert, tuple(specs), inputs))

    def shared_trace(self, function: Function) -> Function:
        return _new_function(function)

    @_always_traced
    def stack_map(self, function: Function, count: Tensor, outputs: int) -> Any:
        types = (tf.float32,) * outputs if outputs > 1 else tf.float32
        return tf.map_fn(function, ops.arange(count, dtype="int32"), fn_output_signature=types)

    @_always_traced
    def sum_map(self, function: Function, count: Tensor) -> tuple[Tensor, Tensor]:
        shapes: list[Any] = []

        def add(index: Tensor, sums: tuple[Tensor, Tensor]) -> Any:
            first, second = function(index)
            shapes[:] = first.shape, second.shape
            return index + 1, (sums[0] + first, sums[1] + second)

        _, sums = tf.while_loop(
            lambda index, _: index < count,
            add,
            (0, (0.0, 0.0)),
            shape_invariants=(tf.TensorShape(()), (tf.TensorShape(None),) * 2),
        )
        return tf.ensure_shape(sums[0], shapes[0]), tf.ensure_shape(sums[1], shapes[1])

    def log_gamma(self, x: Tensor) -> Tensor:
        return tf.math.lgamma(x)

    def final_activation(self, function: Function, inputs: Sequence[Any]) -> str | None:
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in inputs]
        operation = tf.function(function).get_concrete_function(*specs).outputs[0].op
        while operation.type in ("Identity", "Cast", "Reshape", "EnsureShape", "Squeeze"):
            operation = operation.inputs[0].op
        return {"Softmax": "softmax", "Sigmoid": "sigmoid"}.get(operation.type)

    def gpu_name(self) -> str | None:
        if not (gpus := tf.config.get_visible_devices("GPU")):
            return None
        return tf.config.experimental.get_device_details(gpus[0]).get("device_name", gpus[0].name)

    def compiles_with_xla(self, model: keras.Model, inputs: Any) -> bool:

        def gradients(x: Any) -> Any:
            with tf.GradientTape() as tape:
                outputs = model(x, training=True)
            return outputs, tape.gradient(outputs, model.trainable_weights)

        batch = tree.map_structure(lambda x: tf.zeros((2, *x.shape[1:]), x.dtype), inputs)
        try:
            with warnings.catch_warnings(action="ignore"):
                tf.function(gradients, jit_compile=True).experimental_get_compiler_ir(batch)("hlo")
        except Exception:  # any real fault will show again, with its own message, without XLA
            return False
        return True

    def fuse_steps(self, model: keras.Model, train_function: Function, state: Any) -> Function:
        # Keras's `steps_per_execution` saves the returns to Python, but still launches XLA once
        # for each step. For a small network, the launch costs several times as much as the step.
        read_batches = _new_function(_read_batches)
        runners: dict[str, Function] = {}

        def fused(iterator: Any) -> Any:
            steps, specs = model.steps_per_execution, getattr(iterator, "element_spec", None)
            if steps == 1 or not all(map(_can_be_stacked, tf.nest.flatten(specs))):
                return train_function(iterator)
            if state.has_joined_batches:
                rows = tf.nest.flatten(next(iterator))
                sizes = [len(rows[0]) // steps] * steps
            else:
                rows, read = read_batches(iterator, steps)
                sizes = read.numpy().tolist()
            if (key := f"{steps} of {specs}") not in runners and sizes:
                runners[key] = _step_runner(model, specs, steps)
                # XLA compiles on one core and outside Python. This call takes no step.
                with ThreadPoolExecutor(1) as other_core:
                    other_core.submit(runners[key], rows, tf.constant([0, 0, sizes[0]]))
                    state.while_compiling()
            start, logs = 0, None
            for size, same_size in groupby(sizes):
                count = len(list(same_size))
                logs = runners[key](rows, tf.constant([start, count, size]))
                start += count * size
            if logs is None:
                raise StopIteration
            return logs

        return fused

    def zero_targets(self, x: Any, y: Any) -> Any:
        if isinstance(x, tf.data.Dataset):
            y = keras.utils.unpack_x_y_sample_weight(x.element_spec)[1]

        def spec_of(leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray):
                return leaf
            # Keras casts arrays of floats in the same way.
            dtype = keras.config.floatx() if leaf.dtype.kind == "f" else leaf.dtype
            return tf.TensorSpec(leaf.shape, dtype)

        specs = tree.map_structure(spec_of, y)
        for spec in tree.flatten(specs):
            if not (isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined()):
                return None
        return tree.map_structure(lambda spec: tf.zeros((1, *spec.shape[1:]), spec.dtype), specs)

    def compilation_scope(self) -> AbstractContextManager[Any]:
        xla_memory.make_room_for_a_step()
        return xla_memory.WithoutLibraryFrames()

    def distribution_scope(self, model: keras.Model) -> AbstractContextManager[Any]:
        return model.distribute_strategy.scope()

    def has_replicas(self, model: keras.Model) -> bool:
        with self.distribution_scope(model):
            return tf.distribute.has_strategy()

    def replica_share(self, loss: Tensor, rows: Tensor) -> Tensor:
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return loss
        rows = ops.cast(rows, "float32")
        share = rows / context.all_reduce("SUM", rows)  # a short last batch is split unevenly
        # Keras reports the value as if all shares were equal, so only the gradient is weighted.
        value = ops.stop_gradient(loss)
        return value / context.num_replicas_in_sync + share * (loss - value)


def asinh(x: tf.Tensor) -> tf.Tensor:
    """Returns the inverse hyperbolic sine of float64 values."""
    if not is_plain():
        return tf.asinh(x)
    return tf.sign(x) * tf.math.log(tf.abs(x) + tf.sqrt(x * x + 1))


def _new_function(function: Function, **options: Any) -> Function:
    """Returns a `tf.function` whose traces are counted apart from those of other models.

    TensorFlow counts them by code object, so without `partial` it would warn of retracing.
    """
    return tf.function(partial(function), autograph=False, **options)


def _can_be_stacked(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.shape.rank and spec.shape[1:].is_fully_defined()


def _read_batches(iterator: tf.data.Iterator, limit: int) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Returns up to `limit` batches, joined along their rows, and the size of each."""

    def store(count: tf.Tensor, batch: tf.experimental.Optional, arrays: Any) -> Any:
        parts = tf.nest.flatten(batch.get_value())
        parts.append(tf.shape(parts[0])[:1])
        return [array.write(count, part) for array, part in zip(arrays, parts, strict=True)]

    # The loop fetches one batch ahead, so it stops one short: a batch too many would be lost.
    specs = [*tf.nest.flatten(iterator.element_spec), tf.TensorSpec((1,), "int32")]
    count, last, arrays = tf.while_loop(
        lambda count, batch, _: (count < limit - 1) & batch.has_value(),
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


def _step_runner(model: keras.Model, specs: Any, steps: int) -> Function:
    """Trains on `count` batches of `size` rows, which begin at row `start` of `rows`."""
    shapes = [spec.shape[1:].as_list() for spec in tf.nest.flatten(specs)]

    def train(blocks: list[tf.Tensor], count: tf.Tensor) -> Any:
        def step(index: tf.Tensor) -> tuple[tf.Tensor]:
            batch = [tf.gather(block, index) for block in blocks]
            model.train_step(tf.nest.pack_sequence_as(specs, batch))
            return (index + 1,)

        tf.while_loop(lambda index: index < count, step, (0,))
        return model.get_metrics_result()

    compiled = _new_function(train, jit_compile=True)

    def run(rows: list[tf.Tensor], span: tf.Tensor) -> Any:
        start, count, size = tf.unstack(span)
        # Always a full block, padded with rows that no step reads: one shape, one compilation.
        index = start + tf.range(steps * size) % tf.maximum(count * size, 1)
        full = tf.cond(count < steps, lambda: [tf.gather(x, index) for x in rows], lambda: rows)
        each = zip(full, shapes, strict=True)
        return compiled([tf.reshape(x, (steps, size, *shape)) for x, shape in each], count)

    signature = [
        tf.TensorSpec((None, *shape), spec.dtype)
        for shape, spec in zip(shapes, tf.nest.flatten(specs), strict=True)
    ]
    traced: Any = _new_function(run, input_signature=(signature, tf.TensorSpec((3,), "int32")))
    return traced.get_concrete_function()  # now, so that its first call only compiles
