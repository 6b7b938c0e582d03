"""One training pass, and the likelihood term whose gradient also reaches the dropout rates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_lbd.layers import kl_tracking
from keras_lbd.layers.base import BayesianDropout, SharedRates
from keras_lbd.layers.estimators import Estimator, Mask
from keras_lbd.layers.noise import AntitheticMode, Pass, Tensor, Training
from keras_lbd.models.engine.runner import NetworkRunner, aligned, apply_mask


class DarnTraining(Training):
    """A training pass whose masks pass DARN's estimate back to the rates."""

    def masked(self, layer: BayesianDropout, inputs: Tensor) -> Tensor:
        keep = layer.keep_probability()
        return layer.apply_noise(inputs, self.noise(layer, inputs), keep, darn_keep=keep)


class AnyLossTraining(Training):
    """A training pass outside `fit`, whose outputs may go to `compute_loss` or to any other loss.

    Args:
        adds_kl: Whether the model can add its KL term, because it knows `num_examples`.

    Attributes:
        uses_darn: It holds until `compute_loss` adds another estimator's gradient.
        scope: The `StatelessScope` of the pass, if there was one.
    """

    def __init__(self, adds_kl: bool) -> None:
        super().__init__()
        self.adds_kl, self.uses_darn = adds_kl, True
        self.scope = _stateless_scope()

    def masked(self, layer: BayesianDropout, inputs: Tensor) -> Tensor:
        keep, darn_keep = layer.keep_probability(), None
        if layer.learns and not self.adds_kl:
            message = (
                f"The dropout rates of {layer.name!r} cannot learn without the KL term, so they "
                "stay fixed. Give the `BayesianModel` `num_examples=`, the training set's size."
            )
            keep = kl_tracking.fixed_without_kl(keep, layer.kl_tracker, message)
        if layer.needs_estimator:
            darn_keep = kl_tracking.with_gradient(
                keep, lambda gradient: gradient if self.uses_darn else ops.zeros_like(gradient)
            )
        return layer.apply_noise(inputs, self.noise(layer, inputs), keep, darn_keep)


@dataclass(frozen=True)
class Forward:
    """The results of a forward pass that the loss needs.

    Attributes:
        inputs: The network's inputs.
        outputs: Its raw outputs. With several `copies`, the batch repeats, with new masks.
        padding_masks: For each output, a mask that is true at real positions, or None.
        masks: The dropout masks whose rates need an estimator.
        antithetic_outputs: The outputs under the antithetic masks, if the estimator needs them.
        penalty_signal: The `add_loss` terms that masks reach, less those of the antithetic pass.
            They belong to no one example, so they enter the signal of each.
        mode: The pass itself, in training.
        rates: The rates that the pass computed, if the KL term may use them too.
        kl: The KL term for `compute_loss`, if the model's call has computed it.
        added_kl: The same term, as the call gave it to `add_loss`.
    """

    inputs: Tensor
    outputs: Any
    padding_masks: Sequence[Tensor | None]
    copies: int = 1
    masks: Sequence[Mask] = ()
    antithetic_outputs: Tensor | None = None
    penalty_signal: Tensor = 0.0
    mode: Training | None = None
    rates: SharedRates = field(default_factory=SharedRates)
    kl: Tensor | None = None
    added_kl: Tensor | None = None


def unmasked_pass(runner: NetworkRunner, x: Tensor) -> Forward:
    """Runs the network without dropout, for `predict` and validation."""
    with Pass():
        return Forward(x, *runner.prepare(x, False, lambda layer: False).outputs_and_masks())


def training_pass(
    runner: NetworkRunner,
    network: keras.Layer,
    estimator: Estimator,
    x: Tensor,
    copies: int,
    mode: Training | None = None,
) -> Forward:
    """Runs a pass with fresh masks, after one with antithetic masks if the estimator needs it.

    Each example gets `copies` independent masks. Without a `mode`, the outputs are only for
    `data_terms`.
    """
    # Another loss may be computed under another gradient tape, which must see the rates itself.
    rates = SharedRates(() if mode else runner.graph.training_masks())
    with rates.in_use(), mode or (Training() if estimator.score else DarnTraining()) as real:
        prefix = runner.prepare(x, True, lambda layer: layer.needs_estimator or copies > 1, copies)
        if not any(layer.needs_estimator for layer in runner.graph.training_masks()):
            return Forward(x, *prefix.outputs_and_masks(), copies, mode=real, rates=rates)
        baseline, antithetic_outputs = total_penalty(network), None
        if estimator.antithetic:
            # First, and with its updates thrown away: the real pass then starts from the same seed
            # states, so both see the same noise, and only it moves BatchNorm statistics.
            state = [(variable, variable.value) for variable in network.variables]
            with keras.StatelessScope(state, collect_losses=True) as scope, AntitheticMode():
                antithetic_outputs = tree.map_structure(ops.stop_gradient, prefix())
            baseline = baseline + _total(scope.losses)
        outputs, padding_masks = prefix.outputs_and_masks()
        masks = [Mask.of(draw) for draw in real.draws] if estimator.score else []
    penalty_signal = total_penalty(network) - baseline
    return Forward(
        x, outputs, padding_masks, copies, masks, antithetic_outputs, penalty_signal, real, rates
    )


def with_kl(forward: Forward, kl: Tensor, runner: NetworkRunner) -> Forward:
    """Returns the pass with its KL term, whose gradient then reaches any loss exactly once."""
    trackers = [mask.kl_tracker for mask in runner.graph.training_masks()]
    kl, zero = kl_tracking.never_left_out(kl, trackers)
    return replace(
        forward,
        outputs=tree.map_structure(lambda outputs: outputs + zero, forward.outputs),
        kl=kl_tracking.counted_once(kl, trackers, "compute_loss"),
        added_kl=kl_tracking.counted_once(kl, trackers, "model.losses"),
    )


@contextmanager
def weights_of(forward: Forward) -> Iterator[None]:
    """Gives the variables and the rates the values that the pass saw, inside the block.

    A JAX loop may call `compute_loss` after `stateless_call` has returned. The likelihood's weights
    would then get no gradient, and the metrics would be left holding tracers.
    """
    scope = forward.mode.scope if isinstance(forward.mode, AnyLossTraining) else None
    ended = scope if scope is not None and _stateless_scope() is None else nullcontext()
    with ended, forward.rates.in_use():
        yield


def _stateless_scope() -> keras.StatelessScope | None:
    with keras.StatelessScope(initialize_variables=False) as inner:
        return inner.original_scope


class DataTerms(NamedTuple):
    """The likelihood's part of a batch's loss.

    Attributes:
        by_output: Each example's loss for each output.
        losses: Their weighted sum; `(batch,)`.
        counts: 1 for each example, and 0 for one that is all padding.
        surrogate: The zero that carries the estimator's gradient of the mean loss.
    """

    by_output: list[Tensor]
    losses: Tensor
    counts: Tensor
    surrogate: Tensor


def data_terms(
    forward: Forward,
    nll_of: Callable[[Any], Any],
    estimator: Estimator,
    sample_weights: Sequence[Tensor | None],
    loss_weights: Sequence[float],
) -> DataTerms:
    """Returns the batch's likelihood terms. Both kinds of weights have an entry for each output."""

    def losses_of(outputs: Any) -> tuple[list[Tensor], Tensor]:
        each = zip(
            tree.flatten(nll_of(outputs)), forward.padding_masks, sample_weights, strict=True
        )
        by_output = [_per_example(apply_mask(nll, mask), weights) for nll, mask, weights in each]
        return by_output, sum(x * weight for x, weight in zip(by_output, loss_weights, strict=True))

    by_output, losses = losses_of(forward.outputs)
    counts = ops.ones_like(losses)
    if all(mask is not None for mask in forward.padding_masks):
        steps = sum(_per_example(ops.cast(mask, "float32"), None) for mask in forward.padding_masks)
        counts = ops.minimum(steps, 1)
    signal = (
        losses
        if forward.antithetic_outputs is None
        else losses - losses_of(forward.antithetic_outputs)[1]
    )
    signal = signal / ops.maximum(ops.sum(counts), 1) + forward.penalty_signal
    # All of an example's masks enter its loss, so each gets the whole signal.
    surrogate = estimator.surrogate(forward.masks, ops.tile(signal, forward.copies))
    if estimator.score and isinstance(forward.mode, AnyLossTraining):
        forward.mode.uses_darn = False
    return DataTerms(by_output, losses, counts, surrogate)


def after_antithetic_pass(loss: Tensor, surrogate: Tensor) -> Tensor:
    """Returns the same loss, with gradients that depend on the antithetic pass.

    TensorFlow's graph optimiser may otherwise update a weight before that pass has read it.
    """
    return loss * (1 + ops.stop_gradient(surrogate))


def weighted(terms: Tensor, sample_weight: Tensor | None) -> Tensor:
    """Returns `terms` times the weight of their example, or of their position."""
    if sample_weight is None:
        return terms
    return terms * aligned(ops.cast(sample_weight, "float32"), terms)


def total_penalty(layer: keras.Layer, but: Tensor | None = None) -> Tensor:
    """Returns the sum of the layer's regularisers and `add_loss` terms so far in this call."""
    return _total([loss for loss in layer.losses if loss is not but])


def _total(losses: Sequence[Tensor]) -> Tensor:
    return sum((ops.sum(ops.cast(loss, "float32")) for loss in losses), 0.0)


def _per_example(nll: Tensor, sample_weight: Tensor | None) -> Tensor:
    """Weights each term, and sums over an example's positions. Returns `(batch,)`."""
    nll = weighted(nll, sample_weight)
    return ops.sum(nll, axis=tuple(range(1, len(nll.shape)))) if len(nll.shape) > 1 else nll
