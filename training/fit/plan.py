"""Everything that is decided before the first training step: defaults, folds and the network."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import keras
import numpy as np

from keras_lbd.layers.gates import gates_of
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine.entropy_control import AS_MEMBER
from keras_lbd.models.ensemble import Model, behind_backbone
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.models.zoo.mlp import gated
from keras_lbd.models.zoo.pretrained import unpacked
from keras_lbd.training.config.fields import STRATEGIES, Need, Network, Role, Strategy, TaskTrait
from keras_lbd.training.config.options import check_costs
from keras_lbd.training.config.run_config import (
    RunConfig,
    is_turned_off,
    refuse_unusable,
    settings_with,
    unusable,
)
from keras_lbd.training.data.dataset import Backbone, Dataset, Rows
from keras_lbd.training.data.sources import data_lacks
from keras_lbd.training.data.splits import TrainingRows
from keras_lbd.training.data.targets import COUNTS, check_values, crowds_zero
from keras_lbd.training.errors import UserError, suggest
from keras_lbd.training.fit.encoding import encode_training_rows
from keras_lbd.training.fit.folds import level_notes, looks_ahead, make_folds
from keras_lbd.training.fit.screening import screened
from keras_lbd.training.fit.text_features import text_notes
from keras_lbd.training.recipes import recipe_of
from keras_lbd.training.recipes.backbone import EXAMPLE
from keras_lbd.training.recipes.base import Builder, Setup, unsuited
from keras_lbd.training.tasks import TASKS
from keras_lbd.training.tasks.base import Task
from keras_lbd.training.tasks.supervised import Supervised

_FEW_IMAGES = 10_000
_FALLBACKS = {"folds": 1, "epochs": 30, "batch_size": 64, "learning_rate": 1e-3, "rate": 0.1}
STEP_MULTIPLE, _MIN_STEPS, _MIN_LIGHT_STEPS = 32, 10, 96  # in an epoch


def run_lacks(config: RunConfig, dataset: Dataset) -> set[Need]:
    """Finds all that a run lacks, of the things that settings may need."""
    has = {*recipe_of(config, dataset).has, *STRATEGIES[config.dropout]}
    has |= _task_traits(dataset)
    return data_lacks(config) | {
        need for need in (*Network, *TaskTrait, *Strategy) if need not in has
    }


def _task_traits(dataset: Dataset) -> set[TaskTrait]:
    """Returns what the task has on this data, of the things that settings may need."""
    has = set(TASKS[dataset.task].has)
    for classes in dataset.spec.targets.values():
        has.update(TASKS["classification" if classes else "regression"].has)
    if TaskTrait.COVERAGE in has:
        has.add(TaskTrait.LEVEL)
    if dataset.is_table:
        has.add(TaskTrait.COLUMNS)
    if TaskTrait.COVERAGE in has and dataset.is_table:
        has |= {TaskTrait.BASELINES, TaskTrait.GATES}
    if TaskTrait.COVERAGE in has and dataset.has_image_axes:
        has.add(TaskTrait.IMAGES)
    return has


def with_defaults(config: RunConfig, dataset: Dataset) -> tuple[RunConfig, dict[str, str]]:
    """Chooses every setting that is None. Also says why each that is unused has no effect."""
    recipe, lacking = recipe_of(config, dataset), run_lacks(config, dataset)
    config = replace(config, model=config.model or recipe.name)
    if dataset.task not in recipe.tasks:
        raise unsuited(config, dataset, recipe.learns_from)
    refuse_unusable(config, lacking)
    reasons = unusable(config, lacking)
    unused = {name: why for name, why in reasons.items() if not is_turned_off(config, name)}
    config = replace(config, **{name: getattr(RunConfig, name) for name in unused})

    defaults = recipe.defaults(config, dataset)
    _check_activation(config.activation)
    if TaskTrait.TARGET_VALUES not in lacking:
        for rows in filter(len, (dataset.train, dataset.test)):
            for name, y in dataset.numeric_targets(rows).items():
                check_values(y, config.likelihood, config.target_transform, name)
    check_costs(config.cost, chain(*dataset.classes_by_target.values()))
    if bounds := config.bound_options():
        if not isinstance(TASKS[dataset.task], Supervised):
            raise UserError("--max-error and --min-recall are for a classifier or regressor.")
        bounds.applied(dataset.classes_by_target)
    if (config.folds or 1) > 1 and ("folds" not in defaults or dataset.stream):
        what = "A streamed run" if dataset.stream else f"The {config.model}"
        raise UserError(f"{what} trains a single network. Use --folds 1.")
    defaults = _FALLBACKS | defaults
    if TaskTrait.IMAGES not in lacking:
        defaults.setdefault("augment", dataset.spec.is_image_folder)
    keeps_best = defaults.get("keep_best") if config.keep_best is None else config.keep_best
    if config.patience and not keeps_best:
        raise UserError("--patience waits for a new best epoch, so it needs --keep-best.")
    if config.epochs or not keeps_best:
        defaults.pop("patience", None)
    if config.patience is not None:  # the user's own is taken as it is
        defaults.pop("adaptive_patience", None)
    if config.optimizer in ("sgd", "ngd"):
        defaults["learning_rate"] = 0.02
    chosen = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    return replace(config, **chosen), unused


def floor_notes(config: RunConfig, dataset: Dataset) -> list[str]:
    """Says which targets will get no negative prediction."""
    is_plain = config.target_transform == "none" and config.likelihood != COUNTS
    if not (config.floor_at_zero and is_plain and dataset.task in ("regression", "several")):
        return []
    floored = {k: y for k, y in dataset.numeric_targets(dataset.train).items() if crowds_zero(y)}
    if not floored:
        return []
    what = "The target" if "" in floored else f"Each of {', '.join(map(repr, floored))}"
    # Prices are often whole too, but they do not come down to 0 or 1.
    are_counts = all(y.min() <= 1 and not (y % 1).any() for y in floored.values())
    logarithm = "log" if all(y.min() > 0 for y in floored.values()) else "log1p"
    hint = f"--likelihood {COUNTS}" if are_counts else f"--target-transform {logarithm}"
    return [
        f"{what} is never negative, so no prediction or bound will be below 0 "
        f"(--no-floor-at-zero). For skewed intervals, try {hint}."
    ]


def image_notes(config: RunConfig, dataset: Dataset) -> list[str]:
    """Tells of augmentation, and advises a backbone for a small folder."""
    notes = []
    if config.augment:
        notes.append("Training images are flipped, shifted and cropped at random (--no-augment).")
    is_folder = dataset.spec.is_image_folder and dataset.task == "classification"
    is_pretrained = config.backbone or config.has_own_network
    if is_folder and not is_pretrained and dataset.training_rows < _FEW_IMAGES:
        notes.append(
            f"{dataset.training_rows:,} images are few to learn from nothing. For photographs, "
            f"try --backbone {EXAMPLE}."
        )
    return notes


def _check_activation(name: str | None) -> None:
    try:
        keras.activations.get(name)
    except ValueError:
        known = [name for name in dir(keras.activations) if not name.startswith("_")]
        raise UserError(f"There is no --activation {name!r}. {suggest(str(name), known)}") from None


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
        return bool(self.config.horizon) or looks_ahead(self.rows.raw, self.task, self.config)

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
        return (
            floors + image_notes(self.config, self.dataset) + levels + text_notes(self.rows.encoder)
        )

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
    rows = screened(rows) if config.gates and config.screen_columns else rows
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
    if recipe.is_light or dataset.text_backbone:
        # Whole blocks run fastest, and a pass over a tiny table is too short to log.
        steps = max(math.ceil(steps / STEP_MULTIPLE) * STEP_MULTIPLE, _MIN_LIGHT_STEPS)
    steps = int(min(steps, max_steps))

    lacked = unusable(config, set(Network) - set(recipe.has))
    given = {name: getattr(config, name) for name in settings_with(Role.NETWORK)}
    options = {name: v for name, v in given.items() if v is not None and name not in lacked}
    options["num_examples"] = examples
    indicators = list(encoder.indicators) if encoder else []
    setup = Setup(rows.features, indicators, steps * (config.epochs or 1), options, encoder, folds)
    build = recipe.builder(config, dataset, setup)
    if isinstance(encoder, TableEncoder):
        owners = encoder.gate_owners() if config.gates else None
        is_member = (config.folds or 1) > 1 and (len(folds) > 1 or bool(stage))
        closed = np.array([x.name in rows.unrelated for x in encoder.read_order])[encoder.owners()]
        build = partial(_for_table, build, owners, closed, is_member=is_member)
    if config.fine_tune or not config.rate_floor:  # trained weights have not learned to bear it
        build = partial(_without_floor, build)
    return Plan(config, unused, dataset, TASKS[dataset.task], rows, build, steps, stage)


def _without_floor(build: Builder) -> BayesianModel:
    return build().with_min_rate(0.0)


def _for_table(
    build: Builder, gate_owners: list[int] | None, closed: np.ndarray, is_member: bool
) -> BayesianModel:
    model = gated(build(), gate_owners) if gate_owners else build()
    if gate_owners and (gates := gates_of(model)):
        gates.nearly_close(closed)
    return model.configure_entropy_control(AS_MEMBER) if is_member else model
