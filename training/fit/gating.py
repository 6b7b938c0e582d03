"""Trains a network's column gates on rows that its weights never see."""

from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from keras_lbd.layers.gates import gates_of
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine.objective import unmasked_pass

_STEPS_PER_ROUND, _UPDATES_PER_ROUND = 32, 4
_ROWS, _STEP_SIZE = 256, 0.1
_DECAYS = np.array([[0.9], [0.99]], "float32")  # of Adam's two moments


class GateTraining(keras.callbacks.Callback):
    """Takes a few of Adam's steps on the gates, after every block of steps on the weights.

    One of these serves all members, so that it is compiled once. Its steps depend only on the
    model's weights and count of steps, so a fit resumes exactly.
    """

    takes_blocks = True

    def __init__(self, model: BayesianModel) -> None:
        super().__init__()
        self._update = _compiled_update(model)

    def on_rows(self, x: np.ndarray, y: np.ndarray) -> Self:
        """Chooses the rows for the next fit."""
        self._x, self._y = x, y
        return self

    def on_train_begin(self, logs: Any = None) -> None:
        self._round = self._current_round()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (current := self._current_round()) == self._round:
            return
        self._round, random = current, np.random.default_rng(current)
        for number in range(1, _UPDATES_PER_ROUND + 1):
            rows = random.integers(len(self._y), size=_ROWS)
            updates = np.array((current - 1) * _UPDATES_PER_ROUND + number, "float32")
            self._update(self._x[rows], self._y[rows], updates)

    def _current_round(self) -> int:
        return int(self.model.optimizer.iterations) // _STEPS_PER_ROUND


def _compiled_update(model: BayesianModel) -> Callable[..., None]:
    gates = gates_of(model)
    assert gates is not None

    def update(x: tf.Tensor, y: tf.Tensor, updates: tf.Tensor) -> None:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(gates.offsets.value)
            nll = model.likelihood.nll(y, unmasked_pass(model._runner, x).outputs)
            loss = tf.reduce_mean(nll)
        slope = tape.gradient(loss, gates.offsets.value)
        gates.moments.assign_add((tf.stack([slope, slope**2]) - gates.moments) * (1 - _DECAYS))
        mean, square = tf.unstack(gates.moments / (1 - _DECAYS**updates))
        gates.offsets.assign_sub(_STEP_SIZE * mean / (tf.sqrt(square) + 1e-8))

    return tf.function(update, autograph=False)
