"""The base class for a user's own likelihood."""

from keras import ops

from keras_lbd.layers.base import Shape
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.likelihoods.base import shaped_like
from keras_lbd.models.likelihoods.regression import NumberLikelihood


class Likelihood(NumberLikelihood):
    """A distribution of your own for a number, given a network's outputs.

    Write its three methods in `keras.ops`. Each gives one value for each target, along the last
    axis. Training uses `log_prob`. Prediction and calibration use `mean` and `std`, so intervals
    are symmetric. It is a Keras layer, so it may add weights in `build(output_shape)`.

    Example:
        >>> @keras.saving.register_keras_serializable()
        ... class Laplace(Likelihood):
        ...     def mean(self, outputs):
        ...         return outputs[..., :1]
        ...
        ...     def std(self, outputs):
        ...         return ops.softplus(outputs[..., 1:]) + 1e-3
        ...
        ...     def log_prob(self, y, outputs):
        ...         scale = self.std(outputs) / 2**0.5
        ...         return -ops.abs(y - self.mean(outputs)) / scale - ops.log(2 * scale)
        >>> model = BayesianModel(network, likelihood=Laplace())
    """

    @property
    def kind(self) -> str:  # type: ignore[override]
        """The class's name, for messages and logs."""
        return type(self).__name__

    def predicted_width(self) -> int:
        return self._targets

    def log_prob(self, y: Tensor, outputs: Tensor) -> Tensor:
        """Gives the log density of each target. `y` is float32, in the shape of the mean."""
        raise NotImplementedError(f"{self.kind} must define `log_prob(self, y, outputs)`.")

    def mean(self, outputs: Tensor) -> Tensor:
        """Gives each target's expected value."""
        raise NotImplementedError(f"{self.kind} must define `mean(self, outputs)`.")

    def std(self, outputs: Tensor) -> Tensor:
        """Gives each target's standard deviation."""
        raise NotImplementedError(f"{self.kind} must define `std(self, outputs)`.")

    def attach(self, output_shape: Shape) -> None:
        """Tries the three methods, since a lost axis would broadcast into a wrong loss."""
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
