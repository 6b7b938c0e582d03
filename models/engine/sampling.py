"""Monte Carlo sampling, one network at a time so that activations never pile up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from keras import ops, tree
from scipy.special import ndtri

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.backend import backend

if TYPE_CHECKING:
    from keras_lbd.models.engine.runner import CachedPrefix

DEFAULT_SAMPLES = 50
ONE_PASS_DRAWS = 32  # the fixed points that replace each member's samples in one pass


@dataclass(frozen=True)
class Sampler:
    """One network, ready to be sampled on one batch.

    Attributes:
        likelihood: The network's likelihood.
        prefix: The batch's values before the first mask, and the steps that are left to run.
        draw: Returns one sample's raw outputs, given a seed and the sample's index.
        drawn: The outputs of all samples, if they have been drawn already.
    """

    likelihood: Any
    prefix: "CachedPrefix"
    draw: Callable[[Tensor, Tensor], Tensor]
    drawn: Tensor | None = None

    def stack(self, samples: Tensor, seed: Tensor, member: int = 0) -> Tensor:
        """Returns the raw outputs of all samples, as `(samples, rows, ...)`."""
        if self.drawn is not None:
            return self.drawn
        outputs = len(self.likelihood.parts())
        return backend.stack_map(lambda i: self.draw(seed, member * samples + i), samples, outputs)

    def cached(self, samples: Tensor, seed: Tensor, member: int) -> "Sampler":
        """Returns a sampler that keeps its samples, so that they can be summarised twice."""
        return replace(self, drawn=self.stack(samples, seed, member))

    def in_one_pass(self, member: int, widenings: Sequence[Tensor]) -> "Sampler":
        """Returns a sampler whose draws are fixed points around the mean output of one pass."""
        means, spreads = zip(*self.prefix.moments(), strict=True)
        each = zip(means, widenings, strict=True)
        points = [
            ops.multiply(_normal_points(ONE_PASS_DRAWS, x.shape[-1], member), factor)
            for x, factor in each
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
