"""The two small data sets that come with scikit-learn."""

from dataclasses import replace
from pathlib import Path

from sklearn.datasets import load_diabetes, load_digits

from keras_lbd.training.data.arrays.in_memory import to_dataset
from keras_lbd.training.data.arrays.npz import read_test
from keras_lbd.training.dataset import Dataset
from keras_lbd.training.settings.config import RunConfig


def load(config: RunConfig) -> Dataset:
    """`digits` or `diabetes`."""
    if config.data.lower() == "diabetes":
        x, y = load_diabetes(return_X_y=True)
    else:
        x, y = load_digits(return_X_y=True)
        x = x.astype("uint8")
    dataset = to_dataset((x, y), read_test(config, (x, y)), config)
    if not Path(config.data).is_dir():
        return dataset
    warning = f"This is the bundled {config.data}. For the folder, write ./{config.data}."
    return replace(dataset, warnings=(warning,))
