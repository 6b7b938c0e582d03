"""A network as a flat list of steps, which can be walked, or run in two parts."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import keras
from keras import KerasTensor, tree

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.noise import Pass, Tensor

Values = dict[int, Tensor]  # by the id of the symbolic tensor


def nested_layers(root: Any) -> list[keras.Layer]:
    """`root` and every layer inside it, each once, in the order they were attached."""
    found: dict[int, keras.Layer] = {}

    def visit(item: Any) -> None:
        if isinstance(item, keras.Layer) and id(item) not in found:
            found[id(item)] = item
            # Only models list their layers publicly; other layers hold theirs as attributes.
            visit(item.layers if isinstance(item, keras.Model) else list(vars(item).values()))
        elif isinstance(item, list | tuple | dict):
            for child in item.values() if isinstance(item, dict) else item:
                visit(child)

    visit(root)
    return list(found.values())


def dropout_layers(root: Any) -> list[BayesianDropout]:
    """Our dropout layers inside `root`, at any depth."""
    return [layer for layer in nested_layers(root) if isinstance(layer, BayesianDropout)]


@dataclass(frozen=True)
class Step:
    """One call of a layer or operation, on symbolic tensors."""

    operation: keras.Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Any

    @property
    def inputs(self) -> list[KerasTensor]:
        return [x for x in tree.flatten((self.args, self.kwargs)) if isinstance(x, KerasTensor)]

    @property
    def never_trains(self) -> bool:
        """Whether it is part of a call such as `base(x, training=False)`."""
        return self.kwargs.get("training") is False

    def arguments(self, values: Values) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's arguments, with each symbolic tensor that has a value replaced by it."""
        return _substitute((self.args, self.kwargs), values)

    def run(self, values: Values, training: bool) -> None:
        """Calls the operation on `values`, and adds its outputs to them."""
        args, kwargs = self.arguments(values)
        if isinstance(self.operation, keras.Layer):
            kwargs = {"training": training} | kwargs
        with Pass() if training and self.never_trains else nullcontext():
            values.update(_bind(self.outputs, self.operation(*args, **kwargs)))


class Graph:
    """The steps of a network. Nested models are inlined; a subclassed one is a single step.

    Attributes:
        inputs: Symbolic inputs, in the structure that the network takes.
        steps: In an order in which they can run.
        structure: Symbolic outputs, in the structure that the network gives.
        outputs: The same, flat.
    """

    def __init__(self, network: keras.Layer, input_shape: Any = None) -> None:
        self.steps: list[Step] = []
        if is_transparent(network):
            self.inputs = inputs_of(network)
        else:
            self.inputs = tree.map_shape_structure(
                lambda shape: keras.Input(shape[1:]), input_shape
            )
        self.structure = self._add(network, (self.inputs,), {})
        self.outputs = tree.flatten(self.structure)
        # An identity model leaves it to Keras to match names, cast, and check shapes.
        self._standardise = keras.Model(self.inputs, tree.flatten(self.inputs), name=network.name)

    def training_masks(self) -> list[BayesianDropout]:
        """Lists our dropout layers, less those that are off in training."""
        return dropout_layers([step.operation for step in self.steps if not step.never_trains])

    def feed(self, x: Any) -> Values:
        """The values of the graph's inputs."""
        return _bind(self.inputs, self._standardise(x))

    def split(self, is_random: Callable[[BayesianDropout], bool]) -> tuple[list[Step], list[Step]]:
        """The steps that no random mask reaches, which need to run only once, and the others."""
        fixed, random, reached = [], [], set[int]()
        for step in self.steps:
            if any(id(x) in reached for x in step.inputs) or any(
                map(is_random, dropout_layers(step.operation))
            ):
                random.append(step)
                reached.update(map(id, tree.flatten(step.outputs)))
            else:
                fixed.append(step)
        return fixed, random

    def _add(self, operation: keras.Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        """Appends the steps of one call, and returns its symbolic outputs."""
        if not (is_transparent(operation) and len(args) == 1 and _is_plain_call(kwargs)):
            outputs = operation.compute_output_spec(*args, **_taken_by(operation, kwargs))
            self.steps.append(Step(operation, args, kwargs, tree.map_structure(_like, outputs)))
            return self.steps[-1].outputs
        inputs, steps, outputs = _record(operation)
        ours = _bind(inputs, args[0])
        for step in steps:
            inner_args, inner_kwargs = step.arguments(ours)
            if isinstance(step.operation, keras.Layer) and kwargs.get("training") is not None:
                inner_kwargs = {"training": kwargs["training"]} | inner_kwargs
            ours.update(_bind(step.outputs, self._add(step.operation, inner_args, inner_kwargs)))
        return _substitute(outputs, ours)


def is_transparent(network: Any) -> bool:
    """Whether it is a built Sequential or functional model that runs its graph and nothing else."""
    return (
        isinstance(network, keras.Sequential | keras.Function)
        and type(network).call.__module__.startswith("keras.")
        and hasattr(network, "inputs")
        and getattr(network, "activity_regularizer", None) is None
    )


class _StandIn(keras.Operation):
    """Takes an operation's place in a clone, so that cloning leaves the user's layers untouched."""

    def __init__(self, original: keras.Operation) -> None:
        super().__init__()
        self.original = original

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        taken = _taken_by(self.original, kwargs)
        return tree.map_structure(_like, self.original.compute_output_spec(*args, **taken))


def _record(model: keras.Model) -> tuple[Any, list[Step], Any]:
    """A model's inputs, own steps and outputs. Cloning is the public way to visit its graph."""
    steps = []

    def visit(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        if isinstance(model, keras.Sequential) or _has_default_training(operation, kwargs):
            kwargs.pop("training", None)
        steps.append(Step(operation, args, kwargs, _StandIn(operation)(*args, **kwargs)))
        return steps[-1].outputs

    outputs = model.outputs if isinstance(model, keras.Sequential) else model.output
    clone = keras.models.clone_model(
        keras.Model(inputs_of(model), outputs), clone_function=lambda op: op, call_function=visit
    )
    return clone.input, steps, clone.outputs[0] if len(clone.outputs) == 1 else clone.output


def _has_default_training(operation: keras.Operation, kwargs: dict[str, Any]) -> bool:
    """Keras 3.15 records a layer's default for `training` as if the user had passed it.

    Obeying that would keep `GaussianNoise` off in training, and `RandomFlip` on at prediction.
    """
    parameter = inspect.signature(operation.call).parameters.get("training")
    return parameter is not None and kwargs.get("training") is parameter.default


def _taken_by(operation: keras.Operation, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Any layer may be called with `training`, but only some can be asked for a shape with it."""
    takes_training = "training" in inspect.signature(operation.call).parameters
    return {name: value for name, value in kwargs.items() if name != "training" or takes_training}


def inputs_of(model: keras.Model) -> Any:
    """The symbolic inputs of a transparent model, in the structure that it takes."""
    return model.inputs[0] if isinstance(model, keras.Sequential) else model.input


def _is_plain_call(kwargs: dict[str, Any]) -> bool:
    return all(name == "training" or value is None for name, value in kwargs.items())


def _like(x: KerasTensor | None) -> KerasTensor | None:
    """A new symbolic tensor with the shape and type of `x`."""
    return None if x is None else KerasTensor(x.shape, x.dtype)


def _bind(symbols: Any, tensors: Any) -> Values:
    pairs: Iterable[tuple[Any, Any]] = zip(
        tree.flatten(symbols), tree.flatten(tensors), strict=True
    )
    return {id(symbol): tensor for symbol, tensor in pairs if symbol is not None}


def _substitute(structure: Any, values: Values) -> Any:
    return tree.map_structure(
        lambda x: values.get(id(x), x) if isinstance(x, KerasTensor) else x, structure
    )
