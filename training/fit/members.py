"""Trains a plan's networks in turn, and prunes them if asked."""

import math
import random
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
from mlflow.utils.autologging_utils import disable_autologging

from keras_lbd.layers.gates import gates_of, inherit_gates
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine.dropout_warnings import CollapsedRatesWarning
from keras_lbd.models.optimizers import NormalizedGradientDescent
from keras_lbd.models.pruning import Search, cut
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.calibrate import Calibrated
from keras_lbd.training.fit.callbacks import (
    CalibratedScore,
    GateTraining,
    HeldOutCallback,
    RankingScore,
)
from keras_lbd.training.fit.checkpoints import Checkpoint, DivergedError
from keras_lbd.training.fit.input_pipeline import training_batches, validation_batches
from keras_lbd.training.fit.next_rows import ModelFitter, Trained
from keras_lbd.training.fit.plan import Plan
from keras_lbd.training.libraries import own_random_state
from keras_lbd.training.tasks.ranking import Ranking

OPTIMIZERS: dict[str, Callable[..., keras.Optimizer]] = {
    "adam": keras.optimizers.Adam,
    "rmsprop": keras.optimizers.RMSprop,
    "sgd": keras.optimizers.SGD,
    "ngd": NormalizedGradientDescent,
}
_CLIP_NORM = 5.0
# Compiling with XLA takes seconds, and about 50 MB that TensorFlow never gives back.
_MIN_XLA_STEPS = 2000
_WEIGHTS_OF_A_STEP = 150_000  # a larger network's step counts as several

_SEARCH_SHARE = 0.5  # of the epochs
_ADAM_RATE = 2e-3  # for a run with another optimizer; the masks' steps need Adam

Callbacks = Callable[[int], list[keras.callbacks.Callback]]  # for a member, counted from 0
Fitted = tuple[list[BayesianModel], BayesianModel]  # the members, and a network of their shape


def compile_network(
    model: BayesianModel, config: RunConfig, steps: int, members: int, metrics: Sequence[Any]
) -> None:
    """Compiles a network, with a learning rate that falls along a cosine to zero over `steps`."""
    schedule = keras.optimizers.schedules.CosineDecay(config.learning_rate, steps)
    # A shrinking Gaussian noise makes gradients grow without bound, and plain SGD has nothing to
    # damp the rates' gain.
    clipped = config.likelihood not in (None, "bernoulli") or config.optimizer == "sgd"
    options = {"beta_2": config.beta_2} if config.optimizer == "adam" and config.beta_2 else {}
    optimizer = OPTIMIZERS[config.optimizer](
        schedule,
        global_clipnorm=_CLIP_NORM if clipped else None,
        weight_decay=config.weight_decay or None,
        **options,
    )
    optimizer.exclude_from_weight_decay([w for w in model.trainable_weights if w.name != "kernel"])
    work = steps * members * max(model.count_params() / _WEIGHTS_OF_A_STEP, 1)
    jit_compile = "auto" if work >= _MIN_XLA_STEPS else False
    model.compile(optimizer, metrics=list(metrics) or None, jit_compile=jit_compile)
    optimizer.build(model.trainable_variables)


class FoldTrainer:
    """Compiles `network`, which then takes each member's weights, trains, and returns them back.

    Args:
        first_epoch: The number that logs give the first of the plan's epochs.
    """

    def __init__(self, plan: Plan, network: BayesianModel, first_epoch: int = 0) -> None:
        self.network, self._plan, self._first_epoch = network, plan, first_epoch
        members, metrics = len(plan.rows.folds), plan.task.compiled_metrics()
        compile_network(network, plan.config, plan.steps, members, metrics)
        self._fresh_optimizer = [variable.numpy() for variable in network.optimizer.variables]
        self._ranking = [RankingScore(plan.rows)] if isinstance(plan.task, Ranking) else []
        self._held_out_callbacks: list[HeldOutCallback] = []
        if gates_of(network):
            self._held_out_callbacks.append(GateTraining(network, plan.steps))
        if plan.scores_calibrated:
            self._held_out_callbacks.append(CalibratedScore(network))

    def train(
        self, member: BayesianModel, number: int, callbacks: list[Any], checkpoint: Checkpoint
    ) -> None:
        """Trains the member on its fold, from where the checkpoint's file left off."""
        self.network.set_weights(member.get_weights())
        self.network.optimizer.set_weights(self._fresh_optimizer)
        checkpoint.load(self.network)
        held_out = [each.on_fold(self._plan.rows, number) for each in self._held_out_callbacks]
        try:
            # The run warns of that itself, for all members together.
            with warnings.catch_warnings(action="ignore", category=CollapsedRatesWarning):
                self._fit(number, [*held_out, *callbacks], checkpoint)
        except BaseException:
            with suppress(UserError):  # a full disk must not hide why the fit stopped
                checkpoint.save()
            raise
        member.set_weights(self.network.get_weights())

    def _fit(self, number: int, callbacks: list[Any], checkpoint: Checkpoint) -> None:
        plan, steps_done = self._plan, int(self.network.optimizer.iterations)
        epochs_done = steps_done // plan.steps_per_epoch
        epochs = epochs_done if checkpoint.has_stalled else plan.config.epochs or 1
        first_step = steps_done if epochs_done != epochs else 0
        self.network.fit(
            training_batches(plan.rows, plan.config, number, first_step),
            initial_epoch=self._first_epoch + epochs_done,
            epochs=self._first_epoch + epochs,
            steps_per_epoch=plan.steps_per_epoch,
            validation_data=validation_batches(plan.rows, plan.rows.folds[number]),
            callbacks=[*self._ranking, *callbacks, checkpoint],
            shuffle=False,
            verbose=0,
        )


class Pruner:
    """Prunes each member on its own rows, to the widths that the first one found.

    Attributes:
        epochs: How many the search takes.
        rest: The plan for the epochs that are left.
    """

    def __init__(self, plan: Plan) -> None:
        config, total = plan.config, plan.config.epochs or 1
        self.epochs = math.ceil(total * _SEARCH_SHARE)
        self.rest = replace(plan, config=replace(config, epochs=max(total - self.epochs, 1)))
        rate = config.learning_rate if config.optimizer == "adam" else _ADAM_RATE
        searching = {"optimizer": "adam", "learning_rate": rate, "keep_best": False}
        self._plan = replace(plan, config=replace(config, epochs=self.epochs, **searching))  # type: ignore[arg-type]
        self._trainer = FoldTrainer(self._plan, self._search(plan.build()))
        self._widths: list[int] = []

    def pruned(
        self, member: BayesianModel, number: int, callbacks: list[Any], checkpoint: Checkpoint
    ) -> tuple[BayesianModel, BayesianModel]:
        """Returns the small network, and a copy of it."""
        search = self._search(member)
        try:
            self._trainer.train(search, number, [_UnitsLeft(), *callbacks], checkpoint)
        except DivergedError as error:
            error.last_good = None  # a search cannot be stored
            raise
        self._widths = self._widths or search.best_widths()
        random.seed(f"{self._plan.config.seed} {number}")  # whatever was drawn during the search
        return cut(member, search, self._widths), cut(member, search, self._widths)

    def _search(self, model: BayesianModel) -> Search:
        config = self._plan.config
        return Search(model, 1 - (config.prune or 0), self._plan.steps, config.learning_rate or 1)


class _UnitsLeft(keras.callbacks.Callback):
    """Adds each site's units, and the share of the weights, to an epoch's logs."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        chain, units = self.model.chain, self.model.units_left()
        logs.update({f"units/{site.name}": n for site, n in zip(chain.sites, units, strict=True)})
        logs["weights_share"] = chain.share(units)


def make_checkpoints(plan: Plan, folder: Path | None = None) -> list[Checkpoint]:
    """Returns a checkpoint for each member, and then for each one's pruning search.

    Without a folder, they write nothing.
    """
    monitor = CalibratedScore.monitor if plan.scores_calibrated else plan.task.monitor
    best = (monitor if plan.config.keep_best else None, plan.config.patience or 0)
    members, searches, stage = [], [], plan.stage and f"{plan.stage}_"
    for number, fold in enumerate(plan.rows.folds, start=1):
        tie = CalibratedScore.tie(fold) if plan.scores_calibrated else 0
        members.append(Checkpoint(folder and folder / f"{stage}member_{number}.npz", *best, tie))
        searches.append(Checkpoint(folder and folder / f"{stage}search_{number}.npz", None))
    return members + searches if plan.config.prune else members


@own_random_state()
@disable_autologging()  # it would log each member as if it were the run's model
def fit_members(
    plan: Plan,
    callbacks: Callbacks = lambda member: [],
    checkpoints: Sequence[Checkpoint] = (),
    search_callbacks: Callbacks = lambda member: [],
) -> Fitted:
    """Trains a network on each fold, from where its checkpoint's file left off."""
    checkpoints = checkpoints or make_checkpoints(plan)
    random.seed(plan.config.seed)  # from which Keras seeds each initializer and layer
    if plan.config.prune:
        return _fit_pruned(plan, callbacks, search_callbacks, checkpoints)
    return _fit_whole(plan, callbacks, checkpoints)


def fit_model(
    plan: Plan,
    callbacks: Callbacks = lambda member: [],
    checkpoints: Sequence[Checkpoint] = (),
    search_callbacks: Callbacks = lambda member: [],
) -> Calibrated:
    """Fits and calibrates a model of the training rows, without tracking it.

    The arguments are `fit_members`'s, and apply to the members alone, not to other stages.
    """

    def train(stage: Plan) -> Trained:
        if stage.stage:
            own = make_checkpoints(stage)
            return *fit_members(stage, checkpoints=own), own
        own = list(checkpoints) or make_checkpoints(stage)
        return *fit_members(stage, callbacks, own, search_callbacks), own

    return ModelFitter(plan, train).fit()


def _fit_whole(plan: Plan, callbacks: Callbacks, checkpoints: Sequence[Checkpoint]) -> Fitted:
    trainer = FoldTrainer(plan, plan.build())
    # All before training, during which other libraries may draw from the same random numbers.
    members = (
        [plan.build() for _ in plan.rows.folds] if len(plan.rows.folds) > 1 else [trainer.network]
    )
    for number, member in enumerate(members):
        inherit_gates(member, members[:number])
        trainer.train(member, number, callbacks(number), checkpoints[number])
    return members, trainer.network


def _fit_pruned(
    plan: Plan, callbacks: Callbacks, search_callbacks: Callbacks, checkpoints: Sequence[Checkpoint]
) -> Fitted:
    pruner, wholes = Pruner(plan), [plan.build() for _ in plan.rows.folds]
    members, trainer = list[BayesianModel](), None
    for number, whole in enumerate(wholes):
        inherit_gates(whole, members)
        of_search = checkpoints[len(wholes) + number]
        member, copy = pruner.pruned(whole, number, search_callbacks(number), of_search)
        trainer = trainer or FoldTrainer(pruner.rest, copy, first_epoch=pruner.epochs)
        trainer.train(member, number, callbacks(number), checkpoints[number])
        members.append(member)
    assert trainer is not None
    return members, trainer.network
