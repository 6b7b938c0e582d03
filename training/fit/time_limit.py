"""`--time-limit`: shares the time among a run's networks, and shortens those that need more.

A network is not stopped in the middle of its schedule, where its learning rate is still high.
The optimizer's count of steps is moved forwards instead. The learning rate, the gates and the
checkpoints all follow that count, so the whole schedule runs in the time that there is.
"""

import math
import time
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import keras
import numpy as np
from scipy.sparse import issparse

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.training.fit.next_rows import BACKTEST
from keras_lbd.training.fit.plan import Plan

# Python's share of the work grows with the graph, as tracing a training step does. So it is
# counted in such traces, whose time is measured on this machine.
_TRACES_WITH_XLA = 2.5  # that a first step takes, if it is compiled too
_TRACES_TO_FINISH, _TRACES_PER_MEMBER, _TRACES_PER_STAGE = 1.6, 0.45, 5.0

_MARGIN = 0.04  # of the limit
_MIN_XLA_SECONDS = 13
_MIN_SHARE = 0.25  # of a network's steps; with less, fewer and longer networks do better
_MIN_STEPS = 96  # that a network takes, however late it is
_MIN_CALIBRATION_ROWS = 100
_LATER_NETWORKS = 4  # in a stage that is not planned yet
_TIMED_VALUES, _MIN_TIMED_ROWS, _MAX_TIMED_ROWS = 2**17, 4, 512


class NoLimit:
    """What a run without `--time-limit` has in place of a `TimeLimit`. It cuts nothing."""

    deadline = math.inf

    @property
    def has_cut(self) -> bool:
        """Whether any step or network was left out."""
        return False

    def cuts(self) -> list[str]:
        """Says what was cut, if anything."""
        return []

    def overrun(self) -> list[str]:
        """Warns if the limit has passed."""
        return []

    def has_time_for_xla(self) -> bool:
        """Returns whether a stage is left enough time for its faster steps to repay compiling."""
        return True

    def members_in_time(self, plan: Plan, network: BayesianModel) -> Iterator[int]:
        """Numbers a stage's networks from 0, for as long as there is time to train another.

        `network` is one of them, whose predictions may be timed.
        """
        yield from range(len(plan.rows.folds))

    def pace(self, steps: int, share: float = 1.0) -> list[keras.callbacks.Callback]:
        """Returns callbacks that end a fit of `steps` within that share of its network's time."""
        return []


def limit_of(plan: Plan, started: float | None = None) -> NoLimit:
    """Returns a run's limit, which counts from the `time.monotonic()` `started`, or from now."""
    return TimeLimit(plan, started or time.monotonic()) if plan.config.time_limit else NoLimit()


class TimeLimit(NoLimit):
    """Decides how many networks a run trains, and when each must end.

    Args:
        plan: The run's own, whose config has the limit.
        started: The `time.monotonic()` from which the limit counts.
    """

    def __init__(self, plan: Plan, started: float) -> None:
        self.seconds, self._started = plan.config.time_limit or math.inf, started
        self.deadline = started + self.seconds
        self._rows = len(plan.dataset.train), len(plan.dataset.test) // (plan.config.horizon or 1)
        models = (1 + plan.refits) * (1 + (plan.dataset.split.id_column is not None))
        self._stages_left = models + plan.looks_ahead
        self._trace_seconds = self._row_seconds = 0.0
        self._step_seconds: list[float] = []
        self._planned = self._trained = self._steps = self._skipped = 0

    @property
    def has_cut(self) -> bool:
        return bool(self._skipped) or self._trained < self._planned

    def cuts(self) -> list[str]:
        cuts = []
        if self._trained < self._planned:
            cuts.append(f"trained {self._trained} of its {self._planned} networks")
        if self._skipped:
            cuts.append(f"skipped {max(self._skipped / self._steps, 0.01):.0%} of the steps")
        if not cuts:
            return []
        return [
            f"To keep to --time-limit {self.seconds:g}, this run {', '.join(cuts)}, and left out "
            "any baselines and explanations. With more time, the model may be better."
        ]

    def overrun(self) -> list[str]:
        if (taken := time.monotonic() - self._started) <= self.seconds:
            return []
        return [
            f"The run took {math.ceil(taken)} s, which is over --time-limit {self.seconds:g}. "
            "Reading, compiling, calibrating and exporting cannot be shortened."
        ]

    def has_time_for_xla(self) -> bool:
        return (self.deadline - time.monotonic()) / max(self._stages_left, 1) > _MIN_XLA_SECONDS

    def members_in_time(self, plan: Plan, network: BayesianModel) -> Iterator[int]:
        self._plan, self._stages_left = plan, max(self._stages_left - 1, 0)
        self._planned += len(plan.rows.folds)
        self._step_seconds = []
        self._row_seconds = self._row_seconds or _seconds_per_row(network, plan)
        for number in range(len(plan.rows.folds)):
            self._number = number
            if number >= self._members(time.monotonic()):
                return
            self._trained += 1
            yield number

    def pace(self, steps: int, share: float = 1.0) -> list[keras.callbacks.Callback]:
        self._steps += steps
        return [_Pace(self, steps, share)]

    def record(self, seconds: float, steps: int, is_compiled: bool) -> None:
        """Takes the time of some steps. A stage's first ones include tracing and compiling."""
        if self._step_seconds:
            self._step_seconds.append(seconds / steps)
        else:
            self._step_seconds.append(math.nan)
            traces = _TRACES_WITH_XLA if is_compiled else 1
            self._trace_seconds = self._trace_seconds or seconds / traces

    def step_seconds(self) -> float:
        """Returns what a step takes with the work between steps, or 0 until that is known."""
        recent = sorted(self._step_seconds[1:][-50:])
        return fmean(recent[:-1] or recent or [0.0])  # the longest may have traced something

    def allowance(self, start: float) -> float:
        """Returns the seconds of the current network, which began its steps at `start`."""
        return self._each(self._members(start), start)

    def skip(self, steps: int) -> None:
        """Counts steps that were left out."""
        self._skipped += steps

    def _members(self, now: float) -> int:
        """Returns the most networks that the stage can train well enough."""
        folds = self._plan.rows.folds
        if self._plan.stage == BACKTEST:  # each stands for a period of its own
            return len(folds)
        held_out = np.cumsum([len(fold.conformal) for fold in folds])
        fewest = int(np.searchsorted(held_out, min(_MIN_CALIBRATION_ROWS, held_out[-1] / 2))) + 1
        enough = _MIN_SHARE * self._plan.steps * self.step_seconds()
        counts = range(len(folds), max(fewest, self._number), -1)
        return next((x for x in counts if self._each(x, now) >= enough), max(fewest, self._number))

    def _each(self, members: int, now: float) -> float:
        """Returns the seconds for each network that is left, if this stage has so many."""
        training, test = self._rows
        held_out = np.mean([len(fold.validation) for fold in self._plan.rows.folds])
        # Calibration and novelty each predict the held-out rows, and every member the test rows.
        rows = members * (min(3 * held_out, training) + test) * (1 + self._stages_left / 2)
        traces = _TRACES_TO_FINISH + _TRACES_PER_MEMBER * members
        traces += _TRACES_PER_STAGE * self._stages_left
        reserved = traces * self._trace_seconds + rows * self._row_seconds
        left = self.deadline - self.seconds * _MARGIN - now - reserved
        networks = max(members - self._number, 1)
        return float(left / (networks + self._stages_left * min(members, _LATER_NETWORKS)))


class _Pace(keras.callbacks.Callback):
    """Skips a share of the steps after each call, so that the last falls within the time."""

    allows_multiple_steps = True

    def __init__(self, limit: TimeLimit, steps: int, share: float) -> None:
        super().__init__()
        self._limit, self._steps, self._share = limit, steps, share
        self._start: float | None = None
        self._taken = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._before = time.monotonic(), int(self.model.optimizer.iterations)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        now, done = time.monotonic(), int(self.model.optimizer.iterations)
        block = done - self._before[1]
        self._limit.record(now - self._before[0], block, self.model.jit_compile)
        self._start, self._taken = self._start or now, self._taken + block
        seconds = self._start + self._share * self._limit.allowance(self._start) - now
        affordable = seconds / (self._limit.step_seconds() or math.nan)
        affordable, left = max(affordable, _MIN_STEPS - self._taken, 0), self._steps - done
        if affordable < left:  # it is not while a step's time is unknown
            calls = math.floor(affordable / block)
            skipped = round((left / block - calls) / (calls + 1)) * block if calls else left
            self.model.optimizer.iterations.assign(done := done + skipped)
            self._limit.skip(skipped)
        self._before = now, done
        if done >= self._steps:
            self.model.stop_training = True


def _seconds_per_row(network: BayesianModel, plan: Plan) -> float:
    """Times a sampled prediction, which on many or large rows takes longer than training does."""
    count = _TIMED_VALUES // math.prod(plan.rows.features.shape[1:])
    count = np.clip(count, _MIN_TIMED_ROWS, _MAX_TIMED_ROWS)
    chosen = np.arange(plan.rows.features.shape[0])[:count]
    x = plan.rows.features[chosen]
    x = x.toarray() if issparse(x) else x
    network.predict_distribution(x[:1])  # which traces it
    started = time.monotonic()
    network.predict_distribution(x)
    return (time.monotonic() - started) / len(chosen)
