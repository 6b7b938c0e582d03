"""The two small data sets that come with scikit-learn."""

from sklearn.datasets import load_diabetes, load_digits

from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.data.in_memory import to_dataset
from keras_lbd.training.data.npz import read_test


def load(config: RunConfig) -> Dataset:
    """`digits` or `diabetes`."""
    if config.data.lower() == "diabetes":
        return to_dataset(load_diabetes(return_X_y=True), read_test(config), config)
    x, y = load_digits(return_X_y=True)
    return to_dataset((x.astype("uint8"), y), read_test(config), config)
