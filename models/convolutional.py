"""The zoo's convolutional networks: a classifier and a segmenter."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import keras
from keras import layers

from keras_lbd.layers.strategies import make_dropout
from keras_lbd.models.arguments import require
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.blocks import (
    as_shape,
    channel_dropout,
    convolution,
    dense,
    image_shape,
    input_layers,
    l2_penalty,
)
from keras_lbd.models.likelihoods import Categorical

DEFAULT_CHANNEL_ENTROPY_WEIGHT = 16.0  # a channel carries far more than a dense unit does
_HEAD_WIDTH = 128
_MOST_HEAD_SIDE = 4
_PIXELS_PER_ENTROPY_WEIGHT = 16


def convnet(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    hidden: Sequence[int] = (32, 64, 128),
    activation: Any = "relu",
    dropout: str = "lbd",
    rate: float = 0.1,
    l2: float = 0.0,
    standardise: tuple[Any, Any] | None = None,
    **model_options: Any,
) -> BayesianModel:
    """A VGG-style classifier with BatchNorm. Takes the options of `mlp_classifier`.

    Each block halves the image, and each after the first ends by dropping whole channels. The
    first has no mask, so that it is computed once however many networks are sampled.

    Args:
        input_shape: `(height, width)` or `(height, width, channels)`.
        num_classes: At least 2.
        hidden: Each block's channels. From the third on, a block has two convolutions.
    """
    shape, stack = _image_input(input_shape, num_classes, hidden, standardise)
    for number, width in enumerate(hidden, start=1):
        if number > 2:
            stack += convolution(width, activation, l2, f"conv_{number}_first")
        convolve, *rest = convolution(width, activation, l2, f"conv_{number}")
        stack += [convolve, _pool(), *rest]  # pooling first leaves a quarter to normalise
        if number > 1:
            stack.append(channel_dropout(dropout, rate, f"dropout_{number}"))
    network = keras.Sequential([keras.Input(shape), *stack], name="convnet")
    window = [-(-side // _MOST_HEAD_SIDE) for side in network.output_shape[1:3]]
    head = [
        *([layers.AveragePooling2D(window, padding="same")] if max(window) > 1 else []),
        layers.Flatten(),
        dense(_HEAD_WIDTH, activation, l2, "dense"),
        make_dropout(dropout, rate, name="head_dropout"),
        dense(num_classes, None, l2, "output"),
    ]
    for layer in head:
        network.add(layer)
    model_options.setdefault("entropy_weight", DEFAULT_CHANNEL_ENTROPY_WEIGHT)
    return BayesianModel(network, "categorical", **model_options)


def segmenter(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    ignore_label: int | None = None,
    hidden: Sequence[int] = (16, 32, 64, 96),
    activation: Any = "relu",
    dropout: str = "lbd",
    rate: float = 0.1,
    l2: float = 0.0,
    standardise: tuple[Any, Any] | None = None,
    **model_options: Any,
) -> BayesianModel:
    """A U-Net that gives each pixel a class. Takes the options of `mlp_classifier`.

    It drops whole channels at its two coarsest levels. An image's loss is the sum over its
    labelled pixels, so by default `entropy_weight` is a sixteenth of their number.

    Args:
        input_shape: `(height, width)` or `(height, width, channels)`, of any size.
        num_classes: At least 2. Targets are class indices, `(rows, height, width)`.
        ignore_label: The target of unlabelled pixels, which count in neither loss nor metrics.
        hidden: The channels at each level, finest first.
    """
    shape, stack = _image_input(input_shape, num_classes, hidden, standardise)

    def finish(x: Any, level: int, name: str) -> Any:
        x = _through(convolution(hidden[level], activation, l2, f"conv_{name}"), x)
        is_coarse = level >= len(hidden) - 2
        return channel_dropout(dropout, rate, f"dropout_{name}")(x) if is_coarse else x

    inputs = keras.Input(shape)
    skips = [finish(_through(stack, inputs), 0, "down_1")]
    for level in range(1, len(hidden)):
        first = convolution(hidden[level], activation, l2, f"conv_down_{level + 1}_first")
        skips.append(finish(_through([_pool(), *first], skips[-1]), level, f"down_{level + 1}"))
    x = skips.pop()
    for level, skip in reversed(list(enumerate(skips))):
        x = layers.Conv2DTranspose(hidden[level], 2, 2, kernel_regularizer=l2_penalty(l2))(x)
        x = layers.Cropping2D([(0, x.shape[axis] - skip.shape[axis]) for axis in (1, 2)])(x)
        x = finish(layers.Concatenate()([x, skip]), level, f"up_{level + 1}")
    output = layers.Conv2D(num_classes, 1, kernel_regularizer=l2_penalty(l2), name="output")
    network = keras.Model(inputs, output(x), name="segmenter")
    model_options.setdefault("entropy_weight", pixel_entropy_weight(x.shape[1:]))
    return BayesianModel(network, Categorical(ignore_label), **model_options)


def pixel_entropy_weight(shape: Sequence[int]) -> float:
    """An `entropy_weight` that holds its own against a loss summed over an image's pixels."""
    return shape[0] * shape[1] / _PIXELS_PER_ENTROPY_WEIGHT


def _image_input(
    input_shape: Sequence[int], num_classes: int, hidden: Sequence[int], standardise: Any
) -> tuple[tuple[int, ...], list[keras.Layer]]:
    shape = as_shape(input_shape)
    image = image_shape(shape)
    require("input_shape", input_shape, image is not None, "(height, width, channels)")
    require("num_classes", num_classes, num_classes >= 2, "at least 2")
    require("hidden", hidden, len(hidden) > 0, "at least one width")
    return shape, input_layers(shape, standardise, image or ())


def _pool() -> keras.Layer:
    return layers.MaxPooling2D(padding="same")


def _through(stack: Sequence[keras.Layer], x: Any) -> Any:
    return reduce(lambda x, layer: layer(x), stack, x)
