"""The zoo's U-Net."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import keras
from keras import layers

from keras_lbd.layers.kl import DEFAULT_PRIOR_STD
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine.entropy_control import EntropyControlConfig
from keras_lbd.models.likelihoods.categorical import Categorical
from keras_lbd.models.zoo.blocks import (
    Activation,
    Scaling,
    channel_dropout,
    convolution,
    image_input,
    l2_penalty,
    pooling,
)

_PIXELS_PER_ENTROPY_WEIGHT = 16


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

    Example:
        >>> model = segmenter((90, 120, 3), 11, ignore_label=255)
        >>> model.compile(optimizer="adam")
        >>> model.fit(images, masks, batch_size=8, epochs=25)
    """
    shape, stack = image_input(input_shape, num_classes, hidden, standardise)

    def finish(x: Any, level: int, name: str) -> Any:
        x = _through(convolution(hidden[level], activation, l2, f"conv_{name}"), x)
        is_coarse = level >= len(hidden) - 2
        return channel_dropout(dropout, rate, f"dropout_{name}")(x) if is_coarse else x

    inputs = keras.Input(shape)
    skips = [finish(_through(stack, inputs), 0, "down_1")]
    for level in range(1, len(hidden)):
        first = convolution(hidden[level], activation, l2, f"conv_down_{level + 1}_first")
        skips.append(finish(_through([pooling(), *first], skips[-1]), level, f"down_{level + 1}"))
    x = skips.pop()
    for level, skip in reversed(list(enumerate(skips))):
        x = layers.Conv2DTranspose(hidden[level], 2, 2, kernel_regularizer=l2_penalty(l2))(x)
        x = layers.Cropping2D([(0, x.shape[axis] - skip.shape[axis]) for axis in (1, 2)])(x)
        x = finish(layers.Concatenate()([x, skip]), level, f"up_{level + 1}")
    output = layers.Conv2D(num_classes, 1, kernel_regularizer=l2_penalty(l2), name="output")
    network = keras.Model(inputs, output(x), name="segmenter")
    usual_weight = x.shape[1] * x.shape[2] / _PIXELS_PER_ENTROPY_WEIGHT
    entropy_weight = usual_weight if entropy_weight is None else entropy_weight
    kwargs.update(prior_std=prior_std, entropy_weight=entropy_weight, num_examples=num_examples)
    model = BayesianModel(network, Categorical(ignore_label), estimator=estimator, **kwargs)
    return model.configure_entropy_control(EntropyControlConfig(start=usual_weight))


def _through(stack: Sequence[keras.Layer], x: Any) -> Any:
    return reduce(lambda x, layer: layer(x), stack, x)
