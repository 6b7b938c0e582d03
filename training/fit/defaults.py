"""Fills in the settings that a run was not given, and refuses those that it would ignore."""

from dataclasses import replace
from itertools import chain

import keras

from keras_lbd.training.config.fields import STRATEGIES, Need, Network, Strategy, TaskTrait
from keras_lbd.training.config.merging import is_turned_off, refuse_unusable, unusable
from keras_lbd.training.config.options import check_costs
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.data.sources import data_lacks
from keras_lbd.training.data.targets import COUNTS, check_values, crowds_zero
from keras_lbd.training.errors import UserError, suggest
from keras_lbd.training.recipes import recipe_of
from keras_lbd.training.recipes.backbone import EXAMPLE
from keras_lbd.training.recipes.base import unsuited
from keras_lbd.training.tasks import TASKS

_FEW_IMAGES = 10_000
_FALLBACKS = {"folds": 1, "epochs": 30, "batch_size": 64, "learning_rate": 1e-3, "rate": 0.1}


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
    config = replace(config, model=recipe.name)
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
        f"{what} is never negative and crowds zero, so no prediction or bound will be below 0 "
        f"(--no-floor-at-zero). For skewed intervals, try {hint}."
    ]


def image_notes(config: RunConfig, dataset: Dataset) -> list[str]:
    """Tells of augmentation, and advises a backbone for a small folder."""
    notes = []
    if config.augment:
        notes.append("Training images are flipped, shifted and cropped at random (--no-augment).")
    is_folder = dataset.spec.is_image_folder and dataset.task == "classification"
    if is_folder and not config.backbone and dataset.training_rows < _FEW_IMAGES:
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
