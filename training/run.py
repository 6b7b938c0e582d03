"""One run: fit, calibrate, evaluate, log and export. Every way to train ends here."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import keras
import numpy as np
from mlflow.entities import Run

from keras_lbd.layers.graph import dropout_layers
from keras_lbd.layers.learnable import LearnableDropout
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.checkpoints import DivergedError
from keras_lbd.training.data.dataset import Inputs
from keras_lbd.training.data.sources import data_tags
from keras_lbd.training.evaluation import advice
from keras_lbd.training.fitting import described, fit_model, make_checkpoints
from keras_lbd.training.plan import Plan
from keras_lbd.training.tasks.base import Evaluation
from keras_lbd.training.tracking import artifacts, store
from keras_lbd.training.tracking.logger import MemberLogger, rate_figures, rates_by_layer
from keras_lbd.training.tracking.runs import tracked
from keras_lbd.training.tracking.writer import RunWriter

_MOST_LOGGED_CLASSES = 100
_LAST_GOOD_FOLDER = "last_good"


class Observer:
    """Is told how a run is getting on. This one shows nothing."""

    def began(self, run_id: str) -> None:
        """The run is in the store, and can be resumed from now on."""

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
    local_model: Path | None = None  # its `.keras` file, if the store could not take the run


def run(
    plan: Plan,
    other_inputs: Inputs | None = None,
    observer: Observer | None = None,
    *,
    tags: Mapping[str, str] | None = None,
    servable: bool = True,
    resumed: Run | None = None,
) -> RunResult:
    """Trains and tracks a model.

    Args:
        plan: What to train.
        other_inputs: Out-of-distribution rows, if any.
        observer: Shows progress.
        tags: For the MLflow run.
        servable: Whether to log the SavedModel and the MLflow model beside the `.keras` file.
        resumed: An unfinished run of the same plan, to carry on in.
    """
    observer, tags = observer or Observer(), {**data_tags(plan.dataset), **(tags or {})}
    with tracked(plan.config, tags, resumed) as writer:
        observer.began(writer.run_id)
        # A single network, or the first member, logs under the plain names.
        loggers = [
            MemberLogger(writer, plan.task.logged_rows, f"member_{member + 1}/" if member else "")
            for member in range(len(plan.folds))
        ]
        # A comparison trains an unfinished child anew, and would leave its checkpoints behind.
        folder = None if store.VARIANT_TAG in tags else writer.checkpoints
        checkpoints, started = make_checkpoints(plan, folder), time.perf_counter()
        try:
            model, held_out = fit_model(
                plan, lambda member: [loggers[member], _report_to(observer, member)], checkpoints
            )
        except DivergedError as error:
            raise _explained(error, plan, writer) from None
        seconds = time.perf_counter() - started + sum(x.earlier_seconds for x in checkpoints)
        metrics = {f"held_out_{name}": value for name, value in held_out.items()}
        writer.metrics(metrics | {"train_seconds": seconds})
        artifacts.log_model_file(writer, model)

        observer.stage("Scoring the test rows")
        found = plan.task.evaluate(plan, model, other_inputs)
        result = _result(writer.run_id, plan, model, found)
        _log_result(writer, plan, result, found, loggers[0])
        if servable:
            observer.stage("Exporting")
            artifacts.log_servable(writer, model, plan.dataset.train.x)
    if not writer.is_delivered:
        result.local_model = writer.model_file
    elif servable:
        result.model_uri = writer.model_uri()
    observer.stage("Done")
    return result


def _explained(error: DivergedError, plan: Plan, writer: RunWriter) -> DivergedError:
    """Logs what can be saved. The data was checked for NaN, which leaves the size of the steps."""
    rate, kept = plan.config.learning_rate or 0, ""
    if error.last_good is not None:
        model = described(plan.task.assemble(plan, [error.last_good]), plan.dataset)
        artifacts.log_model_file(writer, model, _LAST_GOOD_FOLDER)
        kept = f" The last good checkpoint is the run's {_LAST_GOOD_FOLDER}/{store.MODEL_FILE}."
    adam = "" if plan.config.optimizer == "adam" else ", or --optimizer adam"
    return DivergedError(
        f"{error} The likely cause is too high a learning rate ({rate:g}), or extreme values in "
        f"the data. Try `lbd train --config {writer.run_id[:8]}` with a lower --learning-rate"
        f"{adam}.{kept}"
    )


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
    writer: RunWriter, plan: Plan, result: RunResult, found: Evaluation, logger: MemberLogger
) -> None:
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
    writer.metrics(metrics)

    notes = {"notes": plan.dataset.notes, "warnings": [*plan.dataset.warnings, *result.warnings]}
    writer.documents({store.CURVES_FILE: found.curves, "data.json": notes | result.model.metadata})
    writer.figures(rate_figures(logger, result.rates) | found.figures)
