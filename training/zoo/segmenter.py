"""`--model segmenter`."""

from typing import Any

import numpy as np

from keras_lbd.layers.kl import DEFAULT_PRIOR_STD
from keras_lbd.models.convolutional import pixel_entropy_weight, segmenter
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
    """Sized for a few hundred small images on two cores."""
    check_images(config, dataset, "segmentation")
    return own_defaults(segmenter) | {
        "prior_std": DEFAULT_PRIOR_STD,
        "entropy_weight": pixel_entropy_weight(dataset.train.y.shape[1:]),
        "epochs": epochs_for(9_000, dataset, least=5, most=50),
        "batch_size": 8,
        "learning_rate": 3e-3,
        "keep_best": False,
    }


def builder(config: RunConfig, dataset: Dataset, setup: Setup) -> Builder:
    """The data set marks unlabelled pixels with -1."""
    check_weights(np.repeat(config.hidden or (), 4).tolist(), per_pair=9)
    options = model_options(config, setup)
    options["standardise"] = array_scaling(np.asarray(dataset.train.x))
    return lambda: segmenter(setup.shape, len(dataset.class_names), ignore_label=-1, **options)
