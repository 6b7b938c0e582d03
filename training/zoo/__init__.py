"""How `lbd train` sets up each model. A new one is a file here, named in `config.MODELS`."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol, cast

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.dataset import Dataset

Builder = Callable[[], BayesianModel]  # makes a fresh, untrained model at each call


class ZooModule(Protocol):
    """What each file here defines."""

    def defaults(self, config: RunConfig, dataset: Dataset) -> dict[str, Any]:
        """A value for each setting that the model takes. Refuses data that it does not suit."""

    def builder(self, config: RunConfig, dataset: Dataset, setup: Any) -> Builder:
        """For a config with its defaults filled in, and a `Setup`."""


def zoo_module(model: str | None) -> ZooModule:
    """The file for `--model`."""
    return cast(ZooModule, import_module(f"{__name__}.{model}"))
