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
from keras_lbd.models.likelihoods.target_scale import TargetScale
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
    WarmUp,
    WeightAveraging,
)
from keras_lbd.training.fit.checkpoints import Checkpoint, DivergedError
from keras_lbd.training.fit.input_pipeline import training_batches, validation_batches
from keras_lbd.training.fit.next_rows import ModelFitter, Trained
from keras_lbd.training.fit.plan import Plan
from keras_lbd.training.fit.time_limit import NoLimit, limit_of
from keras_lbd.training.libraries import own_random_state
from keras_lbd.training.tasks.ranking import Ranking
from keras_lbd.training.tasks.supervised import Supervised

OPTIMIZERS: dict[str, Callable[..., keras.Optimizer]] = {
    "adam": keras.optimizers.Adam,
    "rmsprop": keras.optimizers.RMSprop,
    "sgd": keras.optimizers.SGD,
    "ngd": NormalizedGradientDescent,
}
_CLIP_NORM = 5.0
# Compiling with XLA takes two seconds, most of which a run can spend on other work.
_MIN_XLA_STEPS = 2000
_WEIGHTS_OF_A_STEP = 150_000  # a larger network's step counts as several

# A standardised number with these NLLs is 91% and 98.5% explained. There is then little noise to
# overfit, and the last small steps matter. A larger table's held-out rows can show such slow gains.
_PRECISE_NLL_IF_SMALL, _PRECISE_NLL, _SMALL_TABLE_ROWS = 0.2, -0.7, 2_000

_SEARCH_SHARE = 0.5  # of the epochs
_ADAM_RATE = 2e-3  # for a run with another optimizer; the masks' steps need Adam

_NO_LIMIT = NoLimit()

Callbacks = Callable[[int], list[keras.callbacks.Callback]]  # for a member, counted from 0
Fitted = tuple[list[BayesianModel], BayesianModel]  # the members, and a network of their shape


def compile_network(
    model: BayesianModel,
    config: RunConfig,
    steps: int,
    members: int,
    metrics: Sequence[Any],
    may_use_xla: bool = True,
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
    jit_compile = "auto" if may_use_xla and work >= _MIN_XLA_STEPS else False
    model.compile(optimizer, metrics=list(metrics) or None, jit_compile=jit_compile)
    optimizer.build(model.trainable_variables)


class FoldTrainer:
    """Compiles `network`, which then takes each member's weights, trains, and returns them back.

    Args:
        first_epoch: The number that logs give the first of the plan's epochs.
        time_share: How much of a member's time under the `limit` these epochs may take.
    """

    def __init__(
        self,
        plan: Plan,
        network: BayesianModel,
        limit: NoLimit = _NO_LIMIT,
        first_epoch: int = 0,
        time_share: float = 1.0,
    ) -> None:
        self._limit, self._time_share = limit, time_share
        self.network, self._plan, self._first_epoch = network, plan, first_epoch
        members, metrics = len(plan.rows.folds), plan.task.compiled_metrics()
        compile_network(
            network, plan.config, plan.steps, members, metrics, limit.has_time_for_xla()
        )
        self._fresh_optimizer = [variable.numpy() for variable in network.optimizer.variables]
        self._of_task: list[keras.callbacks.Callback] = []
        if isinstance(plan.task, Ranking):
            self._of_task.append(RankingScore(plan.rows))
        if isinstance(plan.task, Supervised) and not isinstance(network, Search):
            self._of_task.append(WarmUp(plan))
        self._held_out_callbacks: list[HeldOutCallback] = []
        if gates_of(network):
            self._held_out_callbacks.append(
                GateTraining(network, plan.steps, plan.config.screen_columns)
            )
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
        pace = self._limit.pace(self._plan.steps, self._time_share)
        own = filter(None, [checkpoint.averaging, *held_out, *pace])
        try:
            # The run warns of that itself, for all members together.
            with warnings.catch_warnings(action="ignore", category=CollapsedRatesWarning):
                self._fit(number, [*own, *callbacks], checkpoint)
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
        checkpoint.last_step = plan.steps
        self.network.fit(
            training_batches(plan.rows, plan.config, number, first_step),
            initial_epoch=self._first_epoch + epochs_done,
            epochs=self._first_epoch + epochs,
            steps_per_epoch=plan.steps_per_epoch,
            validation_data=validation_batches(plan.rows, plan.rows.folds[number]),
            callbacks=[*self._of_task, *callbacks, checkpoint],
            shuffle=False,
            verbose=0,
        )


class _UntrainedNetworks(keras.callbacks.Callback):
    """Builds a plan's members when they are needed, or while XLA compiles the first one's step.

    They draw from a copy of the random state, from which other libraries may draw during a fit.
    """

    def __init__(self, plan: Plan, built: list[BayesianModel]) -> None:
        super().__init__()
        self._plan, self._built, self._random_state = plan, built, random.getstate()

    def network(self, number: int) -> BayesianModel:
        """Returns the member of that number, counted from 0."""
        with own_random_state():
            random.setstate(self._random_state)
            while len(self._built) <= number:
                self._built.append(self._plan.build())
            self._random_state = random.getstate()
        return self._built[number]

    def on_compiling(self) -> None:
        """Is called by `BayesianModel.fit`."""
        self.network(len(self._plan.rows.folds) - 1)


class Pruner:
    """Prunes each member on its own rows, to the widths that the first one found.

    Attributes:
        epochs: How many the search takes.
        rest: The plan for the epochs that are left.
    """

    def __init__(self, plan: Plan, limit: NoLimit) -> None:
        config, total = plan.config, plan.config.epochs or 1
        self.epochs = math.ceil(total * _SEARCH_SHARE)
        self.rest = replace(plan, config=replace(config, epochs=max(total - self.epochs, 1)))
        rate = config.learning_rate if config.optimizer == "adam" else _ADAM_RATE
        searching = {"optimizer": "adam", "learning_rate": rate, "keep_best": False}
        self._plan = replace(plan, config=replace(config, epochs=self.epochs, **searching))  # type: ignore[arg-type]
        self._trainer = FoldTrainer(
            self._plan, self._search(plan.build()), limit, time_share=_SEARCH_SHARE
        )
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
    precise = _precise_nll(plan) if plan.config.adaptive_patience else None
    members, searches, stage = [], [], plan.stage and f"{plan.stage}_"
    for number, fold in enumerate(plan.rows.folds, start=1):
        tie = CalibratedScore.tie(fold) if plan.scores_calibrated else 0
        file = folder and folder / f"{stage}member_{number}.npz"
        averaging = WeightAveraging() if plan.config.average_weights else None
        members.append(Checkpoint(file, *best, tie, averaging, precise))
        searches.append(Checkpoint(folder and folder / f"{stage}search_{number}.npz", None))
    return members + searches if plan.config.prune else members


def _precise_nll(plan: Plan) -> float:
    """Returns the NLL, in the targets' own units, below which a regressor counts as precise."""
    if not plan.scores_calibrated or any(plan.rows.classes_by_target.values()):
        return -math.inf
    targets = plan.rows.raw.y.reshape(len(plan.rows.raw), -1).T
    scales = (
        TargetScale.of(y, plan.config.target_transform).log_jacobian_array(y) for y in targets
    )
    nll = _PRECISE_NLL_IF_SMALL if len(plan.rows.raw) < _SMALL_TABLE_ROWS else _PRECISE_NLL
    return sum(nll + float(each.mean()) for each in scales)


@own_random_state()
@disable_autologging()  # it would log each member as if it were the run's model
def fit_members(
    plan: Plan,
    callbacks: Callbacks = lambda member: [],
    checkpoints: Sequence[Checkpoint] = (),
    search_callbacks: Callbacks = lambda member: [],
    limit: NoLimit = _NO_LIMIT,
) -> Fitted:
    """Trains a network on each fold, from where its checkpoint's file left off.

    Under a time limit, the last folds may get none.
    """
    checkpoints = checkpoints or make_checkpoints(plan)
    random.seed(plan.config.seed)  # from which Keras seeds each initializer and layer
    if plan.config.prune:
        return _fit_pruned(plan, callbacks, search_callbacks, checkpoints, limit)
    return _fit_whole(plan, callbacks, checkpoints, limit)


def fit_model(
    plan: Plan,
    callbacks: Callbacks = lambda member: [],
    checkpoints: Sequence[Checkpoint] = (),
    search_callbacks: Callbacks = lambda member: [],
) -> Calibrated:
    """Fits and calibrates a model of the training rows, without tracking it.

    The arguments are `fit_members`'s, and apply to the members alone, not to other stages.
    """
    limit = limit_of(plan)

    def train(stage: Plan) -> Trained:
        if stage.stage:
            own = make_checkpoints(stage)
            return *fit_members(stage, checkpoints=own, limit=limit), own
        own = list(checkpoints) or make_checkpoints(stage)
        return *fit_members(stage, callbacks, own, search_callbacks, limit), own

    return ModelFitter(plan, train).fit()


def _fit_whole(
    plan: Plan, callbacks: Callbacks, checkpoints: Sequence[Checkpoint], limit: NoLimit
) -> Fitted:
    trainer = FoldTrainer(plan, plan.build(), limit)
    built = [trainer.network] if len(plan.rows.folds) == 1 else []
    untrained, members = _UntrainedNetworks(plan, built), list[BayesianModel]()
    for number in limit.members_in_time(plan, untrained.network(0)):
        member = untrained.network(number)
        inherit_gates(member, members)
        trainer.train(member, number, [untrained, *callbacks(number)], checkpoints[number])
        members.append(member)
    return members, trainer.network


def _fit_pruned(
    plan: Plan,
    callbacks: Callbacks,
    search_callbacks: Callbacks,
    checkpoints: Sequence[Checkpoint],
    limit: NoLimit,
) -> Fitted:
    pruner, wholes = Pruner(plan, limit), [plan.build() for _ in plan.rows.folds]
    members, trainer = list[BayesianModel](), None
    for number in limit.members_in_time(plan, wholes[0]):
        whole = wholes[number]
        inherit_gates(whole, members)
        of_search = checkpoints[len(wholes) + number]
        member, copy = pruner.pruned(whole, number, search_callbacks(number), of_search)
        trainer = trainer or FoldTrainer(pruner.rest, copy, limit, pruner.epochs)
        trainer.train(member, number, callbacks(number), checkpoints[number])
        members.append(member)
    assert trainer is not None
    return members, trainer.network
