"""What a recipe says about its model, and the parts that recipes share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_lbd.training.config.fields import Network
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset, TaskName
from keras_lbd.training.data.splits import Fold
from keras_lbd.training.data.targets import crowds_zero
from keras_lbd.training.errors import UserError, check_limit

if TYPE_CHECKING:
    from keras_lbd.models import BayesianModel
    from keras_lbd.models.encoders import Encoder


Builder = Callable[[], "BayesianModel"]  # makes a fresh, untrained model at each call
Settings = dict[str, Any]

_MAX_PARAMETERS = 500_000_000


@dataclass(frozen=True)
class Setup:
    """What a run has decided by the time it builds its networks.

    Attributes:
        features: The training rows as the networks take them, with any table encoded.
        indicators: For each encoded feature of a table, whether it is only ever 0 or 1.
        steps: How many steps each network trains for.
        options: The settings that are keyword arguments of the zoo's functions, such as `rate`,
            `estimator` and `num_examples`. Those that are unset are left out.
        encoder: What made the features, unless they are the raw rows.
        folds: The rows that each network is fitted to, and those held out from it.
    """

    features: Any
    indicators: list[bool]
    steps: int
    options: Settings
    encoder: "Encoder | None" = None
    folds: Sequence[Fold] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row of the features."""
        return self.features.shape[1:]


@dataclass(frozen=True)
class Recipe:
    """How to build a model for a data set, and its default settings. See `register_recipe`.

    Args:
        name: What `--model` calls it.
        summary: A sentence for `lbd models`.
        tasks: The tasks that it can do, such as `"classification"` and `"regression"`.
        builder: Takes the run's `config`, its `dataset` and a `setup`, whose `shape` is that of
            one input row. It returns a function that makes a new, uncompiled `BayesianModel`.
        defaults: Takes the `config` and the `dataset`, and returns values for the settings that
            the user may leave out. It may raise `ValueError` for data that it does not suit.
            Without them, a run has 30 epochs, batches of 64, a learning rate of 0.001 and a
            dropout rate of 0.1. Only a recipe with a default for `folds` can train an ensemble.
        learns_from: The data that it needs, in words for an error message.
        has: Its optional parts, which enable flags such as `--input-rate` and `--prune`.
        needs_labels: Whether the data must have targets.
        reads_pairs: Whether it reads a table as pairs of a user and an item.
        is_light: Whether its steps are so cheap that an epoch is padded to whole blocks of them.
        is_default_for: Returns whether a data set gets this model when `--model` is not given.

    Example:
        >>> import keras_lbd
        >>> from keras_lbd.models import mlp_classifier
        >>> def builder(config, dataset, setup):
        ...     classes = len(dataset.class_names)
        ...     return lambda: mlp_classifier(setup.shape, classes, **setup.options)
        >>> keras_lbd.Recipe("plain", "The zoo's MLP.", ("classification",), builder).name
        'plain'
    """

    name: str
    summary: str
    tasks: tuple[TaskName, ...]
    builder: Callable[[RunConfig, Dataset, Setup], Builder]
    defaults: Callable[[RunConfig, Dataset], Settings] = lambda config, dataset: {}
    learns_from: str = "data for another task"
    has: tuple[Network, ...] = ()
    needs_labels: bool = True
    reads_pairs: bool = False
    is_light: bool = False
    is_default_for: Callable[[Dataset], bool] = lambda dataset: False


def autoencoder_options(config: RunConfig, setup: Setup) -> Settings:
    """Returns the arguments of the VAE's and the recommender's functions."""
    if config.entropy_weight == "auto":
        raise UserError(f"The {config.model} needs a number for --entropy-weight, not auto.")
    half = [int(np.prod(setup.shape)), *(config.hidden or ())]
    check_weights([*half, 2 * (config.latent or 0), *reversed(half)])
    return setup.options | {"warm_up_steps": round((config.warm_up or 0) * setup.steps)}


def likelihood_for(config: RunConfig, y: np.ndarray) -> Any:
    """Returns a new likelihood of the run's kind, on the scale of a target's values."""
    from keras_lbd.models.likelihoods import family_of

    has_floor = config.floor_at_zero and crowds_zero(y) and config.target_transform != "log"
    has_floor |= config.target_transform == "log1p"
    return family_of(config.likelihood).for_targets(y, config.target_transform, has_floor)


def check_weights(widths: Sequence[int], per_pair: int = 1) -> None:
    """Refuses a stack of layers with those widths if it is too large to build."""
    weights = per_pair * sum(int(a) * int(b) for a, b in pairwise(widths))
    check_limit(weights, _MAX_PARAMETERS, "weights", "Use narrower --hidden layers.")


def check_images(config: RunConfig, dataset: Dataset) -> None:
    """Refuses inputs that a convolutional network cannot take."""
    from keras_lbd.models.zoo.blocks import image_shape

    if not (dataset.is_array and image_shape(dataset.array.shape[1:])):
        raise unsuited(config, dataset, "images")
    x = dataset.array
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
        raise UserError(
            f"Images of the shape {x.shape[1:]} seem to have their channels first. Put them "
            "last, with `x.transpose(0, 2, 3, 1)`."
        )
    if config.hidden == ():
        raise UserError(f"The {config.model} needs at least one width in --hidden.")


def unsuited(config: RunConfig, dataset: Dataset, wanted: str) -> UserError:
    """Words the refusal of data that is not what the model learns from."""
    found = "a table" if dataset.is_table else f"rows of shape {dataset.array.shape[1:]}"
    return UserError(
        f"The {config.model} needs {wanted}, but this is {dataset.task} of {found}. Leave out "
        "--model, or see `lbd models`."
    )


def epochs_for(rows_seen: int, dataset: Dataset, least: int, most: int) -> int:
    """Returns the number of epochs that shows the network about `rows_seen` rows in all."""
    return int(np.clip(round(rows_seen / dataset.training_rows), least, most))


def array_scaling(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a mean and standard deviation for each feature, or one pair for pixels.

    Scaling pixels one by one would blow up those that are nearly always blank.
    """
    sample = x[:: max(1, x.size // 2**24)].astype("float64")
    is_pixels = x.ndim > 2 or x.dtype == "uint8" or _share_a_range(sample)
    mean, std = (
        statistic(sample, axis=None if is_pixels else 0) for statistic in (np.mean, np.std)
    )
    return np.asarray(mean), np.where(std > 1e-7 * np.abs(mean), std, 1.0)


def _share_a_range(x: np.ndarray) -> bool:
    """Returns whether the features look like flattened pixels: many, and mostly of one range."""
    return x.shape[1] >= 64 and x.min() >= 0 and np.median(x.max(axis=0)) >= 0.9 * x.max()
