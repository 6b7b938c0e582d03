"""Normalised gradient descent, which Keras lacks."""

from typing import Any

import keras
from keras import ops

from keras_lbd.layers.noise import Tensor


@keras.saving.register_keras_serializable("keras_lbd")
class NormalizedGradientDescent(keras.optimizers.Optimizer):
    """Moves each variable against its gradient, by a step of length `learning_rate`."""

    def __init__(self, learning_rate: Any = 0.01, **kwargs: Any) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)

    def update_step(
        self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor
    ) -> None:
        gradient = ops.convert_to_tensor(gradient, variable.dtype, sparse=False)
        length = ops.sqrt(ops.sum(ops.square(gradient)))
        step = ops.cast(learning_rate, variable.dtype) / ops.maximum(length, 1e-12)
        self.assign_sub(variable, step * gradient)
