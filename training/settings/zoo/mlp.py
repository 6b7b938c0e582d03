"""`--model mlp`."""

import math
from functools import partial
from typing import Any

import numpy as np

from keras_lbd.training.dataset import Dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.settings.needs import Model
from keras_lbd.training.settings.zoo.common import array_scaling, check_weights
from keras_lbd.training.settings.zoo.entry import Builder, Settings, Setup, ZooModel

_MOST_ENSEMBLE_ROWS = {"table": 50_000, "array": 1_000}
_IMAGE_FEATURES = 256  # an array with fewer is a small image or a table
_IMAGE_AIM = 1.25  # steered to the usual temperature, an MLP of images drops too much
_MOST_BIN_FEATURES, _MOST_BIN_CELLS = 1024, 250_000_000

_LEAST_GATED_ROWS = 200  # with fewer, calibration needs all that are held out

_ARRAY = {"hidden": (64, 64), "rate": 0.1, "learning_rate": 5e-3, "epochs": 30, "keep_best": True}
_TABLE = _ARRAY | {
    "learning_rate": 1e-2,
    "beta_2": 0.95,
    "weight_decay": 0.1,
    "epochs": 16,
    "patience": 6,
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


def defaults(config: RunConfig, dataset: Dataset) -> Settings:
    """They depend on the data's size and shape."""
    x, rows = dataset.train.x, dataset.training_rows
    is_small = rows <= _MOST_ENSEMBLE_ROWS["table" if isinstance(x, dict) else "array"]
    chosen: Settings = {
        "activation": "relu",
        "prior_std": 1.0,
        "entropy_weight": "auto",
        "batch_size": 64 if rows < 2_000 else 128 if rows < 10_000 else 256,
        "folds": 5 if is_small and not dataset.stream else 1,
    }
    if not dataset.class_names:
        if config.likelihood == "bernoulli":
            raise UserError("For regression, --likelihood is gaussian or heteroscedastic.")
        chosen["likelihood"] = "gaussian"
    if isinstance(x, dict):
        room = min(_MOST_BIN_FEATURES, _MOST_BIN_CELLS // len(dataset.train)) // len(x)
        chosen |= _TABLE | {"bins": min(16 if rows < 2_000 else 32, room)}
        chosen["gates"] = rows >= _LEAST_GATED_ROWS
    elif math.prod(x.shape[1:]) >= _IMAGE_FEATURES:
        chosen |= _IMAGE
    elif dataset.class_names:
        chosen |= _FEW_SMALL_IMAGES if rows < 2_000 else _SMALL_IMAGE
    else:
        chosen |= _ARRAY
    return chosen | {"input_rate": max((config.rate or chosen["rate"]) / 2, 1e-4)}


def builder(config: RunConfig, dataset: Dataset, setup: Setup) -> Builder:
    """A classifier or a regressor."""
    from keras_lbd.models import mlp_classifier, mlp_regressor
    from keras_lbd.models.inference.target_scale import TargetScale
    from keras_lbd.models.likelihoods import LIKELIHOODS
    from keras_lbd.models.steering import steered_to

    check_weights([math.prod(setup.shape), *(config.hidden or ())])
    options = dict(setup.options)
    if is_array := isinstance(dataset.train.x, np.ndarray):
        options["standardise"] = array_scaling(setup.features)
    if dataset.class_names:
        classifier = partial(mlp_classifier, setup.shape, len(dataset.class_names), **options)
        is_image = is_array and math.prod(setup.shape) >= _IMAGE_FEATURES
        return (lambda: steered_to(_IMAGE_AIM, classifier())) if is_image else classifier
    target = TargetScale.of(dataset.train.y, config.target_transform == "log")
    likelihood: Any = LIKELIHOODS[str(config.likelihood)]
    return lambda: mlp_regressor(setup.shape, likelihood=likelihood(target), **options)


MODEL = ZooModel(
    "mlp",
    "Classifies or regresses tables, arrays and small images.",
    ("classification", "regression"),
    "one class or value for each row",
    defaults,
    builder,
    has=(Model.INPUT_DROPOUT,),
    is_light=True,
)
