"""Trains networks of one shape in turn, since compiling one takes longer than a small fit."""

import warnings
from contextlib import suppress
from typing import Any

from keras_lbd.layers.gates import gates_of
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine.advice import CollapsedRatesWarning
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.checkpoints import Checkpoint
from keras_lbd.training.fit.feeding import training_batches, validation_batches
from keras_lbd.training.fit.held_out import CalibratedScore, GateTraining, HeldOutCallback
from keras_lbd.training.fit.optimizers import compile_network
from keras_lbd.training.fit.plan import Plan


class Worker:
    """Compiles `network`, which then takes each member's weights, trains, and gives them back.

    Args:
        first_epoch: The number that logs give the first of the plan's epochs.
    """

    def __init__(self, plan: Plan, network: BayesianModel, first_epoch: int = 0) -> None:
        self.network, self._plan, self._first_epoch = network, plan, first_epoch
        members, metrics = len(plan.rows.folds), plan.task.compiled_metrics()
        compile_network(network, plan.config, plan.steps, members, metrics)
        self._fresh_optimizer = [variable.numpy() for variable in network.optimizer.variables]
        self._watchers: list[HeldOutCallback] = []
        if gates_of(network):
            self._watchers.append(GateTraining(network, plan.steps))
        if plan.scores_calibrated:
            self._watchers.append(CalibratedScore(network))

    def train(
        self, member: BayesianModel, number: int, callbacks: list[Any], checkpoint: Checkpoint
    ) -> None:
        """Trains the member on its fold, from where the checkpoint's file left off."""
        self.network.set_weights(member.get_weights())
        self.network.optimizer.set_weights(self._fresh_optimizer)
        checkpoint.load(self.network)
        watchers = [each.on_fold(self._plan.rows, number) for each in self._watchers]
        try:
            # The run warns of that itself, for all members together.
            with warnings.catch_warnings(action="ignore", category=CollapsedRatesWarning):
                self._fit(number, [*watchers, *callbacks], checkpoint)
        except BaseException:
            with suppress(UserError):  # a full disk must not hide why the fit stopped
                checkpoint.save()
            raise
        member.set_weights(self.network.get_weights())

    def _fit(self, number: int, callbacks: list[Any], checkpoint: Checkpoint) -> None:
        plan, steps_done = self._plan, int(self.network.optimizer.iterations)
        epochs_done = steps_done // plan.steps_per_epoch
        epochs = epochs_done if checkpoint.has_stalled else plan.config.epochs or 1
        self.network.fit(
            training_batches(plan, number, steps_done if epochs_done != epochs else 0),
            initial_epoch=self._first_epoch + epochs_done,
            epochs=self._first_epoch + epochs,
            steps_per_epoch=plan.steps_per_epoch,
            validation_data=validation_batches(plan, plan.rows.folds[number]),
            callbacks=[*plan.task.callbacks(plan.rows), *callbacks, checkpoint],
            shuffle=False,
            verbose=0,
        )
