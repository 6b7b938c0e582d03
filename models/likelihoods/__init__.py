"""Likelihoods, which turn a network's outputs into a distribution of the target."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_lbd.models.arguments import require
from keras_lbd.models.likelihoods.base import BaseLikelihood
from keras_lbd.models.likelihoods.bernoulli import Bernoulli
from keras_lbd.models.likelihoods.categorical import Categorical
from keras_lbd.models.likelihoods.custom import Likelihood
from keras_lbd.models.likelihoods.joint import Joint
from keras_lbd.models.likelihoods.quantile import Quantile
from keras_lbd.models.likelihoods.regression import (
    Gaussian,
    Heteroscedastic,
    NegativeBinomial,
    StudentT,
)

_OF_NUMBERS = Gaussian, Heteroscedastic, StudentT, NegativeBinomial, Quantile
LIKELIHOODS: dict[str, type[BaseLikelihood]] = {
    family.kind: family for family in (Categorical, Bernoulli, *_OF_NUMBERS)
}
CUSTOM_LIKELIHOODS: dict[str, type[Likelihood]] = {}

OneLikelihood = str | BaseLikelihood
Likelihoods = OneLikelihood | Sequence[OneLikelihood] | Mapping[str, OneLikelihood]


def register_likelihood(name: str) -> Callable[[type[Likelihood]], type[Likelihood]]:
    """Returns a class decorator that lets `likelihood=` and `--likelihood` take a name.

    It also registers the class with Keras, so that saved models open wherever it is defined.

    Args:
        name: It replaces an earlier likelihood of that name, unless that is built in.

    Example:
        >>> from keras import ops
        >>> from keras_lbd.models import Likelihood, mlp_regressor, register_likelihood
        >>> @register_likelihood("unit_normal")
        ... class UnitNormal(Likelihood):
        ...     def mean(self, outputs):
        ...         return outputs
        ...
        ...     def std(self, outputs):
        ...         return ops.ones_like(outputs)
        ...
        ...     def log_prob(self, y, outputs):
        ...         return -ops.square(y - outputs) / 2 - 0.919
        >>> mlp_regressor(3, likelihood="unit_normal").likelihood.kind
        'unit_normal'
    """
    is_free = isinstance(name, str) and name.isidentifier() and name.islower()
    require("name", name, is_free and name not in LIKELIHOODS, "a new name in lower case")

    def register(family: type[Likelihood]) -> type[Likelihood]:
        require("The class", family, issubclass(family, Likelihood), "a `Likelihood`")
        family.kind = name  # type: ignore[assignment, method-assign]
        CUSTOM_LIKELIHOODS[name] = family
        return keras.saving.register_keras_serializable("keras_lbd_likelihoods", name)(family)

    return register


def make_likelihood(given: Any) -> BaseLikelihood:
    """Makes the likelihood that a user named, or one for several outputs from a dict or list."""
    if isinstance(given, Mapping | list | tuple):
        require("likelihood", given, len(given) > 1, "a single one for a single output")
        is_named = isinstance(given, Mapping)
        names = given if is_named else (f"output_{i + 1}" for i in range(len(given)))
        each = given.values() if isinstance(given, Mapping) else given
        return Joint(list(map(make_likelihood, each)), list(names), is_named)
    if isinstance(given, BaseLikelihood):
        return given
    return family_of(given)()


def family_of(name: Any) -> Any:
    """Returns the class of a built-in or registered likelihood."""
    families = LIKELIHOODS | CUSTOM_LIKELIHOODS
    is_known = isinstance(name, str) and name in families
    require("likelihood", name, is_known, f"one of {tuple(families)}, or a `Likelihood`")
    return families[name]
