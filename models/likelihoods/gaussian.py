"""Numbers with Gaussian noise."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.base import Shape
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.inference.calibration import Calibration, Scales
from keras_lbd.models.inference.mixture import Mixture
from keras_lbd.models.inference.results import Prediction, RegressionPrediction
from keras_lbd.models.inference.sampling import Sampler
from keras_lbd.models.inference.target_scale import TargetScale
from keras_lbd.models.likelihoods.base import Likelihood, Tensors, doubt_at, shaped_like

_MOST_LOG_SPREAD = 2.0  # a factor of 7, past which the spread of a log target means nothing


@keras.saving.register_keras_serializable("keras_lbd")
class Gaussian(Likelihood):
    """Gaussian noise around each output, with a learned constant standard deviation."""

    kind = "gaussian"
    outputs_per_target = 1
    output_initializer = "glorot_uniform"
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
        return self.target.absolute(self.target.moments(*self.parameters(outputs))[0])

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        return self._nll(y, *self.parameters(outputs))

    def softened_nll(self, y: Tensor, outputs: Tensor, softness: Tensor) -> Tensor:
        means, stds = self.parameters(outputs)
        samples = zip(ops.unstack(_stretch(means, softness)), ops.unstack(stds), strict=True)
        return ops.stack([self._nll(y, mean, softness * std) for mean, std in samples])

    def _nll(self, y: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        deviation = shaped_like(self.target.deviation(y), mean)
        error = (self.target.standardise(deviation) - mean) / std
        terms = (ops.square(error) + math.log(2 * math.pi)) / 2 + ops.log(std)
        return ops.sum(terms + self.target.log_stretch(deviation + self.target.origin), axis=-1)

    def check_targets(self, y: np.ndarray) -> None:
        if self.target.log and y.min() <= 0:
            raise ValueError(f"A log-transformed target must be positive. Received: {y.min()}")

    def summarise(
        self, samplers: Sequence[Sampler], scales: Scales, samples: Tensor, seed: Tensor
    ) -> Tensors:
        all_means, all_stds = [], []
        for member, sampler in enumerate(samplers):
            means, stds = sampler.likelihood.parameters(sampler.stack(samples, seed, member))
            all_means.append(_stretch(means, scales.spread))
            all_stds.append(stds * scales.noise)
        means = _stretch(ops.concatenate(all_means), scales.overall)
        stds = ops.concatenate(all_stds) * scales.overall
        if means.shape[-1] == 1:  # a single target loses its axis
            means, stds = means[..., 0], stds[..., 0]
        by_row = {"_means": ops.moveaxis(means, 0, -1), "_stds": ops.moveaxis(stds, 0, -1)}
        return Mixture(means, stds, self.target).moments() | by_row

    def humbled(self, summary: Tensors, excess: Tensor) -> Tensors:
        """Widens each component, until far rows' intervals take in the training targets too."""
        means, stds = (ops.moveaxis(summary[name], -1, 0) for name in ("_means", "_stds"))
        excess = ops.reshape(excess, (-1, *[1] * (len(means.shape) - 2)))
        weight = ops.sqrt(doubt_at(excess) * ops.log1p(ops.square(excess)))
        extra = weight * (1 + ops.square(ops.mean(means, axis=0)))
        if self.target.log:
            extra = ops.minimum(extra, (_MOST_LOG_SPREAD / self.target.scale) ** 2)
        stds = ops.where(excess > 0, ops.sqrt(ops.square(stds) + extra), stds)
        old_std, epistemic = summary["std"], summary["epistemic_std"]
        std = Mixture(means, stds, self.target).moments()["std"]
        gained = ops.relu(ops.square(std) - ops.square(old_std))
        return summary | {
            "_stds": ops.moveaxis(stds, 0, -1),
            "std": ops.where(excess > 0, std, old_std),
            "epistemic_std": ops.where(excess > 0, ops.sqrt(epistemic**2 + gained), epistemic),
        }

    def result(self, summary: dict[str, Any], calibration: Calibration) -> Prediction:
        return RegressionPrediction(**summary, _target=self.target, _calibration=calibration)

    def served(self, summary: Tensors, calibration: Calibration) -> Tensors:
        means, stds = (ops.moveaxis(summary.pop(name), -1, 0) for name in ("_means", "_stds"))
        lower, upper = Mixture(means, stds, self.target).interval(calibration.level, calibration)
        return summary | {"lower": lower, "upper": upper}

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"target": asdict(self.target)}


@keras.saving.register_keras_serializable("keras_lbd")
class Heteroscedastic(Gaussian):
    """Input-dependent noise. The outputs are all the means, then each noise before a softplus."""

    kind = "heteroscedastic"
    outputs_per_target = 2
    output_initializer = "zeros"  # a noise near zero would give a first loss that stalls Adam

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


def _stretch(means: Tensor, factor: Tensor) -> Tensor:
    centre = ops.mean(means, axis=0)
    return centre + (means - centre) * factor
