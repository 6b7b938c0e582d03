"""What a network's outputs say about the target. Always computed in float32."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.base import Shape
from keras_lbd.layers.noise import Tensor


class Likelihood(keras.layers.Layer):
    """The distribution of the target, given a network's raw outputs."""

    kind: str  # the name that users give
    ignore_label: int | None = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})

    def build(self, output_shape: Shape) -> None:
        self.rank, self.width = len(output_shape), output_shape[-1] or 1

    def mean(self, outputs: Tensor) -> Tensor:
        """Probabilities, or the predicted value."""
        raise NotImplementedError

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        """`-log p(y | outputs)` in nats, with the shape of `outputs` less its last axis."""
        raise NotImplementedError

    def check_targets(self, y: np.ndarray) -> None:
        """Raises a ValueError for finite targets that this likelihood cannot have produced."""


class ClassLikelihood(Likelihood):
    """A likelihood whose outputs are logits."""

    def entropy(self, probabilities: Tensor) -> Tensor:
        """In nats; removes the last axis."""
        return -ops.sum(probabilities * ops.log(ops.maximum(probabilities, 1e-30)), axis=-1)


@keras.saving.register_keras_serializable("keras_lbd")
class Categorical(ClassLikelihood):
    """A softmax over the last axis, for class indices or one-hot targets.

    A single output is one sigmoid unit: the log-odds of the second of two classes.
    Positions whose class index is `ignore_label` cost nothing.
    """

    kind = "categorical"

    def __init__(self, ignore_label: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_label = ignore_label

    def mean(self, outputs: Tensor) -> Tensor:
        return ops.softmax(self.logits(outputs))

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        logits = self.logits(outputs)
        y, labelled = self.labelled(y, logits)
        if len(y.shape) < len(logits.shape):
            # An index out of range would otherwise be a row of zeros, and cost nothing.
            valid = ops.logical_and(y >= 0, y < logits.shape[-1])
            y = ops.one_hot(ops.cast(y, "int32"), logits.shape[-1], dtype="float32")
            y = ops.where(ops.expand_dims(valid, -1), y, math.nan)
        return -ops.sum(ops.cast(y, "float32") * ops.log_softmax(logits), axis=-1) * labelled

    def labelled(self, y: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Targets with class 0 in place of `ignore_label`, and 1 wherever there was a label."""
        if len(y.shape) == len(outputs.shape) and y.shape[-1] == 1:
            y = ops.squeeze(y, -1)
        if self.ignore_label is None or len(y.shape) == len(outputs.shape):
            return y, ops.ones_like(outputs[..., 0], "float32")
        y = ops.cast(y, "float32")
        labelled = ops.cast(ops.not_equal(y, self.ignore_label), "float32")
        return y * labelled, labelled

    def check_targets(self, y: np.ndarray) -> None:
        classes = max(self.width, 2)
        one_hot = y.ndim > 1 and y.shape[-1] == classes and np.allclose(y.sum(-1), 1, atol=1e-3)
        wrong = y[(y < 0) | (y >= classes) | (y % 1 != 0)]
        wrong = wrong[wrong != self.ignore_label]
        if not one_hot and wrong.size:
            raise ValueError(
                f"The network has {classes} classes, so targets must be one-hot or whole numbers "
                f"from 0 to {classes - 1}. Received: {wrong[0]}"
            )

    def logits(self, outputs: Tensor) -> Tensor:
        """One for each class."""
        if self.width > 1:
            return outputs
        return ops.concatenate([ops.zeros_like(outputs), outputs], axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"ignore_label": self.ignore_label}


@keras.saving.register_keras_serializable("keras_lbd")
class Bernoulli(ClassLikelihood):
    """An independent sigmoid for each output."""

    kind = "bernoulli"

    def mean(self, outputs: Tensor) -> Tensor:
        return ops.sigmoid(outputs)

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        y = _shaped_like(y, outputs)
        return ops.sum(ops.softplus(outputs) - y * outputs, axis=-1)

    def entropy(self, probabilities: Tensor) -> Tensor:
        return super().entropy(probabilities) + super().entropy(1 - probabilities)

    def check_targets(self, y: np.ndarray) -> None:
        if (wrong := y[(y < 0) | (y > 1)]).size:
            raise ValueError(f"Bernoulli targets must lie between 0 and 1. Received: {wrong[0]}")


@dataclass(frozen=True)
class TargetScale:
    """The network models `(y - shift) / scale`, with `log(y)` in place of `y` if `log`."""

    shift: float = 0.0
    scale: float = 1.0
    log: bool = False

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


@keras.saving.register_keras_serializable("keras_lbd")
class Gaussian(Likelihood):
    """Gaussian noise around each output, with a learned constant standard deviation."""

    kind = "gaussian"
    _NOISE_GAIN = 10.0  # lets the noise keep up with the fit at the kernels' step size
    _NOISE_FLOOR = 1e-4

    def __init__(self, target: TargetScale | dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target = target if isinstance(target, TargetScale) else TargetScale(**target or {})

    def build(self, output_shape: Shape) -> None:
        super().build(output_shape)
        self.log_noise = self.add_weight(name="log_noise", shape=(self.width,), initializer="zeros")

    def parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The standardised mean and noise, both of the same shape."""
        std = ops.exp(self._NOISE_GAIN * self.log_noise) + self._NOISE_FLOOR
        return outputs, std * ops.ones_like(outputs)

    def mean(self, outputs: Tensor) -> Tensor:
        return self.target.moments(*self.parameters(outputs))[0]

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        mean, std = self.parameters(outputs)
        y = _shaped_like(y, mean)
        error = (self.target.standardise(y) - mean) / std
        terms = (ops.square(error) + math.log(2 * math.pi)) / 2 + ops.log(std)
        return ops.sum(terms + self.target.log_stretch(y), axis=-1)

    def check_targets(self, y: np.ndarray) -> None:
        if self.target.log and y.min() <= 0:
            raise ValueError(f"A log-transformed target must be positive. Received: {y.min()}")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"target": asdict(self.target)}


@keras.saving.register_keras_serializable("keras_lbd")
class Heteroscedastic(Gaussian):
    """Input-dependent noise. The outputs are all the means, then each noise before a softplus."""

    kind = "heteroscedastic"

    def build(self, output_shape: Shape) -> None:
        Likelihood.build(self, output_shape)
        if self.width % 2:
            raise ValueError(
                "A heteroscedastic network needs two outputs per target, a mean and a noise. "
                f"Received: {self.width} output(s)"
            )

    def parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, noise = outputs[..., : self.width // 2], outputs[..., self.width // 2 :]
        return mean, ops.softplus(noise) + self._NOISE_FLOOR


LIKELIHOODS = {cls.kind: cls for cls in (Categorical, Bernoulli, Gaussian, Heteroscedastic)}


def _shaped_like(y: Tensor, outputs: Tensor) -> Tensor:
    """Targets in float32 with the outputs' shape; broadcasting here would be a silent mistake."""
    y = ops.cast(y, "float32")
    if len(y.shape) < len(outputs.shape):
        y = ops.expand_dims(y, -1)
    if len(y.shape) != len(outputs.shape) or y.shape[-1] not in (None, outputs.shape[-1]):
        raise ValueError(
            f"Targets must have the shape of the network's prediction, {tuple(outputs.shape)}. "
            f"Received: {tuple(y.shape)}"
        )
    return y
