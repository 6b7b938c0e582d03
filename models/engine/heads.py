"""Finds the raw values behind one of a network's outputs, before any softmax or sigmoid."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
from keras import KerasTensor, ops, tree

from keras_lbd.layers.graph import Graph, Step, Values
from keras_lbd.layers.noise import Pass, Tensor
from keras_lbd.models.backend import backend

_FINAL_ACTIVATIONS = {keras.activations.softmax: "softmax", keras.activations.sigmoid: "sigmoid"}


class OutputHead:
    """One output of a network.

    Attributes:
        last: The step that produces it.
        final_activation: `"softmax"` or `"sigmoid"` if it ends in one, which `raw` then undoes.
        skips_activation: Whether the last step is run without its activation.
    """

    def __init__(self, graph: Graph, output: KerasTensor, name: str) -> None:
        self.output, self.name = output, name
        self._producers = {id(x): step for step in graph.steps for x in tree.flatten(step.outputs)}
        self.last = self._producers[id(output)]
        is_read = any(x is output for step in graph.steps for x in step.inputs)
        self.skips_activation = _activation(self.last.operation) is not None and not is_read
        self.final_activation = self._find_final_activation()

    def keep_final_activation(self) -> None:
        """Makes `raw` return the output after its final softmax or sigmoid."""
        self.final_activation, self.skips_activation = None, False

    def raw(self, values: Values) -> Tensor:
        """Returns the logits or regression outputs, in float32."""
        if self.final_activation is None or self.skips_activation:
            return ops.cast(values[id(self.output)], "float32")
        if type(self.last.operation).__name__.lower() == self.final_activation:
            return ops.cast(values[id(self.last.inputs[0])], "float32")
        # The logits are out of reach behind or inside other steps, so invert the activation.
        probabilities = ops.cast(values[id(self.output)], "float32")
        logits = ops.log(ops.maximum(probabilities, 1e-30))
        if self.final_activation == "sigmoid":
            logits -= ops.log(ops.maximum(1 - probabilities, 1e-7))
        return logits

    def _find_final_activation(self) -> str | None:
        """Returns the final activation, looking past steps that only reshape or cast."""
        step = self.last
        while _only_reshapes(step.operation) and id(step.inputs[0]) in self._producers:
            step = self._producers[id(step.inputs[0])]
        is_wrapper = isinstance(step.operation, keras.layers.TimeDistributed)
        operation = step.operation.layer if is_wrapper else step.operation
        return _activation(operation) or _final_operation(step)


def output_heads(graph: Graph, network: keras.Layer) -> list[OutputHead]:
    """Returns the outputs, named as Keras names them: by dict key, or else by layer."""
    count = len(graph.outputs)
    if isinstance(graph.structure, dict):
        names = [str(path[0]) for path, _ in tree.flatten_with_path(graph.structure)]
    else:
        names = list(getattr(network, "output_names", ()))
    if len(set(names)) != count:
        names = [f"output_{number}" for number in range(1, count + 1)]
    return [OutputHead(graph, x, name) for x, name in zip(graph.outputs, names, strict=True)]


@contextmanager
def without_activation(layer: keras.Layer) -> Iterator[None]:
    """Makes the layer's activation linear inside the block."""
    activation, layer.activation = layer.activation, keras.activations.linear
    try:
        yield
    finally:
        layer.activation = activation


def _activation(operation: keras.Operation) -> str | None:
    return _FINAL_ACTIVATIONS.get(getattr(operation, "activation", None))


def _only_reshapes(operation: keras.Operation) -> bool:
    if isinstance(operation, keras.layers.Activation):
        return operation.activation is keras.activations.linear
    return type(operation).__name__ in ("Cast", "Flatten", "Identity", "Reshape", "Squeeze")


def _final_operation(step: Step) -> str | None:
    """Returns `"softmax"` or `"sigmoid"` if the step ends in one, however deep inside."""
    if (name := type(step.operation).__name__.lower()) in ("softmax", "sigmoid"):
        return name
    if type(step.operation) is keras.layers.Dense:
        return None

    def run(*inputs: Any) -> Any:
        values = {id(symbol): x for symbol, x in zip(step.inputs, inputs, strict=True)}
        with Pass():
            step.run(values, training=False)
        return values[id(tree.flatten(step.outputs)[0])]

    return backend.final_activation(run, step.inputs)
