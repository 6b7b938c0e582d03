"""`--model convnet`."""

from typing import Any

import numpy as np

from keras_lbd.layers.kl import DEFAULT_PRIOR_STD
from keras_lbd.models.convolutional import DEFAULT_CHANNEL_ENTROPY_WEIGHT, convnet
from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.data.encoding import array_scaling
from keras_lbd.training.zoo import Builder
from keras_lbd.training.zoo.common import (
    Setup,
    check_images,
    check_weights,
    epochs_for,
    model_options,
    own_defaults,
)


def defaults(config: RunConfig, dataset: Dataset) -> dict[str, Any]:
    """Sized so that CIFAR-10 trains in minutes on two cores."""
    check_images(config, dataset, "classification")
    return own_defaults(convnet) | {
        "prior_std": DEFAULT_PRIOR_STD,
        "entropy_weight": DEFAULT_CHANNEL_ENTROPY_WEIGHT,
        "epochs": epochs_for(270_000, dataset, least=5, most=30),
        "batch_size": 32 if dataset.training_rows < 10_000 else 64,
        "learning_rate": 2e-3,
        "keep_best": False,
        "folds": 1,
    }


def builder(config: RunConfig, dataset: Dataset, setup: Setup) -> Builder:
    """It standardises pixels itself."""
    check_weights(np.repeat(config.hidden or (), 2).tolist(), per_pair=9)
    options = model_options(config, setup)
    options["standardise"] = array_scaling(np.asarray(dataset.train.x))
    return lambda: convnet(setup.shape, len(dataset.class_names), **options)
