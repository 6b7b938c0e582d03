"""The change of units between a regressor's network and its target."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor


@dataclass(frozen=True)
class TargetScale:
    """The network models `(y - shift) / scale`, with `log(y)` in place of `y` if `log`."""

    shift: float = 0.0
    scale: float = 1.0
    log: bool = False

    @classmethod
    def of(cls, y: np.ndarray, log: bool) -> Self:
        """Finds the scale that gives these targets mean 0 and standard deviation 1."""
        values = np.log(y) if log else y
        return cls(float(values.mean()), float(values.std()) or 1.0, log)

    def standardise(self, y: Tensor) -> Tensor:
        return ((ops.log(y) if self.log else y) - self.shift) / self.scale

    def standardise_array(self, y: np.ndarray) -> np.ndarray:
        """`standardise` in NumPy, which keeps float64."""
        return ((np.log(y) if self.log else y) - self.shift) / self.scale

    def restore(self, standardised: Tensor) -> Tensor:
        y = standardised * self.scale + self.shift
        return ops.exp(y) if self.log else y

    def log_stretch(self, y: Tensor) -> Tensor:
        """What a density's `-log` gains when it is put in the target's own units."""
        return math.log(self.scale) + (ops.log(y) if self.log else 0.0)

    def moments(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance, in the target's units, of a standardised Gaussian."""
        variance = ops.square(std * self.scale)
        if not self.log:
            return self.restore(mean), variance
        mean = self.restore(mean) * ops.exp(variance / 2)
        return mean, ops.square(mean) * ops.expm1(variance)
