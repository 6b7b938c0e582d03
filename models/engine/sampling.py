"""Monte Carlo sampling, one network at a time so that activations never pile up."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import keras
import numpy as np
import tensorflow as tf
from keras import ops, tree
from scipy.special import ndtri

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.backend.arithmetic import erf

_ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


def stacked(function: Callable[[Tensor], Any], count: Tensor, outputs: int) -> Any:
    """Stacks what the function gives for each index: a float32 tensor, or a tuple of several."""
    indices = ops.arange(count, dtype="int32")
    if not _ON_TENSORFLOW:
        return ops.map(function, indices)
    types = (tf.float32,) * outputs if outputs > 1 else tf.float32
    return tf.map_fn(function, indices, fn_output_signature=types)


def summed(function: Callable[[Tensor], tuple[Tensor, Tensor]], count: Tensor) -> Any:
    """Sums each of the two float32 tensors that the function gives for each index."""
    shapes: list[Any] = []

    def add(index: Tensor, sums: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        first, second = function(index)
        shapes[:] = first.shape, second.shape
        return sums[0] + first, sums[1] + second

    if not _ON_TENSORFLOW:
        return ops.fori_loop(1, count, add, function(0))
    _, sums = tf.while_loop(
        lambda index, _: index < count,
        lambda index, sums: (index + 1, add(index, sums)),
        (0, (0.0, 0.0)),
        shape_invariants=(tf.TensorShape(()), (tf.TensorShape(None),) * 2),
    )
    return tuple(map(tf.ensure_shape, sums, shapes))


def rectified(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the mean and variance of `relu(x)` for a normal `x`, and how likely it is above 0."""
    std = ops.sqrt(variance + 1e-30)
    z = ops.clip(mean / std, -6.0, 6.0)
    above = erf(z * math.sqrt(0.5)) * 0.5 + 0.5
    density = ops.exp(ops.square(z) * -0.5 - math.log(2 * math.pi) / 2)
    standard_mean = z * above + density
    # In standard units, so that no two large numbers cancel.
    standard_variance = above + standard_mean * (z - standard_mean)
    return mean * above + std * density, variance * ops.relu(standard_variance), above


def spread_points(count: int, width: int, seed: int) -> np.ndarray:
    """Gives `(count, width)` points that stand for independent standard normals.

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


ONE_PASS_DRAWS = 32  # of each member's outputs

Family = TypeVar("Family")  # of likelihood


@dataclass(frozen=True)
class Sampler(Generic[Family]):
    """One network, ready for one batch.

    Attributes:
        draw: From a seed and an index, gives one sample's raw outputs.
        unmasked: Gives the raw outputs with no masks, and the last hidden layers' features.
        padding: Gives, for each output, which of its positions are no padding; or None for all.
        moments: Gives each raw output's mean and spread, in one pass. The spread is a standard
            deviation for each value, or for each row a square root of its covariance.
        constant: From the samples' indices, gives their outputs for seed 0 with constant masks.
        widest: The most values that a layer behind a mask makes for one row.
        drawn: The outputs of all samples, if they have been drawn already.
    """

    likelihood: Family
    draw: Callable[[Tensor, Tensor], Tensor]
    unmasked: Callable[[], tuple[Tensor, list[Tensor]]]
    padding: Callable[[], Sequence[Tensor | None]]
    moments: Callable[[], Sequence[tuple[Tensor, Tensor]]]
    constant: Callable[[range], Tensor]
    widest: float
    drawn: Tensor | None = None

    def stack(self, samples: Tensor, seed: Tensor, member: int = 0) -> Tensor:
        """The outputs of all samples; `(samples, rows, ...)`."""
        if self.drawn is not None:
            return self.drawn
        outputs = len(self.likelihood.parts())  # type: ignore[attr-defined]
        return stacked(lambda i: self.draw(seed, member * samples + i), samples, outputs)

    def replayed(self, samples: Tensor, seed: Tensor, member: int) -> "Sampler[Family]":
        """The same samples, drawn once and kept, for summarising more than once."""
        return replace(self, drawn=self.stack(samples, seed, member))

    def with_constant_masks(self, samples: int, member: int) -> "Sampler[Family]":
        """The samples of seed 0, with no loop and nothing random."""
        return replace(self, drawn=self.constant(range(member * samples, (member + 1) * samples)))

    def in_one_pass(self, member: int, widenings: Sequence[Tensor]) -> "Sampler[Family]":
        """Stands in for sampled networks with `ONE_PASS_DRAWS` points around their mean output."""
        means, spreads = zip(*self.moments(), strict=True)
        each = zip(means, widenings, strict=True)
        points = [spread_points(ONE_PASS_DRAWS, x.shape[-1], member) * by for x, by in each]

        def at(chosen: Sequence[Tensor]) -> Tensor:
            outputs = tuple(map(_around, means, spreads, chosen))
            return outputs if outputs[1:] else outputs[0]

        def draw(seed: Tensor, index: Tensor) -> Tensor:
            chosen = ops.reshape(index % ONE_PASS_DRAWS, (1,))
            return tree.map_structure(lambda x: x[0], at([ops.take(z, chosen, 0) for z in points]))

        # An answer for every pixel is too large to hold at all points at once.
        is_small = all(len(x.shape) == 2 for x in means)
        return replace(self, draw=draw, drawn=at(points) if is_small else None)


def _around(mean: Tensor, spread: Tensor, points: Tensor) -> Tensor:
    """Moves `(count, width)` standard points to each row's outputs; `(count, rows, ...)`."""
    count, width = points.shape
    if len(spread.shape) == len(mean.shape):
        return mean + spread * ops.reshape(points, (count, *[1] * (len(mean.shape) - 1), width))
    offsets = ops.matmul(points, ops.transpose(ops.reshape(spread, (-1, width))))
    return mean + ops.reshape(offsets, (count, -1, width))
