"""The few things that models must ask of TensorFlow itself."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_lbd.layers.graph import Step
from keras_lbd.layers.passes import Pass

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


def batch_spec(x: Any) -> tf.TensorSpec:
    """The spec of a symbolic tensor, for any number of rows."""
    return tf.TensorSpec((None, *x.shape[1:]), x.dtype, x.name)


def array_spec(x: Any) -> tf.TensorSpec:
    """The spec of an array, for any number of rows."""
    return tf.TensorSpec((None, *x.shape[1:]), x.dtype)


def trace_once(function: Callable[..., Any], inputs: Any, scales: Any) -> Callable[..., Any]:
    """`function(x, samples, seed, scales)` as one graph, whatever the batch size and values.

    It is not compiled by XLA, which would compile again for each batch size, and is no faster at
    the large matrix products that sampling comes down to.
    """
    if not ON_TENSORFLOW:
        return function
    scales = tree.map_structure(lambda _: tf.TensorSpec((), "float32"), scales)
    signature = [inputs, tf.TensorSpec((), "int32"), tf.TensorSpec((), "int64"), scales]
    # TensorFlow counts traces by code object, and would take several models for one that retraces.
    return tf.function(partial(function), input_signature=signature, autograph=False)


def final_operation(step: Step) -> str | None:
    """`"softmax"` or `"sigmoid"` if that is the last thing a step does, however deep inside."""
    if (name := type(step.operation).__name__.lower()) in ("softmax", "sigmoid"):
        return name
    if not ON_TENSORFLOW or type(step.operation) is keras.layers.Dense:
        return None

    def run(*inputs: tf.Tensor) -> tf.Tensor:
        values = {id(symbol): x for symbol, x in zip(step.inputs, inputs, strict=True)}
        with Pass():
            step.run(values, training=False)
        return values[id(tree.flatten(step.outputs)[0])]

    specs = [tf.TensorSpec(x.shape, x.dtype) for x in step.inputs]
    operation = tf.function(run).get_concrete_function(*specs).outputs[0].op
    while operation.type in ("Identity", "Cast", "Reshape", "EnsureShape", "Squeeze"):
        operation = operation.inputs[0].op
    return {"Softmax": "softmax", "Sigmoid": "sigmoid"}.get(operation.type)


def compiles_with_xla(model: keras.Model, inputs: Any) -> bool:
    """Whether XLA can translate the model's training pass and its gradient. Runs neither."""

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
