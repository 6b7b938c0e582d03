"""Chooses what arrays in memory are for, whichever source they came from."""

from collections.abc import Sequence

import numpy as np

from keras_lbd.training.config import RunConfig
from keras_lbd.training.data import arrays, segmentation, unlabelled
from keras_lbd.training.data.arrays import Arrays
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.errors import UserError


def to_dataset(
    train: Arrays, test: Arrays | None, config: RunConfig, names: Sequence[str] | None = None
) -> Dataset:
    """Holds out test rows unless given some. `names` are those of the labels 0, 1, ..."""
    if config.model == "vae":
        return unlabelled.to_dataset(train, test, config, names)
    if np.asarray(train[1]).ndim > 2:
        return segmentation.to_dataset(train, test, config)
    if config.ignore_label is not None:
        raise UserError("--ignore-label is for masks, which have a label for each pixel.")
    return arrays.to_dataset(train, test, config, names)
