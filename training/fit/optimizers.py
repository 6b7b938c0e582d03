"""Compiles a network with the optimiser that a config describes."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.optimizers import NormalizedGradientDescent
from keras_lbd.training.settings.config import RunConfig

OPTIMIZERS: dict[str, Callable[..., keras.Optimizer]] = {
    "adam": keras.optimizers.Adam,
    "rmsprop": keras.optimizers.RMSprop,
    "sgd": keras.optimizers.SGD,
    "ngd": NormalizedGradientDescent,
}
_CLIP_NORM = 5.0
# Compiling with XLA takes seconds, and about 50 MB that TensorFlow never gives back.
_LEAST_XLA_STEPS = 2000
_WEIGHTS_OF_A_STEP = 150_000  # a larger network's step counts as several


def compile_network(
    model: BayesianModel, config: RunConfig, steps: int, members: int, metrics: Sequence[Any]
) -> None:
    """With a learning rate that falls along a cosine to zero over `steps`."""
    schedule = keras.optimizers.schedules.CosineDecay(config.learning_rate, steps)
    # A shrinking Gaussian noise makes gradients grow without bound, and plain SGD has nothing to
    # damp the rates' gain.
    clipped = config.likelihood not in (None, "bernoulli") or config.optimizer == "sgd"
    options = {"beta_2": config.beta_2} if config.optimizer == "adam" and config.beta_2 else {}
    optimizer = OPTIMIZERS[config.optimizer](
        schedule,
        global_clipnorm=_CLIP_NORM if clipped else None,
        weight_decay=config.weight_decay or None,
        **options,
    )
    optimizer.exclude_from_weight_decay([w for w in model.trainable_weights if w.name != "kernel"])
    work = steps * members * max(model.count_params() / _WEIGHTS_OF_A_STEP, 1)
    jit_compile = "auto" if work >= _LEAST_XLA_STEPS else False
    model.compile(optimizer, metrics=list(metrics) or None, jit_compile=jit_compile)
    optimizer.build(model.trainable_variables)
