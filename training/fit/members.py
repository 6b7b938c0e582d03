"""Trains a plan's networks, and makes one model of them."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from mlflow.utils.autologging_utils import disable_autologging

from keras_lbd.layers.gates import inherit_gates
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.dataset import Dataset
from keras_lbd.training.fit.checkpoints import Checkpoint
from keras_lbd.training.fit.familiarity import survey, with_reference
from keras_lbd.training.fit.held_out import CalibratedScore
from keras_lbd.training.fit.plan import Plan
from keras_lbd.training.fit.pruning import Pruner
from keras_lbd.training.fit.worker import Worker
from keras_lbd.training.libraries import own_random_state

Callbacks = Callable[[int], list[keras.callbacks.Callback]]  # for a member, counted from 0
Fitted = tuple[list[BayesianModel], BayesianModel]  # the members, and a network of their shape


def make_checkpoints(plan: Plan, folder: Path | None = None) -> list[Checkpoint]:
    """One for each member, and then for each one's search. Without a folder, they write nothing."""
    monitor = CalibratedScore.monitor if plan.scores_calibrated else plan.task.monitor
    best = (monitor if plan.config.keep_best else None, plan.config.patience or 0)
    members, searches = [], []
    for number, fold in enumerate(plan.rows.folds, start=1):
        tie = CalibratedScore.tie(fold) if plan.scores_calibrated else 0
        members.append(Checkpoint(folder and folder / f"member_{number}.npz", *best, tie))
        searches.append(Checkpoint(folder and folder / f"search_{number}.npz", None))
    return members + searches if plan.config.prune else members


@own_random_state()
@disable_autologging()  # it would log each member as if it were the run's model
def fit_model(
    plan: Plan,
    callbacks: Callbacks = lambda member: [],
    checkpoints: Sequence[Checkpoint] = (),
    search_callbacks: Callbacks = lambda member: [],
) -> tuple[Predictor, dict[str, float]]:
    """The model, and its networks' metrics on the rows held out from each.

    Each member goes on from where its checkpoint's file left off.
    """
    config, checkpoints = plan.config, checkpoints or make_checkpoints(plan)
    random.seed(config.seed)  # from which Keras seeds each initializer and layer
    if config.prune:
        members, worker = _fit_pruned(plan, callbacks, search_callbacks, checkpoints)
    else:
        members, worker = _fit_whole(plan, callbacks, checkpoints)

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


def _fit_whole(plan: Plan, callbacks: Callbacks, checkpoints: Sequence[Checkpoint]) -> Fitted:
    worker = Worker(plan, plan.build())
    # All before training, during which other libraries may draw from the same random numbers.
    members = [plan.build() for _ in plan.rows.folds] if plan.rows.folds[1:] else [worker.network]
    for number, member in enumerate(members):
        inherit_gates(member, members[:number])
        worker.train(member, number, callbacks(number), checkpoints[number])
    return members, worker.network


def _fit_pruned(
    plan: Plan, callbacks: Callbacks, search_callbacks: Callbacks, checkpoints: Sequence[Checkpoint]
) -> Fitted:
    pruner, wholes = Pruner(plan), [plan.build() for _ in plan.rows.folds]
    members, worker = list[BayesianModel](), None
    for number, whole in enumerate(wholes):
        inherit_gates(whole, members)
        of_search = checkpoints[len(wholes) + number]
        member, copy = pruner.pruned(whole, number, search_callbacks(number), of_search)
        worker = worker or Worker(pruner.rest, copy, first_epoch=pruner.epochs)
        worker.train(member, number, callbacks(number), checkpoints[number])
        members.append(member)
    assert worker is not None
    return members, worker.network
