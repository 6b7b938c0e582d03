"""Draws networks one at a time, so that activations never pile up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from keras import ops, tree

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.inference.loops import stacked
from keras_lbd.models.inference.normal import spread_points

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
