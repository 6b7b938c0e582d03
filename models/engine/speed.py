"""Chooses the compile settings that make training fast without changing what it computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers, tree

from keras_lbd.layers.graph import Graph, is_graph_model, nested_layers
from keras_lbd.models.backend import backend

_MAX_STEPS_PER_EXECUTION = 32
MAX_FUSED_PARAMETERS = 200_000  # above this, launching XLA costs little beside the step

_BATCH_HOOKS = [
    f"on_{phase}batch_{moment}" for phase in ("", "train_", "test_") for moment in ("begin", "end")
]
# These hook into batches, but still work if several steps run between two calls.
_MULTI_STEP_CALLBACKS = (keras.callbacks.ProgbarLogger, keras.callbacks.TerminateOnNaN)
_STOCK_LAYERS = (
    layers.InputLayer, layers.Dense, layers.Flatten, layers.Normalization,
    layers.BatchNormalization, layers.Activation, layers.ELU, layers.LeakyReLU, layers.PReLU,
    layers.ReLU, layers.Softmax,
)  # fmt: skip


@dataclass(frozen=True)
class Blocks:
    """Endless training batches of one size, which `fit` may take many at a time.

    Fetching a small batch takes a third as long as the step on it.

    Attributes:
        batches: A `tf.data.Dataset` of the batches.
        joined: A data set of the same rows, in which each element is `steps` batches long.
    """

    batches: Any
    joined: Any
    steps: int


def steps_per_execution(
    model: keras.Model, callbacks: Any, step_limits: Sequence[int | None]
) -> int:
    """Returns the number of steps that may run between two returns to Python.

    Keras overshoots a step limit that this does not divide, and calls batch hooks only once per
    execution. Under `tf.distribute` and on PyTorch it fails on more than one.
    """
    if not backend.takes_several_steps or backend.has_replicas(model):
        return 1
    if any(map(_has_batch_hooks, callback_list(callbacks))):
        return 1
    limits = [limit for limit in step_limits if limit]
    candidates = range(_MAX_STEPS_PER_EXECUTION, 0, -1)
    return next(steps for steps in candidates if all(limit % steps == 0 for limit in limits))


def should_use_xla(model: keras.Model, graph: Graph) -> bool:
    """Returns whether XLA can compile the model, and is likely to be faster."""
    if not backend.xla_is_optional:
        return bool(model.jit_compile)  # as Keras chose: yes on JAX, and no on PyTorch
    if backend.has_replicas(model):
        return False  # XLA cannot compile a step that spans devices
    parts = nested_layers(model)
    if any(None in x.shape[1:] for x in tree.flatten(graph.inputs)):
        return False  # every new length would be compiled afresh
    if not all(layer.supports_jit for layer in parts):
        return False
    if not backend.gpu_name() and any(map(_is_slow_under_cpu_xla, parts)):
        return False
    operations = [*parts, *(step.operation for step in graph.steps)]
    trusted = all(_is_stock(operation) for operation in operations if operation is not model)
    return trusted or backend.compiles_with_xla(model, graph.inputs)


def _is_stock(operation: keras.Operation) -> bool:
    """Returns whether the operation is known to compile, so that no trial is needed."""
    activation = getattr(operation, "activation", keras.activations.linear)
    is_ours = type(operation).__module__.startswith("keras_lbd.")
    return activation.__module__.startswith("keras.") and (
        is_ours or type(operation) in _STOCK_LAYERS or is_graph_model(operation)
    )


def _is_slow_under_cpu_xla(layer: keras.Layer) -> bool:
    return isinstance(layer, layers.RNN) or "Conv" in type(layer).__name__


def callback_list(callbacks: Any) -> list[keras.callbacks.Callback]:
    """Returns the callbacks as a flat list, in whatever form `fit` was given them."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks.callbacks
    return tree.flatten(callbacks or [])


def _has_batch_hooks(callback: keras.callbacks.Callback) -> bool:
    if isinstance(callback, _MULTI_STEP_CALLBACKS) or getattr(
        callback, "allows_multiple_steps", False
    ):
        return False
    if getattr(callback, "save_freq", 0) == "epoch":
        return False
    return any(
        getattr(getattr(callback, hook), "__func__", None)
        is not getattr(keras.callbacks.Callback, hook)
        for hook in _BATCH_HOOKS
    )
