"""The change of units between a regressor's network and its target."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor

_MOST_OFFSET = 4096  # in standard deviations; up to here float32 keeps about four digits of each


@dataclass(frozen=True)
class TargetScale:
    """The network models `(y - shift) / scale`, with `log(y)` in place of `y` if `log`.

    Around a large offset, float32 would lose what varies. Values are then handled as deviations
    from `origin`, which is added and subtracted in float64.
    """

    shift: float = 0.0
    scale: float = 1.0
    log: bool = False

    @classmethod
    def of(cls, y: np.ndarray, log: bool) -> Self:
        """Finds the scale that gives these targets mean 0 and standard deviation 1."""
        values = np.log(y) if log else y
        return cls(float(values.mean()), float(values.std()) or 1.0, log)

    @property
    def origin(self) -> float:
        """The value that the network's 0 stands for if float32 does not suffice, and else 0."""
        if max(abs(self.shift), self.log) <= _MOST_OFFSET * self.scale:
            return 0.0
        return math.exp(self.shift) if self.log else self.shift

    def deviation(self, y: Tensor) -> Tensor:
        """Subtracts the origin, and gives float32."""
        return ops.cast(ops.cast(y, "float64") - self.origin if self.origin else y, "float32")

    def absolute(self, deviation: Tensor) -> Tensor:
        """Adds the origin back, in float64 if there is one."""
        return ops.cast(deviation, "float64") + self.origin if self.origin else deviation

    def standardise(self, deviation: Tensor) -> Tensor:
        """Puts a deviation on the scale that the network models."""
        if self.origin:
            return (ops.log1p(deviation / self.origin) if self.log else deviation) / self.scale
        return ((ops.log(deviation) if self.log else deviation) - self.shift) / self.scale

    def standardise_array(self, y: np.ndarray) -> np.ndarray:
        """Standardises the targets themselves, in float64."""
        y = np.asarray(y, "float64")
        return ((np.log(y) if self.log else y) - self.shift) / self.scale

    def restore(self, standardised: Tensor) -> Tensor:
        """Turns the network's value back into a deviation."""
        y = standardised * self.scale
        if self.origin:
            return self.origin * ops.expm1(y) if self.log else y
        return ops.exp(y + self.shift) if self.log else y + self.shift

    def log_stretch(self, y: Tensor) -> Tensor:
        """What a density's `-log` gains when it is put in the target's own units."""
        return math.log(self.scale) + (ops.log(y) if self.log else 0.0)

    def moments(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """Gives a standardised Gaussian's mean, as a deviation, and its variance."""
        variance = ops.square(std * self.scale)
        if not self.log:
            return self.restore(mean), variance
        mean = self.restore(mean + variance / (2 * self.scale))
        return mean, ops.square(mean + self.origin) * ops.expm1(variance)
