"""Draws networks one at a time, so that activations never pile up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from keras import ops

from keras_lbd.layers.noise import Tensor

Family = TypeVar("Family")  # of likelihood


@dataclass(frozen=True)
class Sampler(Generic[Family]):
    """One network, ready for one batch.

    Attributes:
        draw: From a seed and an index, gives one sample's raw outputs.
        unmasked: Gives the raw outputs with no masks, and the last hidden layers' features.
        padding: Gives, for each output, which of its positions are no padding; or None for all.
        drawn: The outputs of all samples, if they have been drawn already.
    """

    likelihood: Family
    draw: Callable[[Tensor, Tensor], Tensor]
    unmasked: Callable[[], tuple[Tensor, list[Tensor]]]
    padding: Callable[[], Sequence[Tensor | None]] = lambda: [None]
    drawn: Tensor | None = None

    def stack(self, samples: Tensor, seed: Tensor, member: int = 0) -> Tensor:
        """The outputs of all samples; `(samples, rows, ...)`."""
        if self.drawn is not None:
            return self.drawn
        return ops.map(
            lambda i: self.draw(seed, member * samples + i), ops.arange(samples, dtype="int32")
        )

    def replayed(self, samples: Tensor, seed: Tensor, member: int) -> "Sampler[Family]":
        """The same samples, drawn once and kept, for summarising more than once."""
        return replace(self, drawn=self.stack(samples, seed, member))
