"""The zoo's convolutional networks: an image classifier, and a U-Net that segments images."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import keras
from keras import layers

from keras_lbd.layers.kl import DEFAULT_PRIOR_STD
from keras_lbd.layers.strategies import make_dropout
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine.entropy_control import EntropyControlConfig
from keras_lbd.models.likelihoods.categorical import Categorical
from keras_lbd.models.zoo.blocks import (
    Activation,
    Scaling,
    channel_dropout,
    convolution,
    dense,
    image_input,
    l2_penalty,
    pooling,
)

_ENTROPY_WEIGHT = 16.0  # a channel carries far more than a dense unit does
_HEAD_WIDTH = 128
_MAX_HEAD_SIDE = 4
_PIXELS_PER_ENTROPY_WEIGHT = 16


def convnet(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    hidden: Sequence[int] = (32, 64, 128),
    activation: Activation = "relu",
    dropout: str = "lbd",
    rate: float = 0.1,
    l2: float = 0.0,
    standardise: Scaling | None = None,
    estimator: str = "disarm",
    prior_std: float = DEFAULT_PRIOR_STD,
    entropy_weight: float | str = _ENTROPY_WEIGHT,
    num_examples: int | None = None,
    **kwargs: Any,
) -> BayesianModel:
    """Builds a VGG-style image classifier. The other arguments are as in `mlp_classifier`.

    Each block halves the image, and each after the first ends by dropping whole channels. The
    first has no mask, so that it is computed once however many networks are sampled.

    Args:
        input_shape: Either `(height, width)` or `(height, width, channels)`.
        num_classes: How many classes there are; at least 2.
        hidden: Each block's channels. From the third on, a block has two convolutions.

    Returns:
        An uncompiled model from `(rows, *input_shape)` to probabilities `(rows, num_classes)`.

    Example:
        >>> import numpy as np
        >>> from keras_lbd.models import convnet
        >>> images = np.random.default_rng(0).integers(256, size=(5, 8, 8, 3))
        >>> model = convnet((8, 8, 3), num_classes=10, hidden=(4, 8), standardise=(128, 64))
        >>> model.predict_distribution(images, samples=4).mean.shape
        (5, 10)
    """
    shape, stack = image_input(input_shape, num_classes, hidden, standardise)
    for number, width in enumerate(hidden, start=1):
        if number > 2:
            stack += convolution(width, activation, l2, f"conv_{number}_first")
        convolve, *rest = convolution(width, activation, l2, f"conv_{number}")
        stack += [convolve, pooling(), *rest]  # pooling first leaves a quarter to normalise
        if number > 1:
            stack.append(channel_dropout(dropout, rate, f"dropout_{number}"))
    network = keras.Sequential([keras.Input(shape), *stack], name="convnet")
    window = [-(-side // _MAX_HEAD_SIDE) for side in network.output_shape[1:3]]
    head = [
        *([layers.AveragePooling2D(window, padding="same")] if max(window) > 1 else []),
        layers.Flatten(),
        dense(_HEAD_WIDTH, activation, l2, "dense"),
        make_dropout(dropout, rate, name="head_dropout"),
        dense(num_classes, None, l2, "output"),
    ]
    for layer in head:
        network.add(layer)
    kwargs.update(prior_std=prior_std, entropy_weight=entropy_weight, num_examples=num_examples)
    model = BayesianModel(network, estimator=estimator, **kwargs)
    return model.configure_entropy_control(EntropyControlConfig(start=_ENTROPY_WEIGHT))


def segmenter(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    ignore_label: int | None = None,
    hidden: Sequence[int] = (16, 32, 64, 96),
    activation: Activation = "relu",
    dropout: str = "lbd",
    rate: float = 0.1,
    l2: float = 0.0,
    standardise: Scaling | None = None,
    estimator: str = "disarm",
    prior_std: float = DEFAULT_PRIOR_STD,
    entropy_weight: float | str | None = None,
    num_examples: int | None = None,
    **kwargs: Any,
) -> BayesianModel:
    """Builds a U-Net that gives each pixel a class. The other arguments are as in `convnet`.

    It drops whole channels at its two coarsest levels. An image's loss is the sum over its
    labelled pixels, so by default `entropy_weight` is a sixteenth of their number.

    Args:
        input_shape: Either `(height, width)` or `(height, width, channels)`, of any size.
        num_classes: How many classes there are. Targets are class indices, `(rows, height, width)`.
        ignore_label: The target of unlabelled pixels, which count in neither loss nor metrics.
        hidden: The channels at each level, finest first.

    Returns:
        An uncompiled model from images to probabilities `(rows, height, width, num_classes)`.

    Example:
        >>> import numpy as np
        >>> from keras_lbd.models import segmenter
        >>> images = np.random.default_rng(0).random((2, 8, 12, 3))
        >>> model = segmenter((8, 12, 3), num_classes=5, ignore_label=255, hidden=(4, 8))
        >>> result = model.predict_distribution(images, samples=4)
        >>> result.mean.shape, result.entropy.shape
        ((2, 8, 12, 5), (2, 8, 12))
    """
    shape, stack = image_input(input_shape, num_classes, hidden, standardise)

    def end_block(x: Any, level: int, name: str) -> Any:
        x = _apply_layers(convolution(hidden[level], activation, l2, f"conv_{name}"), x)
        is_coarse = level >= len(hidden) - 2
        return channel_dropout(dropout, rate, f"dropout_{name}")(x) if is_coarse else x

    inputs = keras.Input(shape)
    skips = [end_block(_apply_layers(stack, inputs), 0, "down_1")]
    for level in range(1, len(hidden)):
        first = convolution(hidden[level], activation, l2, f"conv_down_{level + 1}_first")
        skips.append(
            end_block(_apply_layers([pooling(), *first], skips[-1]), level, f"down_{level + 1}")
        )
    x = skips.pop()
    for level, skip in reversed(list(enumerate(skips))):
        x = layers.Conv2DTranspose(hidden[level], 2, 2, kernel_regularizer=l2_penalty(l2))(x)
        x = layers.Cropping2D([(0, x.shape[axis] - skip.shape[axis]) for axis in (1, 2)])(x)
        x = end_block(layers.Concatenate()([x, skip]), level, f"up_{level + 1}")
    output = layers.Conv2D(num_classes, 1, kernel_regularizer=l2_penalty(l2), name="output")
    network = keras.Model(inputs, output(x), name="segmenter")
    default_weight = x.shape[1] * x.shape[2] / _PIXELS_PER_ENTROPY_WEIGHT
    entropy_weight = default_weight if entropy_weight is None else entropy_weight
    kwargs.update(prior_std=prior_std, entropy_weight=entropy_weight, num_examples=num_examples)
    model = BayesianModel(network, Categorical(ignore_label), estimator=estimator, **kwargs)
    return model.configure_entropy_control(EntropyControlConfig(start=default_weight, min_rate=0.0))


def _apply_layers(stack: Sequence[keras.Layer], x: Any) -> Any:
    return reduce(lambda x, layer: layer(x), stack, x)
