"""`lbd update` for a forecaster, which goes on through the periods that have come since."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from keras_lbd.models.zoo.forecaster import Forecaster
from keras_lbd.training.config.run_config import RunConfig, logged_path
from keras_lbd.training.data.dataset import TRAINING_TAG, data_tags
from keras_lbd.training.data.new_rows import NewRows
from keras_lbd.training.data.series import SeriesRows, backtest_steps, series_dataset
from keras_lbd.training.data.sources import TABLE_IN_MEMORY
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.next_rows import ModelFitter
from keras_lbd.training.fit.plan import Plan, make_plan
from keras_lbd.training.fit.rolling_origins import RollingOrigins
from keras_lbd.training.observer import Observer
from keras_lbd.training.reports.result import RunResult
from keras_lbd.training.run import run
from keras_lbd.training.tasks.base import Evaluation
from keras_lbd.training.tasks.forecasting import Forecasting

_TEST_SHARE = 0.2  # of the new steps, in whole horizons


def update_forecaster(
    old: Forecaster,
    stored: dict[str, Any],
    new: NewRows,
    calibrate_only: bool,
    observer: Observer,
    tags: dict[str, str],
) -> tuple[RunResult, dict[str, float]]:
    """Returns the new run, and the old model's metrics on all the values that are new to it.

    Args:
        stored: The old run's settings, if it came from one.
        tags: For the new run.
    """
    rows, _ = Forecasting().read_labelled(old, new)
    assert isinstance(rows, SeriesRows)
    if not rows.is_new:
        raise UserError(
            "The model has learned from all these values. Add later rows to the history."
        )
    panel, spec, before = rows.panel, rows.panel.spec, Forecasting().score(old, rows).metrics
    origins = math.ceil(_TEST_SHARE * (panel.lengths - rows.since).max() / spec.horizon)
    tested = np.maximum(
        rows.since, panel.lengths - min(origins * spec.horizon, backtest_steps(panel))
    )
    dataset = series_dataset(panel, tested, [f"Values that are new to the model: {len(rows):,}."])
    observer.loaded(dataset)
    observer.warn(dataset.warnings)

    source = str(new.data) if new.is_path else TABLE_IN_MEMORY
    columns = {"target": spec.target, "time": spec.time, "series": spec.series}
    own = {
        "data": source,
        "run_name": f"{Path(logged_path(source)).name}-update",
        "calibrate": True,
    }
    own |= {"horizon": spec.horizon, "level": old.calibration.level}
    plan = make_plan(RunConfig.from_settings(stored | columns | own), dataset)

    class Compared(Forecasting):
        def evaluate(self, model: Any, test: Any, *others: Any) -> Evaluation:
            evaluation = super().evaluate(model, test, *others)
            found = self.score(old, test).metrics
            evaluation.others["previous"] = {k: x for k, x in found.items() if "/" not in k}
            return evaluation

    def make_fitter(plan: Plan, train: Callable[..., Any]) -> ModelFitter:
        stages = partial(RollingOrigins, previous=old, keeps_weights=calibrate_only)
        return ModelFitter(plan, train, stages)

    observer.planned(1, 0, ())  # since there may be nothing to train
    # Another fingerprint than that of a new fit on these rows, so that none resumes this run.
    tags = tags | {TRAINING_TAG: f"update-{data_tags(dataset)[TRAINING_TAG]}"}
    result = run(replace(plan, task=Compared()), None, observer, tags=tags, make_fitter=make_fitter)
    return result, before
