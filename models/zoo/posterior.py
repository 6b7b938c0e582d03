"""The semi-implicit posterior: one diagonal Gaussian for each of the encoder's masks."""

from dataclasses import dataclass
from typing import Self

from keras import ops

from keras_lbd.layers.noise import Tensor

_LOG_STD_BOUND = 8.0


@dataclass(frozen=True)
class Posterior:
    """An equal mixture. Both parts are `(masks, rows, latent units)`."""

    means: Tensor
    log_stds: Tensor

    @classmethod
    def of(cls, outputs: Tensor) -> Self:
        """From the encoder's outputs: all the means, then all the log standard deviations."""
        means, free = ops.split(outputs, 2, axis=-1)
        return cls(means, _LOG_STD_BOUND * ops.tanh(free / _LOG_STD_BOUND))

    def log_ratio(self, z: Tensor) -> Tensor:
        """`log q(z | x) - log p(z)` for `z` of shape `(draws, rows, latent units)`."""
        errors = (z[:, None] - self.means) * ops.exp(-self.log_stds)
        components = -ops.sum(ops.square(errors) / 2 + self.log_stds, axis=-1)
        masks = ops.cast(ops.shape(self.means)[0], "float32")
        return ops.logsumexp(components, axis=1) - ops.log(masks) + ops.sum(ops.square(z), -1) / 2

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mixture's mean and standard deviation."""
        variance = ops.var(self.means, axis=0) + ops.mean(ops.exp(2 * self.log_stds), axis=0)
        return ops.mean(self.means, axis=0), ops.sqrt(variance)
