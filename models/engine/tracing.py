"""The few things that models must ask of the backend itself."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import tree

from keras_lbd.layers.graph import Step
from keras_lbd.layers.noise import Pass

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"

_TRACED_SIZE = 256  # for an axis of any size; nothing is computed, and it can be halved often
_JAX_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint")
_JAX_RESHAPES = ("convert_element_type", "copy", "reshape", "squeeze")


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
    if type(step.operation) is keras.layers.Dense:
        return None

    def run(*inputs: Any) -> Any:
        values = {id(symbol): x for symbol, x in zip(step.inputs, inputs, strict=True)}
        with Pass():
            step.run(values, training=False)
        return values[id(tree.flatten(step.outputs)[0])]

    if keras.backend.backend() == "jax":
        return _final_jax_operation(run, step.inputs)
    if not ON_TENSORFLOW:
        return None
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in step.inputs]
    operation = tf.function(run).get_concrete_function(*specs).outputs[0].op
    while operation.type in ("Identity", "Cast", "Reshape", "EnsureShape", "Squeeze"):
        operation = operation.inputs[0].op
    return {"Softmax": "softmax", "Sigmoid": "sigmoid"}.get(operation.type)


class _JaxNode(NamedTuple):
    """The primitive that made a value, with its parameters and the nodes of its inputs."""

    name: str
    params: dict[str, Any]
    inputs: list["_JaxNode"]
    rank: int


def _final_jax_operation(function: Callable[..., Any], inputs: Sequence[Any]) -> str | None:
    """JAX has no primitive for softmax, so this looks for `exp(x) / sum(exp(x), axis=-1)`."""
    import jax

    specs = [
        jax.ShapeDtypeStruct([size or _TRACED_SIZE for size in x.shape], x.dtype) for x in inputs
    ]
    with keras.StatelessScope():  # so that no traced value is left in a variable
        (last,) = _jax_outputs(jax.make_jaxpr(function)(*specs).jaxpr, [])
    if last.name == "logistic":
        return "sigmoid"
    if last.name != "div":
        return None
    exponential, total = last.inputs
    while total.name == "broadcast_in_dim":
        total = total.inputs[0]
    is_softmax = (
        (exponential.name, total.name) == ("exp", "reduce_sum")
        and total.inputs[0] is exponential
        and tuple(total.params["axes"]) == (total.rank,)  # the one axis that it lost was the last
    )
    return "softmax" if is_softmax else None


def _jax_outputs(jaxpr: Any, arguments: Sequence[_JaxNode]) -> list[_JaxNode]:
    """Returns the nodes of a jaxpr's outputs. It follows calls, and skips reshapes and casts."""
    nodes = dict(zip(map(id, jaxpr.invars), arguments, strict=False))

    def nodes_of(variables: Sequence[Any]) -> list[_JaxNode]:
        return [nodes.get(id(x), _JaxNode("input", {}, [], 0)) for x in variables]

    for equation in jaxpr.eqns:
        name, params, inputs = equation.primitive.name, equation.params, nodes_of(equation.invars)
        if name in _JAX_CALLS:
            called = params.get("jaxpr") or params["call_jaxpr"]
            outputs = _jax_outputs(getattr(called, "jaxpr", called), inputs)
        elif name in _JAX_RESHAPES:
            outputs = inputs[:1]
        else:
            ranks = (getattr(x.aval, "ndim", 0) for x in equation.outvars)
            outputs = [_JaxNode(name, params, inputs, rank) for rank in ranks]
        nodes.update(zip(map(id, equation.outvars), outputs, strict=True))
    return nodes_of(jaxpr.outvars)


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
