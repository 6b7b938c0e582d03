"""Trains a plan's networks, and makes one model of them."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.errors import UserError
from keras_lbd.training.feeding import training_batches, validation_batches
from keras_lbd.training.optimizers import compile_network
from keras_lbd.training.plan import Plan

Callbacks = Callable[[int], list[keras.callbacks.Callback]]  # for a member, counted from 0


def fit_model(
    plan: Plan, callbacks: Callbacks = lambda member: []
) -> tuple[Predictor, dict[str, float]]:
    """The model, and its networks' metrics on the rows held out from each."""
    config, dataset = plan.config, plan.dataset
    keras.utils.set_random_seed(config.seed)
    # One compiled network trains every member in turn, since compiling takes longer than a fit.
    worker = plan.build()
    steps = plan.steps_per_epoch * (config.epochs or 1)
    compile_network(worker, config, steps, plan.task.compiled_metrics())
    fresh_optimizer = [variable.numpy() for variable in worker.optimizer.variables]
    members = []
    for number in range(len(plan.folds)):
        member = worker if len(plan.folds) == 1 else plan.build()
        worker.set_weights(member.get_weights())
        worker.optimizer.set_weights(fresh_optimizer)
        _fit_member(worker, plan, number, callbacks(number))
        member.set_weights(worker.get_weights())
        members.append(member)

    model, held_out = plan.task.finish(plan, members, worker)
    about: dict[str, Any] = {"task": dataset.task, "class_names": list(dataset.class_names)}
    x = dataset.train.x
    about["reads_images"] = isinstance(x, np.ndarray) and x.dtype == "uint8" and x.ndim in (3, 4)
    model.metadata.update(about, schema=dataset.schema, **dataset.metadata)
    return model, held_out


class _StopIfDiverged(keras.callbacks.Callback):
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["loss"]):
            raise UserError(
                f"Training diverged: the loss was {logs['loss']} in epoch {epoch + 1}. "
                "Try a lower --learning-rate, or --optimizer adam."
            )


def _fit_member(model: BayesianModel, plan: Plan, number: int, others: list[Any]) -> None:
    config, fold = plan.config, plan.folds[number]
    callbacks = [_StopIfDiverged(), *plan.task.callbacks(plan, fold)]
    if config.keep_best:
        monitor, mode = plan.task.monitor
        callbacks.append(
            keras.callbacks.EarlyStopping(
                monitor, mode=mode, patience=config.epochs, restore_best_weights=True
            )
        )
    model.fit(
        training_batches(plan, number),
        epochs=config.epochs,
        steps_per_epoch=plan.steps_per_epoch,
        validation_data=validation_batches(plan, fold),
        callbacks=callbacks + others,
        shuffle=False,
        verbose=0,
    )
