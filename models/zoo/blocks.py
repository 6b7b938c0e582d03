"""The parts that the zoo's networks share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers
from numpy.typing import ArrayLike

from keras_lbd.layers.noise import Tensor
from keras_lbd.layers.strategies import make_dropout
from keras_lbd.models.arguments import require

Activation = str | Callable[..., Tensor] | None
Scaling = tuple[ArrayLike, ArrayLike]  # the mean and standard deviation of raw inputs

_RECTIFIERS = ("relu", "relu6", "leaky_relu", "elu", "celu", "gelu", "silu", "swish", "mish")


def _matching_initializer(activation: Activation) -> keras.Initializer:
    """Returns He's initializer for rectifiers, LeCun's for sigmoid and SELU, and else Glorot's."""
    name = keras.activations.get(activation).__name__
    if name in _RECTIFIERS:
        return keras.initializers.HeNormal()
    if name in ("sigmoid", "hard_sigmoid", "selu"):
        return keras.initializers.LecunNormal()
    return keras.initializers.GlorotNormal()


def as_shape(input_shape: int | Sequence[int]) -> tuple[int, ...]:
    """Returns one example's shape as a tuple. Users may give it as a single number."""
    return tuple(np.atleast_1d(input_shape).tolist())


def image_shape(shape: Sequence[int]) -> tuple[int, int, int] | None:
    """Returns `(height, width, channels)` if rows of `shape` can be images, and otherwise None."""
    if len(shape) == 1:
        side = math.isqrt(shape[0])
        return (side, side, 1) if side >= 8 and side**2 == shape[0] else None
    return (shape[0], shape[1], math.prod(shape[2:])) if len(shape) in (2, 3) else None


def input_layers(
    shape: tuple[int, ...], standardise: Scaling | None, wanted: tuple[int, ...]
) -> list[keras.Layer]:
    """Returns layers that standardise raw inputs by `(mean, std)`, and reshape them to `wanted`."""
    stack = []
    if standardise is not None:
        mean, std = (np.asarray(part, "float64") for part in standardise)
        axis = tuple(range(-mean.ndim, 0)) or None
        stack.append(layers.Normalization(axis, mean.tolist(), (std**2).tolist()))
    if shape != wanted:
        stack.append(layers.Flatten() if len(wanted) == 1 else layers.Reshape(wanted))
    return stack


def dense(
    width: int, activation: Activation, l2: float, name: str, initializer: Any = None
) -> keras.Layer:
    """Returns a dense layer. By default its initializer matches its activation."""
    initializer = initializer or _matching_initializer(activation)
    options = {
        "kernel_initializer": initializer,
        "kernel_regularizer": l2_penalty(l2),
        "name": name,
    }
    return layers.Dense(width, activation, **options)


def dense_body(
    input_shape: int | Sequence[int],
    standardise: Scaling | None,
    hidden: Sequence[int],
    activation: Activation,
    l2: float,
    dropout: str,
    rate: float,
    input_rate: float,
) -> list[keras.Layer]:
    """Returns an MLP's layers, from its input to the dropout after its last hidden layer."""
    shape = as_shape(input_shape)
    stack = [keras.Input(shape), *input_layers(shape, standardise, (math.prod(shape),))]
    if input_rate:
        stack.append(make_dropout(dropout, input_rate, name="input_dropout"))
    for number, width in enumerate(hidden, start=1):
        stack.append(dense(width, activation, l2, f"dense_{number}"))
        stack.append(make_dropout(dropout, rate, name=f"dropout_{number}"))
    return stack


def convolution(width: int, activation: Activation, l2: float, name: str) -> list[keras.Layer]:
    """Returns a 3x3 convolution, BatchNorm and the activation."""
    options = {"kernel_regularizer": l2_penalty(l2), "use_bias": False, "name": name}
    return [
        layers.Conv2D(width, 3, padding="same", **options),
        layers.BatchNormalization(momentum=0.9),  # Keras's 0.99 lags behind a short fit
        layers.Activation(activation),
    ]


def channel_dropout(strategy: str, rate: float, name: str) -> keras.Layer:
    """Returns a layer that drops whole channels of an image, each at its own rate."""
    return make_dropout(strategy, rate, noise_shape=(None, 1, 1, None), name=name)


def l2_penalty(l2: float) -> keras.Regularizer | None:
    """Returns a kernel regulariser, or None if `l2` is 0."""
    return keras.regularizers.L2(l2) if l2 else None


def image_input(
    input_shape: Sequence[int], num_classes: int, hidden: Sequence[int], standardise: Any
) -> tuple[tuple[int, ...], list[keras.Layer]]:
    """Checks the arguments, and returns one row's shape and the layers that make it an image."""
    shape = as_shape(input_shape)
    image = image_shape(shape)
    require("input_shape", input_shape, image is not None, "(height, width, channels)")
    require("num_classes", num_classes, num_classes >= 2, "at least 2")
    require("hidden", hidden, len(hidden) > 0, "at least one width")
    return shape, input_layers(shape, standardise, image or ())


def pooling() -> keras.Layer:
    """Makes a layer that halves an image."""
    return layers.MaxPooling2D(padding="same")
