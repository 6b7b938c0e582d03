"""Converts a trained Keras model into a copy with keras-lbd's dropout layers."""

import sys
from typing import Any

import keras
from keras import layers, tree

from keras_lbd.layers.base import MAX_START, MIN_START, BayesianDropout
from keras_lbd.layers.consumers import kernels_of
from keras_lbd.layers.graph import Graph, Step, is_graph_model, nested_layers
from keras_lbd.layers.strategies import make_dropout
from keras_lbd.models.engine.dropout_warnings import STOCK_DROPOUT

_DROPOUT = (*STOCK_DROPOUT, BayesianDropout)
_INSERTED_RATE = 0.1
_SPATIAL_AXES = {layers.SpatialDropout1D: 1, layers.SpatialDropout2D: 2, layers.SpatialDropout3D: 3}
_MAX_NAMED = 8


def convert(
    model: keras.Model, dropout: str = "lbd", rate: float | None = None, *, verbose: bool = True
) -> keras.Model:
    """Copies a Sequential or functional model, with its weights, for `BayesianModel`.

    Its dropout layers become ours. If it has none, one goes before each dense, convolutional or
    recurrent layer but the first; before a convolution it drops channels. Parts that are frozen, or
    called with `training=False`, are copied as they are, unless the whole model is frozen.
    Until it is trained, the copy predicts as the original, which is left untouched.

    Args:
        model: A built model. Layers inside a custom layer are copied as they are.
        dropout: The strategy, as in `make_dropout`.
        rate: The initial rate. By default that of the layer replaced, or 0.1.
        verbose: Whether to say, on stderr, how many layers it added and where.

    Returns:
        An uncompiled Keras model with the same inputs and outputs.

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
    make_dropout(dropout, _INSERTED_RATE if rate is None else rate)  # checks both arguments
    if not is_graph_model(model):
        raise ValueError(
            "`convert` needs a built Sequential or functional model. Give a Sequential model a "
            "`keras.Input`. In a subclassed model, use `LearnableBernoulliDropout` yourself, and "
            "name the layers that consume it with a method `dropout_consumers()`."
        )
    steps = Graph(model).steps
    editable_steps = [step for step in steps if not (model.trainable_weights and _is_frozen(step))]
    has_dropout = any(_has_reachable_dropout(step.operation) for step in editable_steps)
    editable_layers = {
        id(layer) for step in editable_steps for layer in nested_layers(step.operation)
    }
    insert_before = set() if has_dropout else _layers_needing_dropout(steps, editable_layers)
    converter = _Converter(dropout, rate, editable_layers, insert_before)
    copy = converter.copy(model)
    for original, copied in converter.copied:
        _copy_state(original, copied)
        _copy_trainable(original, copied)
    for original, copied in converter.copied_models:
        if not original.trainable and not copied.trainable_weights:
            copied.trainable = False
    if verbose:
        print(converter.summary(), file=sys.stderr)
    return copy


def _is_frozen(step: Step) -> bool:
    return step.is_inference_only or not getattr(step.operation, "trainable", True)


def _has_reachable_dropout(layer: Any) -> bool:
    if isinstance(layer, layers.TimeDistributed) and is_graph_model(layer.layer):
        return any(map(_has_reachable_dropout, _chain(layer.layer)))
    if isinstance(layer, layers.Pipeline):
        return any(map(_has_reachable_dropout, layer.layers))
    if isinstance(layer, layers.Wrapper):
        return any(isinstance(inner, _DROPOUT) for inner in nested_layers(layer.layer))
    return isinstance(layer, _DROPOUT)


def _chain(model: keras.Model) -> list[keras.Layer]:
    """Returns the model's layers if each reads only the one before it, and otherwise no layers."""
    graph = Graph(model)
    read = [[id(x) for x in step.inputs] for step in graph.steps]
    made = [[id(x)] for x in (graph.inputs, *(step.outputs for step in graph.steps[:-1]))]
    is_chain = read == made and all(isinstance(x.operation, keras.Layer) for x in graph.steps)
    return [step.operation for step in graph.steps] if is_chain else []


def _layers_needing_dropout(steps: list[Step], editable_layers: set[int]) -> set[int]:
    """Returns the ids of the editable layers whose kernels read another kernel's output."""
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
    if not insert_before & editable_layers:
        raise ValueError(
            "The model has no hidden layer for dropout to follow, but in frozen parts. Add one."
        )
    return insert_before & editable_layers


def _noise_shape(layer: keras.Layer, spatial_axes: int) -> tuple[int | None, ...] | None:
    """Returns the noise shape that drops whole channels, or without spatial axes the layer's."""
    if not spatial_axes:
        return getattr(layer, "noise_shape", None)
    shared = (1,) * spatial_axes
    channels_first = getattr(layer, "data_format", None) == "channels_first"
    return (None, None, *shared) if channels_first else (None, *shared, None)


def _copy_state(original: keras.Layer, copy: keras.Layer) -> None:
    """Copies the weights, and any adapted vocabulary, which is in neither config nor weights."""
    for source, target in zip(_lookups(original), _lookups(copy), strict=True):
        is_weighted = source.output_mode == "tf_idf"
        weights = {"idf_weights": source.idf_weights.numpy()} if is_weighted else {}
        target.set_vocabulary(source.get_vocabulary(), **weights)
    copy.set_weights(original.get_weights())
    for layer in nested_layers(copy):
        if isinstance(layer, layers.Normalization):
            layer.finalize_state()  # it caches its statistics


def _copy_trainable(original: keras.Layer, copy: keras.Layer) -> None:
    """Copies `trainable` to each sublayer and each variable.

    A config has only the layer's own flag, which does not reach sublayers that `build` makes.
    """
    # Outer layers come first, because setting a layer's flag overwrites those inside it.
    with_weights = ([x for x in nested_layers(root) if x.weights] for root in (original, copy))
    for source, target in zip(*with_weights, strict=True):
        target.trainable = source.trainable
    for source, target in zip(original.weights, copy.weights, strict=True):
        target.trainable = source.trainable


def _lookups(layer: keras.Layer) -> list[keras.Layer]:
    kinds = layers.StringLookup | layers.IntegerLookup
    return [inner for inner in nested_layers(layer) if isinstance(inner, kinds)]


class _Converter:
    """Copies layers and models, and replaces or inserts dropout as it goes.

    Args:
        editable_layers: The ids of the layers that may be changed.
        insert_before: The ids of the layers that get a new dropout layer before them.
    """

    def __init__(
        self, strategy: str, rate: float | None, editable_layers: set[int], insert_before: set[int]
    ) -> None:
        self._strategy, self._rate, self._editable, self._insert_before = (
            strategy,
            rate,
            editable_layers,
            insert_before,
        )
        self._copies: dict[int, Any] = {}  # so that a shared layer stays shared
        self._inserted: dict[int, BayesianDropout] = {}
        self._changed: list[str] = []
        self.copied: list[tuple[keras.Layer, keras.Layer]] = []
        self.copied_models: list[tuple[keras.Model, keras.Model]] = []  # inner ones first

    def summary(self) -> str:
        count, names = len(self._changed), ", ".join(self._changed[:_MAX_NAMED])
        more = f" and {count - _MAX_NAMED} more" if count > _MAX_NAMED else ""
        where = "before" if self._insert_before else "in place of"
        return f"Added {count} dropout layer{'s' * (count != 1)}, {where} {names}{more}."

    def copy(self, original: Any) -> Any:
        if id(original) not in self._copies:
            self._copies[id(original)] = self._make_copy(original)
        return self._copies[id(original)]

    def _make_copy(self, original: Any) -> Any:
        if is_graph_model(original):
            copy = self._copy_model(original)
            self.copied_models.append((original, copy))
            return copy
        if id(original) in self._editable and _has_reachable_dropout(original):
            return self._converted(original)
        # The code of a `Lambda` in memory is the user's own, so there is nothing to guard against.
        options = {"safe_mode": False} if isinstance(original, layers.Lambda) else {}
        copy = type(original).from_config(original.get_config(), **options)
        if isinstance(original, keras.Layer):
            self.copied.append((original, copy))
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
        if isinstance(original, _DROPOUT):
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
            if isinstance(layer, _DROPOUT) and id(layer) in self._editable
            else layers.TimeDistributed(self.copy(layer), name=layer.name)
            for layer in (_chain(inner) if is_graph_model(inner) else [inner])
        ]

    def _replacement(self, original: keras.Layer, time_axes: int) -> BayesianDropout:
        noise_shape = _noise_shape(original, _SPATIAL_AXES.get(type(original), 0))
        self._changed.append(original.name)
        rate = original.rate.mean() if isinstance(original, BayesianDropout) else original.rate
        return self._dropout(original.name, float(rate), noise_shape, time_axes, original)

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
            noise_shape = _noise_shape(inner, len(getattr(inner, "kernel_size", ())))
            self._changed.append(original.name)
            self._inserted[id(original)] = self._dropout(
                f"{original.name}_dropout",
                _INSERTED_RATE,
                noise_shape,
                int(is_time_distributed),
                original,
            )
        return [self._inserted[id(original)], self.copy(original)]

    def _dropout(
        self, name: str, rate: float, noise_shape: Any, time_axes: int, like: keras.Layer
    ) -> BayesianDropout:
        return make_dropout(
            self._strategy,
            min(max(rate, MIN_START), MAX_START) if self._rate is None else self._rate,
            rate_sharing="channel" if noise_shape is None or time_axes else "unit",
            noise_shape=noise_shape and (*[None] * time_axes, *noise_shape),
            name=name,
            dtype=like.dtype_policy,
        )
