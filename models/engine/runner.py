"""Runs a network for its raw outputs, computing what lies before the first mask only once."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.graph import Graph, Step, Values
from keras_lbd.layers.noise import Tensor
from keras_lbd.layers.passes import Pass
from keras_lbd.models.engine.tracing import final_operation

_SQUASHES = {keras.activations.softmax: "softmax", keras.activations.sigmoid: "sigmoid"}
_MOST_HIDDEN_LAYERS, _MOST_UNITS = 4, 512


class NetworkRunner:
    """A network's logits or regression outputs, in float32.

    Attributes:
        graph: The network's steps.
        squash: `"softmax"` or `"sigmoid"` if the network ends in one, which is then left out.
    """

    def __init__(self, network: keras.Layer, input_shape: Any) -> None:
        self.graph = Graph(network, input_shape)
        if len(self.graph.outputs) != 1:
            raise ValueError(f"`network` must have one output. Received: {len(self.graph.outputs)}")
        self.output = self.graph.outputs[0]
        self._last = self.graph.steps[-1]
        self._skips_activation = _activation(self._last.operation) is not None
        self.squash = self._find_squash()

    def keep_final_activation(self) -> None:
        """Treats a final softmax or sigmoid as part of the network after all."""
        self.squash, self._skips_activation = None, False

    def prepare(
        self, x: Any, training: bool, is_random: Callable[[BayesianDropout], bool], copies: int = 1
    ) -> "HalfRun":
        """Runs the steps that no random mask reaches. Each call of the result runs the rest.

        The rest sees `copies` of the batch, one after another.
        """
        fixed, random = self.graph.split(is_random)
        values = self._run(fixed, self.graph.feed(x), training)
        if copies > 1:
            values = {key: ops.concatenate([value] * copies) for key, value in values.items()}
        return HalfRun(self, lambda: self._run(random, dict(values), training))

    def _hidden_features(self, values: Values) -> list[Tensor]:
        """Gives the inputs of the last layers with kernels, never counting the first."""
        steps = [step for step in self.graph.steps if hasattr(step.operation, "kernel")]
        chosen = steps[1:][-_MOST_HIDDEN_LAYERS:] or [self._last]
        layers = (pooled(values[id(step.inputs[0])]) for step in chosen)
        return [units[:, :: math.ceil(units.shape[1] / _MOST_UNITS)] for units in layers]

    def _find_squash(self) -> str | None:
        """Looks behind the last steps too, as long as they only reshape or cast."""
        makers = {
            id(x): step for step in self.graph.steps for x in keras.tree.flatten(step.outputs)
        }
        step = self._last
        while _keeps_values(step.operation) and id(step.inputs[0]) in makers:
            step = makers[id(step.inputs[0])]
        is_wrapper = isinstance(step.operation, keras.layers.TimeDistributed)
        operation = step.operation.layer if is_wrapper else step.operation
        return _activation(operation) or final_operation(step)

    def _run(self, steps: list[Step], values: Values, training: bool) -> Values:
        for step in steps:
            skip = step is self._last and self._skips_activation
            with _linear(step.operation) if skip else nullcontext():
                step.run(values, training)
        return values

    def _raw_outputs(self, values: Values) -> Tensor:
        if self.squash is None or self._skips_activation:
            return ops.cast(values[id(self.output)], "float32")
        if type(self._last.operation).__name__.lower() == self.squash:
            return ops.cast(values[id(self._last.inputs[0])], "float32")
        # The logits are out of reach behind or inside other steps, so undo the squash instead.
        probabilities = ops.cast(values[id(self.output)], "float32")
        logits = ops.log(ops.maximum(probabilities, 1e-30))
        if self.squash == "sigmoid":
            logits -= ops.log(ops.maximum(1 - probabilities, 1e-7))
        return logits


@dataclass(frozen=True)
class HalfRun:
    """A batch that has been through the steps before the first mask."""

    runner: NetworkRunner
    finish: Callable[[], Values]

    def __call__(self) -> Tensor:
        """Runs the other steps, and gives the raw outputs."""
        return self.runner._raw_outputs(self.finish())

    def unmasked(self) -> tuple[Tensor, list[Tensor]]:
        """Runs them with no masks, and also gives the last hidden layers' features."""
        with Pass():
            values = self.finish()
        return self.runner._raw_outputs(values), self.runner._hidden_features(values)


def pooled(x: Tensor) -> Tensor:
    """Averages over any positions, and gives `(rows, channels)` in float32."""
    x = ops.cast(x, "float32")
    return ops.mean(x, axis=tuple(range(1, x.ndim - 1))) if x.ndim > 2 else x


def _activation(operation: keras.Operation) -> str | None:
    return _SQUASHES.get(getattr(operation, "activation", None))


def _keeps_values(operation: keras.Operation) -> bool:
    if isinstance(operation, keras.layers.Activation):
        return operation.activation is keras.activations.linear
    return type(operation).__name__ in ("Cast", "Flatten", "Identity", "Reshape", "Squeeze")


@contextmanager
def _linear(layer: keras.Layer) -> Iterator[None]:
    activation, layer.activation = layer.activation, keras.activations.linear
    try:
        yield
    finally:
        layer.activation = activation
