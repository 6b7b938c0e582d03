"""The change of units between a regressor's network and its target."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.backend.arithmetic import expm1

_MAX_OFFSET = 4096  # in standard deviations; up to here float32 keeps about four digits of each


@dataclass(frozen=True)
class TargetScale:
    """The network models `(y - shift) / scale`, with `log(y)` in place of `y` if `log`.

    Around a large offset, float32 would lose what varies. Values are then handled as deviations
    from `origin`, which is added and subtracted in float64.

    Attributes:
        lift: Is added to `y` before its logarithm is taken: 1 for `log1p`.
        non_negative: Whether predictions and bounds below 0 are raised to it.
    """

    shift: float = 0.0
    scale: float = 1.0
    log: bool = False
    lift: float = 0.0
    non_negative: bool = False

    @classmethod
    def of(cls, y: np.ndarray, transform: str = "none", non_negative: bool = False) -> Self:
        """Finds the scale that gives these targets mean 0 and standard deviation 1."""
        log, lift = transform != "none", float(transform == "log1p")
        values = np.log(y + lift) if log else y
        return cls(float(values.mean()), float(values.std()) or 1.0, log, lift, non_negative)

    @property
    def transform(self) -> str:
        """The name that `of` was given."""
        return "log1p" if self.lift else "log" if self.log else "none"

    @property
    def origin(self) -> float:
        """The value that the network's 0 stands for if float32 does not suffice, and else 0."""
        if max(abs(self.shift), self.log) <= _MAX_OFFSET * self.scale:
            return 0.0
        return math.exp(self.shift) if self.log else self.shift

    def deviation(self, y: Tensor) -> Tensor:
        """Returns the targets minus the origin, in float32."""
        if self.origin:
            return ops.cast(ops.cast(y, "float64") + (self.lift - self.origin), "float32")
        return ops.cast(y, "float32") + self.lift

    def absolute(self, deviation: Tensor) -> Tensor:
        """Adds the origin back, in float64 if there is one."""
        y = (ops.cast(deviation, "float64") if self.origin else deviation) + (
            self.origin - self.lift
        )
        return ops.relu(y) if self.non_negative else y

    def standardise(self, deviation: Tensor) -> Tensor:
        """Puts a deviation on the scale that the network models."""
        if self.origin:
            return (ops.log1p(deviation / self.origin) if self.log else deviation) / self.scale
        return ((ops.log(deviation) if self.log else deviation) - self.shift) / self.scale

    def standardise_array(self, y: np.ndarray) -> np.ndarray:
        """Standardises the targets themselves, in float64."""
        y = np.asarray(y, "float64") + self.lift
        return ((np.log(y) if self.log else y) - self.shift) / self.scale

    def restore(self, standardised: Tensor) -> Tensor:
        """Turns the network's value back into a deviation."""
        y = standardised * self.scale
        if self.origin:
            return self.origin * expm1(y) if self.log else y
        return ops.exp(y + self.shift) if self.log else y + self.shift

    def restore_array(self, standardised: np.ndarray) -> np.ndarray:
        """Turns the network's values into targets."""
        y = standardised * self.scale + self.shift
        y = np.exp(y) - self.lift if self.log else y
        return np.maximum(y, 0) if self.non_negative else y

    def log_jacobian(self, deviation: Tensor) -> Tensor:
        """Returns the log-Jacobian that converts a standardised NLL to the target's units."""
        return math.log(self.scale) + (ops.log(deviation + self.origin) if self.log else 0.0)

    def log_jacobian_array(self, y: np.ndarray) -> np.ndarray:
        """Returns `log_jacobian` for an array of the targets themselves."""
        return math.log(self.scale) + (np.log(y + self.lift) if self.log else np.zeros_like(y))

    def moments(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a standardised Gaussian's mean, as a deviation, and its variance."""
        variance = ops.square(std * self.scale)
        if not self.log:
            return self.restore(mean), variance
        mean = self.restore(mean + variance / (2 * self.scale))
        return mean, ops.square(mean + self.origin) * expm1(variance)
