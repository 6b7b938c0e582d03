"""The zoo's image classifier."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from keras_lbd.layers.kl import DEFAULT_PRIOR_STD
from keras_lbd.layers.strategies import make_dropout
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine.entropy_control import EntropyControlConfig
from keras_lbd.models.zoo.blocks import (
    Activation,
    Scaling,
    channel_dropout,
    convolution,
    dense,
    image_input,
    pooling,
)

_ENTROPY_WEIGHT = 16.0  # a channel carries far more than a dense unit does
_HEAD_WIDTH = 128
_MAX_HEAD_SIDE = 4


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
