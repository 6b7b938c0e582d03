"""The recipe of `--model recommender`, a VAE of each user's items with a linear term."""

from keras_lbd.training.config.fields import Network
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.recipes.base import (
    Builder,
    Recipe,
    Settings,
    Setup,
    autoencoder_options,
    epochs_for,
)


def defaults(config: RunConfig, dataset: Dataset) -> Settings:
    """Returns Mult-VAE's network, with the masks and beta of Boluki et al. (2020)."""
    return {
        "hidden": (600,),
        "activation": "tanh",
        "rate": 0.5,
        "latent": 200,
        "neighbours": 300,
        "entropy_weight": 0.3,
        "beta": 0.25,
        "masks": 3,
        "warm_up": 1.0,
        "epochs": epochs_for(120_000, dataset, least=10, most=30),
        "batch_size": 128 if dataset.training_rows > 1_000 else 32,
        "learning_rate": 4e-3,
        "keep_best": True,
    }


def builder(config: RunConfig, dataset: Dataset, setup: Setup) -> Builder:
    """Builds a network with one input, output and dropout rate for each item."""
    from keras_lbd.models import recommender

    options = autoencoder_options(config, setup)
    options["neighbours"] = config.neighbours
    return lambda: recommender(setup.shape[0], **options)


RECIPE = Recipe(
    "recommender",
    "Ranks the items that each user has not seen, from a user-item table.",
    ("ranking",),
    builder,
    defaults,
    learns_from="a table of users and items",
    has=(Network.LATENT,),
    needs_labels=False,
    reads_pairs=True,
)
