"""The items that a user picks."""

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.likelihoods.classes import ClassLikelihood


@keras.saving.register_keras_serializable("keras_lbd")
class Multinomial(ClassLikelihood):
    """Each of a user's items is one draw from a softmax over all items."""

    kind = "multinomial"

    def mean(self, outputs: Tensor) -> Tensor:
        return ops.softmax(outputs)

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        return ops.sum(y, -1) * ops.logsumexp(outputs, -1) - ops.sum(y * outputs, -1)

    def check_targets(self, y: np.ndarray) -> None:
        if y.size and y.min() < 0:
            raise ValueError(f"Interactions must be 0, 1 or counts. Received: {y.min()}")
