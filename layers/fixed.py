"""The strategies with nothing to learn: `mc`, `standard` and `none`."""

from typing import Any

import keras

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.noise import Tensor


@keras.saving.register_keras_serializable("keras_lbd")
class MonteCarloDropout(BayesianDropout):
    """A fixed rate, sampled at prediction too (Gal and Ghahramani, 2016)."""


@keras.saving.register_keras_serializable("keras_lbd")
class StandardDropout(BayesianDropout):
    """A fixed rate, off at prediction."""

    samples_at_prediction = False


@keras.saving.register_keras_serializable("keras_lbd")
class NoDropout(BayesianDropout):
    """The identity. Its rate is 0 whatever is asked, which makes the KL plain weight decay."""

    samples_at_prediction = False

    def __init__(self, initial_rate: float = 0.0, **kwargs: Any) -> None:
        super().__init__(initial_rate, **kwargs)
        self.initial_rate = 0.0

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        return inputs
