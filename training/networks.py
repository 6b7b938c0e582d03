"""Builds and compiles the network that a config describes."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.likelihoods import LIKELIHOODS, TargetScale
from keras_lbd.models.mlp import mlp_classifier, mlp_regressor
from keras_lbd.models.optimizers import NormalizedGradientDescent
from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.data.encoding import array_scaling
from keras_lbd.training.data.tables.limits import check_limit
from keras_lbd.training.errors import UserError, suggest

Builder = Callable[[], BayesianModel]

OPTIMIZERS: dict[str, Callable[..., keras.Optimizer]] = {
    "adam": keras.optimizers.Adam,
    "rmsprop": keras.optimizers.RMSprop,
    "sgd": keras.optimizers.SGD,
    "ngd": NormalizedGradientDescent,
}
CLIP_NORM = 5.0
MOST_PARAMETERS = 500_000_000


def mlp(config: RunConfig, dataset: Dataset, shape: tuple[int, ...], **options: Any) -> Builder:
    """Makes fresh MLPs for inputs of `shape`."""
    try:
        keras.activations.get(config.activation)
    except ValueError:
        known = [name for name in dir(keras.activations) if not name.startswith("_")]
        name = str(config.activation)
        raise UserError(f"There is no --activation {name!r}. {suggest(name, known)}") from None
    widths = np.array([np.prod(shape), *(config.hidden or ())], "int64")
    check_limit(
        int(widths[:-1] @ widths[1:]), MOST_PARAMETERS, "weights", "Use narrower --hidden layers."
    )
    names = ("hidden", "activation", "dropout", "rate", "input_rate", "l2")
    options |= {name: getattr(config, name) for name in names}
    if isinstance(dataset.train.x, np.ndarray):
        options["standardise"] = array_scaling(dataset.train.x)
    if dataset.task == "classification":
        return lambda: mlp_classifier(shape, len(dataset.class_names), **options)
    target = target_scale(dataset.train.y, config.target_transform == "log")
    likelihood: Any = LIKELIHOODS[str(config.likelihood)]
    return lambda: mlp_regressor(shape, likelihood=likelihood(target), **options)


MODELS = {"mlp": mlp}


def network_builder(
    config: RunConfig, dataset: Dataset, shape: tuple[int, ...], rows: int
) -> Builder:
    """Makes fresh, untrained networks of the config's `model`, for `rows` training rows each."""
    options = {name: getattr(config, name) for name in ("estimator", "prior_std", "entropy_weight")}
    return MODELS[config.model or "mlp"](config, dataset, shape, num_examples=rows, **options)


def compile_network(model: BayesianModel, config: RunConfig, steps: int) -> None:
    """With a learning rate that falls along a cosine to zero over `steps`."""
    schedule = keras.optimizers.schedules.CosineDecay(config.learning_rate, steps)
    is_regressor = config.likelihood is not None
    # A shrinking noise makes a regressor's gradients grow without bound, and plain SGD has
    # nothing to damp the rates' gain.
    clipped = is_regressor or config.optimizer == "sgd"
    optimizer = OPTIMIZERS[config.optimizer](
        schedule, global_clipnorm=CLIP_NORM if clipped else None
    )
    metric = keras.metrics.RootMeanSquaredError("rmse") if is_regressor else "accuracy"
    model.compile(optimizer, metrics=[metric])
    optimizer.build(model.trainable_variables)


def target_scale(y: np.ndarray, log: bool) -> TargetScale:
    """Gives the training targets mean 0 and standard deviation 1."""
    values = np.log(y) if log else y
    return TargetScale(float(values.mean()), float(values.std()) or 1.0, log)
