"""One run: fit, calibrate, evaluate, log and export. Every way to train ends here."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import PurePath

import keras
import mlflow
import numpy as np
from mlflow import MlflowClient

from keras_lbd.layers.graph import dropout_layers
from keras_lbd.layers.learnable import LearnableDropout
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.data.dataset import Inputs
from keras_lbd.training.data.sources import data_tags
from keras_lbd.training.evaluation import advice
from keras_lbd.training.fitting import fit_model
from keras_lbd.training.plan import Plan
from keras_lbd.training.tasks.base import Evaluation
from keras_lbd.training.tracking import artifacts, store
from keras_lbd.training.tracking.logger import MlflowLogger, rate_figures, rates_by_layer

_MOST_LOGGED_CLASSES = 100


class Observer:
    """Is told how a run is getting on. This one shows nothing."""

    def stage(self, text: str) -> None:
        """A step other than training has begun."""

    def epoch(self, member: int, epoch: int, logs: Mapping[str, float]) -> None:
        """An epoch has ended; both counted from 0."""


@dataclass
class RunResult:
    """`metrics` are the test metrics, and `others` those of what the model is set beside."""

    run_id: str
    model: Predictor
    metrics: dict[str, float]
    others: dict[str, dict[str, float]]
    class_coverage: dict[str, float]
    rates: dict[str, np.ndarray]
    warnings: list[str] = field(default_factory=list)
    model_uri: str | None = None


def run(
    plan: Plan,
    other_inputs: Inputs | None = None,
    observer: Observer | None = None,
    *,
    tags: Mapping[str, str] | None = None,
    servable: bool = True,
) -> RunResult:
    """Trains and tracks a model.

    Args:
        plan: What to train.
        other_inputs: Out-of-distribution rows, if any.
        observer: Shows progress.
        tags: For the MLflow run.
        servable: Whether to log the SavedModel and the MLflow model beside the `.keras` file.
    """
    observer = observer or Observer()
    client = store.connect()
    with _tracked(client, plan, tags or {}) as run_id:
        # A single network, or the first member, logs under the plain names.
        loggers = [
            MlflowLogger(
                max_rows=plan.task.logged_rows,
                log_artifacts=False,
                prefix=f"member_{member + 1}/" if member else "",
            )
            for member in range(len(plan.folds))
        ]
        started = time.perf_counter()
        model, held_out = fit_model(
            plan, lambda member: [loggers[member], _report_to(observer, member)]
        )
        seconds = time.perf_counter() - started
        metrics = {f"held_out_{name}": value for name, value in held_out.items()}
        store.log_metrics(client, run_id, metrics | {"train_seconds": seconds})
        artifacts.log_keras_file(client, run_id, model)

        observer.stage("Scoring the test rows")
        found = plan.task.evaluate(plan, model, other_inputs)
        result = _result(run_id, plan, model, found)
        _log_result(client, plan, result, found, loggers[0])
        if servable:
            observer.stage("Exporting")
            result.model_uri = artifacts.log_servable(client, run_id, model, plan.dataset.train.x)
    observer.stage("Done")
    return result


@contextmanager
def _tracked(client: MlflowClient, plan: Plan, tags: Mapping[str, str]) -> Iterator[str]:
    """An active MLflow run that holds the config, and ends as finished, failed or killed."""
    config = plan.config
    active = mlflow.start_run(
        experiment_id=store.experiment_id(client, config.experiment),
        run_name=config.run_name or f"{PurePath(config.data).name}-{config.dropout}",
        nested=mlflow.active_run() is not None,
        tags={"dropout": config.dropout, **data_tags(plan.dataset), **tags},
    )
    run_id, status = active.info.run_id, "FAILED"
    try:
        settings = {
            name: value for name, value in asdict(config).items() if value not in (None, ())
        }
        store.log_new_params(client, run_id, settings)
        client.log_dict(run_id, config.to_json(), store.CONFIG_FILE)
        yield run_id
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        mlflow.end_run(status)


def _report_to(observer: Observer, member: int) -> keras.callbacks.Callback:
    return keras.callbacks.LambdaCallback(on_epoch_end=partial(observer.epoch, member))


def _final_rates(model: Predictor) -> dict[str, np.ndarray]:
    """Each layer's rates, over all members."""
    members = [rates_by_layer(member) for member in getattr(model, "members", [model])]
    return {
        layer: np.concatenate([each[layer].ravel() for each in members]) for layer in members[0]
    }


def _result(run_id: str, plan: Plan, model: Predictor, found: Evaluation) -> RunResult:
    rates, scores = _final_rates(model), found.scores
    learned = (layer for layer in dropout_layers(model) if isinstance(layer, LearnableDropout))
    warnings = advice.rate_warnings({x.name: x.initial_rate for x in learned}, rates, plan.config)
    warnings += found.warnings
    return RunResult(
        run_id, model, scores.metrics, found.others, scores.class_coverage, rates, warnings
    )


def _log_result(
    client: MlflowClient, plan: Plan, result: RunResult, found: Evaluation, logger: MlflowLogger
) -> None:
    run_id = result.run_id
    metrics = {f"test_{name}": value for name, value in result.metrics.items()}
    for other, values in result.others.items():
        metrics |= {f"{other}/test_{name}": value for name, value in values.items()}
    for index, (name, share) in enumerate(
        list(result.class_coverage.items())[:_MOST_LOGGED_CLASSES]
    ):
        metrics[f"class_coverage/{index} {name}"] = share
    metrics |= {f"final_rate/{layer}": float(rate.mean()) for layer, rate in result.rates.items()}
    scales = result.model.calibration.scales()
    metrics |= {f"calibration/{name}": float(getattr(scales, name)) for name in plan.task.scales}
    store.log_metrics(client, run_id, metrics)

    client.log_dict(run_id, found.curves, store.CURVES_FILE)
    notes = {"notes": plan.dataset.notes, "warnings": [*plan.dataset.warnings, *result.warnings]}
    client.log_dict(run_id, {**notes, **result.model.metadata}, "data.json")
    for name, figure in (rate_figures(logger, result.rates) | found.figures).items():
        client.log_figure(run_id, figure, f"plots/{name}.png")
