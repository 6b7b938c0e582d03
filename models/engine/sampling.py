"""Monte Carlo sampling, one network at a time so that activations never pile up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import keras
import numpy as np
from keras import ops, tree
from scipy.special import ndtri

from keras_lbd.layers import dropout, gates, pruning
from keras_lbd.layers.base import BayesianDropout, SharedRates
from keras_lbd.layers.graph import dropout_layers
from keras_lbd.layers.noise import Pass, Sampling, Tensor
from keras_lbd.models.backend import backend
from keras_lbd.models.engine.one_pass import ONE_PASS_DRAWS
from keras_lbd.models.engine.runner import CachedPrefix, is_sampled

DEFAULT_SAMPLES = 50


@dataclass(frozen=True)
class Sampler:
    """One network, ready to be sampled on one batch.

    Attributes:
        likelihood: The network's likelihood.
        prefix: The batch's values before the first mask, and the steps that are left to run.
        rates: The network's learned rates.
        draw: Returns one sample's raw outputs, given a seed and the sample's index.
        member: The network's place in its ensemble, which decides the indices of its samples.
        drawn: The outputs of all samples, if they have been drawn already.
        stands_for: The members that share this sampler's trace, if any. `member` is then a tensor.
    """

    likelihood: Any
    prefix: CachedPrefix
    rates: SharedRates
    draw: Callable[[Tensor, Tensor], Tensor]
    member: Tensor = 0
    drawn: Tensor | None = None
    stands_for: Sequence[Any] = ()

    @classmethod
    def of(cls, model: Any, features: Any, member: Tensor = 0) -> Self:
        """Runs the network of a `BayesianModel` up to its first mask."""
        with Pass():
            prefix = model.runner.prepare(features, False, is_sampled)
        rates = SharedRates(model.runner.graph.training_masks())

        def draw(seed: Tensor, index: Tensor) -> Tensor:
            with rates.in_use(), Sampling(seed, index):
                return prefix()

        return cls(model.likelihood, prefix, rates, draw, member)

    def stack(self, samples: Tensor, seed: Tensor) -> Tensor:
        """Returns the raw outputs of all samples, as `(samples, rows, ...)`."""
        if self.drawn is not None:
            return self.drawn
        first, outputs = self.member * samples, len(self.likelihood.parts())
        return backend.stack_map(lambda index: self.draw(seed, first + index), samples, outputs)

    def constant(self, of_member: Callable[[int], np.ndarray]) -> Tensor:
        """Returns this network's array, given a function that computes any member's."""
        if not self.stands_for:
            return of_member(self.member)
        every = np.stack([of_member(member) for member in range(len(self.stands_for))])
        return ops.take(every, self.member, axis=0)

    def layer_of(self, member: int, layer: BayesianDropout) -> BayesianDropout:
        """Returns the dropout layer that a member has in the place of this network's `layer`."""
        if not self.stands_for:
            return layer
        traced, own = (dropout_layers(self.stands_for[index].network) for index in (0, member))
        return own[traced.index(layer)]

    def in_one_pass(self, widenings: Sequence[Tensor]) -> Self:
        """Returns a sampler whose draws are fixed points around the mean output of one pass."""
        with self.rates.in_use():
            means, spreads = zip(*self.prefix.moments(), strict=True)
        points = [
            ops.multiply(self.constant(partial(_normal_points, ONE_PASS_DRAWS, x.shape[-1])), wider)
            for x, wider in zip(means, widenings, strict=True)
        ]

        def outputs_at(chosen: Sequence[Tensor]) -> Tensor:
            outputs = tuple(map(_shift_and_scale, means, spreads, chosen))
            return outputs if len(outputs) > 1 else outputs[0]

        def draw(seed: Tensor, index: Tensor) -> Tensor:
            chosen = ops.reshape(index % ONE_PASS_DRAWS, (1,))
            return tree.map_structure(
                lambda x: x[0], outputs_at([ops.take(z, chosen, 0) for z in points])
            )

        # A prediction for every pixel is too large to hold at all points at once.
        is_small = all(len(x.shape) == 2 for x in means)
        return replace(self, draw=draw, drawn=outputs_at(points) if is_small else None)


@dataclass(frozen=True)
class Samplers:
    """The networks of an ensemble, or a single one, ready to be sampled on one batch.

    Tracing takes longer than predicting does. So networks that differ only in their weights share
    the first one's trace, which takes the weights as arguments.

    Attributes:
        members: The `BayesianModel` of each network.
        features: The batch.
        each: A sampler for each network, or only for the first if they share its trace.
        likelihoods: Each network's likelihood.
        drawn: Each network's outputs for all samples, if they have been drawn already.
    """

    members: Sequence[Any]
    features: Any
    each: Sequence[Sampler]
    likelihoods: Sequence[Any]
    drawn: Sequence[Tensor] | None = None

    @classmethod
    def of(cls, members: Sequence[Any], features: Any) -> Self:
        """Runs the networks up to their first masks."""
        are_shared = len(members) > 1 and backend.shares_traces and _are_alike(members)
        traced = members[:1] if are_shared else members
        each = [Sampler.of(model, features, member) for member, model in enumerate(traced)]
        return cls(members, features, each, [model.likelihood for model in members])

    @property
    def first(self) -> Sampler:
        """The first network's sampler."""
        return self.each[0]

    def map(self, function: Callable[[Sampler], Any]) -> list[Any]:
        """Returns the function's tensors for each network. It may use no likelihood's weights."""
        if len(self.each) == len(self.members):
            return [function(sampler) for sampler in self.each]
        first = self.members[0]

        @backend.shared_trace
        def of_member(member: Tensor, values: list[Tensor]) -> Any:
            with keras.StatelessScope(list(zip(first.network.weights, values, strict=True))):
                sampler = Sampler.of(first, self.features, member)
                return function(replace(sampler, stands_for=self.members))

        return [
            of_member(ops.array(member, "int32"), list(map(_value, model.network.weights)))
            for member, model in enumerate(self.members)
        ]

    def stacks(self, samples: Tensor, seed: Tensor) -> Sequence[Tensor]:
        """Returns each network's raw outputs, as `(samples, rows, ...)`."""
        return self.drawn or self.map(lambda sampler: sampler.stack(samples, seed))

    def cached(self, samples: Tensor, seed: Tensor) -> Self:
        """Returns samplers that keep their samples, so that these can be summarised twice."""
        return replace(self, drawn=self.stacks(samples, seed))

    def in_one_pass(self, widenings: Sequence[Tensor]) -> Self:
        """Returns samplers whose draws are fixed points around the mean outputs of one pass."""
        if len(self.each) < len(self.members):
            return replace(self, drawn=self.map(lambda each: each.in_one_pass(widenings).drawn))
        each = [sampler.in_one_pass(widenings) for sampler in self.each]
        drawn = None if each[0].drawn is None else [sampler.drawn for sampler in each]
        return replace(self, each=each, drawn=drawn)


def _value(weight: keras.Variable) -> Tensor:
    return ops.convert_to_tensor(weight.value)


def _are_alike(members: Sequence[Any]) -> bool:
    """Returns whether the networks are MLPs that differ only in their weights."""
    first, *others = map(_architecture, members)
    return first is not None and all(other == first for other in others)


def _architecture(model: Any) -> list[Any] | None:
    """Returns all that decides a network's outputs beside its weights, if that can be known."""
    graph, heads = model.runner.graph, model.runner.heads
    if any(len(head.output.shape) != 2 for head in heads):
        return None
    tensors = tree.flatten([graph.inputs, [step.outputs for step in graph.steps]])
    numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
    found: list[Any] = [[(x.shape, x.dtype) for x in tensors], model.likelihood.kind]
    found.append([(numbers[id(head.output)], head.skips_activation) for head in heads])
    for step in graph.steps:
        if not _is_fully_described(layer := step.operation):
            return None
        config = layer.get_config() | {"name": None}
        found.append((type(layer), config, [numbers[id(x)] for x in step.inputs], step.kwargs))
    return [*found, [weight.shape for weight in model.network.weights]]


def _is_fully_described(layer: keras.Operation) -> bool:
    """Returns whether a layer's config and weights hold all of its state."""
    if type(layer) is keras.layers.Dense:
        return layer.activation.__module__.startswith("keras.")
    if type(layer) in (keras.layers.Normalization, keras.layers.Flatten):
        return not layer.weights  # an adapted layer computes with a copy of them
    return type(layer).__module__ in (dropout.__name__, gates.__name__, pruning.__name__)


def _normal_points(count: int, width: int, seed: int) -> np.ndarray:
    """Returns `(count, width)` fixed points that approximate independent standard normals.

    Each column has exactly mean 0 and variance 1. Columns are uncorrelated, if there are few.
    """
    random, half = np.random.default_rng(seed), count // 2
    sizes = ndtri(0.5 + (np.arange(half) + 0.5) / count)
    points = random.permuted(np.tile(sizes[:, None], width), axis=0)
    points *= random.choice([-1, 1], points.shape)
    if width <= half:
        left, _, right = np.linalg.svd(points, full_matrices=False)
        points = left @ right
    points = np.concatenate([points, -points])
    return (points / points.std(axis=0)).astype("float32")


def _shift_and_scale(mean: Tensor, spread: Tensor, points: Tensor) -> Tensor:
    """Maps `(count, width)` standard points to each row's outputs; `(count, rows, ...)`."""
    count, width = points.shape
    if len(spread.shape) == len(mean.shape):
        return mean + spread * ops.reshape(points, (count, *[1] * (len(mean.shape) - 1), width))
    offsets = ops.matmul(points, ops.transpose(ops.reshape(spread, (-1, width))))
    return mean + ops.reshape(offsets, (count, -1, width))
