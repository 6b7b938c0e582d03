"""Copies a Keras model, with our dropout layers in it."""

from typing import Any

import keras
from keras import layers, tree

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.consumers import kernels_of
from keras_lbd.layers.graph import Graph, is_transparent, nested_layers
from keras_lbd.layers.learnable import LEAST_START, MOST_START
from keras_lbd.layers.strategies import make_dropout

_INSERTED_RATE = 0.1
_SPATIAL_AXES = {layers.SpatialDropout1D: 1, layers.SpatialDropout2D: 2, layers.SpatialDropout3D: 3}


def convert(model: keras.Model, dropout: str = "lbd", rate: float | None = None) -> keras.Model:
    """Copies a Sequential or functional model, with its weights, for `BayesianModel`.

    Its `Dropout` and `SpatialDropout` layers become ours. If it has none, one goes before each
    dense, convolutional or recurrent layer but the first; before a convolution it drops channels.
    Until it is trained, the copy predicts as the original, which is left untouched.

    Args:
        model: A built model. Layers inside a custom layer are copied as they are.
        dropout: The strategy.
        rate: The initial rate. By default that of the layer replaced, or 0.1.

    Example:
        >>> model = BayesianModel(convert(trained), likelihood="categorical")
        >>> model.compile(keras.optimizers.Adam(1e-4))
        >>> model.fit(x, y, epochs=3)
    """
    make_dropout(dropout, _INSERTED_RATE if rate is None else rate)  # checks both arguments
    if not is_transparent(model):
        raise ValueError(
            "`convert` needs a built Sequential or functional model. Give a Sequential model a "
            "`keras.Input`. In a subclassed model, use `LearnableBernoulliDropout` yourself, and "
            "name the layers that consume it with a method `dropout_consumers()`."
        )
    converter = _Converter(dropout, rate, _places_to_insert(Graph(model)))
    copy = converter.copy(model)
    converter.copy_weights()
    return copy


def _places_to_insert(graph: Graph) -> set[int]:
    """The ids of the layers whose kernels read another kernel's output, if no dropout is there."""
    if any(isinstance(step.operation, layers.Dropout | BayesianDropout) for step in graph.steps):
        return set()
    hidden, places = set[int](), set[int]()
    for step in graph.steps:
        has_kernel = bool(kernels_of(step.operation))
        if has_kernel and id(step.inputs[0]) in hidden:
            places.add(id(step.operation))
        embeds = isinstance(step.operation, layers.Embedding)
        if has_kernel or embeds or any(id(x) in hidden for x in step.inputs):
            hidden.update(map(id, tree.flatten(step.outputs)))
    if not places:
        raise ValueError("The model has no hidden layer for dropout to follow. Add one.")
    return places


def _whole_channels(layer: keras.Layer, spatial_axes: int) -> tuple[int | None, ...] | None:
    """The noise shape that drops whole channels of the layer's input."""
    if not spatial_axes:
        return None
    shared = (1,) * spatial_axes
    channels_first = getattr(layer, "data_format", None) == "channels_first"
    return (None, None, *shared) if channels_first else (None, *shared, None)


class _Converter:
    def __init__(self, strategy: str, rate: float | None, places: set[int]) -> None:
        self._strategy, self._rate, self._places = strategy, rate, places
        self._copies: dict[int, Any] = {}  # so that a shared layer stays shared
        self._inserted: dict[int, BayesianDropout] = {}
        self._weighted: list[tuple[keras.Layer, keras.Layer]] = []

    def copy(self, original: Any) -> Any:
        if id(original) not in self._copies:
            self._copies[id(original)] = self._make_copy(original)
        return self._copies[id(original)]

    def copy_weights(self) -> None:
        for original, copy in self._weighted:
            copy.set_weights(original.get_weights())
            for layer in nested_layers(copy):
                if isinstance(layer, layers.Normalization):
                    layer.finalize_state()  # it caches its statistics

    def _make_copy(self, original: Any) -> Any:
        if isinstance(original, layers.Dropout):
            axes = _SPATIAL_AXES.get(type(original), 0)
            noise_shape = _whole_channels(original, axes) or original.noise_shape
            return self._dropout(original.name, original.rate, noise_shape, original)
        if isinstance(original, BayesianDropout):
            rate = float(original.rate.mean())
            return self._dropout(original.name, rate, original.noise_shape, original)
        if is_transparent(original) and isinstance(original, keras.Sequential):
            (x,) = original.inputs
            parts = [part for layer in original.layers for part in self._with_dropout(layer)]
            start = keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name)
            return keras.Sequential([start, *parts], name=original.name)
        if is_transparent(original):
            plain = keras.Model(original.input, original.output, name=original.name)  # uncompiled
            return keras.models.clone_model(
                plain, clone_function=lambda x: x, call_function=self._call
            )
        # The code of a `Lambda` in memory is the user's own, so there is nothing to guard against.
        options = {"safe_mode": False} if isinstance(original, layers.Lambda) else {}
        copy = type(original).from_config(original.get_config(), **options)
        if getattr(original, "weights", None):
            self._weighted.append((original, copy))
        return copy

    def _call(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        *before, copy = self._with_dropout(original)
        if before and args:
            args = (before[0](args[0]), *args[1:])
        return copy(*args, **kwargs)

    def _with_dropout(self, original: Any) -> list[Any]:
        if id(original) not in self._places:
            return [self.copy(original)]
        if id(original) not in self._inserted:
            noise_shape = _whole_channels(original, len(getattr(original, "kernel_size", ())))
            name = f"{original.name}_dropout"
            self._inserted[id(original)] = self._dropout(
                name, _INSERTED_RATE, noise_shape, original
            )
        return [self._inserted[id(original)], self.copy(original)]

    def _dropout(
        self, name: str, rate: float, noise_shape: Any, like: keras.Layer
    ) -> BayesianDropout:
        return make_dropout(
            self._strategy,
            min(max(rate, LEAST_START), MOST_START) if self._rate is None else self._rate,
            rate_sharing="channel" if noise_shape is None else "unit",
            noise_shape=noise_shape,
            name=name,
            dtype=like.dtype_policy,
        )
