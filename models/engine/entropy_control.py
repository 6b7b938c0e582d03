"""`entropy_weight="auto"`: held-out rows raise the weight while the model is overconfident.

The weight alone spends its dropout on the units that matter least, and leaves the others at a rate
of 0. So a classifier's rates also get a floor, which rises and falls with the weight.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_lbd.layers.base import BayesianDropout, LearnableDropout
from keras_lbd.layers.graph import dropout_layers
from keras_lbd.layers.kl import DEFAULT_ENTROPY_WEIGHT
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.backend import backend
from keras_lbd.models.engine.data import conform, rows_per_batch, subsample
from keras_lbd.models.engine.runner import apply_mask
from keras_lbd.models.engine.sampling import Sampler

AUTO = "auto"

# Near a rate of 0 the sampled networks no longer disagree, so the target temperature is lowered.
_NEAR_ZERO, _MARGIN = 0.05, 0.2
_MAX_USEFUL_RATE = 0.45  # the weight pulls towards 0.5, so past this a larger one does nothing
_LOG_TEMPERATURES = np.array([-0.35, -0.05, 0.25])  # where the NLL is measured, around the target
_GAIN_UP, _GAIN_DOWN = (
    1.5,
    0.75,
)  # the log weight's step per unit of log temperature error

_FULL_FLOOR_WEIGHT = 4.0  # from here down to a weight of 1, the floor falls to 0
_LOWEST_FLOOR = 1e-5  # below any rate that a layer can have

_STEPS_BETWEEN_UPDATES = 64
_SAMPLES, _MAX_ROWS, _MAX_VALIDATION_ROWS = 4, 256, 2048


@dataclass(frozen=True)
class EntropyControlConfig:
    """The entropy weight's initial value and bounds, the target temperature, and the floor.

    The best networks need a temperature a little above 1. Below the paper's weight of 1, their NLL
    gains nothing and the sampled networks cease to disagree. `min_rate` is the floor under
    each unit's rate at its highest, and 0 leaves the floor out.
    """

    start: float = DEFAULT_ENTROPY_WEIGHT
    target_temperature: float = 1.1
    min_weight: float = 1.0
    max_weight: float = 1e5
    min_rate: float = 0.1


# An ensemble's members want less dropout, since averaging does part of its work.
AS_MEMBER = EntropyControlConfig(
    start=1.0, target_temperature=1.4, min_weight=0.25, max_weight=4.0, min_rate=0.0
)
# On pretrained features that target drives the rates near 0.5, which leaves an ensemble too unsure.
ON_FEATURES = EntropyControlConfig(
    start=0.25, target_temperature=2.0, min_weight=0.25, max_weight=4.0, min_rate=0.0
)
# A convnet on few photographs is overconfident at any rate, and high ones leave it underfitted.
ON_FEW_PHOTOGRAPHS = EntropyControlConfig(
    start=1.0, target_temperature=2.0, min_weight=1.0, max_weight=4.0, min_rate=0.0
)


class SteeredWeight(keras.layers.Layer):
    """Holds the entropy weight among the model's weights, so that it is saved and resumed."""

    def __init__(self, has_floor: bool) -> None:
        super().__init__(name="steered_weight", dtype="float32")
        self.settings = EntropyControlConfig() if has_floor else EntropyControlConfig(min_rate=0.0)
        start = keras.initializers.Constant(math.log(self.settings.start))
        self.log_weight = self.add_weight(
            (), start, trainable=False, autocast=False, name="log_weight"
        )
        self.built = True

    def value(self) -> Tensor:
        """Returns the current entropy weight."""
        return ops.exp(self.log_weight)

    def floor(self) -> Tensor:
        """Returns the current floor under the rates."""
        share = ops.clip(self.log_weight / math.log(_FULL_FLOOR_WEIGHT), 0, 1)
        return ops.maximum(self.settings.min_rate * share, _LOWEST_FLOOR)

    def floor_penalty(self, masks: Iterable[BayesianDropout]) -> Tensor:
        """Returns the mean squared log-odds by which units are under the floor, summed by layer."""
        if not self.settings.min_rate:
            return 0.0
        floor = self.floor()
        bound = ops.log((1 - floor) / floor)
        learning = (x for x in masks if isinstance(x, LearnableDropout) and x.learns)
        return sum(ops.mean(ops.square(ops.relu(x.logits() - bound))) for x in learning)

    def configure(self, settings: EntropyControlConfig) -> None:
        """Takes new settings, and resets the weight to their initial value."""
        self.settings = settings
        self.log_weight.assign(math.log(settings.start))

    def state(self) -> EntropyControlConfig:
        """Returns the settings with which another model would start from the current weight."""
        return replace(self.settings, start=float(self.value()))


class EntropyControl(keras.callbacks.Callback):
    """Moves the model's entropy weight every few dozen steps, and logs it after each epoch.

    What it does depends only on the weights and the count of steps, so a fit resumes exactly.
    """

    allows_multiple_steps = True  # `fit` may still run many steps between two of its calls

    def __init__(self, weight: SteeredWeight, validation_data: Any) -> None:
        super().__init__()
        self._weight = weight
        rows = subsample(validation_data, _MAX_VALIDATION_ROWS)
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

    def on_compiling(self) -> None:
        """Traces the measurement, while XLA compiles the training step."""
        self._measure(*tree.map_structure(lambda x: x[:1], self._rows))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (current := self._current_round()) > self._round:
            self._round = current
            self._adjust()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs["entropy_weight"] = float(self._weight.value())

    def _current_round(self) -> int:
        return int(self.model.optimizer.iterations) // _STEPS_BETWEEN_UPDATES

    def _adjust(self) -> None:
        chosen = np.random.default_rng(self._round).choice(self._count, self._size, replace=False)
        x, y = tree.map_structure(operator.itemgetter(chosen), self._rows)
        nlls, rates = self._measure(x, y)
        if not (rates and np.isfinite(nlls).all()):
            return
        change = log_weight_change(overconfidence(nlls), float(max(rates)))
        settings, log_weight = self._weight.settings, self._weight.log_weight
        bounds = np.log([settings.min_weight, settings.max_weight])
        log_weight.assign(np.clip(float(log_weight) + change, *bounds))

    def _measure(self, x: Any, y: Any) -> tuple[np.ndarray, list[np.ndarray]]:
        """Returns the rows' NLL at three temperatures, and each learned layer's mean rate."""
        predictor, target = self.model.predictor, self._weight.settings.target_temperature

        def measure(x: Any, targets: Sequence[Tensor], seed: Tensor) -> tuple[Tensor, list[Tensor]]:
            sampler = predictor.samplers(x).first
            learned = (x for x in dropout_layers(self.model) if isinstance(x, LearnableDropout))
            with sampler.rates.in_use():
                rates = [1 - ops.mean(layer.keep_probability()) for layer in learned]
            return _summed_nlls(sampler, seed, targets, target), rates

        specs, targets = predictor.input_specs, tuple(predictor.likelihood.split(y))
        target_specs = tuple(backend.spec((None, *each.shape[1:]), each.dtype) for each in targets)
        name = f"entropy control at {target} on {[(y.shape[1:], y.dtype) for y in targets]}"
        traced = predictor.traced(name, measure, [specs, target_specs, backend.spec((), "int64")])
        measured = traced(conform(x, specs), targets, self._round)
        return tree.map_structure(ops.convert_to_numpy, measured)


def _summed_nlls(
    sampler: Sampler, seed: Tensor, targets: Sequence[Tensor], target: float
) -> Tensor:
    """Sums `nlls_at_temperatures` over the network's outputs."""
    outputs = tree.flatten(sampler.stack(_SAMPLES, seed))
    each = zip(
        outputs, sampler.likelihood.parts(), targets, sampler.prefix.padding_masks(), strict=True
    )
    return sum(
        nlls_at_temperatures(x, part, y, target, padding_mask) for x, part, y, padding_mask in each
    )


def nlls_at_temperatures(
    outputs: Tensor, likelihood: Any, y: Tensor, target: float, padding_mask: Tensor | None = None
) -> Tensor:
    """Returns the sampled networks' predictive NLL at each temperature that is compared."""
    y = apply_mask(y, padding_mask)
    each = (
        likelihood.nll_at_temperature(y, outputs, target * math.exp(log))
        for log in _LOG_TEMPERATURES
    )
    return ops.stack(
        [-ops.mean(apply_mask(ops.logsumexp(-nll, axis=0), padding_mask)) for nll in each]
    )


def overconfidence(nlls: np.ndarray) -> float:
    """Returns the log of the best temperature over the target, from a parabola through the NLLs."""
    candidates = np.linspace(-0.5, 0.5, 101)
    parabola = np.polynomial.Polynomial.fit(_LOG_TEMPERATURES, nlls, 2)
    return float(candidates[parabola(candidates).argmin()])


def log_weight_change(overconfidence: float, highest_rate: float) -> float:
    """Returns the step for the log of the weight, given the highest of the layers' mean rates."""
    error = overconfidence + (_MARGIN if highest_rate < _NEAR_ZERO else 0)
    if error < 0:
        return _GAIN_DOWN * error
    return _GAIN_UP * error if highest_rate < _MAX_USEFUL_RATE else 0.0
