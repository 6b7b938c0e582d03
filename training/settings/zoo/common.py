"""What the zoo's files share."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from keras_lbd.training.dataset import Dataset
from keras_lbd.training.errors import UserError, check_limit
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.settings.zoo.entry import Settings, Setup

_MOST_PARAMETERS = 500_000_000


def autoencoder_options(config: RunConfig, setup: Setup) -> Settings:
    """Gives the arguments of the VAE's and the recommender's functions."""
    if config.entropy_weight == "auto":
        raise UserError(f"The {config.model} needs a number for --entropy-weight, not auto.")
    half = [int(np.prod(setup.shape)), *(config.hidden or ())]
    check_weights([*half, 2 * (config.latent or 0), *reversed(half)])
    return setup.options | {"warm_up_steps": round((config.warm_up or 0) * setup.steps)}


def check_weights(widths: Sequence[int], per_pair: int = 1) -> None:
    """Refuses a stack of layers with those widths if it is too large to build."""
    weights = per_pair * sum(int(a) * int(b) for a, b in pairwise(widths))
    check_limit(weights, _MOST_PARAMETERS, "weights", "Use narrower --hidden layers.")


def check_images(config: RunConfig, dataset: Dataset) -> None:
    """Refuses inputs that a convolutional network cannot take."""
    from keras_lbd.models.zoo.blocks import image_shape

    x = dataset.train.x
    if not (isinstance(x, np.ndarray) and image_shape(x.shape[1:])):
        raise unsuited(config, dataset, "images")
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
        raise UserError(
            f"Images of the shape {x.shape[1:]} seem to have their channels first. Put them "
            "last, with `x.transpose(0, 2, 3, 1)`."
        )
    if config.hidden == ():
        raise UserError(f"The {config.model} needs at least one width in --hidden.")


def unsuited(config: RunConfig, dataset: Dataset, wanted: str) -> UserError:
    """Words the refusal of data that is not what the model learns from."""
    x = dataset.train.x
    found = "a table" if isinstance(x, dict) else f"rows of shape {x.shape[1:]}"
    return UserError(
        f"The {config.model} needs {wanted}, but this is {dataset.task} of {found}. Leave out "
        "--model, or see `lbd models`."
    )


def epochs_for(rows_seen: int, dataset: Dataset, least: int, most: int) -> int:
    """As many passes as show the network about `rows_seen` rows in all."""
    return int(np.clip(round(rows_seen / dataset.training_rows), least, most))


def array_scaling(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A mean and standard deviation for each feature, or one pair for pixels.

    Scaling pixels one by one would blow up those that are nearly always blank.
    """
    sample = x[:: max(1, x.size // 2**24)].astype("float64")
    is_pixels = x.ndim > 2 or x.dtype == "uint8" or _share_a_range(sample)
    mean, std = (
        statistic(sample, axis=None if is_pixels else 0) for statistic in (np.mean, np.std)
    )
    return np.asarray(mean), np.where(std > 1e-7 * np.abs(mean), std, 1.0)


def _share_a_range(x: np.ndarray) -> bool:
    """Whether the features look like flattened pixels: many, and mostly of one range."""
    return x.shape[1] >= 64 and x.min() >= 0 and np.median(x.max(axis=0)) >= 0.9 * x.max()
