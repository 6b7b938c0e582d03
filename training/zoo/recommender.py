"""`--model recommender`."""

from typing import Any

from keras_lbd.models.recommending import DEFAULT_BETA, DEFAULT_ITEM_ENTROPY_WEIGHT, recommender
from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.zoo import Builder
from keras_lbd.training.zoo.common import Setup, autoencoder_options, epochs_for


def defaults(config: RunConfig, dataset: Dataset) -> dict[str, Any]:
    """The network of Liang et al. (2018), and the masks and beta of Boluki et al. (2020)."""
    return {
        "hidden": (600,),
        "latent": 200,
        "activation": "tanh",
        "rate": 0.5,
        "entropy_weight": DEFAULT_ITEM_ENTROPY_WEIGHT,
        "masks": 3,
        "beta": DEFAULT_BETA,
        "warm_up": 1.0,
        "epochs": epochs_for(120_000, dataset, least=10, most=50),
        "batch_size": 128 if dataset.training_rows > 1_000 else 32,
        "learning_rate": 4e-3,
        "keep_best": True,
    }


def builder(config: RunConfig, dataset: Dataset, setup: Setup) -> Builder:
    """One input, output and dropout rate for each item."""
    options = autoencoder_options(config, setup)
    return lambda: recommender(setup.shape[0], **options)
