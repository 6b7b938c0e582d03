"""Fills in the settings that a run was not given, and refuses those that it would ignore."""

from dataclasses import replace

import keras

from keras_lbd.training.config import RunConfig, flag
from keras_lbd.training.data.arrays import check_positive
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.errors import UserError, suggest
from keras_lbd.training.zoo import zoo_module

# A model takes one of these only if its defaults name it.
_OF_SOME_MODELS = ("likelihood", "input_rate", "latent", "masks", "beta", "warm_up")


def with_defaults(config: RunConfig, dataset: Dataset) -> RunConfig:
    """`config` with every setting that is None chosen for `dataset`."""
    config = replace(config, model=config.model or _usual_model(dataset))
    defaults = zoo_module(config.model).defaults(config, dataset)
    _check_fits_task(config, dataset)
    _check_activation(config.activation)
    for name in _OF_SOME_MODELS:
        if getattr(config, name) and name not in defaults:
            raise UserError(f"The {config.model} has no use for {flag(name)}. Leave it out.")
    if (config.folds or 1) > 1 and ("folds" not in defaults or dataset.stream):
        what = "A streamed run" if dataset.stream else f"The {config.model}"
        raise UserError(f"{what} trains a single network. Use --folds 1.")
    defaults = {"folds": 1} | defaults
    if config.optimizer in ("sgd", "ngd"):
        defaults["learning_rate"] = 0.02
    return replace(
        config, **{name: value for name, value in defaults.items() if getattr(config, name) is None}
    )


def _usual_model(dataset: Dataset) -> str:
    if dataset.task == "segmentation":
        return "segmenter"
    return "convnet" if dataset.metadata.get("source") == "images" else "mlp"


def _check_fits_task(config: RunConfig, dataset: Dataset) -> None:
    transforms = config.target_transform != "none"
    if dataset.task == "classification" and (config.likelihood or transforms):
        raise UserError(
            "--likelihood and --target-transform are for regression, but the task is "
            "classification. Leave them out, or pass --task regression."
        )
    if transforms and dataset.task != "regression":
        raise UserError(f"The {config.model} has no use for --target-transform. Leave it out.")
    if transforms:
        check_positive(dataset.train.y)
        check_positive(dataset.test.y)


def _check_activation(name: str | None) -> None:
    try:
        keras.activations.get(name)
    except ValueError:
        known = [name for name in dir(keras.activations) if not name.startswith("_")]
        raise UserError(f"There is no --activation {name!r}. {suggest(str(name), known)}") from None
