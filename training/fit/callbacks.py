"""Callbacks that average a network's weights, train its gates, and score its epochs.

Gates and scores use held-out rows, and go by the NLL at the best temperature. Calibration will mend
mere overconfidence, so that must neither close a gate nor end the fit.
"""

import math
from importlib import import_module
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_lbd.layers.gates import gates_of
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine.objective import unmasked_pass
from keras_lbd.models.likelihoods.base import BaseLikelihood
from keras_lbd.training.data.splits import Fold, TrainingRows
from keras_lbd.training.evaluation.ranking import means, user_metrics
from keras_lbd.training.fit.input_pipeline import validation_batches
from keras_lbd.training.fit.plan import Plan
from keras_lbd.training.fit.variables import variables_of
from keras_lbd.training.tasks.ranking import validation_users

_TEMPERATURES = np.exp(np.arange(-0.5, 2.6, 0.1), dtype="float32")
_MAX_SCORED_VALUES = 2**24
_TIE = 0.2  # in nats, for a single validation row

_STEPS_PER_ROUND, _ROWS = 32, 256
# The updates in a round, their size, and the share of the fit in which the gates move. After that,
# the weights settle behind gates that stand still. Screening leaves the gates less to do.
_GATE_SCHEDULE, _SCREENED_GATE_SCHEDULE = (4, 0.1, 1 / 2), (2, 0.14, 1 / 3)
_PULL = 0.02  # towards the gates' start, in nats over all their rows
_DECAYS = np.array([[0.9], [0.99]], "float32")  # of Adam's two moments

_SLOW_IMPORTS = ("sklearn.cluster", "scipy.optimize", "matplotlib.backends.backend_agg")

_AVERAGED_ROUNDS, _AVERAGED_SHARE = 5, 1 / 3  # how far back the average reaches, at most


class WeightAveraging(keras.callbacks.Callback):
    """Validates and keeps a moving average of the weights, while training goes on from its own.

    The average is about as good as the weights would be after the learning rate had fallen. So a
    fit can stop as soon as its held-out rows stop improving, wherever it is in its schedule.
    Keras's `use_ema` has a fixed momentum, with which a short fit's average is mostly its start.

    Attributes:
        state: What a checkpoint must hold. `own_*` exist while the model has the average.
    """

    allows_multiple_steps = True

    def __init__(self) -> None:
        super().__init__()
        self.state: dict[str, np.ndarray] = {}

    def on_train_begin(self, logs: Any = None) -> None:
        self._weights = variables_of(self.model, self.model.trainable_weights)
        self._count = len(self.model.trainable_weights)

    def on_compiling(self) -> None:
        """Traces the reading and writing of the weights, while XLA compiles the training step."""
        self._weights.trace()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._round = _current_round(self.model)
        if own := self._stored("own"):
            self._weights.write(own)
            self.state = {k: x for k, x in self.state.items() if not k.startswith("own")}

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (current := _current_round(self.model)) > self._round:
            self._round = current
            step = max(1 / _AVERAGED_ROUNDS, 1 / (1 + _AVERAGED_SHARE * current))
            values = self._weights.read()
            each = zip(self._stored("average") or values, values, strict=True)
            self._store("average", [average + step * (value - average) for average, value in each])

    def on_test_begin(self, logs: Any = None) -> None:
        if averages := self._stored("average"):
            self._store("own", self._weights.read())
            self._weights.write(averages)

    def _stored(self, kind: str) -> list[np.ndarray]:
        names = (f"{kind}_{index}" for index in range(self._count))
        return [self.state[name] for name in names if name in self.state]

    def _store(self, kind: str, values: list[np.ndarray]) -> None:
        self.state |= {f"{kind}_{index}": value for index, value in enumerate(values)}


class HeldOutCallback(keras.callbacks.Callback):
    """Base class for callbacks that all members share, so that they are traced only once."""

    allows_multiple_steps = True

    def on_fold(self, rows: TrainingRows, member: int) -> Self:
        """Takes the rows for the next fit."""
        chosen = self._choose(rows.folds[member], math.prod(rows.features.shape[1:]))
        chosen = rows.raw.by_weight(chosen)
        self._x, self._y = np.asarray(rows.features[chosen], "float32"), rows.raw.y[chosen]
        return self

    def _choose(self, fold: Fold, row_values: int) -> np.ndarray:
        raise NotImplementedError


class CalibratedScore(HeldOutCallback):
    """Adds to each epoch's logs the best temperature's NLL on the validation and gating rows."""

    monitor = ("val_calibrated_nll", "min")

    @staticmethod
    def tie(fold: Fold) -> float:
        """Returns how far two epochs' scores may differ by chance alone."""
        return _TIE / math.sqrt(len(fold.validation))

    def __init__(self, model: BayesianModel) -> None:
        super().__init__()
        self._outputs = len(_TEMPERATURES) * sum(part.width for part in model.likelihood.parts())
        self._score = tf.function(lambda x, y: calibrated_nll(model, x, y), autograph=False)

    def on_compiling(self) -> None:
        """Traces the score, while XLA compiles the training step."""
        self._measure(self._x[:1], self._y[:1])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs[self.monitor[0]] = self._measure(self._x, self._y)

    def _measure(self, x: np.ndarray, y: np.ndarray) -> float:
        # One graph for any number of rows, so that every member's score is rounded alike.
        rows = [tf.constant(x), tf.constant(y)]
        specs = [tf.TensorSpec((None, *each.shape[1:]), each.dtype) for each in rows]
        return float(self._score.get_concrete_function(*specs)(*rows))

    def _choose(self, fold: Fold, row_values: int) -> np.ndarray:
        rows = fold.choosing
        values = len(rows) * (row_values + self._outputs)
        return rows[:: math.ceil(values / _MAX_SCORED_VALUES)]


class RankingScore(keras.callbacks.Callback):
    """Adds a recommender's ranking metrics to each epoch's logs, computed without dropout."""

    def __init__(self, rows: TrainingRows) -> None:
        super().__init__()
        self._users = validation_users(rows)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        metrics = user_metrics(lambda x: self.model(x.toarray()), *self._users)
        logs.update({f"val_{name}": value for name, value in means(metrics).items()})


class GateTraining(HeldOutCallback):
    """Takes a few of Adam's steps on the gates, after every block of steps on the weights.

    They shrink along a cosine, and end part of the way through the fit's `steps`.
    They depend only on the model's weights and count of steps, so a fit resumes exactly.
    """

    def __init__(self, model: BayesianModel, steps: int, is_screened: bool = False) -> None:
        super().__init__()
        schedule = _SCREENED_GATE_SCHEDULE if is_screened else _GATE_SCHEDULE
        self._updates, self._size, share = schedule
        self._update, self._last_round = _traced_update(model), share * steps / _STEPS_PER_ROUND

    def on_train_begin(self, logs: Any = None) -> None:
        self._round = _current_round(self.model)

    def on_compiling(self) -> None:
        """Traces the update, while XLA compiles the training step."""
        if len(self._y):
            rows, number = np.zeros(_ROWS, int), np.array(1, "float32")
            self._update.get_concrete_function(self._x[rows], self._y[rows], *[number] * 3)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        current = _current_round(self.model)
        if not (self._round < current < self._last_round and len(self._y)):
            return
        size = np.array(
            self._size * math.cos(math.pi / 2 * current / self._last_round) ** 2, "float32"
        )
        self._round, random = current, np.random.default_rng(current)
        pull = np.array(_PULL / len(self._y), "float32")
        for number in range(1, self._updates + 1):
            rows = random.integers(len(self._y), size=_ROWS)
            updates = np.array((current - 1) * self._updates + number, "float32")
            self._update(self._x[rows], self._y[rows], pull, updates, size)

    def _choose(self, fold: Fold, row_values: int) -> np.ndarray:
        return fold.gating


class WarmUp(keras.callbacks.Callback):
    """Traces and imports what the rest of the run needs, while XLA compiles the training step."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan

    def on_compiling(self) -> None:
        """Is called by `BayesianModel.fit`."""
        rows, predictor = self._plan.rows, self.model.predictor
        self.model.evaluate(validation_batches(rows, rows.folds[0]).take(1), verbose=0)
        self.model.reset_metrics()
        row = rows.features[np.arange(1)]
        predictor.sample_outputs(row)
        if not predictor.one_pass_obstacle():
            predictor.sample_outputs(row, one_pass=True)
        if self._plan.fits_novelty:
            predictor.ood_features(row, 1)
        for name in _SLOW_IMPORTS:
            import_module(name)


def _current_round(model: keras.Model) -> int:
    return int(model.optimizer.iterations.numpy()) // _STEPS_PER_ROUND


def calibrated_nll(model: BayesianModel, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Returns the unmasked network's mean NLL, at the temperature that makes it lowest."""
    outputs, likelihood = tree.flatten(unmasked_pass(model.runner, x).outputs), model.likelihood
    return sum(map(_at_best_temperature, likelihood.parts(), likelihood.split(y), outputs))


def _at_best_temperature(likelihood: BaseLikelihood, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    count = len(_TEMPERATURES)
    temperatures = tf.tile(_TEMPERATURES, tf.shape(y)[:1])[:, None]
    copies = tf.repeat(tf.stop_gradient(outputs), count, axis=0)[None]
    nlls = likelihood.nll_at_temperature(tf.repeat(y, count, axis=0), copies, temperatures)
    best = tf.gather(_TEMPERATURES, tf.argmin(tf.reduce_sum(tf.reshape(nlls, (-1, count)), 0)))
    return tf.reduce_mean(likelihood.nll_at_temperature(y, outputs[None], best))


def _traced_update(model: BayesianModel) -> Any:
    gates = gates_of(model)
    assert gates is not None

    def update(
        x: tf.Tensor, y: tf.Tensor, pull: tf.Tensor, updates: tf.Tensor, size: tf.Tensor
    ) -> None:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(gates.offsets.value)
            loss = calibrated_nll(model, x, y) + pull * tf.reduce_sum(tf.square(gates.offsets))
        slope = tape.gradient(loss, gates.offsets.value)
        gates.moments.assign_add((tf.stack([slope, slope**2]) - gates.moments) * (1 - _DECAYS))
        mean, square = tf.unstack(gates.moments / (1 - _DECAYS**updates))
        gates.offsets.assign_sub(size * mean / (tf.sqrt(square) + 1e-8))

    return tf.function(update, autograph=False)
