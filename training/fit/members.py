"""Trains a plan's networks, and makes one model of them."""

import random
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np
from mlflow.utils.autologging_utils import disable_autologging

from keras_lbd.layers.gates import gates_of
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine.advice import CollapsedRatesWarning
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.dataset import Dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.checkpoints import Checkpoint
from keras_lbd.training.fit.familiarity import survey, with_reference
from keras_lbd.training.fit.feeding import training_batches, validation_batches
from keras_lbd.training.fit.held_out import CalibratedScore, GateTraining, HeldOutCallback
from keras_lbd.training.fit.optimizers import compile_network
from keras_lbd.training.fit.plan import Plan
from keras_lbd.training.libraries import own_random_state

Callbacks = Callable[[int], list[keras.callbacks.Callback]]  # for a member, counted from 0


def make_checkpoints(plan: Plan, folder: Path | None = None) -> list[Checkpoint]:
    """One for each member. Without a folder, they write nothing."""
    monitor = CalibratedScore.monitor if plan.scores_calibrated else plan.task.monitor
    best = (monitor if plan.config.keep_best else None, plan.config.patience or 0)
    return [
        Checkpoint(folder and folder / f"member_{number + 1}.npz", *best)
        for number in range(len(plan.rows.folds))
    ]


@own_random_state()
@disable_autologging()  # it would log each member as if it were the run's model
def fit_model(
    plan: Plan, callbacks: Callbacks = lambda member: [], checkpoints: Sequence[Checkpoint] = ()
) -> tuple[Predictor, dict[str, float]]:
    """The model, and its networks' metrics on the rows held out from each.

    Each member goes on from where its checkpoint's file left off.
    """
    config = plan.config
    random.seed(config.seed)  # from which Keras seeds each initializer and layer
    # One compiled network trains every member in turn, since compiling takes longer than a fit.
    worker = plan.build()
    steps = plan.steps_per_epoch * (config.epochs or 1)
    compile_network(worker, config, steps, len(plan.rows.folds), plan.task.compiled_metrics())
    fresh_optimizer = [variable.numpy() for variable in worker.optimizer.variables]
    # All before training, during which other libraries may draw from the same random numbers.
    members = [plan.build() for _ in plan.rows.folds] if plan.rows.folds[1:] else [worker]
    watchers: list[HeldOutCallback] = [GateTraining(worker, steps)] if gates_of(worker) else []
    watchers += [CalibratedScore(worker)] if plan.scores_calibrated else []
    for number, checkpoint in enumerate(checkpoints or make_checkpoints(plan)):
        own = [*(each.on_fold(plan.rows, number) for each in watchers), *callbacks(number)]
        worker.set_weights(members[number].get_weights())
        worker.optimizer.set_weights(fresh_optimizer)
        _fit_member(worker, plan, number, own, checkpoint)
        members[number].set_weights(worker.get_weights())

    # Before the task finishes the networks, after which they may take raw rows.
    seen = survey(members, worker, plan) if plan.judges_rows else None
    model, held_out = plan.task.finish(members, worker, plan.rows, config)
    model = described(model, plan.dataset)
    model.novelty = with_reference(seen, model, plan) if seen else None
    return model, held_out


def described(model: Predictor, dataset: Dataset) -> Predictor:
    """The model, with all that `lbd predict` must know of the data that it was trained on."""
    about: dict[str, Any] = {"task": dataset.task, "class_names": list(dataset.class_names)}
    x = dataset.train.x
    about["reads_images"] = isinstance(x, np.ndarray) and x.dtype == "uint8" and x.ndim in (3, 4)
    if dataset.targets:
        about["targets"] = {name: list(classes) for name, classes in dataset.targets.items()}
    model.metadata.update(about, schema=dataset.schema, **dataset.metadata)
    return model


def _fit_member(
    model: BayesianModel, plan: Plan, number: int, others: list[Any], checkpoint: Checkpoint
) -> None:
    fold, batches = plan.rows.folds[number], training_batches(plan, number)
    checkpoint.load(model)
    steps_done = int(model.optimizer.iterations)
    epochs_done = steps_done // plan.steps_per_epoch
    epochs = epochs_done if checkpoint.has_stalled else plan.config.epochs
    if steps_done and epochs_done != epochs:
        batches = batches.skip(steps_done)
    try:
        # The run warns of that itself, for all members together.
        with warnings.catch_warnings(action="ignore", category=CollapsedRatesWarning):
            model.fit(
                batches,
                initial_epoch=epochs_done,
                epochs=epochs,
                steps_per_epoch=plan.steps_per_epoch,
                validation_data=validation_batches(plan, fold),
                callbacks=[*plan.task.callbacks(plan.rows), *others, checkpoint],
                shuffle=False,
                verbose=0,
            )
    except BaseException:
        with suppress(UserError):  # a full disk must not hide why the fit stopped
            checkpoint.save()
        raise
