"""The recipe of `--model mlp`, for tables, arrays and small images."""

import math
from typing import Any

from keras_lbd.training.config.fields import Network
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.data.tables.column_types import FEW_LEVELS, text_names
from keras_lbd.training.data.targets import COUNTS
from keras_lbd.training.errors import UserError
from keras_lbd.training.recipes.base import (
    Builder,
    Recipe,
    Settings,
    Setup,
    array_scaling,
    check_weights,
    likelihood_for,
)

_MAX_ENSEMBLE_ROWS = {"table": 50_000, "array": 1_000}
_IMAGE_FEATURES = 256  # an array with fewer is a small image or a table
_IMAGE_AIM = 1.25  # steered to the usual temperature, an MLP of images drops too much
_MAX_BIN_FEATURES, _MAX_BIN_CELLS = 1024, 250_000_000
_USUAL_BIN_FEATURES, _NARROW_BINS, _MIN_BIN_ROWS, _MAX_BINS = 400, 2048, 64, 128
_MANY_COLUMNS = 32

# From these sizes on, dropping a table's inputs gains nothing, and it doubles the time of a step.
_AMPLE_ROWS, _AMPLE_ROWS_PER_COLUMN = 2_000, 150

_MIN_GATED_ROWS = 200  # with fewer, calibration needs all that are held out

_ARRAY = {"hidden": (64, 64), "rate": 0.1, "learning_rate": 5e-3, "epochs": 30, "keep_best": True}
_TABLE = _ARRAY | {
    "learning_rate": 1e-2,
    "beta_2": 0.95,
    "weight_decay": 0.1,
    "epochs": 24,
    "patience": 3,
    "adaptive_patience": True,
    "average_weights": True,
}
# Thousands of sparse inputs want a wide layer and small steps, and a mask on them would be slow.
_TEXT = {
    "hidden": (256,),
    "rate": 0.3,
    "input_rate": 0.0,
    "learning_rate": 3e-3,
    "epochs": 6,
    "average_weights": False,
}
_SMALL_IMAGE = _ARRAY | {"hidden": (256, 256), "learning_rate": 2e-3, "keep_best": False}
_FEW_SMALL_IMAGES = _SMALL_IMAGE | {"learning_rate": 4e-3, "beta_2": 0.95, "epochs": 12}
_IMAGE = {
    "hidden": (512, 512),
    "rate": 0.2,
    "learning_rate": 1e-3,
    "epochs": 20,
    "keep_best": False,
}
# A small network takes larger steps, and the search takes as long as the fit after it.
_PRUNED_IMAGE = {"learning_rate": 6e-3, "weight_decay": 0.05, "epochs": 40}


def defaults(config: RunConfig, dataset: Dataset) -> Settings:
    """Returns settings that suit the data's size and shape."""
    rows = dataset.training_rows
    is_small = rows <= _MAX_ENSEMBLE_ROWS["table" if dataset.is_table else "array"]
    chosen: Settings = {
        "activation": "relu",
        "prior_std": 1.0,
        "entropy_weight": "auto",
        "batch_size": 64 if rows < 2_000 else 128 if rows < 10_000 else 256,
        "folds": 5 if is_small and not dataset.stream else 1,
    }
    if dataset.numeric_targets(dataset.train):
        check_likelihood(config)
        # Rows are accepted by their noise, which must then differ between them.
        chosen["likelihood"] = "heteroscedastic" if config.max_error else "gaussian"
    if dataset.is_table:
        room = min(_MAX_BIN_FEATURES, _MAX_BIN_CELLS // len(dataset.train)) // dataset.width
        chosen |= _TABLE | {"bins": min(_usual_bins(rows, dataset.width), room)}
        chosen["gates"] = rows >= _MIN_GATED_ROWS
        if _are_ample(rows, dataset.width):
            chosen["input_rate"] = 0.0
        chosen |= _TEXT if _has_wide_text(dataset) else {}
    elif _are_images(dataset):
        chosen |= (_IMAGE | _PRUNED_IMAGE) if config.prune else _IMAGE
    elif dataset.class_names:
        chosen |= _FEW_SMALL_IMAGES if rows < 2_000 else _SMALL_IMAGE
    else:
        chosen |= _ARRAY
    return {"input_rate": max((config.rate or chosen["rate"]) / 2, 1e-4)} | chosen


def builder(config: RunConfig, dataset: Dataset, setup: Setup) -> Builder:
    """Builds a classifier, a regressor, or one network with an output for each target."""
    from keras_lbd.models import mlp_classifier, mlp_regressor
    from keras_lbd.models.engine.entropy_control import EntropyControlConfig
    from keras_lbd.models.zoo.mlp import mlp_for_targets

    check_weights([math.prod(setup.shape), *(config.hidden or ())])
    options, numbers = dict(setup.options), dataset.numeric_targets(dataset.train)
    if dataset.is_array:
        options["standardise"] = array_scaling(setup.features)

    def build_multi_output() -> Any:
        targets = {
            name: len(classes) or likelihood_for(config, numbers[name])
            for name, classes in dataset.spec.targets.items()
        }
        return mlp_for_targets(setup.shape, targets, **options)

    if dataset.spec.targets:
        return build_multi_output
    if numbers:
        y, options["spread_biases"] = dataset.train.y, False  # a run's larger steps spread them
        return lambda: mlp_regressor(setup.shape, likelihood=likelihood_for(config, y), **options)
    course = (
        EntropyControlConfig(target_temperature=_IMAGE_AIM)
        if _are_images(dataset)
        else EntropyControlConfig()
    )
    classes = len(dataset.class_names)
    return lambda: mlp_classifier(setup.shape, classes, **options).configure_entropy_control(course)


def check_likelihood(config: RunConfig) -> None:
    """Refuses one that is no regressor's, or that takes no transform."""
    if config.likelihood == "bernoulli":
        raise UserError(
            "For regression, --likelihood is gaussian, heteroscedastic, student_t, quantile or "
            f"{COUNTS}."
        )
    if config.likelihood in ("student_t", COUNTS) and config.target_transform != "none":
        raise UserError(
            f"--likelihood {config.likelihood} models the target as it is. Leave out "
            "--target-transform."
        )


def _are_ample(rows: int, columns: int) -> bool:
    """Returns whether a table has so many rows that its inputs need no regularising."""
    return rows >= max(_AMPLE_ROWS, _AMPLE_ROWS_PER_COLUMN * columns)


def _usual_bins(rows: int, columns: int) -> int:
    """Returns more bins for a narrow table, whose rows lie close enough to show fine detail."""
    if rows < 2_000:
        return 16
    if columns > _MANY_COLUMNS and not _are_ample(rows, columns):
        return 8  # more would mostly help it to memorise the rows
    usual = min(max(_USUAL_BIN_FEATURES // columns, 16), 32)
    return max(min(_NARROW_BINS // columns**2, rows // _MIN_BIN_ROWS, _MAX_BINS), usual)


def _has_wide_text(dataset: Dataset) -> bool:
    """Returns whether a text must tell many classes apart, for which it gets many features."""
    classes = sum(map(len, dataset.classes_by_target.values()))
    return classes > FEW_LEVELS and bool(text_names(dataset))


def _are_images(dataset: Dataset) -> bool:
    return dataset.is_array and dataset.width >= _IMAGE_FEATURES


RECIPE = Recipe(
    "mlp",
    "Classifies or regresses tables, arrays and small images.",
    ("classification", "regression", "several"),
    builder,
    defaults,
    learns_from="classes or values for each row",
    has=(Network.INPUT_DROPOUT, Network.CHAIN),
    is_light=True,
)
