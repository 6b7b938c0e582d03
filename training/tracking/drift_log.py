"""Keeps each batch's drift in MLflow, as one step of a run beside the model's own."""

import json
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from mlflow import MlflowClient

from keras_lbd.training.tracking import store
from keras_lbd.training.tracking.writer import RunWriter

_MODEL_TAG = "keras_lbd.drift_of"
_EXPERIMENT = "drift"
_MAX_METRICS = 200


def log_drift(
    model_key: str,
    model_run: str | None,
    metrics: Mapping[str, float],
    report: dict[str, Any],
    figure: Figure,
) -> tuple[str, int]:
    """Adds a step to the model's drift run, and returns that run's id and the step."""
    client = store.connect()
    experiment = store.experiment_id(client, _EXPERIMENT)
    with store.store_lock():  # two jobs must neither both create the run nor take one step
        run_id = _drift_run(client, experiment, model_key, model_run or model_key)
        step = 1 + max((x.step for x in client.get_metric_history(run_id, "rows")), default=0)
        writer = RunWriter(client, run_id, owns_run=False)
        try:
            writer.metrics(dict(list(metrics.items())[:_MAX_METRICS]), step)
            with writer.files("artifacts", folder=f"batch_{step:04}", tags={}) as folder:
                (folder / "drift.json").write_text(json.dumps(report, indent=2))
                figure.savefig(folder / "drift.png")
        finally:
            writer.end(None)
    return run_id, step


def _drift_run(client: MlflowClient, experiment: str, model_key: str, name: str) -> str:
    query = f"tags.`{_MODEL_TAG}` = '{model_key}'"
    if found := next(store.search_runs(client, query, [experiment]), None):
        return found.info.run_id
    run = client.create_run(experiment, tags={_MODEL_TAG: model_key}, run_name=f"drift-{name[:8]}")
    client.set_terminated(run.info.run_id)
    return run.info.run_id
