"""The base class for a user's own likelihood."""

from dataclasses import asdict
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.base import Shape
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.likelihoods.base import shaped_like
from keras_lbd.models.likelihoods.regression import NumberLikelihood
from keras_lbd.models.likelihoods.target_scale import TargetScale


class Likelihood(NumberLikelihood):
    """A distribution of your own for a number, given a network's outputs.

    Write its three methods in `keras.ops`. Each gives one value for each target, along the last
    axis. Training uses `log_prob`. Prediction and calibration use `mean` and `std`, so intervals
    are symmetric. It is a Keras layer, so it may add weights in `build(output_shape)`.

    `outputs` has the shape `(rows, ..., targets * outputs_per_target)`. `y` and the three results
    have the shape `(rows, ..., targets)`.

    Attributes:
        outputs_per_target: How many outputs the zoo's networks give it for each target.

    Example:
        >>> import keras
        >>> import numpy as np
        >>> from keras import ops
        >>> from keras_lbd.models import Likelihood, mlp_regressor
        >>> @keras.saving.register_keras_serializable()
        ... class Laplace(Likelihood):
        ...     outputs_per_target = 2
        ...
        ...     def mean(self, outputs):
        ...         return outputs[..., :1]
        ...
        ...     def std(self, outputs):
        ...         return ops.softplus(outputs[..., 1:]) + 1e-3
        ...
        ...     def log_prob(self, y, outputs):
        ...         scale = self.std(outputs) / 2**0.5
        ...         return -ops.abs(y - self.mean(outputs)) / scale - ops.log(2 * scale)
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> model = mlp_regressor(3, likelihood=Laplace(), hidden=(8,))
        >>> model.compile(optimizer="adam", jit_compile=False)  # XLA pays off in longer fits
        >>> history = model.fit(x, x.sum(axis=1), verbose=0)
        >>> model.predict_distribution(x[:5]).std.shape
        (5,)
    """

    @classmethod
    def for_targets(cls, y: np.ndarray, transform: str, non_negative: bool) -> NumberLikelihood:
        return Standardised(cls(), TargetScale.of(y, transform, non_negative))

    @property
    def kind(self) -> str:  # type: ignore[override]
        """The name that it was registered under, or else the class's name."""
        return type(self).__name__

    def predicted_width(self) -> int:
        return self._targets

    def log_prob(self, y: Tensor, outputs: Tensor) -> Tensor:
        """Returns the log density of each target. `y` is float32, in the shape of the mean."""
        raise NotImplementedError(f"{self.kind} must define `log_prob(self, y, outputs)`.")

    def mean(self, outputs: Tensor) -> Tensor:
        """Returns each target's expected value."""
        raise NotImplementedError(f"{self.kind} must define `mean(self, outputs)`.")

    def std(self, outputs: Tensor) -> Tensor:
        """Returns each target's standard deviation."""
        raise NotImplementedError(f"{self.kind} must define `std(self, outputs)`.")

    def attach(self, output_shape: Shape) -> None:
        """Checks the three methods' shapes, since a lost axis would broadcast to a wrong loss."""
        super().attach(output_shape)
        self.built = True
        outputs = ops.ones((3, *(size or 1 for size in output_shape[1:])))
        mean, _ = self.mean(outputs), self.std(outputs)
        self._targets = mean.shape[-1]
        shapes = [tuple(x.shape) for x in (mean, self.log_prob(mean, outputs))]
        if shapes[0] != shapes[1] or shapes[0][:-1] != tuple(outputs.shape[:-1]):
            raise ValueError(
                f"{self.kind}'s `mean` and `log_prob` must keep a last axis for the targets, as "
                f"`outputs[..., :1]` does. For outputs of the shape {tuple(outputs.shape)} they "
                f"gave {shapes[0]} and {shapes[1]}."
            )

    def parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        # Samples are stacked before the rows, and the user's methods need not know.
        rows = ops.reshape(outputs, (-1, *ops.shape(outputs)[len(outputs.shape) - self.rank + 1 :]))
        mean = self.mean(rows)
        shape = (*ops.shape(outputs)[:-1], mean.shape[-1])
        return ops.reshape(mean, shape), ops.reshape(self.std(rows) * ops.ones_like(mean), shape)

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        return -ops.sum(self.log_prob(shaped_like(y, self.mean(outputs)), outputs), axis=-1)


@keras.saving.register_keras_serializable("keras_lbd")
class Standardised(NumberLikelihood):
    """Applies a user's likelihood to standardised targets, so that a run works in any units."""

    def __init__(self, inner: Likelihood, target: TargetScale, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.inner, self.target, self.kind = inner, target, inner.kind
        self.outputs_per_target = inner.outputs_per_target
        self.output_initializer = inner.output_initializer

    def build(self, output_shape: Shape) -> None:
        super().build(output_shape)
        self.inner.attach(output_shape)

    def parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.inner.parameters(outputs)

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        deviation = shaped_like(self.target.deviation(y), self.inner.mean(outputs))
        log_prob = self.inner.log_prob(self.target.standardise(deviation), outputs)
        return ops.sum(self.target.log_jacobian(deviation) - log_prob, axis=-1)

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.inner)
        return super().get_config() | {"inner": inner, "target": asdict(self.target)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        inner = keras.saving.deserialize_keras_object(config["inner"])
        config = config | {"inner": inner, "target": TargetScale(**config["target"])}
        return cls(**config)
