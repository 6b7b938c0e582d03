"""One run, in seven steps: load, split, fit, calibrate, evaluate, log and export.

TensorFlow and MLflow take seconds to import, so the steps after the first import them as they
begin. A mistake in the flags or the data is thus reported at once.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_lbd.training.config.run_config import NETWORK_FILE
from keras_lbd.training.data.dataset import Inputs, data_tags
from keras_lbd.training.libraries import device_note, import_tensorflow
from keras_lbd.training.observer import Observer
from keras_lbd.training.request import Request

if TYPE_CHECKING:
    from mlflow.entities import Run

    from keras_lbd.training.fit.next_rows import ModelFitter, Trained
    from keras_lbd.training.fit.plan import Plan
    from keras_lbd.training.fit.time_limit import NoLimit
    from keras_lbd.training.reports.pruning import SearchLogger
    from keras_lbd.training.reports.result import RunResult
    from keras_lbd.training.tracking.logger import MemberLogger
    from keras_lbd.training.tracking.writer import RunWriter

_STAGES = {
    "": "Training",
    "backtest": "Backtesting",
    "new_groups": "Training for new groups",
    "refit": "Refitting on all rows",
    "refit_new_groups": "Refitting for new groups",
}


def train(request: Request, observer: Observer) -> "RunResult":
    """Trains the model that the user asked for, or finishes an interrupted run."""
    started = time.monotonic()
    if request.resume is None:
        resumed, config = None, request.config()
    else:
        from keras_lbd.training.fit import resuming

        resumed, config = resuming.find_unfinished(request.resume, request.settings, request.stored)

    # 1. Load the data, and hold out the test rows.
    dataset, ood_inputs = request.load(config, observer, resumed.info.run_id if resumed else None)
    if resumed:
        resuming.check_same_data(resumed, dataset)

    # 2. Split the training rows into folds, encode them, and fill in the recipe's defaults.
    import_tensorflow()
    from keras_lbd.training.fit.plan import make_plan

    plan = make_plan(config, dataset)
    observer.noted([*plan.notes, device_note()])
    observer.warn(request.warnings(plan.unused))
    return run(plan, ood_inputs, observer, resumed=resumed, started=started)


def run(
    plan: "Plan",
    ood_inputs: Inputs | None = None,
    observer: Observer | None = None,
    *,
    tags: Mapping[str, str] | None = None,
    servable: bool = True,
    resumed: "Run | None" = None,
    started: float | None = None,
    postprocess: Callable[..., Any] | None = None,
    make_fitter: Callable[..., "ModelFitter"] | None = None,
    log_more: Callable[["RunWriter", "RunResult"], None] | None = None,
) -> "RunResult":
    """Takes the steps that an MLflow run tracks. A comparison loads its data once, and starts here.

    Args:
        plan: What to train.
        ood_inputs: Out-of-distribution rows, if any.
        observer: Shows progress.
        tags: For the MLflow run.
        servable: Whether to log the SavedModel, the MLflow model and the model card too.
        resumed: An unfinished run of the same plan, to carry on in.
        started: The `time.monotonic()` from which a time limit counts. By default, now.
        postprocess: A step that follows calibration.
        make_fitter: Takes the place of `ModelFitter`, for a compared method.
        log_more: Logs further results, before the run counts as finished.
    """
    from keras_lbd.training.fit.next_rows import ModelFitter
    from keras_lbd.training.fit.time_limit import limit_of
    from keras_lbd.training.reports import card
    from keras_lbd.training.reports.pruning import SearchLogger, report_pruning
    from keras_lbd.training.reports.result import evaluate, log_result, make_result
    from keras_lbd.training.tracking import artifacts, store
    from keras_lbd.training.tracking.logger import MemberLogger
    from keras_lbd.training.tracking.runs import tracked

    config, dataset, rows, task = plan.config, plan.dataset, plan.rows, plan.task
    observer, tags = observer or Observer(), {**data_tags(dataset), **(tags or {})}
    limit = limit_of(plan, started)
    observer.limited(limit.deadline)
    with tracked(config, plan.unused, tags, resumed) as writer:
        if dataset.network and not resumed:
            with writer.files("artifacts", folder=None, tags={}) as files:
                (files / NETWORK_FILE).write_bytes(dataset.network.content)
        observer.began(writer.run_id)
        writer.params({"split": dataset.split.kind})
        writer.inputs(card.data_inputs(config, dataset, tags))
        # A single network, or the first member, logs under the plain names.
        prefixes = ["", *(f"member_{number + 1}/" for number in range(1, len(rows.folds)))]
        loggers = [MemberLogger(writer, task.logged_rows, x, dataset.spec) for x in prefixes]
        searches = [SearchLogger(writer, prefix) for prefix in prefixes]
        # A comparison trains an unfinished child anew, and would leave its checkpoints behind.
        folder = None if store.VARIANT_TAG in tags else writer.checkpoints
        fit_stage = partial(_fit, writer, observer, loggers, searches, folder, limit)
        fitter = (make_fitter or ModelFitter)(plan, fit_stage)
        refits = plan.refits and servable

        # 3 and 4. Fit a network on each fold, and calibrate them on rows that they did not see.
        fitted, held_out = fitter.fit(will_refit=refits)
        fitted = postprocess(fitted, rows, config) if postprocess else fitted
        writer.metrics({f"held_out_{name}": value for name, value in held_out.items()})
        model = plan.for_raw_rows(fitted)
        if not refits:
            artifacts.log_model_file(writer, model)  # now, so that a later failure cannot lose it
        exported = artifacts.start_export(writer) if servable and not refits else None

        # 5. Evaluate on the test rows, which nothing before has read.
        observer.stage("Scoring the test rows")
        if limit.has_cut:
            plan = replace(plan, config=replace(config, baselines=False, explain=False))
        evaluation, scored = evaluate(fitted, plan, ood_inputs), model
        if refits:  # the test rows are the newest, which matter most for what comes next
            model = fitter.refit()[0]
            artifacts.log_model_file(writer, model)
        chosen = {"chosen_epochs": fitter.epochs} if fitter.epochs else {}
        writer.metrics(chosen | {"train_seconds": fitter.seconds})
        result = make_result(
            writer.run_id, config, model, evaluation, [*dataset.notes, *plan.notes]
        )
        result.warnings += limit.cuts()
        result.is_update = store.UPDATE_TAG in tags
        result.was_refitted = refits or (result.is_update and dataset.split.kind == "time")

        # 6. Log the metrics, documents and plots.
        if config.prune:
            result.pruning, evaluation.figures["units_left"] = report_pruning(
                writer, plan.build, rows.features, scored, searches[0]
            )
        plots = log_result(writer, result, dataset.warnings, loggers[0])
        if log_more:
            log_more(writer, result)

        # 7. Export the model for serving, with its card.
        if servable:
            observer.stage("Exporting")
            model_tags = {"model": config.model_name, "dropout": config.dropout}
            artifacts.log_servable(writer, model, card.model_name(config), model_tags, exported)
            result.model_uri = writer.model_uri() if writer.is_delivered else None
            writer.text(store.CARD_FILE, card.model_card(result, plan, plots))
        writer.tags({store.DESCRIPTION_TAG: card.run_description(result, plan, has_card=servable)})
    if not writer.is_delivered:
        result.local_model = writer.model_file
    elif servable:
        result.model_uri = result.model_uri or writer.model_uri()
        result.card = writer.local_file(store.CARD_FILE)
    result.warnings += limit.overrun()
    observer.stage("Done")
    return result


def _fit(
    writer: "RunWriter",
    observer: Observer,
    loggers: Sequence["MemberLogger"],
    searches: Sequence["SearchLogger"],
    folder: Path | None,
    limit: "NoLimit",
    plan: "Plan",
) -> "Trained":
    """Fits one stage's networks. If one diverges, logs its last good state."""
    import keras

    from keras_lbd.training.fit.calibrate import assemble
    from keras_lbd.training.fit.checkpoints import DivergedError
    from keras_lbd.training.fit.members import fit_members, make_checkpoints
    from keras_lbd.training.reports.result import log_divergence

    def callbacks(by_member: Sequence[Any], member: int) -> list[keras.callbacks.Callback]:
        progress = keras.callbacks.LambdaCallback(on_epoch_end=partial(observer.epoch, member))
        return [progress] if plan.stage else [by_member[member], progress]

    observer.planned(len(plan.rows.folds), plan.config.epochs or 0, plan.task.progress_metrics)
    observer.stage(_STAGES[plan.stage])
    checkpoints = make_checkpoints(plan, folder)
    try:
        hooks = partial(callbacks, loggers), checkpoints, partial(callbacks, searches)
        members, network = fit_members(plan, *hooks, limit)
    except DivergedError as error:
        last_good = None
        if error.last_good is not None:
            model = assemble([error.last_good], plan.rows.encoder)
            model.metadata.update(plan.dataset.spec.to_metadata())
            last_good = plan.for_raw_rows(model)
        raise log_divergence(writer, error, plan.config, last_good) from None
    for logger, checkpoint in zip(
        [] if plan.stage else loggers[: len(members)], checkpoints, strict=False
    ):
        logger.log_kept_epoch(checkpoint.best_epoch)
    return members, network, checkpoints
