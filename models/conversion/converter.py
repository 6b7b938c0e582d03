"""Copies a model's graph, and replaces or inserts dropout in it."""

import sys
from collections import Counter
from contextlib import suppress
from typing import Any

import keras
from keras import layers, tree

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.consumers import kernels_of
from keras_lbd.layers.converted import (
    ANY_DROPOUT,
    centre_prior,
    is_stock_model,
    kernels_in,
    layers_in,
    store_prior_means,
)
from keras_lbd.layers.graph import Graph, Step, dropout_layers, is_graph_model, nested_layers
from keras_lbd.models.conversion.copying import copy_state, pretrained_kernels, rebuilt
from keras_lbd.models.conversion.swapping import (
    DEFAULT_RATE,
    Changes,
    is_frozen,
    noise_shape_of,
    rate_of,
    swap_inner_dropout,
)


def convert(
    model: keras.Model,
    dropout: str = "lbd",
    rate: float | None = None,
    *,
    pretrained: bool | None = None,
    num_examples: int | None = None,
    verbose: bool = True,
) -> keras.Model:
    """Copies a built model, with its weights, and gives the copy learnable dropout.

    Its dropout layers become ours, also inside nested models, attention and custom layers. If it
    has none, one goes before each dense, convolutional or recurrent layer but the first; before a
    convolution it drops channels. Parts that are frozen, or called with `training=False`, are
    copied as they are, unless the whole model is frozen. Until it is trained, the copy predicts as
    the original, which is left untouched.

    Args:
        model: A Sequential, functional or subclassed model, or a keras-hub task or backbone.
        dropout: The strategy, as in `make_dropout`.
        rate: The initial rate. By default that of the layer replaced, or 0.1.
        pretrained: Whether the prior is centred on the present weights and rates, and not on zero
            weights. By default it is for each layer that does not look freshly initialised.
        num_examples: The size of the training set. With it, the rates learn under the copy's own
            `compile` and `fit`. A `BayesianModel` does not need it.
        verbose: Whether to say, on stderr, what it changed and what it could not.

    Returns:
        A Keras model with the same inputs and outputs. That of a keras-hub task is a task too,
        with its preprocessor, and compiled as the original is. Other copies are not compiled.

    Example:
        >>> import keras
        >>> import numpy as np
        >>> from keras_lbd.models import BayesianModel, convert
        >>> hidden = [keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.2)]
        >>> trained = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(3)])
        >>> model = BayesianModel(convert(trained, verbose=False), likelihood="categorical")
        >>> type(model.network.layers[1]).__name__
        'LearnableBernoulliDropout'
        >>> model.predict_distribution(np.ones((5, 4))).mean.shape
        (5, 3)
    """
    Changes(dropout, rate, num_examples).make("check", DEFAULT_RATE, None)  # checks the arguments
    graph = _graph_of(model)
    for attempt in _attempts(model, graph):
        changes = Changes(dropout, rate, num_examples)
        copy = attempt(changes)
        if changes.made:
            break
    else:
        raise ValueError(changes.refusal(is_graph_model(model)))
    if getattr(model, "preprocessor", None) and not hasattr(copy, "preprocessor"):
        changes.notes.append("The copy has no preprocessor. Apply `model.preprocessor` yourself.")
    if pretrained is not False:
        _centre(copy, kernels_in(copy) if pretrained else pretrained_kernels(copy), changes)
    if verbose:
        print(changes.summary(), file=sys.stderr)
    return copy


def _graph_of(model: keras.Model) -> Graph:
    if is_graph_model(model):
        return Graph(model)
    shape = (model.get_build_config() or {}).get("input_shape") if model.built else None
    if isinstance(model, keras.Function):
        shape = tree.map_structure(lambda x: x.shape, model.input)
    if shape is None:
        raise ValueError(
            "`convert` needs a built model. Give a Sequential model a `keras.Input`, and call a "
            "subclassed model once, with all of its inputs in one argument."
        )
    return Graph(model, shape)


def _attempts(model: keras.Model, graph: Graph) -> list[Any]:
    """Returns the ways to convert the model, best first. Each takes a `Changes` and fills it."""
    is_all_frozen = not any(weight.trainable for weight in model.weights) or not model.trainable
    steps = [step for step in graph.steps if is_all_frozen or not _is_frozen(step)]
    editable = {id(layer) for step in steps for layer in nested_layers(step.operation)}

    def in_own_class(changes: Changes) -> keras.Model | None:
        # A graph can still be copied layer by layer if its class cannot rebuild it.
        with suppress(*[Exception] * is_graph_model(model)):
            return _copy_in_own_class(model, graph, changes, is_all_frozen)
        changes.made.clear()
        return None

    def as_graph(changes: Changes, insert_before: frozenset[int] = frozenset()) -> keras.Model:
        copy = _GraphCopier(changes, graph, editable, insert_before).copy_with_state(model)
        swap_inner_dropout(copy, Graph(copy), changes, is_all_frozen)
        return copy

    def with_insertions(changes: Changes) -> keras.Model | None:
        insert_before = frozenset(_layers_needing_dropout(graph.steps) & editable)
        return as_graph(changes, insert_before) if insert_before else None

    has_dropout = any(isinstance(x, ANY_DROPOUT) and id(x) in editable for x in layers_in(model))
    if not is_graph_model(model):
        return [in_own_class]
    replacing = [as_graph] if is_stock_model(model) else [in_own_class, as_graph]
    return [*(replacing if has_dropout else []), with_insertions]


def _copy_in_own_class(
    model: keras.Model, graph: Graph, changes: Changes, is_all_frozen: bool
) -> keras.Model:
    """Converts a model whose class adds to Keras's, such as a keras-hub task."""
    copy = rebuilt(model, {})
    shape = tree.map_structure(lambda x: x.shape, graph.inputs)
    if not is_graph_model(copy):
        copy(tree.map_shape_structure(lambda size: keras.Input(size[1:]), shape))
    # A model that is itself set not to train would list no trainable rates.
    copy_state(model, copy, keeps_own_flag=is_all_frozen)
    swap_inner_dropout(copy, Graph(copy, shape), changes, is_all_frozen, may_raise_a_zero=True)
    if model.compiled and copy.compiled:  # a task compiles itself, with default settings
        copy.compile(**keras.saving.deserialize_keras_object(model.get_compile_config()))
    return copy


def _centre(copy: keras.Model, kernels: list[keras.Variable], changes: Changes) -> None:
    """Centres the prior on the kernels, and on the rates of the dropout that they trained with."""
    if not kernels:
        return
    centre_prior(copy, kernels)
    store_prior_means(copy)
    changes.notes.append(
        f"Centred the prior on the pretrained values of {len(kernels)} of the "
        f"{len(kernels_in(copy))} kernels."
    )
    centred, replaced = set(map(id, kernels)), set(map(id, changes.replacements))
    before_pretrained: list[BayesianDropout] = []
    for step in _graph_of(copy).steps:
        before_pretrained += dropout_layers(step.operation)
        if any(id(weight) in centred for weight in getattr(step.operation, "weights", ())):
            for layer in before_pretrained:
                if id(layer) in replaced and layer.initial_rate:
                    layer.prior_rate = layer.initial_rate
            before_pretrained.clear()


def _is_frozen(step: Step) -> bool:
    is_layer = isinstance(step.operation, keras.Layer)
    return step.is_inference_only or (is_layer and is_frozen(step.operation))


def _has_reachable_dropout(layer: Any) -> bool:
    if isinstance(layer, layers.TimeDistributed) and is_graph_model(layer.layer):
        return any(map(_has_reachable_dropout, _chain(layer.layer)))
    if isinstance(layer, layers.Pipeline):
        return any(map(_has_reachable_dropout, layer.layers))
    if isinstance(layer, layers.Wrapper):
        return any(isinstance(inner, ANY_DROPOUT) for inner in nested_layers(layer.layer))
    return isinstance(layer, ANY_DROPOUT)


def _chain(model: keras.Model) -> list[keras.Layer]:
    """Returns the model's layers if each reads only the one before it, and otherwise no layers."""
    graph = Graph(model)
    read = [[id(x) for x in step.inputs] for step in graph.steps]
    made = [[id(x)] for x in (graph.inputs, *(step.outputs for step in graph.steps[:-1]))]
    is_chain = read == made and all(isinstance(x.operation, keras.Layer) for x in graph.steps)
    return [step.operation for step in graph.steps] if is_chain else []


def _layers_needing_dropout(steps: list[Step]) -> set[int]:
    """Returns the ids of the layers whose kernels read another kernel's output."""
    hidden, insert_before = set[int](), set[int]()
    for step in steps:
        has_kernel = bool(kernels_of(step.operation))
        if has_kernel and id(step.inputs[0]) in hidden:
            insert_before.add(id(step.operation))
        has_kernels = any(
            "kernel" in weight.name for weight in getattr(step.operation, "weights", ())
        )
        embeds = isinstance(step.operation, layers.Embedding)
        if has_kernels or embeds or any(id(x) in hidden for x in step.inputs):
            hidden.update(map(id, tree.flatten(step.outputs)))
    return insert_before


class _GraphCopier:
    """Copies Sequential and functional models, and replaces or inserts dropout as it goes.

    Args:
        changes: Makes the dropout layers, and records them.
        graph: The original's steps.
        editable: The ids of the layers that may be changed.
        insert_before: The ids of the layers that get a new dropout layer before them.
    """

    def __init__(
        self, changes: Changes, graph: Graph, editable: set[int], insert_before: frozenset[int]
    ) -> None:
        self._changes, self._editable, self._insert_before = changes, editable, insert_before
        operations = {id(step.operation): step.operation for step in graph.steps}
        self._uses = Counter(id(x) for each in operations.values() for x in nested_layers(each))
        self._copies: dict[int, Any] = {}  # so that a shared layer stays shared
        self._inserted: dict[int, BayesianDropout] = {}
        self._copied: list[tuple[keras.Layer, keras.Layer]] = []
        self._copied_models: list[tuple[keras.Model, keras.Model]] = []  # inner ones first

    def copy_with_state(self, model: keras.Model) -> keras.Model:
        copy = self.copy(model)
        for original, copied in self._copied:
            copy_state(original, copied)
        for original, copied in self._copied_models[:-1]:
            if not original.trainable and not copied.trainable_weights:
                copied.trainable = False
        return copy

    def copy(self, original: Any) -> Any:
        if id(original) not in self._copies:
            self._copies[id(original)] = self._make_copy(original)
        return self._copies[id(original)]

    def _make_copy(self, original: Any) -> Any:
        if is_graph_model(original):
            copy = self._copy_model(original)
            self._copied_models.append((original, copy))
            return copy
        if id(original) in self._editable and _has_reachable_dropout(original):
            return self._converted(original)
        shared = {
            layer: self.copy(layer)
            for layer in nested_layers(original)[1:]
            if self._uses[id(layer)] > self._uses[id(original)] > 0 and layer.weights
        }
        copy = rebuilt(original, shared)
        if isinstance(original, keras.Layer):
            self._copied.append((original, copy))
        return copy

    def _copy_model(self, original: keras.Model) -> keras.Model:
        if isinstance(original, keras.Sequential):
            (x,) = original.inputs
            parts = [part for layer in original.layers for part in self._with_dropout(layer)]
            start = keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name)
            return keras.Sequential([start, *parts], name=original.name)
        plain = keras.Model(original.input, original.output, name=original.name)  # uncompiled
        return keras.models.clone_model(plain, clone_function=lambda x: x, call_function=self._call)

    def _converted(self, original: keras.Layer) -> keras.Layer:
        """Returns the replacement for a dropout layer, or for a wrapper that holds some."""
        if isinstance(original, ANY_DROPOUT):
            return self._replacement(original, time_axes=0)
        if isinstance(original, layers.Pipeline):
            return keras.Sequential(list(map(self.copy, original.layers)), name=original.name)
        if isinstance(original, layers.TimeDistributed):
            return keras.Sequential(self._time_distributed(original.layer), name=original.name)
        config = {name: value for name, value in original.get_config().items() if name != "layer"}
        return type(original)(self.copy(original.layer), **config)

    def _time_distributed(self, inner: keras.Layer) -> list[keras.Layer]:
        """Wraps each layer by itself, so that our dropout draws all steps' masks at once."""
        return [
            self._replacement(layer, time_axes=1)
            if isinstance(layer, ANY_DROPOUT) and id(layer) in self._editable
            else layers.TimeDistributed(self.copy(layer), name=layer.name)
            for layer in (_chain(inner) if is_graph_model(inner) else [inner])
        ]

    def _replacement(self, original: keras.Layer, time_axes: int) -> BayesianDropout:
        layer = self._dropout(
            original.name, rate_of(original), noise_shape_of(original), time_axes, original
        )
        self._changes.made.append((layer, None))
        return layer

    def _call(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        *before, copy = self._with_dropout(original)
        if before and args:
            args = (before[0](args[0]), *args[1:])
        return copy(*args, **kwargs)

    def _with_dropout(self, original: Any) -> list[Any]:
        if id(original) not in self._insert_before:
            return [self.copy(original)]
        if id(original) not in self._inserted:
            is_time_distributed = isinstance(original, layers.TimeDistributed)
            inner = original.layer if is_time_distributed else original
            layer = self._inserted[id(original)] = self._dropout(
                f"{original.name}_dropout",
                DEFAULT_RATE,
                noise_shape_of(inner),
                int(is_time_distributed),
                original,
            )
            self._changes.made.append((layer, original.name))
        return [self._inserted[id(original)], self.copy(original)]

    def _dropout(
        self, name: str, rate: float, noise_shape: Any, time_axes: int, like: keras.Layer
    ) -> BayesianDropout:
        return self._changes.make(
            name,
            rate,
            like,
            rate_sharing="channel" if noise_shape is None or time_axes else "unit",
            noise_shape=noise_shape and (*[None] * time_axes, *noise_shape),
            dtype=like.dtype_policy,
        )
