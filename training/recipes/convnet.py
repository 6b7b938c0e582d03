"""The recipe of `--model convnet`, a small convolutional classifier."""

from functools import partial

import numpy as np

from keras_lbd.training.config.fields import Network
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.recipes.base import (
    Builder,
    Recipe,
    Settings,
    Setup,
    array_scaling,
    check_images,
    check_weights,
    epochs_for,
)

_FEW_IMAGES = 10_000


def defaults(config: RunConfig, dataset: Dataset) -> Settings:
    """Returns settings with which CIFAR-10 trains in a quarter of an hour on two cores."""
    check_images(config, dataset)
    return {
        "hidden": (32, 64, 128),
        "activation": "relu",
        "rate": 0.1,
        "prior_std": 1.0,
        "entropy_weight": "auto",
        "epochs": epochs_for(400_000, dataset, least=5, most=30),
        "batch_size": 32 if dataset.training_rows < _FEW_IMAGES else 64,
        "learning_rate": 2e-3,
        "keep_best": False,
        "folds": 1,
    }


def builder(config: RunConfig, dataset: Dataset, setup: Setup) -> Builder:
    """Builds a convnet that standardises its pixels itself."""
    from keras_lbd.models import convnet
    from keras_lbd.models.engine.entropy_control import ON_FEW_PHOTOGRAPHS

    check_weights(np.repeat(config.hidden or (), 2).tolist(), per_pair=9)
    options: Settings = setup.options | {"standardise": array_scaling(setup.features)}
    build = partial(convnet, setup.shape, len(dataset.class_names), **options)
    if dataset.spec.is_image_folder and dataset.training_rows < _FEW_IMAGES:
        return lambda: build().configure_entropy_control(ON_FEW_PHOTOGRAPHS)
    return build


RECIPE = Recipe(
    "convnet",
    "Classifies images: a VGG-style network that drops whole channels.",
    ("classification",),
    builder,
    defaults,
    learns_from="images, each with a class",
    has=(Network.CHAIN,),
    is_default_for=lambda dataset: dataset.spec.is_image_folder,
)
