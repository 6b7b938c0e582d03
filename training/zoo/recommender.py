"""`--model recommender`."""

from typing import Any

from keras_lbd.models.recommending import recommender
from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.zoo import Builder
from keras_lbd.training.zoo.common import Setup, autoencoder_options, epochs_for, own_defaults


def defaults(config: RunConfig, dataset: Dataset) -> dict[str, Any]:
    """The network of Liang et al. (2018), and the masks and beta of Boluki et al. (2020)."""
    return own_defaults(recommender, "latent", "entropy_weight", "beta") | {
        "masks": 3,
        "warm_up": 1.0,
        "epochs": epochs_for(120_000, dataset, least=10, most=30),
        "batch_size": 128 if dataset.training_rows > 1_000 else 32,
        "learning_rate": 4e-3,
        "keep_best": True,
    }


def builder(config: RunConfig, dataset: Dataset, setup: Setup) -> Builder:
    """One input, output and dropout rate for each item."""
    options = autoencoder_options(config, setup)
    return lambda: recommender(setup.shape[0], **options)
