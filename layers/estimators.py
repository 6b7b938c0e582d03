"""Estimates of the gradient that passes through Bernoulli masks.

With `u` uniform, the mask is `z = 1[u < p]` and its antithetic mask is `z' = 1[1 - u < p]`. Each
unbiased estimate of d E[L] / d logit is a loss signal times a score, example by example:

    arm        (L(z) - L(z')) * (1/2 - u)                          Yin and Zhou, 2019
    disarm     (L(z) - L(z')) * (z - z') * sigmoid(|logit|) / 2    Dong, Mnih and Tucker, 2020
    reinforce  L(z) * (z - p)                                      Williams, 1992

`darn` (Gregor et al., 2014) backpropagates instead, with `dz/dp = 1 / (2 P(z))`. Its mean is the
trapezoid rule for `L(1) - L(0)`, so it is exact if the loss is quadratic in `z`, and otherwise
biased. It needs neither a second pass nor each example's loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from keras import ops

from keras_lbd.layers.noise import Draw, Tensor


class Mask(NamedTuple):
    """A mask's noise, with the keep probabilities that it was drawn at and their log-odds."""

    noise: Tensor
    keep: Tensor
    logits: Tensor

    @classmethod
    def of(cls, draw: Draw) -> "Mask":
        """Reads the current rates of the layer that made a draw."""
        keep, logits = draw.layer.keep_probability_for(draw.noise.shape), draw.layer.logits()
        if tuple(keep.shape) != tuple(logits.shape):
            logits = ops.log(keep) - ops.log1p(-keep)
        return cls(draw.noise, keep, logits)


@dataclass(frozen=True)
class Estimator:
    """A score function, and whether its signal needs a second pass with antithetic masks.

    DARN has no score function, since `darn_term` puts its estimate into the masks themselves.
    """

    score: Callable[[Tensor, Tensor], Tensor] | None
    antithetic: bool

    def surrogate(self, masks: Sequence[Mask], signal: Tensor) -> Tensor:
        """Returns a term whose value is zero and whose gradient is the score's estimate.

        Args:
            masks: The masks of the pass.
            signal: Each example's share of the loss, less that of the antithetic pass if there is
                one; `(batch,)`.
        """
        total = ops.zeros((), "float32")
        if self.score is None:
            return total
        for mask in masks:
            score = self.score(mask.noise, mask.keep)
            per_example = ops.reshape(signal, (-1,) + (1,) * (len(score.shape) - 1))
            estimate = ops.stop_gradient(ops.sum(per_example * score, axis=0))
            total = total + ops.sum(estimate * mask.logits)
        return total - ops.stop_gradient(total)


def darn_term(noise: Tensor, keep: Tensor) -> Tensor:
    """Returns zeros whose derivative by `keep` is DARN's `dz/dp`, to be added to the mask `z`."""
    fixed = ops.stop_gradient(keep)
    return (keep - fixed) * ops.where(noise < fixed, 0.5 / fixed, 0.5 / (1 - fixed))


def _arm(noise: Tensor, keep: Tensor) -> Tensor:
    return 0.5 - noise


def _disarm(noise: Tensor, keep: Tensor) -> Tensor:
    flipped = ops.cast(noise < keep, "float32") - ops.cast(1 - noise < keep, "float32")
    return flipped * (ops.maximum(keep, 1 - keep) / 2)


def _reinforce(noise: Tensor, keep: Tensor) -> Tensor:
    return ops.cast(noise < keep, "float32") - keep


ESTIMATORS = {
    "arm": Estimator(_arm, antithetic=True),
    "darn": Estimator(None, antithetic=False),
    "disarm": Estimator(_disarm, antithetic=True),
    "reinforce": Estimator(_reinforce, antithetic=False),
}
