"""One run: fit, calibrate, evaluate, log and export. Every way to train ends here."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any

import keras
import mlflow
import numpy as np
from mlflow import MlflowClient

from keras_lbd.layers.graph import dropout_layers
from keras_lbd.layers.learnable import LearnableDropout
from keras_lbd.models.calibration import Calibration
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.data.dataset import Inputs, take
from keras_lbd.training.data.sources import data_tags
from keras_lbd.training.evaluation import advice, scoring
from keras_lbd.training.evaluation.baselines import score_baselines
from keras_lbd.training.fitting import fit_model
from keras_lbd.training.plan import Plan
from keras_lbd.training.tracking import artifacts, plots, store
from keras_lbd.training.tracking.logger import MlflowLogger, rate_figures, rates_by_layer

_MOST_OTHER_ROWS = 10_000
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
            MlflowLogger(log_artifacts=False, prefix=f"member_{member + 1}/" if member else "")
            for member in range(len(plan.folds))
        ]
        started = time.perf_counter()
        model, nll = fit_model(plan, lambda member: [loggers[member], _report_to(observer, member)])
        seconds = time.perf_counter() - started
        store.log_metrics(client, run_id, {"train_seconds": seconds, "held_out_nll": nll})
        artifacts.log_keras_file(client, run_id, model)

        observer.stage("Scoring the test rows")
        result, curves = _evaluate(run_id, plan, model, other_inputs)
        _log_result(client, plan, result, curves, loggers[0])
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


def _evaluate(
    run_id: str, plan: Plan, model: Predictor, other_inputs: Inputs | None
) -> tuple[RunResult, dict[str, Any]]:
    """The only place that reads the test rows. Nothing found here changes the model."""
    config, dataset, test = plan.config, plan.dataset, plan.dataset.test
    prediction = model.predict_distribution(test.x)
    scores = scoring.score(test.y, prediction, model.calibration, dataset.class_names)
    metrics, others = dict(scores.metrics), {}
    reliability = {"model": scoring.reliability_curve(test.y, prediction)}
    if config.calibrate:
        fitted, model.calibration = model.calibration, Calibration(level=config.level)
        raw = model.predict_distribution(test.x)
        others["uncalibrated"] = scoring.score(test.y, raw, model.calibration, ()).metrics
        reliability["before calibration"] = scoring.reliability_curve(test.y, raw)
        model.calibration = fitted
    if other_inputs is not None:
        unusual = model.predict_distribution(take(other_inputs, slice(_MOST_OTHER_ROWS)))
        metrics |= scoring.detection_metrics(prediction, unusual)
    if plan.columns and config.baselines:
        others |= score_baselines(dataset, plan.columns)

    members = [rates_by_layer(member) for member in getattr(model, "members", [model])]
    rates = {
        layer: np.concatenate([each[layer].ravel() for each in members]) for layer in members[0]
    }
    learned = (layer for layer in dropout_layers(model) if isinstance(layer, LearnableDropout))
    warnings = advice.rate_warnings({x.name: x.initial_rate for x in learned}, rates, config)
    warnings += advice.coverage_warnings(scores, len(test), config.level)
    curves = {
        "reliability": reliability,
        "deferral": scoring.risk_coverage_curve(test.y, prediction),
    }
    return RunResult(run_id, model, metrics, others, scores.class_coverage, rates, warnings), curves


def _log_result(
    client: MlflowClient,
    plan: Plan,
    result: RunResult,
    curves: dict[str, Any],
    logger: MlflowLogger,
) -> None:
    run_id, classification = result.run_id, bool(plan.dataset.class_names)
    metrics = {f"test_{name}": value for name, value in result.metrics.items()}
    for other, values in result.others.items():
        metrics |= {f"{other}/test_{name}": value for name, value in values.items()}
    for index, (name, share) in enumerate(
        list(result.class_coverage.items())[:_MOST_LOGGED_CLASSES]
    ):
        metrics[f"class_coverage/{index} {name}"] = share
    metrics |= {f"final_rate/{layer}": float(rate.mean()) for layer, rate in result.rates.items()}
    scales = result.model.calibration.scales()._asdict()
    used = {
        name: scale for name, scale in scales.items() if (name == "temperature") == classification
    }
    metrics |= {f"calibration/{name}": float(scale) for name, scale in used.items()}
    store.log_metrics(client, run_id, metrics)

    client.log_dict(run_id, curves, store.CURVES_FILE)
    notes = {"notes": plan.dataset.notes, "warnings": [*plan.dataset.warnings, *result.warnings]}
    client.log_dict(run_id, {**notes, **result.model.metadata}, "data.json")
    figures = rate_figures(logger, result.rates) | {
        "reliability": plots.reliability_diagram(
            curves["reliability"], classification, "test rows"
        ),
        "risk_coverage": plots.risk_coverage(curves["deferral"], classification),
    }
    for name, figure in figures.items():
        client.log_figure(run_id, figure, f"plots/{name}.png")
