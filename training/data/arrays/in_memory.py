"""Chooses what arrays in memory are for, whichever source they came from."""

from collections.abc import Sequence

import numpy as np

from keras_lbd.training.data.arrays import labelled, masks, several, unlabelled
from keras_lbd.training.data.arrays.labelled import Arrays
from keras_lbd.training.dataset import Dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.settings.zoo import model_of


def to_dataset(
    train: Arrays, test: Arrays | None, config: RunConfig, names: Sequence[str] | None = None
) -> Dataset:
    """Holds out test rows unless given some. `names` are those of the labels 0, 1, ..."""
    if not model_of(config).needs_labels:
        return unlabelled.to_dataset(train, test, config, names)
    if np.asarray(train[1]).ndim > 2:
        return masks.to_dataset(train, test, config)
    if config.ignore_label is not None:
        raise UserError("--ignore-label is for masks, which have a label for each pixel.")
    if several.has_several(train[1]):
        return several.to_dataset(train, test, config)
    return labelled.to_dataset(train, test, config, names)
