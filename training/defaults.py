"""The recipe that a run uses unless told otherwise. It depends on the data's size and shape."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from keras_lbd.layers.kl import DEFAULT_ENTROPY_WEIGHT, DEFAULT_PRIOR_STD
from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.errors import UserError

MOST_ENSEMBLE_ROWS = {"table": 50_000, "array": 1_000}
_IMAGE_FEATURES = 256  # an array with fewer is a small image or a table
_MOST_BIN_FEATURES, _MOST_BIN_CELLS = 1024, 250_000_000

_TABLE = {"hidden": (64, 64), "rate": 0.1, "learning_rate": 5e-3, "epochs": 30, "keep_best": True}
_SMALL_IMAGE = _TABLE | {"hidden": (256, 256), "learning_rate": 2e-3, "keep_best": False}
_IMAGE = {
    "hidden": (512, 512),
    "rate": 0.2,
    "learning_rate": 1e-3,
    "epochs": 20,
    "keep_best": False,
    "entropy_weight": 5.0,
}


def with_defaults(config: RunConfig, dataset: Dataset) -> RunConfig:
    """`config` with every setting that is None chosen for `dataset`."""
    _check_fits_task(config, dataset)
    x, rows = dataset.train.x, len(dataset.train)
    defaults: dict[str, Any] = {
        "activation": "relu",
        "likelihood": "gaussian" if dataset.task == "regression" else None,
        "prior_std": DEFAULT_PRIOR_STD,
        "entropy_weight": DEFAULT_ENTROPY_WEIGHT,
        "batch_size": 64 if rows < 2_000 else 128 if rows < 10_000 else 256,
        "folds": 5
        if rows <= MOST_ENSEMBLE_ROWS["table" if isinstance(x, dict) else "array"]
        else 1,
    }
    if isinstance(x, dict):
        room = min(_MOST_BIN_FEATURES, _MOST_BIN_CELLS // rows) // len(x)
        defaults |= _TABLE | {"bins": min(16 if rows < 2_000 else 32, room)}
    elif math.prod(x.shape[1:]) >= _IMAGE_FEATURES:
        defaults |= _IMAGE
    else:
        defaults |= _SMALL_IMAGE if dataset.task == "classification" else _TABLE
    if config.optimizer in ("sgd", "ngd"):
        defaults["learning_rate"] = 0.02
    defaults["input_rate"] = max((config.rate or defaults["rate"]) / 2, 1e-4)
    return replace(
        config, **{name: value for name, value in defaults.items() if getattr(config, name) is None}
    )


def _check_fits_task(config: RunConfig, dataset: Dataset) -> None:
    if dataset.task == "classification":
        if config.likelihood or config.target_transform != "none":
            raise UserError(
                "--likelihood and --target-transform are for regression, but the task is "
                "classification. Leave them out, or pass --task regression."
            )
    elif config.target_transform == "log":
        check_positive(dataset.train.y)
        check_positive(dataset.test.y)


def check_positive(y: np.ndarray) -> None:
    """Refuses targets that have no logarithm."""
    if y.min() <= 0:
        raise UserError(
            f"--target-transform log needs positive targets, but one is {y.min():g}. "
            "Train without it, or leave those rows out."
        )
