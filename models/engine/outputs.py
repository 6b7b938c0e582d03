"""Matches a network's outputs with their likelihoods, targets and weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.engine.endings import Ending
from keras_lbd.models.engine.runner import NetworkRunner
from keras_lbd.models.likelihoods.base import BaseLikelihood
from keras_lbd.models.likelihoods.joint import Joint


def attach_likelihood(runner: NetworkRunner, likelihood: BaseLikelihood) -> None:
    """Puts the runner's outputs in the likelihood's order, and checks that each suits its own."""
    endings = {ending.name: ending for ending in runner.endings}
    is_named = isinstance(likelihood, Joint) and likelihood.is_named
    # A dict of outputs has no order that a list could follow.
    is_unordered = len(endings) > 1 and isinstance(runner.graph.structure, dict)
    if isinstance(likelihood, Joint) and not is_named and not is_unordered:
        likelihood.names = tuple(endings) if len(endings) == len(likelihood.names) else ()
    given = set(likelihood.names) if isinstance(likelihood, Joint) else set(list(endings)[:1])
    if given != set(endings):
        example = dict.fromkeys(endings, "gaussian") if len(endings) > 1 else "gaussian"
        raise ValueError(
            f"The network has the outputs {list(endings)}, and each needs one likelihood, as in "
            f"`likelihood={example!r}`."
        )
    if isinstance(likelihood, Joint):
        runner.endings = [endings[name] for name in likelihood.names]
    for ending, part in zip(runner.endings, likelihood.parts(), strict=True):
        _attach(ending, part)


def _attach(ending: Ending, likelihood: BaseLikelihood) -> None:
    likelihood.attach(ending.output.shape)
    if likelihood.squash is None:
        ending.keep_final_activation()  # a regressor may well squash its prediction
    elif ending.squash not in (None, likelihood.squash):
        raise ValueError(
            f"The network's {likelihood.width} output(s) end in a {ending.squash}, which does "
            f"not suit the {likelihood.kind!r} likelihood. Remove the activation, or use "
            "'categorical' for one class out of several and 'bernoulli' for yes-or-no outputs."
        )


def for_each_output(weights: Any, endings: Sequence[Ending], default: Any = None) -> list[Tensor]:
    """Lists sample or loss weights by output. They come by name, in order, or once for all."""
    names = [ending.name for ending in endings]
    if isinstance(weights, Mapping) and set(weights) <= set(names):
        return [weights.get(name, default) for name in names]
    if isinstance(weights, list | tuple) and len(weights) == len(names):
        return list(weights)
    if isinstance(weights, Mapping | list | tuple):
        raise ValueError(f"Weights must match the outputs, {names}. Received: {weights!r}")
    return [default if weights is None else weights] * len(names)
