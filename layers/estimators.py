"""Unbiased estimates of the gradient that passes through Bernoulli masks.

With `u` uniform, the mask is `z = 1[u < p]` and its antithetic mask is `z' = 1[1 - u < p]`. Every
estimate of d E[L] / d logit is a loss signal times a score, example by example:

    arm        (L(z) - L(z')) * (1/2 - u)                          Yin and Zhou, 2019
    disarm     (L(z) - L(z')) * (z - z') * sigmoid(|logit|) / 2    Dong, Mnih and Tucker, 2020
    reinforce  L(z) * (z - p)                                      Williams, 1992
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from keras import ops

from keras_lbd.layers.noise import Draw, Tensor


@dataclass(frozen=True)
class Estimator:
    """A score function, and whether its signal needs a second pass with antithetic masks."""

    score: Callable[[Tensor, Tensor], Tensor]
    antithetic: bool

    def surrogate(self, draws: Sequence[Draw], signal: Tensor) -> Tensor:
        """Returns a term whose value is zero and whose gradient is the estimate.

        Args:
            draws: The noise of the pass.
            signal: Each example's share of the loss, less that of the antithetic pass if there is
                one; `(batch,)`.
        """
        total = 0.0
        for draw in draws:
            score = self.score(draw.noise, draw.layer.keep_probability())
            per_example = ops.reshape(signal, (-1,) + (1,) * (len(score.shape) - 1))
            estimate = ops.stop_gradient(ops.sum(per_example * score, axis=0))
            total = total + ops.sum(estimate * draw.layer.logits())
        return total - ops.stop_gradient(total)


def _arm(noise: Tensor, keep: Tensor) -> Tensor:
    return 0.5 - noise


def _disarm(noise: Tensor, keep: Tensor) -> Tensor:
    flipped = ops.cast(noise < keep, "float32") - ops.cast(1 - noise < keep, "float32")
    return flipped * (ops.maximum(keep, 1 - keep) / 2)


def _reinforce(noise: Tensor, keep: Tensor) -> Tensor:
    return ops.cast(noise < keep, "float32") - keep


ESTIMATORS = {
    "arm": Estimator(_arm, antithetic=True),
    "disarm": Estimator(_disarm, antithetic=True),
    "reinforce": Estimator(_reinforce, antithetic=False),
}
