"""`--backbone`."""

from dataclasses import replace
from typing import Any

import numpy as np

from keras_lbd.training.dataset import Dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.settings.needs import Model
from keras_lbd.training.settings.zoo import mlp
from keras_lbd.training.settings.zoo.common import epochs_for
from keras_lbd.training.settings.zoo.entry import Builder, Settings, Setup, ZooModel

_SHARED = {"activation": "relu", "prior_std": 1.0, "entropy_weight": "auto"}
_FROZEN = {
    "hidden": (256,),
    "rate": 0.2,
    "learning_rate": 2e-3,
    "batch_size": 64,
    "keep_best": False,
}
_FINE_TUNED = {
    "hidden": (),
    "rate": 0.1,
    "learning_rate": 7e-4,
    "batch_size": 32,
    "keep_best": False,
}
_MOST_ENSEMBLE_ROWS = 50_000
_LEAST_BATCH = 4
_FINE_TUNING_IMAGES = 12_000  # which take a ResNet-18 a quarter of an hour on two cores


def check_data(config: RunConfig, dataset: Dataset) -> None:
    """Refuses what a backbone cannot take, before it is loaded."""
    x: Any = dataset.train.x
    is_shaped = isinstance(x, np.ndarray) and x.ndim > 2 and x.shape[3:] in ((), (1,), (3,))
    if not (is_shaped and x.dtype == "uint8" and dataset.task in MODEL.tasks):
        raise UserError(
            "--backbone needs grey or RGB images with pixels from 0 to 255, each with a class or "
            "a value. Give it a folder, or arrays of uint8."
        )
    if dataset.stream:
        raise UserError("--backbone needs the images in memory. Pass --no-stream.")
    if config.augment and not config.fine_tune:
        raise UserError(
            "A frozen backbone sees each image once, so --augment needs --fine-tune. Add that, or "
            "leave it out."
        )
    if config.fine_tune and (config.batch_size or _LEAST_BATCH) < _LEAST_BATCH:
        raise UserError(
            f"--fine-tune standardises the features over each batch, so it needs a --batch-size of "
            f"at least {_LEAST_BATCH}; got {config.batch_size}."
        )


def defaults(config: RunConfig, dataset: Dataset) -> Settings:
    """A frozen backbone's features get an ensemble, and a fine-tuned one a single output layer."""
    if not config.backbone:
        raise UserError("--model backbone needs --backbone, which names the pretrained network.")
    chosen: Settings = dict(_SHARED)
    if dataset.numeric_targets(dataset.train):
        mlp.check_likelihood(config)
        chosen["likelihood"] = "gaussian"
    if not config.fine_tune:
        folds = 5 if dataset.training_rows <= _MOST_ENSEMBLE_ROWS else 1
        epochs = epochs_for(60_000, dataset, least=10, most=40)
        chosen["input_rate"] = max((config.rate or 0.2) / 2, 1e-4)
        return chosen | _FROZEN | {"folds": folds, "epochs": epochs, "augment": False}
    epochs = epochs_for(_FINE_TUNING_IMAGES, dataset, least=2, most=15)
    return chosen | _FINE_TUNED | {"epochs": epochs, "input_rate": config.rate or 0.1}


def builder(config: RunConfig, dataset: Dataset, setup: Setup) -> Builder:
    """An MLP of the features, or of the backbone itself if that trains too."""
    from keras_lbd.models.steering import ON_FEATURES, set_course
    from keras_lbd.models.zoo.pretrained import fine_tunable, unpacked

    if not config.fine_tune:
        head = mlp.builder(config, dataset, setup)
        return lambda: set_course(head(), ON_FEATURES)

    def build() -> Any:
        assert dataset.backbone is not None
        extractor = unpacked(dataset.backbone.content)
        unscaled = replace(setup, features=np.zeros((1, extractor.output_shape[-1])))
        return fine_tunable(extractor, mlp.builder(config, dataset, unscaled)())

    return build


MODEL = ZooModel(
    "backbone",
    "Classifies or regresses photographs with a pretrained network, named by --backbone.",
    ("classification", "regression", "several"),
    "images, each with a class or a value",
    defaults,
    builder,
    has=(Model.INPUT_DROPOUT, Model.BACKBONE),
)
