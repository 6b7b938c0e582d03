"""One training pass, and the likelihood term whose gradient also reaches the dropout rates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import keras
from keras import ops

from keras_lbd.layers.estimators import Estimator
from keras_lbd.layers.graph import dropout_layers
from keras_lbd.layers.noise import Tensor
from keras_lbd.layers.passes import Draw, Pass, Training, Twin
from keras_lbd.models.engine.runner import NetworkRunner


@dataclass(frozen=True)
class Forward:
    """What a pass leaves for the loss.

    Attributes:
        inputs: What the network was given.
        outputs: Its raw outputs. With several `copies`, all rows under one mask each, then again.
        draws: The noise behind the masks whose rates need an estimator.
        twin_outputs: The outputs under the antithetic masks, if the estimator needs them.
        penalty_signal: The `add_loss` terms that masks reach, less the twin's. They belong to no
            one example, so they enter the signal of each.
    """

    inputs: Tensor
    outputs: Tensor
    copies: int = 1
    draws: Sequence[Draw] = ()
    twin_outputs: Tensor | None = None
    penalty_signal: Tensor = 0.0


def unmasked_pass(runner: NetworkRunner, x: Tensor) -> Forward:
    """The pass behind `predict` and validation."""
    with Pass():
        return Forward(x, runner.prepare(x, False, lambda layer: False)())


def training_pass(
    runner: NetworkRunner, network: keras.Layer, estimator: Estimator, x: Tensor, copies: int
) -> Forward:
    """A pass with fresh masks, preceded by its antithetic twin if the estimator needs one.

    Each example gets `copies` independent masks.
    """
    with Training() as real:
        finish = runner.prepare(x, True, lambda layer: layer.needs_estimator or copies > 1, copies)
        if not any(layer.needs_estimator for layer in dropout_layers(network)):
            return Forward(x, finish(), copies)
        baseline, twin_outputs = total_penalty(network), None
        if estimator.antithetic:
            # First, and with its updates thrown away: the real pass then starts from the same seed
            # states, so both see the same noise, and only it moves BatchNorm statistics.
            state = [(variable, variable.value) for variable in network.variables]
            with keras.StatelessScope(state, collect_losses=True) as scope, Twin():
                twin_outputs = ops.stop_gradient(finish())
            baseline += _total(scope.losses)
        outputs = finish()
    return Forward(x, outputs, copies, real.draws, twin_outputs, total_penalty(network) - baseline)


def data_terms(
    forward: Forward,
    nll_of: Callable[[Tensor], Tensor],
    estimator: Estimator,
    sample_weight: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Each example's loss, and the zero that carries the estimator's gradient of their mean."""
    losses = _per_example(nll_of(forward.outputs), sample_weight)
    signal = losses
    if forward.twin_outputs is not None:
        signal -= _per_example(nll_of(forward.twin_outputs), sample_weight)
    signal = signal / ops.cast(ops.shape(losses)[0], "float32") + forward.penalty_signal
    # All of an example's masks enter its loss, so each gets the whole signal.
    return losses, estimator.surrogate(forward.draws, ops.tile(signal, forward.copies))


def weighted(terms: Tensor, sample_weight: Tensor | None) -> Tensor:
    """`terms` times the weight of their example, or of their position."""
    if sample_weight is None:
        return terms
    weights = ops.cast(sample_weight, "float32")
    if len(weights.shape) > len(terms.shape):
        weights = ops.squeeze(weights, -1)
    while len(weights.shape) < len(terms.shape):
        weights = ops.expand_dims(weights, -1)
    return terms * weights


def total_penalty(layer: keras.Layer) -> Tensor:
    """The sum of the layer's regularisers and `add_loss` terms so far in this call."""
    return _total(layer.losses)


def _total(losses: Sequence[Tensor]) -> Tensor:
    return sum((ops.sum(ops.cast(loss, "float32")) for loss in losses), 0.0)


def _per_example(nll: Tensor, sample_weight: Tensor | None) -> Tensor:
    """Weights each term, and sums over an example's positions. Returns `(batch,)`."""
    nll = weighted(nll, sample_weight)
    return ops.sum(nll, axis=tuple(range(1, len(nll.shape)))) if len(nll.shape) > 1 else nll
