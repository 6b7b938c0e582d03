"""The recipe of `--model segmenter`, a small U-Net."""

import numpy as np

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


def defaults(config: RunConfig, dataset: Dataset) -> Settings:
    """Returns settings for a few hundred small images on two cores."""
    check_images(config, dataset)
    return {
        "hidden": (16, 32, 64, 96),
        "activation": "relu",
        "rate": 0.1,
        "prior_std": 1.0,
        "entropy_weight": "auto",
        "epochs": epochs_for(9_000, dataset, least=5, most=50),
        "batch_size": 8,
        "learning_rate": 3e-3,
        "keep_best": False,
    }


def builder(config: RunConfig, dataset: Dataset, setup: Setup) -> Builder:
    """Builds a U-Net that ignores the label -1, which the data set gives unlabelled pixels."""
    from keras_lbd.models import segmenter

    check_weights(np.repeat(config.hidden or (), 4).tolist(), per_pair=9)
    options: Settings = setup.options | {"standardise": array_scaling(setup.features)}
    return lambda: segmenter(setup.shape, len(dataset.class_names), ignore_label=-1, **options)


RECIPE = Recipe(
    "segmenter",
    "Labels each pixel of an image: a small U-Net.",
    ("segmentation",),
    builder,
    defaults,
    learns_from="images, each with a mask of labels (height, width)",
    is_default_for=lambda dataset: dataset.task == "segmentation",
)
