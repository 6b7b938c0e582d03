"""Everything that is decided before the first training step, so that mistakes show early."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine.entropy_control import AS_MEMBER
from keras_lbd.models.ensemble import Model, behind_backbone
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.models.zoo.mlp import gated
from keras_lbd.models.zoo.pretrained import unpacked
from keras_lbd.training.config.fields import Network, Role, TaskTrait
from keras_lbd.training.config.merging import unusable
from keras_lbd.training.config.run_config import RunConfig, settings_with
from keras_lbd.training.data.dataset import Backbone, Dataset, Rows
from keras_lbd.training.data.splits import TrainingRows
from keras_lbd.training.fit.defaults import floor_notes, image_notes, with_defaults
from keras_lbd.training.fit.encoding import encode_training_rows
from keras_lbd.training.fit.folds import level_notes, looks_ahead, make_folds
from keras_lbd.training.recipes import recipe_of
from keras_lbd.training.recipes.base import Builder, Setup
from keras_lbd.training.tasks import TASKS
from keras_lbd.training.tasks.base import Task

STEP_MULTIPLE, _MIN_STEPS, _MIN_LIGHT_STEPS = 32, 10, 96  # in an epoch


@dataclass(frozen=True)
class Plan:
    """A run that is ready to train.

    `config` has its defaults filled in, and `unused` says why some settings have no effect.
    `stage` names the networks of a plan that was derived from the run's own, such as `backtest`.
    """

    config: RunConfig
    unused: dict[str, str]
    dataset: Dataset
    task: Task
    rows: TrainingRows
    build: Builder
    steps_per_epoch: int
    stage: str = ""

    @property
    def looks_ahead(self) -> bool:
        """Whether the epochs and the calibration come from backtests."""
        return looks_ahead(self.rows.raw, self.task, self.config)

    @property
    def refits(self) -> bool:
        """Whether the delivered model is fitted again, on the test rows too."""
        return self.looks_ahead and self.dataset.split.refits

    @property
    def steps(self) -> int:
        """How many a network takes, unless it stops early."""
        return self.steps_per_epoch * (self.config.epochs or 1)

    @property
    def notes(self) -> list[str]:
        """What was decided beyond how the data is read."""
        floors = [] if "floor_at_zero" in self.unused else floor_notes(self.config, self.dataset)
        levels = level_notes(self.rows.raw, self.rows.folds, self.task, self.config)
        return floors + image_notes(self.config, self.dataset) + levels

    @property
    def test_rows(self) -> Rows:
        """The test rows, as the fitted model takes them."""
        frozen = self._frozen_backbone
        return replace(self.dataset.test, x=frozen.test) if frozen else self.dataset.test  # type: ignore[arg-type]

    def for_raw_rows(self, model: Model) -> Model:
        """Puts a frozen backbone before the model that was fitted to its features."""
        frozen = self._frozen_backbone
        return behind_backbone(model, unpacked(frozen.content)) if frozen else model

    @property
    def _frozen_backbone(self) -> Backbone | None:
        return None if self.config.fine_tune else self.dataset.backbone

    @property
    def fits_novelty(self) -> bool:
        """Whether the model gets a novelty threshold."""
        return self.config.unfamiliar_share > 0 and "unfamiliar_share" not in self.unused

    @property
    def scores_calibrated(self) -> bool:
        """Whether the best epoch is the one whose NLL is lowest after calibration."""
        config = self.config
        is_wanted = config.keep_best and config.calibrate and config.best_when_calibrated
        return bool(is_wanted) and TaskTrait.COVERAGE in self.task.has


def make_plan(config: RunConfig, dataset: Dataset) -> Plan:
    """Encodes the training rows, splits them, and settles the network."""
    config, unused = with_defaults(config, dataset)
    task = TASKS[dataset.task]
    encoder, x = encode_training_rows(dataset, config)
    if dataset.backbone:
        x = np.reshape(x, (*x.shape[:3], -1)) if config.fine_tune else dataset.backbone.train
    folds = make_folds(dataset.train, task, config)
    rows = TrainingRows(dataset.train, x, encoder, folds, dataset.classes_by_target, dataset.stream)
    return plan_for(rows, config, dataset, unused)


def plan_for(
    rows: TrainingRows,
    config: RunConfig,
    dataset: Dataset,
    unused: dict[str, str],
    stage: str = "",
    max_steps: float = math.inf,
) -> Plan:
    """Settles the network for rows that are encoded and split. `max_steps` is for an epoch."""
    recipe, encoder, folds = recipe_of(config), rows.encoder, rows.folds
    examples = round(np.mean([len(fold.fit) for fold in folds]))
    examples += dataset.training_rows - len(dataset.train)
    steps = max(math.ceil(examples / (config.batch_size or 1)), _MIN_STEPS)
    if (
        recipe.is_light
    ):  # whole blocks run fastest, and a pass over a tiny table is too short to log
        steps = max(math.ceil(steps / STEP_MULTIPLE) * STEP_MULTIPLE, _MIN_LIGHT_STEPS)
    steps = int(min(steps, max_steps))

    lacked = unusable(config, set(Network) - set(recipe.has))
    given = {name: getattr(config, name) for name in settings_with(Role.NETWORK)}
    options = {name: v for name, v in given.items() if v is not None and name not in lacked}
    options["num_examples"] = examples
    indicators = list(encoder.indicators) if encoder else []
    setup = Setup(rows.features, indicators, steps * (config.epochs or 1), options)
    build = recipe.builder(config, dataset, setup)
    if isinstance(encoder, TableEncoder):
        owners = encoder.gate_owners() if config.gates else None
        is_member = (config.folds or 1) > 1 and (len(folds) > 1 or bool(stage))
        build = partial(_for_table, build, owners, is_member=is_member)
    return Plan(config, unused, dataset, TASKS[dataset.task], rows, build, steps, stage)


def _for_table(build: Builder, gate_owners: list[int] | None, is_member: bool) -> BayesianModel:
    model = gated(build(), gate_owners) if gate_owners else build()
    return model.configure_entropy_control(AS_MEMBER) if is_member else model
