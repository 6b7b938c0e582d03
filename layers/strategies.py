"""Dropout strategies by name."""

from typing import Any

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.bernoulli import LearnableBernoulliDropout
from keras_lbd.layers.concrete import ConcreteDropout
from keras_lbd.layers.fixed import MonteCarloDropout, NoDropout, StandardDropout
from keras_lbd.layers.gaussian import LearnableGaussianDropout

STRATEGIES: dict[str, type[BayesianDropout]] = {
    "lbd": LearnableBernoulliDropout,
    "mc": MonteCarloDropout,
    "concrete": ConcreteDropout,
    "gaussian": LearnableGaussianDropout,
    "standard": StandardDropout,
    "none": NoDropout,
}


def make_dropout(strategy: str, initial_rate: float = 0.2, **kwargs: Any) -> BayesianDropout:
    """The layer for a strategy. Takes the arguments of `LearnableBernoulliDropout`."""
    if strategy not in STRATEGIES:
        raise ValueError(
            f"The dropout strategy must be one of {tuple(STRATEGIES)}. Received: {strategy!r}"
        )
    return STRATEGIES[strategy](initial_rate, **kwargs)
