"""Starts, reopens and ends MLflow runs: that of a training, and that of a model's drift tests."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import mlflow
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from keras_lbd.training.config.run_config import RunConfig, with_logged_paths
from keras_lbd.training.errors import UserError
from keras_lbd.training.tracking import store
from keras_lbd.training.tracking.delivery import (
    REPLY_SECONDS,
    briefly,
    check_client_library,
    failure,
    uninterrupted,
)
from keras_lbd.training.tracking.paths import remember_paths
from keras_lbd.training.tracking.writer import RunWriter, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NAME_TAG, _MAX_NAME_PART = "mlflow.runName", 60
_DRIFT_MODEL_TAG = "keras_lbd.drift_of"
_DRIFT_EXPERIMENT = "drift"
_MAX_DRIFT_METRICS = 200


@contextmanager
def tracked(
    config: RunConfig, unused: Collection[str], tags: Mapping[str, str], resumed: Run | None
) -> Iterator[RunWriter]:
    """Yields the writer of an active run, which ends as finished, failed or killed.

    The run holds the config, less the settings that are `unused`.
    """
    client, writer, status = store.connect(), None, "FAILED"
    try:
        with briefly():
            writer = _open(client, config, tags, resumed)
        writer.unused_params = unused
        if not (resumed or config.run_name):  # two runs may differ in any other setting too
            writer.tags({_NAME_TAG: f"{_default_name(config)}-{writer.run_id[:4]}"})
        stored = {name: value for name, value in config.to_json().items() if name not in unused}
        remember_paths(writer.run_id, stored)
        writer.documents({store.CONFIG_FILE: with_logged_paths(stored)})
        values = with_logged_paths(vars(config))
        writer.params({name: v for name in stored if (v := values.get(name)) not in (None, ())})
        yield writer
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        if writer:
            _end(writer, status)


def _open(
    client: MlflowClient, config: RunConfig, tags: Mapping[str, str], resumed: Run | None
) -> RunWriter:
    try:
        return _reopen(client, resumed) if resumed else _start(client, config, tags)
    except MlflowException as error:
        raise UserError(failure(error)) from error


@uninterrupted()
def _end(writer: RunWriter, status: str) -> None:
    try:
        writer.end(status)
    finally:
        _deactivate(status, writer.has_ended)


def _start(client: MlflowClient, config: RunConfig, tags: Mapping[str, str]) -> RunWriter:
    experiment = store.experiment_id(client, config.experiment)
    store.check_takes_files(client, experiment)
    active = store.start_run(
        experiment_id=experiment,
        run_name=shortened(config.run_name or _default_name(config)),
        nested=mlflow.active_run() is not None,
        tags={"dropout": config.dropout, "model": config.model_name, **tags},
    )
    try:
        return RunWriter(client, active.info.run_id)
    except BaseException:  # MLflow would end a run that is left active as finished
        _deactivate("FAILED", has_ended=True)
        raise


def _default_name(config: RunConfig) -> str:
    targets = "+".join(config.table_options().targets)
    parts = PurePath(config.data).name, targets, config.model_name, config.dropout
    return "-".join(part[:_MAX_NAME_PART] for part in parts if part)


def _reopen(client: MlflowClient, run: Run) -> RunWriter:
    check_client_library(run.info.artifact_uri)
    writer = RunWriter(client, run.info.run_id)  # first, since it refuses a run that is alive
    try:
        run = client.get_run(writer.run_id)
        if run.info.status == "FINISHED" or writer.is_waiting:
            raise UserError(f"Run {writer.run_id[:8]} has changed meanwhile. Try again.")
        for name in run.data.metrics:
            points = client.get_metric_history(writer.run_id, name)
            writer.logged[name] = {point.step: point.value for point in points}
        mlflow.start_run(writer.run_id, nested=mlflow.active_run() is not None)
    except BaseException:
        writer.end(None)
        raise
    return writer


def _deactivate(status: str, has_ended: bool) -> None:
    """Ends MLflow's active run. That takes a request, which must not overtake the outbox."""
    with suppress(MlflowException), briefly(REPLY_SECONDS if has_ended else 1):
        mlflow.end_run(status if has_ended else "RUNNING")


def log_drift(
    model_key: str,
    model_run: str | None,
    metrics: Mapping[str, float],
    report: dict[str, Any],
    figure: "Figure",
) -> tuple[str, int]:
    """Adds a step to the model's drift run, and returns that run's id and the step."""
    client = store.connect()
    experiment = store.experiment_id(client, _DRIFT_EXPERIMENT)
    with store.store_lock():  # two jobs must neither both create the run nor take one step
        run_id = _drift_run(client, experiment, model_key, model_run or model_key)
        step = 1 + max((x.step for x in client.get_metric_history(run_id, "rows")), default=0)
        writer = RunWriter(client, run_id, owns_run=False)
        try:
            writer.metrics(dict(list(metrics.items())[:_MAX_DRIFT_METRICS]), step)
            with writer.files("artifacts", folder=f"batch_{step:04}", tags={}) as folder:
                (folder / "drift.json").write_text(json.dumps(report, indent=2))
                figure.savefig(folder / "drift.png")
        finally:
            writer.end(None)
    return run_id, step


def _drift_run(client: MlflowClient, experiment: str, model_key: str, name: str) -> str:
    query = f"tags.`{_DRIFT_MODEL_TAG}` = '{model_key}'"
    if found := next(store.search_runs(client, query, [experiment]), None):
        return found.info.run_id
    run = client.create_run(
        experiment, tags={_DRIFT_MODEL_TAG: model_key}, run_name=f"drift-{name[:8]}"
    )
    client.set_terminated(run.info.run_id)
    return run.info.run_id
