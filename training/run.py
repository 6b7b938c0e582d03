"""One run: fit, calibrate, evaluate, log and export. Every way to train ends here."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import keras
from mlflow.entities import Run

from keras_lbd.models.predictor import Predictor
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Inputs, data_tags
from keras_lbd.training.fit.checkpoints import DivergedError
from keras_lbd.training.fit.members import fit_model, make_checkpoints
from keras_lbd.training.fit.plan import Plan
from keras_lbd.training.observer import Observer
from keras_lbd.training.reports import card
from keras_lbd.training.reports.pruning import SearchLogger, report_pruning
from keras_lbd.training.result import RunResult, explained, log_result, result_of
from keras_lbd.training.tasks.base import ScoredRows, TrainingRows
from keras_lbd.training.tracking import artifacts, store
from keras_lbd.training.tracking.logger import MemberLogger
from keras_lbd.training.tracking.runs import tracked
from keras_lbd.training.tracking.writer import RunWriter


def run(
    plan: Plan,
    other_inputs: Inputs | None = None,
    observer: Observer | None = None,
    *,
    tags: Mapping[str, str] | None = None,
    servable: bool = True,
    resumed: Run | None = None,
    postprocess: Callable[[Predictor, TrainingRows, RunConfig], Predictor] | None = None,
) -> RunResult:
    """Trains and tracks a model.

    Args:
        plan: What to train.
        other_inputs: Out-of-distribution rows, if any.
        observer: Shows progress.
        tags: For the MLflow run.
        servable: Whether to log the SavedModel, the MLflow model and the model card too.
        resumed: An unfinished run of the same plan, to carry on in.
        postprocess: A compared method's post-hoc step, which follows calibration.
    """
    observer, tags = observer or Observer(), {**data_tags(plan.dataset), **(tags or {})}
    with tracked(plan.config, plan.unused, tags, resumed) as writer:
        observer.began(writer.run_id)
        writer.inputs(card.data_inputs(plan, tags))
        # A comparison trains an unfinished child anew, and would leave its checkpoints behind.
        checkpoints = None if store.VARIANT_TAG in tags else writer.checkpoints
        fitted, logger, search = _fit(plan, writer, observer, checkpoints)
        if postprocess:
            fitted = postprocess(fitted, plan.rows, plan.config)
        model = plan.for_raw_rows(fitted)
        artifacts.log_model_file(writer, model)

        observer.stage("Scoring the test rows")
        test = ScoredRows(plan.test_rows, other_inputs)
        found = plan.task.evaluate(fitted, test, plan.rows, plan.config)
        result = result_of(writer.run_id, plan.config, model, found)
        if plan.config.prune:
            result.pruning, found.figures["units_left"] = report_pruning(
                writer, plan, model, search
            )
        pictures = log_result(writer, plan, result, found, logger)
        if servable:
            observer.stage("Exporting")
            about = {name: str(vars(plan.config)[name]) for name in ("model", "dropout")}
            name = card.model_name(plan)
            artifacts.log_servable(writer, model, name, about)
            result.model_uri = writer.model_uri() if writer.is_delivered else None
            writer.text(store.CARD_FILE, card.model_card(plan, result, pictures))
        writer.tags({store.DESCRIPTION_TAG: card.run_description(plan, result)})
    if not writer.is_delivered:
        result.local_model = writer.model_file
    elif servable:
        result.model_uri = result.model_uri or writer.model_uri()
        result.card = writer.local_file(store.CARD_FILE)
    observer.stage("Done")
    return result


def _fit(
    plan: Plan, writer: RunWriter, observer: Observer, folder: Path | None
) -> tuple[Predictor, MemberLogger, SearchLogger]:
    """Returns the calibrated model, and the loggers of its first network."""
    # A single network, or the first member, logs under the plain names.
    prefixes = ["", *(f"member_{number + 2}/" for number in range(len(plan.rows.folds) - 1))]
    loggers = [MemberLogger(writer, plan.task.logged_rows, prefix) for prefix in prefixes]
    searches = [SearchLogger(writer, prefix) for prefix in prefixes]

    def progress(member: int) -> keras.callbacks.Callback:
        return keras.callbacks.LambdaCallback(on_epoch_end=partial(observer.epoch, member))

    def callbacks(member: int) -> list[keras.callbacks.Callback]:
        return [loggers[member], progress(member)]

    def search_callbacks(member: int) -> list[keras.callbacks.Callback]:
        return [searches[member], progress(member)]

    checkpoints, started = make_checkpoints(plan, folder), time.perf_counter()
    try:
        model, held_out = fit_model(plan, callbacks, checkpoints, search_callbacks)
    except DivergedError as error:
        raise explained(error, plan, writer) from None
    seconds = time.perf_counter() - started + sum(each.earlier_seconds for each in checkpoints)
    metrics = {f"held_out_{name}": value for name, value in held_out.items()}
    writer.metrics(metrics | {"train_seconds": seconds})
    return model, loggers[0], searches[0]
