"""The dropout layer of each strategy, learned or fixed."""

import math
from typing import Any

import keras
from keras import ops

from keras_lbd.layers.base import BayesianDropout, LearnableDropout
from keras_lbd.layers.noise import Tensor


@keras.saving.register_keras_serializable("keras_lbd")
class LearnableBernoulliDropout(LearnableDropout):
    """Dropout that learns its rates (Boluki et al., 2020).

    In training it returns `x * z / p`, with `z ~ Bernoulli(p)` drawn for each example and
    `p = 1 - rate`; otherwise it is the identity. Backpropagation reaches `p` through `1 / p` and
    the KL term. The part that passes through the discrete `z` comes from the estimator of the
    `BayesianModel` that trains the network, and anywhere else from DARN (Gregor et al., 2014).

    It takes the arguments of `keras.layers.Dropout`. In a stock Keras model, give it `num_examples`
    too: it then adds the network's KL term to `model.losses` in training. If the loss has no KL
    term, the rates stay fixed and a warning says so. A `BayesianModel` uses its own
    `num_examples`, `entropy_weight` and `prior_std`.

    Args:
        initial_rate: The probability of dropping a unit before training. 0 turns the layer off.
        noise_shape: Which units share a mask, as in `keras.layers.Dropout`:
            `(None, 1, 1, None)` drops whole channels of an image.
        seed: Seeds the masks drawn in training.
        rate: Keras's name for `initial_rate`.
        rate_sharing: One rate per `"unit"`, `"channel"` (last axis) or `"layer"`. Units that share
            a mask, or lie along an axis of unknown length, always share a rate.
        num_examples: The size of the training set, which divides the KL term.
        entropy_weight: How hard this layer's rates are pulled towards 0.5.
        prior_std: The standard deviation of the Gaussian prior on each of the network's kernel
            weights. Smaller values give stronger weight decay, and `math.inf` gives none.
        prior_rate: The rate that the KL term pulls towards, in place of 0.5. `convert` sets it in a
            pretrained network.
        **kwargs: Keras's own arguments, such as `name`, `dtype` and `trainable`.

    Input shape:
        Any shape, with the batch first. The output has the same shape.

    Example:
        >>> import keras
        >>> import numpy as np
        >>> from keras_lbd.layers import LearnableBernoulliDropout
        >>> x = np.random.default_rng(0).normal(size=(200, 4))
        >>> dropout = LearnableBernoulliDropout(0.2, num_examples=len(x))
        >>> hidden = keras.layers.Dense(16, "relu")
        >>> model = keras.Sequential([keras.Input((4,)), hidden, dropout, keras.layers.Dense(1)])
        >>> model.compile("adam", "mse")
        >>> history = model.fit(x, x.sum(axis=1), verbose=0)
        >>> dropout.rate.shape, bool(np.allclose(dropout.rate, 0.2))
        ((16,), False)
    """

    @property
    def needs_estimator(self) -> bool:
        return self.learns


@keras.saving.register_keras_serializable("keras_lbd")
class ConcreteDropout(LearnableDropout):
    """Dropout with a relaxed mask (Gal, Hron and Kendall, 2017).

    Returns `x * sigmoid((logit(p) - logit(u)) / temperature) / p` for uniform `u`. Gradients reach
    `p` by backpropagation, and are biased for the Bernoulli objective at any temperature above 0.
    """

    def __init__(self, *args: Any, temperature: float = 0.1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not temperature > 0:
            raise ValueError(f"`temperature` must be positive. Received: {temperature!r}")
        self.temperature = temperature

    def mask(self, noise: Tensor, keep: Tensor) -> Tensor:
        noise = ops.clip(noise, 1e-7, 1 - 1e-7)
        margin = ops.log(keep / (1 - keep)) - ops.log(noise / (1 - noise))
        return ops.sigmoid(margin / self.temperature) / keep

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"temperature": self.temperature}


def to_normal(noise: Tensor) -> Tensor:
    """Turns uniform noise into standard normal noise."""
    return math.sqrt(2) * ops.erfinv(ops.clip(2 * noise - 1, -1 + 2e-7, 1 - 2e-7))


@keras.saving.register_keras_serializable("keras_lbd")
class LearnableGaussianDropout(LearnableDropout):
    """Multiplies by `N(1, v)` with a learned variance (Kingma, Salimans and Welling, 2015).

    `v = rate / (1 - rate)` is the variance of Bernoulli dropout at that rate, so the mask's mean
    square is `1 / p` here too and the KL keeps its weight term. Its entropy term is the Gaussian's,
    `log(2 pi e v) / 2`, up to `v = 1`. Gradients reach `v` by backpropagation.
    """

    def mask(self, noise: Tensor, keep: Tensor) -> Tensor:
        return 1 + ops.sqrt((1 - keep) / keep) * to_normal(noise)

    def entropy(self, keep: Tensor) -> Tensor:
        # Rewarded without bound, the variance would run away on small data and drown the signal.
        variance = ops.minimum((1 - keep) / keep, 1.0)
        return ops.log(2 * math.pi * math.e * variance) / 2


@keras.saving.register_keras_serializable("keras_lbd")
class MonteCarloDropout(BayesianDropout):
    """Dropout at a fixed rate, which is sampled at prediction too (Gal and Ghahramani, 2016)."""


@keras.saving.register_keras_serializable("keras_lbd")
class StandardDropout(BayesianDropout):
    """Dropout at a fixed rate, which is off at prediction."""

    samples_at_prediction = False


@keras.saving.register_keras_serializable("keras_lbd")
class NoDropout(BayesianDropout):
    """The identity. Its rate is 0 whatever is asked, which makes the KL plain weight decay."""

    samples_at_prediction = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial_rate = 0.0

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        return inputs
