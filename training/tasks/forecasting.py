"""The next values of each series."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.ensemble import Model
from keras_lbd.models.zoo.forecaster import Forecaster
from keras_lbd.training.config.fields import TaskTrait
from keras_lbd.training.config.options import PredictOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset, Inputs, Rows
from keras_lbd.training.data.new_rows import NewRows, Notes
from keras_lbd.training.data.panel import Panel, SeriesSpec
from keras_lbd.training.data.series import (
    SeriesRows,
    backtest_notes,
    backtest_steps,
    check_long_enough,
    read_history,
    reading_notes,
    some,
)
from keras_lbd.training.data.splits import TrainingRows
from keras_lbd.training.data.tables.writing import join_outputs
from keras_lbd.training.evaluation.forecasts import Backtest
from keras_lbd.training.evaluation.metrics import Headline, Scores
from keras_lbd.training.evaluation.sampling_error import lead, mean_interval, wilson
from keras_lbd.training.evaluation.unfamiliar import Tally
from keras_lbd.training.tasks.base import TESTING, TRAINING, Evaluation, Task
from keras_lbd.training.tasks.wording import COMPARED, Description, amount, counted, percent, quoted

NAIVE, WITH_FUTURE_ROWS = "seasonal_naive", "with_future_rows"  # among a run's other models

_CAPTIONS = {
    "forecasts_typical": "Forecasts of middling error, made before these values were known. Each "
    "band should hold the stated share of the actual values.",
    "forecasts_worst": "The same for the largest errors, in proportion to how the series moves.",
    "coverage_by_step": "How often the intervals held the actual value, at each step ahead.",
}
_log = logging.getLogger(__name__)


class Forecasting(Task):
    """Forecasting. Every model, strategy and seed is scored from the same origins."""

    has = (TaskTrait.CALIBRATION, TaskTrait.LEVEL, TaskTrait.NOISE)
    logged_rows = 0  # an epoch's loss says enough, and its windows are encoded already
    predict_flags = ("level", "quantile")
    headline = Headline("wql", "Weighted quantile loss")
    compared_metrics = ("wql", "mase", "mae", "coverage", "interval_width")
    default_summary = ("mase", "wql", "mae", "coverage", "interval_width")
    progress_metrics = ("nll", "val_nll")
    usual_output = "forecast.csv"
    row_word = "value"

    def recognises(self, model: Model) -> bool:
        return isinstance(model, Forecaster)

    def evaluate(
        self,
        model: Model,
        test: Rows,
        ood_inputs: Inputs | None,
        rows: TrainingRows,
        config: RunConfig,
    ) -> Evaluation:
        level, backtest = model.calibration.level, _backtest(model, test)
        spec, evaluation = backtest.panel.spec, Evaluation(_scores(backtest, level))
        ours, naive = evaluation.scores.metrics, backtest.errors(backtest.naive)
        evaluation.others[NAIVE], evaluation.warnings = (
            naive,
            list(evaluation.scores.warnings or ()),
        )
        if spec.known and not spec.has_future_rows:
            found = _backtest(model, test, ahead=True).metrics(level)
            evaluation.others[WITH_FUTURE_ROWS] = {k: x for k, x in found.items() if "/" not in k}
        evaluation.figures, evaluation.captions = backtest.figures(level), dict(_CAPTIONS)
        evaluation.rows = int(np.isfinite(backtest.actuals).sum())

        errors = backtest.scaled_errors_by_unit(backtest.forecasts.median)
        gains = backtest.scaled_errors_by_unit(backtest.naive) - errors
        evaluation.leads[NAIVE] = {"mase": lead(gains) if len(gains) > 1 else 0}
        if len(errors) > 1:
            evaluation.intervals["mase"] = mean_interval(errors)
        low, high = wilson(ours["coverage"], backtest.independent_errors)
        evaluation.intervals["coverage"] = float(low), float(high)
        return evaluation

    def describe(self, model: Model, evaluation: Evaluation, dataset: Dataset) -> Description:
        assert isinstance(dataset.test, SeriesRows)
        panel, metrics = dataset.test.panel, evaluation.scores.metrics
        spec, steps = panel.spec, counted(panel.spec.horizon, panel.spec.grid.step_word)
        whose = f"for each of {len(panel):,} series, from its" if len(panel) > 1 else "from its"
        columns = len(spec.known) + len(spec.fixed)
        others = f" and {counted(columns, 'other column')}" if columns else ""
        repeated = "the last season" if spec.season > 1 else "the last value"
        level = f"{model.calibration.level * 100:g}%"
        return Description(
            f"This model forecasts {quoted(spec.target)} up to {steps} ahead, {whose} "
            f"history{others}.",
            f"Its forecasts are off by {amount(metrics['mae'])} on average, against "
            f"{amount(evaluation.others[NAIVE]['mae'])} for repeating {repeated}. With every "
            f"series counting alike, it is {COMPARED[evaluation.leads[NAIVE]['mase']]} that rule.",
            f"Plan for its ranges, and not for one number: its {level} ranges held "
            f"{percent(metrics['coverage'])} of the actual values, and were "
            f"{amount(metrics['interval_width'])} wide on average.",
            "Do not trust it on a series with little history, or just after a change unlike any in "
            "the past. Its ranges widen only once the misses have been seen.",
            f"On each series' latest values, {evaluation.rows:,} in all, each forecast before it "
            "was learned. The model then learned from them too.",
        )

    def row_uses(self, dataset: Dataset, rows: TrainingRows) -> dict[str, int]:
        return {TRAINING: len(dataset.train), TESTING: len(dataset.test)}

    def read_labelled(self, model: Model, new: NewRows) -> tuple[Rows, Notes]:
        """Returns the values that came after training, or else the latest, with their history."""
        panel, warnings = read_panel(new)
        latest, is_known = (
            panel.lengths - backtest_steps(panel),
            np.isin(panel.keys, list(panel.spec.ends)),
        )
        since = np.where(is_known, np.minimum(panel.learned_steps(), panel.lengths), latest)
        is_new = bool((since < panel.lengths).any())
        check_long_enough(panel, since := since if is_new else latest)
        rows = replace(SeriesRows.of(panel, since), is_new=is_new)
        return rows, (*warnings, *reading_notes(panel), *backtest_notes(rows))

    def score(self, model: Model, rows: Rows) -> Scores:
        scores = _scores(_backtest(model, rows), model.calibration.level)
        if isinstance(rows, SeriesRows) and not rows.is_new:
            warning = "The model has learned from all these values, which flatters every score."
            return replace(scores, warnings=(f"{warning} Add later rows.",))
        return scores

    def predict_chunks(
        self, model: Model, new: NewRows, options: PredictOptions, tally: Tally
    ) -> Iterator[pd.DataFrame]:
        """Yields the rows that follow each series' last value."""
        panel, warnings = read_panel(new)
        if panel.spec.has_future_rows and (blind := ~panel.columns_ahead().any(axis=1)).any():
            warnings.append(
                f"These series have no future rows, so their forecasts do without the columns "
                f"that are known ahead: {some(panel.names[blind])}."
            )
        for warning in warnings:
            _log.warning(warning)
        network: Any = partial(
            model.predict_distribution, samples=options.samples or DEFAULT_SAMPLES
        )
        level = options.level or model.calibration.level
        yield join_outputs(*panel.next_rows(network, level, options.quantile))


def read_panel(new: NewRows) -> tuple[Panel, list[str]]:
    """Reads the series that a forecaster is given, and also returns warnings about them."""
    new.check_is_table("each series' history, with the same columns")
    return read_history(new.data, SeriesSpec.from_json(new.spec.series or {}), new.options)


def _backtest(model: Model, rows: Rows, ahead: bool = False) -> Backtest:
    """Columns count as known ahead only if the user has shown that, by giving future rows."""
    assert isinstance(rows, SeriesRows)
    network: Any = model.predict_distribution
    return Backtest.of(network, rows.panel, rows.since, ahead or rows.panel.spec.has_future_rows)


def _scores(backtest: Backtest, level: float) -> Scores:
    ours, naive = backtest.metrics(level), backtest.errors(backtest.naive)
    warnings, name = backtest.coverage_warnings(level, ours["coverage"]), next(iter(naive))
    if naive[name] < ours[name]:
        what = "season" if backtest.panel.spec.season > 1 else "value"
        warnings.append(
            f"Seasonal naive, which repeats the last {what}, beats the network: its {name} is "
            f"{naive[name]:.4g} against {ours[name]:.4g}. Use it for point forecasts, or bring "
            "more history or more series."
        )
    return Scores(ours, warnings=tuple(warnings))
