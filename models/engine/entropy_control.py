"""`entropy_weight="auto"`: held-out rows raise the weight while the model is overconfident."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_lbd.layers.base import LearnableDropout
from keras_lbd.layers.graph import dropout_layers
from keras_lbd.layers.kl import DEFAULT_ENTROPY_WEIGHT
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.engine.batches import rows_per_batch, subsample
from keras_lbd.models.engine.padding import apply_mask
from keras_lbd.models.engine.sampling import Sampler

AUTO = "auto"


class EntropyControlConfig(NamedTuple):
    """Where the weight starts, the temperature that a network should need, and the bounds.

    The best networks need a temperature a little above 1. Below the paper's weight of 1, their NLL
    gains nothing and the sampled networks cease to disagree.
    """

    start: float = DEFAULT_ENTROPY_WEIGHT
    aim: float = 1.1
    least: float = 1.0
    most: float = 1e5


# An ensemble's members want less dropout, since averaging does part of its work.
AS_MEMBER = EntropyControlConfig(start=1.0, aim=1.4, least=0.25, most=4.0)
# On pretrained features that aim drives the rates near 0.5, which leaves an ensemble too unsure.
ON_FEATURES = EntropyControlConfig(start=0.25, aim=2.0, least=0.25, most=4.0)
# A convnet on few photographs is overconfident at any rate, and high ones leave it underfitted.
ON_FEW_PHOTOGRAPHS = EntropyControlConfig(start=1.0, aim=2.0, least=1.0, most=4.0)
# Near a rate of 0 the sampled networks no longer disagree, so there the aim is lower by a margin.
_NEAR_ZERO, _MARGIN = 0.05, 0.2
_HIGHEST_RATE = 0.45  # the weight pulls towards 0.5, so past this a larger one does nothing
_LOG_SOFTNESS = np.array([-0.35, -0.05, 0.25])  # where the NLL is measured, around the aim
_RISE, _FALL = 1.5, 0.75  # of the log weight, for each unit of log temperature off the aim

_STEPS_BETWEEN_UPDATES = 64
_SAMPLES, _MAX_ROWS, _MAX_KEPT_ROWS = 4, 256, 2048


class SteeredWeight(keras.layers.Layer):
    """Holds the entropy weight among the model's weights, so that it is saved and resumed."""

    def __init__(self) -> None:
        super().__init__(name="steered_weight", dtype="float32")
        start, self.aim, self.least, self.most = EntropyControlConfig()
        self.log_weight = self.add_weight(
            (), keras.initializers.Constant(math.log(start)), trainable=False, autocast=False,
            name="log_weight",
        )  # fmt: skip
        self.built = True

    def value(self) -> Tensor:
        """Gives the weight as it stands."""
        return ops.exp(self.log_weight)


def set_course(model: Any, course: EntropyControlConfig) -> Any:
    """Gives a steered entropy weight the course that suits the network, and returns the model."""
    if (steered := model._steered) is not None:
        steered.log_weight.assign(math.log(course.start))
        steered.aim, steered.least, steered.most = course.aim, course.least, course.most
    return model


def copy_course(source: Any, model: Any) -> Any:
    """Gives a model the course of one with the same entropy weight, and returns it."""
    if (steered := source._steered) is None:
        return model
    return set_course(
        model,
        EntropyControlConfig(float(steered.value()), steered.aim, steered.least, steered.most),
    )


def steering_losses(
    sampler: Sampler, seed: Tensor, targets: Sequence[Tensor], aim: float
) -> Tensor:
    """Sums `softened_nlls` over the network's outputs."""
    samples = [tree.flatten(sampler.draw(seed, index)) for index in range(_SAMPLES)]
    outputs = map(ops.stack, zip(*samples, strict=True))
    each = zip(outputs, sampler.likelihood.parts(), targets, sampler.padding(), strict=True)
    return sum(softened_nlls(x, part, y, aim, kept) for x, part, y, kept in each)


def softened_nlls(
    outputs: Tensor, likelihood: Any, y: Tensor, aim: float, kept: Tensor | None = None
) -> Tensor:
    """Gives the sampled networks' predictive NLL at each softness that steering compares."""
    y = apply_mask(y, kept)
    each = (likelihood.softened_nll(y, outputs, aim * math.exp(log)) for log in _LOG_SOFTNESS)
    return ops.stack([-ops.mean(apply_mask(ops.logsumexp(-nll, axis=0), kept)) for nll in each])


def overconfidence(nlls: np.ndarray) -> float:
    """Gives the log of the best temperature over the aim, from a parabola through the NLLs."""
    candidates = np.linspace(-0.5, 0.5, 101)
    parabola = np.polynomial.Polynomial.fit(_LOG_SOFTNESS, nlls, 2)
    return float(candidates[parabola(candidates).argmin()])


def log_weight_change(overconfidence: float, highest_rate: float) -> float:
    """Says how far to move the log of the weight, given the highest of the layers' mean rates."""
    error = overconfidence + (_MARGIN if highest_rate < _NEAR_ZERO else 0)
    if error < 0:
        return _FALL * error
    return _RISE * error if highest_rate < _HIGHEST_RATE else 0.0


class Steering(keras.callbacks.Callback):
    """Moves the model's entropy weight every few dozen steps, and logs it after each epoch.

    What it does depends only on the weights and the count of steps, so a fit resumes exactly.
    """

    takes_blocks = True  # `fit` may still run many steps between two of its calls

    def __init__(self, validation_data: Any) -> None:
        super().__init__()
        rows = subsample(validation_data, _MAX_KEPT_ROWS)
        if rows is None or rows[1] is None:
            raise ValueError(
                '`entropy_weight="auto"` is steered by held-out rows. Give `fit` a '
                "`validation_split`, or `validation_data` that can be read more than once."
            )
        self._rows, self._count = rows, len(tree.flatten(rows)[0])
        row_values = sum(part[0].size for part in tree.flatten(rows[0]))
        self._size = min(self._count, _MAX_ROWS, max(rows_per_batch(row_values) // 4, 1))

    def on_train_begin(self, logs: Any = None) -> None:
        self._round = self._current_round()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (current := self._current_round()) > self._round:
            self._round = current
            self._steer()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs["entropy_weight"] = float(self.model._steered.value())

    def _current_round(self) -> int:
        return int(self.model.optimizer.iterations) // _STEPS_BETWEEN_UPDATES

    def _steer(self) -> None:
        learning = [x for x in dropout_layers(self.model) if isinstance(x, LearnableDropout)]
        chosen = np.random.default_rng(self._round).choice(self._count, self._size, replace=False)
        x, y = tree.map_structure(operator.itemgetter(chosen), self._rows)
        nlls = self.model._softened_nlls(x, y, self._round, self.model._steered.aim)
        if not (learning and np.isfinite(nlls).all()):
            return
        highest_rate = max(float(layer.rate.mean()) for layer in learning)
        change = log_weight_change(overconfidence(nlls), highest_rate)
        steered = self.model._steered
        bounds = np.log([steered.least, steered.most])
        steered.log_weight.assign(np.clip(float(steered.log_weight) + change, *bounds))
