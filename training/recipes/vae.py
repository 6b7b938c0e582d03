"""The recipe of `--model vae`, a density model of images or tables."""

import math

import numpy as np

from keras_lbd.training.config.fields import Network
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset, large_offsets
from keras_lbd.training.errors import UserError, as_user_error
from keras_lbd.training.recipes.base import (
    Builder,
    Recipe,
    Settings,
    Setup,
    array_scaling,
    autoencoder_options,
    epochs_for,
)

_MIN_EXTREME_SHARE = 0.45  # of values near black or white, for pixels to count as on or off
_WIDE = {"hidden": (512, 512), "learning_rate": 3e-3, "beta_2": 0.95, "entropy_weight": 0.005}


def defaults(config: RunConfig, dataset: Dataset) -> Settings:
    """Returns settings, with a Bernoulli likelihood for nearly binary pixels or else a Gaussian."""
    rows = dataset.training_rows
    _check_likelihood(config, dataset)
    chosen = {
        "hidden": (256, 256),
        "activation": "silu",
        "rate": 0.05,
        "input_rate": 0.0,
        "latent": 32,
        "entropy_weight": 0.02,
        "masks": 3,
        "importance_weighted": True,
        "beta": 1.0,
        "warm_up": 0.1,
        "batch_size": 64 if rows < 10_000 else 128,
        "learning_rate": 2e-3,
        "keep_best": True,
        "epochs": epochs_for(2_000_000, dataset, least=10, most=50),
        "likelihood": "bernoulli"
        if dataset.is_array and _is_on_or_off(dataset.array)
        else "gaussian",
    }
    width = dataset.width
    if width >= 256:
        return chosen | _WIDE | {"epochs": epochs_for(3_600_000, dataset, least=10, most=60)}
    if width >= 64:
        return chosen | {"latent": 16}
    # Fewer latent units than columns make a table's VAE learn how the columns go together.
    latent = max(math.ceil(width / 2), min(width, 2)) if dataset.is_table else width
    return chosen | {"hidden": (64, 64), "latent": min(latent, 8)}


def builder(config: RunConfig, dataset: Dataset, setup: Setup) -> Builder:
    """Builds a VAE. A table's categories and flags are Bernoulli, and its numbers Gaussian."""
    from keras_lbd.models import vae
    from keras_lbd.models.likelihoods.bernoulli import Pixels
    from keras_lbd.models.likelihoods.measurements import Measurements

    options = autoencoder_options(config, setup)
    if dataset.is_table:
        flags, options["extreme_weight"] = setup.indicators, config.extreme_weight
        return lambda: vae(setup.shape, likelihood=Measurements(indicators=flags), **options)
    options |= {
        "standardise": array_scaling(setup.features),
        "max_value": _max_value(dataset.array),
    }
    if config.likelihood == "bernoulli":
        with as_user_error("The test rows do not suit. "):
            Pixels(options["max_value"]).check_scale(np.asarray(dataset.test.x))
    return lambda: vae(setup.shape, likelihood=str(config.likelihood), **options)


def _check_likelihood(config: RunConfig, dataset: Dataset) -> None:
    if config.likelihood not in (None, "gaussian", "bernoulli"):
        raise UserError("For the vae, --likelihood is gaussian or bernoulli.")
    if config.likelihood == "bernoulli" and (dataset.is_table or dataset.array.min() < 0):
        raise UserError(
            "--likelihood bernoulli is for pixels, not tables or negative values. Leave it out."
        )


def _max_value(x: np.ndarray) -> float:
    """Returns the value of white: 1, 255 or, for other scales, the highest that was seen."""
    highest = float(x.max())
    return 1.0 if highest <= 1 else 255.0 if 127 < highest <= 255 else highest


def _is_on_or_off(x: np.ndarray) -> bool:
    from keras_lbd.models.zoo.blocks import image_shape

    if x.min() < 0 or large_offsets(x).any():
        return False
    sample = x[:: max(1, x.size // 2**22)] / _max_value(x)
    if np.isin(sample, (0, 1)).all():
        return True
    is_grey = (image := image_shape(x.shape[1:])) is not None and image[2] == 1
    # Features on different scales are mostly near 0 too, but few of them ever come near 1.
    reach_white = np.median(sample.max(axis=0)) > 0.8
    return is_grey and reach_white and np.mean(np.abs(sample - 0.5) > 0.4) > _MIN_EXTREME_SHARE


RECIPE = Recipe(
    "vae",
    "Models images or tables without labels: encodes, generates and scores anomalies.",
    ("density",),
    builder,
    defaults,
    learns_from="images or a table",
    has=(Network.LATENT, Network.DENSITY, Network.INPUT_DROPOUT),
    needs_labels=False,
    is_light=True,
)
