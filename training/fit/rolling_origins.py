"""Fits a forecaster as time would have gone on: each period is forecast before it is learned.

The network first learns what precedes the last two periods of each series, and its errors on the
first of them calibrate the intervals. It then learns that period, and is scored on the last. At the
end it learns the last too, and both periods' errors calibrate it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.posthoc.adaptive import NORMAL_HALF_WIDTHS, fit_widths, independent_windows
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.zoo.forecaster import Forecaster, WindowEncoder
from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.data.series import SeriesRows
from keras_lbd.training.data.splits import Fold, TrainingRows
from keras_lbd.training.data.windows import WindowStream
from keras_lbd.training.evaluation.forecasts import Backtest, time_ranks
from keras_lbd.training.fit.plan import Plan

_STEPS_PER_EPOCH = 128
_LATER_EPOCH_SHARE, _LATER_RATE_SHARE = 0.25, 0.4  # of the first stage's
_MAX_CALIBRATED_SERIES, _MAX_VALIDATION_WINDOWS = 2000, 256
_MIN_NEW_SHARE = 0.2  # of the values that a stage can learn from, for it to have a period to spare


class RollingOrigins:
    """Fits and calibrates a forecaster in stages, each of which starts from the last one's weights.

    Args:
        train: Trains a stage's plan, and returns its networks first.
        previous: A model to go on from. It has learned each series up to its `learned_steps`.
        keeps_weights: Whether to leave that model's weights as they are, and only calibrate.
    """

    def __init__(
        self,
        plan: Plan,
        train: Callable[[Plan], Any],
        previous: Forecaster | None = None,
        keeps_weights: bool = False,
    ) -> None:
        assert isinstance(plan.dataset.test, SeriesRows)
        self._plan, self._train, self._previous = plan, train, previous
        self._keeps_weights = keeps_weights
        self._panel, self._tested = plan.dataset.test.panel, plan.dataset.test.since
        encoder = WindowEncoder(**self._panel.spec.encoder)
        self._encoder = encoder
        # The training windows come in chunks of one size, which XLA encodes three times as fast.
        self._encode_chunk = tf.function(self._encoded, jit_compile=True, autograph=False)
        self._scores: list[np.ndarray] = []
        self._origins: list[np.ndarray] = []

    def fit(self) -> tuple[Forecaster, dict[str, float]]:
        """Returns the model of all but the test rows, with its metrics on the period before."""
        panel, tested = self._panel, self._tested
        if self._previous:
            since = np.minimum(panel.learned_steps(), tested)
            self._start(_copy(self._previous.members[0]))
        else:
            since = 2 * tested - panel.lengths
            if np.maximum(since, 0).sum() < max(
                _MIN_NEW_SHARE * tested.clip(0).sum(), 2 * len(panel)
            ):
                since = tested
            self._start(_copy(self._trained("", since, tested, self._plan.build, is_first=True)))
        backtest = self._backtest(since, tested)
        if backtest:
            self._learn("" if self._previous else "backtest", tested)
        self._calibrate()
        metrics = backtest.metrics(self._plan.config.level) if backtest else {"wql": math.nan}
        return self._model, {name: metrics[name] for name in ("wql", "mase") if name in metrics}

    def refit(self) -> tuple[Forecaster, dict[str, float]]:
        """Returns the same model, once it has been calibrated on the test rows and learned them."""
        self._backtest(self._tested, self._panel.lengths)
        self._learn("refit", self._panel.lengths)
        self._calibrate()
        return self._model, {}

    def _start(self, network: BayesianModel) -> None:
        self._model = Forecaster(network, self._encoder)
        self._model.metadata.update(self._plan.dataset.spec.to_metadata())
        self._model.calibration = Calibration(level=self._plan.config.level)
        self._calibrate()

    def _learn(self, stage: str, until: np.ndarray) -> None:
        if not self._keeps_weights:
            network = self._model.members[0]
            trained = self._trained(stage, until, self._panel.lengths, lambda: _copy(network))
            network.set_weights(trained.get_weights())

    def _trained(
        self,
        stage: str,
        until: np.ndarray,
        validated: np.ndarray,
        build: Callable[[], BayesianModel],
        is_first: bool = False,
    ) -> BayesianModel:
        """Trains on the values before `until`, and validates on those from there to `validated`."""
        panel, config = self._panel, self._plan.config
        if not is_first:
            epochs = math.ceil((config.epochs or 1) * _LATER_EPOCH_SHARE)
            rate = (config.learning_rate or 0) * _LATER_RATE_SHARE
            # The test rows may show how training goes, but must choose nothing.
            config = replace(config, epochs=epochs, learning_rate=rate, keep_best=False, patience=0)
            validated = until
        series, origins = panel.origins(until, validated)
        if not len(series):  # nothing is held out, so the latest training windows stand in
            series = np.flatnonzero(until > 1)
            origins = np.maximum(until[series] - panel.spec.horizon, 1)
        step = math.ceil(len(series) / _MAX_VALIDATION_WINDOWS)
        series, origins = series[::step], origins[::step]
        inputs = panel.windows(series, origins, panel.spec.has_future_rows)
        held = _as_rows(self._encoded, inputs, panel.actuals(series, origins, validated))
        every = np.arange(len(held))
        stream = WindowStream(panel, until, partial(_as_rows, self._encode_chunk))
        rows = TrainingRows(held, held.x, None, [Fold(every[:0], every, every)], {}, stream)
        changes = {"build": build, "steps_per_epoch": _STEPS_PER_EPOCH, "stage": stage}
        return self._train(replace(self._plan, config=config, rows=rows, **changes))[0][0]  # type: ignore[arg-type]

    def _encoded(self, inputs: Any, actuals: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return self._encoder.encode(inputs), self._encoder.encode_targets(inputs, actuals)

    def _backtest(self, since: np.ndarray, until: np.ndarray) -> Backtest | None:
        """Scores values that the network has not seen, without and with the columns ahead."""
        step = math.ceil(len(until) / _MAX_CALIBRATED_SERIES)
        since = np.where(np.arange(len(until)) % step, until, since)
        panel, network = replace(self._panel, lengths=until), self._model.predict_distribution
        if not np.isfinite(panel.actuals(*panel.origins(since))).any():
            return None
        variants = (False, True) if panel.spec.known else (False,)
        backtests = [Backtest.of(network, panel, since, ahead) for ahead in variants]  # type: ignore[arg-type]
        self._scores.append(np.stack([each.scores for each in backtests]))
        self._origins.append(time_ranks(backtests[0].series) * 2 + len(self._origins))
        return backtests[panel.spec.has_future_rows]

    def _calibrate(self) -> None:
        model, previous = self._model, self._previous
        if not self._plan.config.calibrate:
            model.set_widths(NORMAL_HALF_WIDTHS, np.ones_like(model.step_widths))
        elif self._scores:
            scores = np.concatenate(self._scores, axis=1)
            windows = independent_windows(scores[0], np.concatenate(self._origins))
            # The later period counts twice. It is nearer to what comes, and so is its network.
            scores = np.concatenate([scores, self._scores[-1]], axis=1)
            prior = previous.calibration.half_widths if previous else None
            model.set_widths(*fit_widths(scores, windows, prior))
        elif previous:
            model.set_widths(np.array(previous.calibration.half_widths), previous.step_widths)
        else:
            model.set_widths(*fit_widths(np.empty((1, 0, self._encoder.horizon)), 0))


def _as_rows(encode: Callable[..., Any], inputs: dict[str, np.ndarray], actuals: Any) -> Rows:
    tensors = tf.nest.map_structure(tf.constant, (inputs, actuals))
    return Rows(*(each.numpy() for each in encode(*tensors)))


def _copy(network: BayesianModel) -> BayesianModel:
    """Returns a network with the same weights, which is not compiled."""
    copy = BayesianModel.from_config(network.get_config())
    copy.set_weights(network.get_weights())
    return copy
