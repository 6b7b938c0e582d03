"""Flattens a Keras network into a list of steps, which can be inspected or run in two parts."""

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
    """Returns `root` and every layer inside it, each once, in the order they were attached."""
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
    """Returns the keras-lbd dropout layers inside `root`, at any depth."""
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
    def is_inference_only(self) -> bool:
        """Whether it is part of a call such as `base(x, training=False)`."""
        return self.kwargs.get("training") is False

    def arguments(self, values: Values) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the call's arguments, with symbolic tensors replaced by their `values`."""
        return _substitute((self.args, self.kwargs), values)

    def run(self, values: Values, training: bool) -> None:
        """Calls the operation on `values`, and adds its outputs to them."""
        args, kwargs = self.arguments(values)
        if isinstance(self.operation, keras.Layer):
            kwargs = {"training": training} | kwargs
        with Pass() if training and self.is_inference_only else nullcontext():
            values.update(_bind(self.outputs, self.operation(*args, **kwargs)))


class Graph:
    """The steps of a network. Nested models are inlined; a subclassed one is a single step.

    Attributes:
        inputs: Symbolic inputs, in the structure that the network takes.
        steps: In an order in which they can run.
        structure: Symbolic outputs, in the structure that the network gives.
        outputs: The same, flat.
        network: The network itself.
        branches: For each step of a nested model with a list or dict of inputs, by the step's
            `id`, the call of that model.
    """

    def __init__(self, network: keras.Layer, input_shape: Any = None) -> None:
        self.network = network
        self.steps: list[Step] = []
        self.branches: dict[int, Step] = {}
        if is_graph_model(network):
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
        """Returns the keras-lbd dropout layers that are active in training."""
        return dropout_layers([step.operation for step in self.steps if not step.is_inference_only])

    def feed(self, x: Any) -> Values:
        """Returns the values of the graph's inputs for the batch `x`."""
        return _bind(self.inputs, self._standardise(x))

    def split(self, is_random: Callable[[BayesianDropout], bool]) -> tuple[list[Step], list[Step]]:
        """Returns the steps that no random mask reaches, which run only once, and the others."""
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
        if not (is_graph_model(operation) and _is_plain_call(operation, args, kwargs)):
            self.steps.append(Step(operation, args, kwargs, _output_spec(operation, args, kwargs)))
            return self.steps[-1].outputs
        inputs, steps, outputs = _record(operation)
        inlined, start = _bind(inputs, args[0]), len(self.steps)
        for step in steps:
            inner_args, inner_kwargs = step.arguments(inlined)
            if isinstance(step.operation, keras.Layer) and kwargs.get("training") is not None:
                inner_kwargs = {"training": kwargs["training"]} | inner_kwargs
            inlined.update(_bind(step.outputs, self._add(step.operation, inner_args, inner_kwargs)))
        call = Step(operation, args, kwargs, _substitute(outputs, inlined))
        if any(map(tree.is_nested, kwargs.values())):  # Keras passes a `mask` for each input
            self.branches |= {id(step): call for step in self.steps[start:]}
        return call.outputs


def is_graph_model(network: Any) -> bool:
    """Returns whether it is a built Sequential or functional model that only runs its graph."""
    return (
        isinstance(network, keras.Sequential | keras.Function)
        and type(network).call.__module__.startswith("keras.")
        and hasattr(network, "inputs")
        and getattr(network, "activity_regularizer", None) is None
    )


class _Placeholder(keras.Operation):
    """Takes an operation's place in a clone, so that cloning leaves the user's layers untouched."""

    def __init__(self, original: keras.Operation) -> None:
        super().__init__()
        self.original = original

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return _output_spec(self.original, args, kwargs)


def _output_spec(operation: keras.Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns new symbols for a call's outputs, without adding the call to the layer's history."""

    def cast(x: Any) -> Any:
        is_float = isinstance(x, KerasTensor) and keras.backend.is_float_dtype(x.dtype)
        return KerasTensor(x.shape, operation.compute_dtype) if is_float else x

    kwargs = _accepted_kwargs(operation, kwargs)
    is_layer = isinstance(operation, keras.Layer) and not is_graph_model(operation)
    if is_layer and operation.autocast and operation.compute_dtype != operation.variable_dtype:
        args, kwargs = tree.map_structure(cast, (args, kwargs))  # as mixed precision would
    return tree.map_structure(_new_symbol, operation.compute_output_spec(*args, **kwargs))


def _record(model: keras.Model) -> tuple[Any, list[Step], Any]:
    """Returns a model's inputs, steps and outputs. Cloning is the public way to visit its graph."""
    steps = []

    def visit(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        if isinstance(model, keras.Sequential) or _has_default_training(operation, kwargs):
            kwargs.pop("training", None)
        steps.append(Step(operation, args, kwargs, _Placeholder(operation)(*args, **kwargs)))
        return steps[-1].outputs

    outputs = model.outputs if isinstance(model, keras.Sequential) else model.output
    clone = keras.models.clone_model(
        keras.Model(inputs_of(model), outputs), clone_function=lambda op: op, call_function=visit
    )
    return clone.input, steps, clone.outputs[0] if len(clone.outputs) == 1 else clone.output


def _has_default_training(operation: keras.Operation, kwargs: dict[str, Any]) -> bool:
    """Returns whether the call's `training` argument is only the layer's default.

    Keras 3.15 records that default as if the user had passed it. Obeying it would keep
    `GaussianNoise` off in training, and `RandomFlip` on at prediction.
    """
    parameter = inspect.signature(operation.call).parameters.get("training")
    return parameter is not None and kwargs.get("training") is parameter.default


def _accepted_kwargs(operation: keras.Operation, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords for `compute_output_spec`, which may not accept `training`."""
    takes_training = "training" in inspect.signature(operation.call).parameters
    return {name: value for name, value in kwargs.items() if name != "training" or takes_training}


def inputs_of(model: keras.Model) -> Any:
    """Returns a graph model's symbolic inputs, in the structure that it takes."""
    return model.inputs[0] if isinstance(model, keras.Sequential) else model.input


def _is_plain_call(model: keras.Model, args: Any, kwargs: dict[str, Any]) -> bool:
    """Returns whether calling a nested model does no more than run its steps on the inputs."""
    # With several inputs, Keras passes `mask` as a list or dict of None.
    others = tree.flatten([value for name, value in kwargs.items() if name != "training"])
    if len(args) != 1 or any(value is not None for value in others):
        return False
    given, taken = args[0], inputs_of(model)
    if len(model.inputs) == len(tree.flatten(given)) == 1:
        return True
    # Otherwise the model itself has to match names, cast, or fill in optional inputs.
    return _layout(given) == _layout(taken)


def _layout(inputs: Any) -> list[tuple[Any, ...]]:
    return [
        (path, getattr(x, "dtype", None), getattr(x, "ndim", None))
        for path, x in tree.flatten_with_path(inputs)
    ]


def _new_symbol(x: KerasTensor | None) -> KerasTensor | None:
    """Returns a new symbolic tensor with the shape and dtype of `x`."""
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
