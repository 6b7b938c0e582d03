"""Quantile regression: the network gives quantiles that cannot cross, on the pinball loss."""

import keras
import numpy as np
from keras import ops
from scipy.special import ndtri

from keras_lbd.layers.base import Shape
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.likelihoods.base import shaped_like
from keras_lbd.models.likelihoods.distributions import Kernels
from keras_lbd.models.likelihoods.regression import ScaledLikelihood

# Each quantile stands for an equal share of the distribution. They include 0.1, 0.5 and 0.9.
PROBABILITIES = (np.arange(15) + 0.5) / 15
NORMAL_SCORES = ndtri(PROBABILITIES)

_COUNT, _MIDDLE = len(PROBABILITIES), len(PROBABILITIES) // 2
_MIN_GAP, _MIN_SCALE, _SCALE_GAIN = 1e-3, 1e-4, 10.0
# Gaps times this give each quantile's distance from the median. Equal gaps make a Gaussian.
_SUMS = np.diff(NORMAL_SCORES)[:, None] * (
    np.triu(np.ones((_COUNT - 1, _COUNT)), 1) - (np.arange(_COUNT - 1) < _MIDDLE)[:, None]
)
# Quantiles times this give each one's kernel width, from the distance to its neighbours.
_WIDTHS = np.gradient(np.eye(_COUNT), axis=1) * np.r_[0.8, [0.6] * (_COUNT - 2), 0.8]


@keras.saving.register_keras_serializable("keras_lbd")
class Quantile(ScaledLikelihood):
    """Fifteen quantiles of each target, so that its distribution may have any shape.

    A target's outputs are its median, and then the gaps between its quantiles before a softplus.
    The loss is the pinball loss over a learned scale, as in an asymmetric Laplace likelihood
    (Yu and Moyeed, 2001). A target that is NaN adds nothing to it.
    """

    kind = "quantile"
    family = Kernels()
    outputs_per_target = _COUNT
    output_initializer = "zeros"

    def build(self, output_shape: Shape) -> None:
        super().build(output_shape)
        if self.width % _COUNT:
            raise ValueError(
                f"A quantile network needs {_COUNT} outputs per target. Received: {self.width} "
                "output(s)"
            )
        shape = (self.predicted_width(),)
        self.log_scale = self.add_weight(shape, "zeros", autocast=False, name="log_scale")

    def quantiles(self, outputs: Tensor) -> Tensor:
        """Returns the standardised quantiles at `PROBABILITIES`; `(..., targets, quantiles)`."""
        flat = ops.reshape(outputs, (-1, _COUNT))
        gaps = ops.softplus(flat[:, 1:]) + _MIN_GAP
        quantiles = flat[:, :1] + ops.matmul(gaps, ops.array(_SUMS, "float32"))
        return ops.reshape(quantiles, (*ops.shape(outputs)[:-1], self.predicted_width(), _COUNT))

    def parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        quantiles = self.quantiles(outputs)
        return ops.mean(quantiles, axis=-1), ops.std(quantiles, axis=-1)

    def components(self, sampled: Tensor) -> tuple[Tensor, Tensor]:
        """Averages the samples' quantiles, and puts a normal kernel on each."""
        each = self.quantiles(sampled)
        quantiles, disagreement = ops.mean(each, axis=0), ops.var(ops.mean(each, axis=-1), axis=0)
        widths = ops.matmul(ops.reshape(quantiles, (-1, _COUNT)), ops.array(_WIDTHS, "float32"))
        widths = ops.reshape(widths, ops.shape(quantiles))
        scales = ops.sqrt(ops.square(widths) + disagreement[..., None]) + _MIN_SCALE
        return ops.moveaxis(quantiles, -1, 0), ops.moveaxis(scales, -1, 0)

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        quantiles = self.quantiles(outputs)
        deviation = shaped_like(self.target.deviation(y), quantiles[..., 0])
        is_missing = ops.isnan(deviation)
        deviation = ops.where(is_missing, 1.0, deviation)
        errors = self.target.standardise(deviation)[..., None] - quantiles
        pinball = errors * ops.array(PROBABILITIES, "float32") + ops.relu(-errors)
        # For Gaussian noise, this has the value and the curvature of the Gaussian likelihood.
        scale = ops.exp(_SCALE_GAIN * self.log_scale) / 2 + _MIN_SCALE
        terms = 2 * ops.mean(pinball, axis=-1) / scale + ops.log(scale) + 1
        return ops.sum(ops.where(is_missing, 0.0, terms + self.target.log_jacobian(deviation)), -1)
