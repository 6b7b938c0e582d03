"""The `lbd` strategy."""

import keras

from keras_lbd.layers.learnable import LearnableDropout


@keras.saving.register_keras_serializable("keras_lbd")
class LearnableBernoulliDropout(LearnableDropout):
    """Dropout that learns its rates (Boluki et al., 2020).

    In training it returns `x * z / p`, with `z ~ Bernoulli(p)` drawn for each example and
    `p = 1 - rate`; otherwise it is the identity. Backpropagation reaches `p` through `1 / p` and
    the KL term. The part that passes through the discrete `z` comes from the estimator of the
    `BayesianModel` that trains the network, so rates learn only inside one.

    Args:
        initial_rate: The probability of dropping a unit before training.
        rate_sharing: One rate per `"unit"`, `"channel"` (last axis) or `"layer"`.
        noise_shape: Which units share a mask, as in `keras.layers.Dropout`.
        seed: Seeds the masks drawn in training.
        **kwargs: Keras's own arguments, such as `name`, `dtype` and `trainable`.

    Example:
        >>> dropout = LearnableBernoulliDropout(initial_rate=0.2)
        >>> x = dropout(keras.layers.Dense(128, "relu")(x))
        >>> dropout.rate.shape
        (128,)
    """

    @property
    def needs_estimator(self) -> bool:
        return bool(self.trainable)
