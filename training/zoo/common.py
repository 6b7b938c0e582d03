"""What the zoo's files share."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from keras_lbd.models.blocks import image_shape
from keras_lbd.models.table_encoder import ColumnEncoding
from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.errors import UserError, check_limit

_MOST_PARAMETERS = 500_000_000

_OF_EVERY_MODEL = (
    "hidden", "activation", "dropout", "rate", "l2", "estimator", "prior_std", "entropy_weight",
)  # fmt: skip


@dataclass(frozen=True)
class Setup:
    """What a plan has settled by the time its networks are made.

    Attributes:
        shape: Of one row, once a table's `columns` are encoded.
        rows, steps: How many each network trains on, and for.
    """

    shape: tuple[int, ...]
    columns: list[ColumnEncoding]
    rows: int
    steps: int


def own_defaults(function: Callable[..., Any], *names: str) -> dict[str, Any]:
    """Those that `lbd train` shares with a model's function."""
    parameters = inspect.signature(function).parameters
    return {name: parameters[name].default for name in ("hidden", "activation", "rate", *names)}


def model_options(config: RunConfig, setup: Setup, *names: str) -> dict[str, Any]:
    """The arguments that every zoo function takes, and the settings in `names`."""
    options = {name: getattr(config, name) for name in (*_OF_EVERY_MODEL, *names)}
    return {name: v for name, v in options.items() if v is not None} | {"num_examples": setup.rows}


def autoencoder_options(config: RunConfig, setup: Setup, *names: str) -> dict[str, Any]:
    """`model_options` for the VAE and the recommender."""
    half = [int(np.prod(setup.shape)), *(config.hidden or ())]
    check_weights([*half, 2 * (config.latent or 0), *reversed(half)])
    warm_up = {"warm_up_steps": round((config.warm_up or 0) * setup.steps)}
    return model_options(config, setup, "latent", "masks", "beta", *names) | warm_up


def check_weights(widths: Sequence[int], per_pair: int = 1) -> None:
    """Refuses a stack of layers with those widths if it is too large to build."""
    weights = per_pair * sum(int(a) * int(b) for a, b in pairwise(widths))
    check_limit(weights, _MOST_PARAMETERS, "weights", "Use narrower --hidden layers.")


def check_images(config: RunConfig, dataset: Dataset, task: str) -> None:
    """Refuses anything but images that are labelled for `task`."""
    x = dataset.train.x
    if dataset.task == task and isinstance(x, np.ndarray) and image_shape(x.shape[1:]):
        if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
            raise UserError(
                f"Images of the shape {x.shape[1:]} seem to have their channels first. Put them "
                "last, with `x.transpose(0, 2, 3, 1)`."
            )
        if config.hidden == ():
            raise UserError(f"The {config.model} needs at least one width in --hidden.")
        return
    found = "a table" if isinstance(x, dict) else f"rows of shape {x.shape[1:]}"
    target = "a class" if task == "classification" else "a mask of labels (height, width)"
    raise UserError(
        f"The {config.model} needs images, each with {target}, but this is {dataset.task} of "
        f"{found}. Leave out --model, or see `lbd models`."
    )


def epochs_for(rows_seen: int, dataset: Dataset, least: int, most: int) -> int:
    """As many passes as show the network about `rows_seen` rows in all."""
    return int(np.clip(round(rows_seen / dataset.training_rows), least, most))
