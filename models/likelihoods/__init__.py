"""What a network's outputs say about the target. Each family summarises its own samples."""

from collections.abc import Mapping, Sequence
from typing import Any

from keras_lbd.models.arguments import require
from keras_lbd.models.likelihoods.base import BaseLikelihood
from keras_lbd.models.likelihoods.bernoulli import Bernoulli
from keras_lbd.models.likelihoods.categorical import Categorical
from keras_lbd.models.likelihoods.joint import Joint
from keras_lbd.models.likelihoods.regression import (
    Gaussian,
    Heteroscedastic,
    NegativeBinomial,
    StudentT,
)

LIKELIHOODS: dict[str, type[BaseLikelihood]] = {
    family.kind: family
    for family in (Categorical, Bernoulli, Gaussian, Heteroscedastic, StudentT, NegativeBinomial)
}

OneLikelihood = str | BaseLikelihood
Likelihoods = OneLikelihood | Sequence[OneLikelihood] | Mapping[str, OneLikelihood]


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
    is_known = isinstance(given, str) and given in LIKELIHOODS
    require("likelihood", given, is_known, f"one of {tuple(LIKELIHOODS)}, or a `Likelihood`")
    return LIKELIHOODS[given]()
