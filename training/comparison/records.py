"""Reads finished runs back from the store, for a summary and a report."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import Run

from keras_lbd.training.comparison.methods import FIXED_RATE_STRATEGIES
from keras_lbd.training.config.fields import Role
from keras_lbd.training.config.run_config import RunConfig, settings_with, with_logged_paths
from keras_lbd.training.data.dataset import TRAINING_TAG
from keras_lbd.training.errors import UserError, suggest
from keras_lbd.training.tracking import store

LEARNING_CURVE = "val_predictive_nll"
COSTS = ("networks", "train_seconds", "predict_ms")
SHIFT_FILE, SHIFTED_NLL = "shift.json", "test_shifted_nll"
METHOD_SETTINGS_TAG = "keras_lbd.method_settings"  # names those that the run's method sets
SHARED_FIT_TAG = "shares_fit_with"  # names the method whose run trained this one's networks


@dataclass(frozen=True)
class Record:
    """One run.

    Attributes:
        name: Of its variant, with any setting in which the chosen runs differ.
        family: Fixed-rate variants that differ only in rate share it, and are tuned as one.
        metrics: Test metrics and costs. `--json` and the CSV call the time to train `seconds` too.
        curves: `reliability` and `deferral`, on the test rows.
        history: The learning curve and each layer's mean rate, by epoch.
        shift: By kind of corruption and by metric, the values at each strength from 0, if any.
    """

    run: Run
    name: str
    family: str
    seed: int
    metrics: dict[str, float]
    curves: dict[str, Any]
    history: dict[str, list[float]]
    shift: dict[str, dict[str, list[float]]]


def choose_runs(client: MlflowClient, ids: Sequence[str], experiment: str | None) -> list[Run]:
    """Returns an experiment's scored runs and those named. A parent stands for its children."""
    runs: list[Run] = []
    if experiment is not None:
        known = {found.name: found.experiment_id for found in store.all_experiments(client)}
        if experiment not in known and experiment not in known.values():
            raise UserError(f"There is no experiment {experiment!r}. {suggest(experiment, known)}")
        query = "attributes.status = 'FINISHED'"
        runs += filter(
            _is_scored, store.search_runs(client, query, [known.get(experiment, experiment)])
        )
    for name in ids:
        run = store.find_run(client, name)
        family = list(filter(_is_scored, [run, *store.children_of(client, run, "FINISHED")]))
        if not family:
            raise UserError(
                f"Run {name} has no test metrics. Choose runs of `lbd train` or `compare`."
            )
        runs += family
    if not runs:
        raise UserError("No finished runs were chosen. Give run ids, or --experiment NAME.")
    if len({run.data.tags["task"] for run in runs}) > 1:
        raise UserError("These runs mix tasks, such as classification and regression. Choose one.")
    return list({run.info.run_id: run for run in runs}.values())


def read_records(client: MlflowClient, runs: Sequence[Run]) -> list[Record]:
    """Returns a record for each run."""
    unnamed = settings_with(Role.PLACE | Role.LABEL | Role.UNNAMED | Role.VARIANT)
    shared = _differing(runs, [each.name for each in fields(RunConfig) if each.name not in unnamed])
    if len({run.data.tags[TRAINING_TAG] for run in runs}) > 1:  # by content; paths may vary
        shared += _differing(runs, ["data"])
    rows = defaultdict(set)
    for run in runs:
        rows[_values(run, shared)].add(run.data.tags[TRAINING_TAG])
    records = []
    for run in runs:
        params = with_logged_paths(run.data.params)
        same_variant = [other for other in runs if _variant(other) == _variant(run)]
        varied = _differing(same_variant, settings_with(Role.VARIANT))
        varied = [name for name in varied if not (name == "input_rate" and "rate" in varied)]
        rest = [f"{name}={params.get(name)}" for name in shared]
        if len(rows[_values(run, shared)]) > 1:  # files in different folders may have one name
            rest.append(f"rows={run.data.tags[TRAINING_TAG][:6]}")
        name = " ".join([_variant(run), *(f"{name}={params.get(name)}" for name in varied), *rest])
        is_fixed = params["dropout"] in FIXED_RATE_STRATEGIES
        family = " ".join([_variant(run).partition(":")[0], *rest]) if is_fixed else name
        metrics = store.test_metrics(run) | {"seconds": run.data.metrics["train_seconds"]}
        metrics |= {name: run.data.metrics[name] for name in COSTS if name in run.data.metrics}
        curves, history = _document(client, run, store.CURVES_FILE), _history(client, run)
        shift = _document(client, run, SHIFT_FILE) if SHIFTED_NLL in run.data.metrics else {}
        seed = int(params["seed"])
        records.append(Record(run, name, family, seed, metrics, curves, history, shift))
    return records


def _document(client: MlflowClient, run: Run, name: str) -> Any:
    with store.downloaded(client, run, name) as path:
        return json.loads(path.read_bytes())


def _values(run: Run, names: Sequence[str]) -> tuple[str | None, ...]:
    return tuple(map(with_logged_paths(run.data.params).get, names))


def _differing(runs: Sequence[Run], names: Sequence[str]) -> list[str]:
    """Names the settings in which the runs differ.

    A setting that a run had no use for, or that its method sets, does not count as a difference.
    """
    may_be_unused = {each.name for each in fields(RunConfig) if each.metadata["applies_to"]}
    values = {name: {x.data.params.get(name) for x in runs if _counts(x, name)} for name in names}
    for name in may_be_unused.intersection(names):
        values[name].discard(None)
    return [name for name in names if len(values[name]) > 1]


def _counts(run: Run, setting: str) -> bool:
    if SHARED_FIT_TAG in run.data.tags and setting not in run.data.params:
        return False  # it is one of those that training logs
    return setting not in run.data.tags.get(METHOD_SETTINGS_TAG, "").split(",")


def _is_scored(run: Run) -> bool:
    is_held_out = any(name.startswith("held_out_") for name in run.data.metrics)
    return run.info.status == "FINISHED" and is_held_out


def _variant(run: Run) -> str:
    return run.data.tags.get(store.VARIANT_TAG) or run.data.params["dropout"]


def _history(client: MlflowClient, run: Run) -> dict[str, list[float]]:
    def values(name: str) -> list[float]:
        points = client.get_metric_history(run.info.run_id, name)
        by_step = sorted((x.step, x.value) for x in points if x.step not in repeated)
        if not by_step:
            return []
        steps, logged = zip(*by_step, strict=True)
        return np.interp(range(steps[0], steps[-1] + 1), steps, logged).tolist()

    # A curve's last point may repeat that of the epoch that was kept.
    repeated = {x.step for x in client.get_metric_history(run.info.run_id, store.KEPT_EPOCH)}

    rates = (
        name for name in run.data.metrics if name.startswith("rate/") and name.endswith("/mean")
    )
    return {name: values(name) for name in (LEARNING_CURVE, *rates)}
