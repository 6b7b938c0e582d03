"""Likelihoods of numbers: Gaussian noise, Student's t, and counts."""

import math
from dataclasses import asdict, replace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.base import Shape
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.engine.sampling import Samplers
from keras_lbd.models.likelihoods.base import BaseLikelihood, Tensors, shaped_like
from keras_lbd.models.likelihoods.distributions import Counts, Normal, Student
from keras_lbd.models.likelihoods.target_scale import TargetScale
from keras_lbd.models.posthoc.calibration import Calibration, Scales
from keras_lbd.models.posthoc.distance import Distance
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.models.posthoc.temperature import VarianceScaling, stretch
from keras_lbd.models.predictions import Mixture, Prediction, RegressionPrediction, as_fields

_MAX_LOG_SPREAD = 2.0  # a factor of 7, past which the spread of a log target means nothing
_COMPONENTS = ("_locations", "_scales")


class NumberLikelihood(BaseLikelihood):
    """A likelihood whose outputs give each target a location and a scale."""

    family = Normal()
    target = TargetScale()
    keeps_samples = True
    outputs_per_target = 1
    output_initializer = "glorot_uniform"

    @classmethod
    def for_targets(cls, y: np.ndarray, transform: str, non_negative: bool) -> "NumberLikelihood":
        """Returns a likelihood of this family whose network starts at the scale of the targets."""
        raise NotImplementedError

    def predicted_width(self) -> int:
        return self.width // self.outputs_per_target

    @property
    def is_single_target(self) -> bool:
        return self.rank == 2 and self.predicted_width() == 1

    def parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the standardised location and scale, both of the same shape."""
        raise NotImplementedError

    def components(self, sampled: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the locations and scales of the mixture that a network's samples stand for.

        The samples lie along the first axis, and so do the components. Usually each sample is one.
        """
        return self.parameters(sampled)

    def mean(self, outputs: Tensor) -> Tensor:
        mean, _ = self.target.moments(*self.family.moments(*self.parameters(outputs)))
        return self.target.absolute(mean)

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        location, scale = self.parameters(outputs)
        return self._nll(shaped_like(self.target.deviation(y), location), location, scale)

    def nll_at_temperature(self, y: Tensor, outputs: Tensor, temperature: Tensor) -> Tensor:
        locations, scales = self.parameters(outputs)
        deviation = shaped_like(self.target.deviation(y), locations[0])
        return self._nll(deviation, stretch(locations, temperature), temperature * scales)

    def _nll(self, deviation: Tensor, location: Tensor, scale: Tensor) -> Tensor:
        terms = self.family.nll(self.target.standardise(deviation), location, scale)
        return ops.sum(terms + self.target.log_jacobian(deviation), axis=-1)

    def held_out(self, y: np.ndarray, outputs: np.ndarray) -> HeldOut:
        components = self.components(ops.array(outputs.swapaxes(0, 1)))
        locations, scales = (ops.convert_to_numpy(each).swapaxes(0, 1) for each in components)
        y = self.target.standardise_array(y).reshape(shaped_like(y, locations[:, 0]).shape)
        floor = (
            float(self.target.standardise_array(np.zeros(()))) if self.target.non_negative else None
        )
        return replace(HeldOut.of(y, locations, scales), family=self.family, floor=floor)

    def summarise(
        self, samplers: Samplers, scales: Scales, samples: Tensor, seed: Tensor
    ) -> Tensors:
        samplers = samplers.cached(samples, seed)
        each = zip(samplers.likelihoods, samplers.stacks(samples, seed), strict=True)
        members = [likelihood.components(drawn) for likelihood, drawn in each]
        scaling = VarianceScaling(scales.spread, scales.noise, scales.overall)
        locations, noise = scaling.apply(members)
        if locations.shape[-1] == 1:  # a single target loses its axis
            locations, noise = locations[..., 0], noise[..., 0]
        by_row = {
            "_locations": ops.moveaxis(locations, 0, -1),
            "_scales": ops.moveaxis(noise, 0, -1),
        }
        moments = Mixture(locations, noise, self.target, self.family).moments()
        if not self.family.has_a_component_per_sample:
            spread = self._of_samples(samplers, scales, samples, seed).moments()["epistemic_std"]
            moments["epistemic_std"] = ops.minimum(spread, moments["std"])
        return moments | by_row

    def sample_predictions(
        self, samplers: Samplers, scales: Scales, samples: Tensor, seed: Tensor
    ) -> Any:
        mixture = self._of_samples(samplers, scales, samples, seed)
        means, _ = self.target.moments(*self.family.moments(mixture.locations, mixture.scales))
        return ops.moveaxis(self.target.absolute(means), 0, 1)

    def add_distance_variance(
        self, summary: Tensors, distance: Distance, scales: Scales
    ) -> Tensors:
        """Widens each component, until far rows' intervals take in the training targets too."""
        mixture = self._mixture(summary)
        share = ops.reshape(distance.of_numbers(), (-1, *[1] * (len(mixture.scales.shape) - 2)))
        offset = mixture.standardised_moments()[0] - scales.target_mean
        extra = share * (ops.square(scales.target_std) + ops.square(offset))
        extra = extra * distance.component_factors(mixture.scales)
        if self.target.log:
            extra = ops.minimum(extra, (_MAX_LOG_SPREAD / self.target.scale) ** 2)
        wider = self.family.widened(mixture.locations, mixture.scales, extra)
        noise = ops.where(share > 0, wider, mixture.scales)
        old_std, epistemic = summary["std"], summary["epistemic_std"]
        std = Mixture(mixture.locations, noise, self.target, self.family).moments()["std"]
        gained = ops.where(share > 0, ops.relu(ops.square(std) - ops.square(old_std)), 0)
        return summary | {
            "_scales": ops.moveaxis(noise, 0, -1),
            "std": ops.where(share > 0, std, old_std),
            "epistemic_std": ops.where(share > 0, ops.sqrt(epistemic**2 + gained), epistemic),
            "distance_std": ops.sqrt(gained),
        }

    def result(self, summary: dict[str, Any], calibration: Calibration) -> Prediction:
        return RegressionPrediction(
            **as_fields(summary), target=self.target, calibration=calibration, family=self.family
        )

    def export_outputs(self, summary: Tensors, calibration: Calibration, level: Tensor) -> Tensors:
        lower, upper = self._mixture(summary).interval(level, calibration)
        outputs = summary | {"lower": lower, "upper": upper}
        if calibration.bounds.max_error is not None:
            outputs["accept"] = calibration.risk.accept(summary, ops)
        return outputs

    def _of_samples(
        self, samplers: Samplers, scales: Scales, samples: Tensor, seed: Tensor
    ) -> Mixture:
        """Returns the mixture that has one component for each sampled network."""
        each = zip(samplers.likelihoods, samplers.stacks(samples, seed), strict=True)
        members = [likelihood.parameters(drawn) for likelihood, drawn in each]
        parameters = VarianceScaling(scales.spread, scales.noise, scales.overall).apply(members)
        locations, noise = (x[..., 0] if x.shape[-1] == 1 else x for x in parameters)
        return Mixture(locations, noise, self.target, self.family)

    def _mixture(self, summary: Tensors) -> Mixture:
        locations, scales = (ops.moveaxis(summary[name], -1, 0) for name in _COMPONENTS)
        return Mixture(locations, scales, self.target, self.family)


class ScaledLikelihood(NumberLikelihood):
    """A likelihood that stores the scale on which its network sees the targets."""

    def __init__(self, target: TargetScale | dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target = target if isinstance(target, TargetScale) else TargetScale(**target or {})

    @classmethod
    def for_targets(cls, y: np.ndarray, transform: str, non_negative: bool) -> NumberLikelihood:
        return cls(TargetScale.of(y, transform, non_negative))

    def check_targets(self, y: np.ndarray) -> None:
        if self.target.log and y.min() + self.target.lift <= 0:
            raise ValueError(f"A log-transformed target must be positive. Received: {y.min()}")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"target": asdict(self.target)}


@keras.saving.register_keras_serializable("keras_lbd")
class Gaussian(ScaledLikelihood):
    """Gaussian noise around each output, with a learned constant standard deviation."""

    kind = "gaussian"
    _NOISE_GAIN = 10.0  # lets the noise keep up with the fit at the kernels' step size
    _NOISE_FLOOR = 1e-4

    def build(self, output_shape: Shape) -> None:
        super().build(output_shape)
        self.log_noise = self.add_weight((self.width,), "zeros", autocast=False, name="log_noise")

    def parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        noise = ops.exp(self._NOISE_GAIN * self.log_noise) + self._NOISE_FLOOR
        return outputs, noise * ops.ones_like(outputs)


@keras.saving.register_keras_serializable("keras_lbd")
class Heteroscedastic(Gaussian):
    """Input-dependent noise. The outputs are all the means, then each noise before a softplus."""

    kind = "heteroscedastic"
    outputs_per_target = 2
    output_initializer = "zeros"  # a noise near zero would give a first loss that stalls Adam

    def build(self, output_shape: Shape) -> None:
        NumberLikelihood.build(self, output_shape)
        if self.width % 2:
            raise ValueError(
                "A heteroscedastic network needs two outputs per target, a mean and a noise. "
                f"Received: {self.width} output(s)"
            )

    def parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, noise = outputs[..., : self.width // 2], outputs[..., self.width // 2 :]
        return mean, ops.softplus(noise) + self._NOISE_FLOOR


@keras.saving.register_keras_serializable("keras_lbd")
class StudentT(Gaussian):
    """Heavy-tailed noise of a learned constant scale, so that outliers barely move the fit."""

    kind = "student_t"
    family = Student()


@keras.saving.register_keras_serializable("keras_lbd")
class NegativeBinomial(NumberLikelihood):
    """Each output is the log of a mean count.

    The variance is a Poisson's, plus a learned multiple of a learned power of the mean.

    Args:
        log_usual: Is added to the outputs, so that a new network starts at the usual count.
    """

    kind = "negative_binomial"
    family = Counts()
    output_initializer = "zeros"  # a random start would be off by a factor of ten for some rows
    _NOISE_GAIN, _SLOPE_GAIN = 10.0, 2.0
    _NOISE_FLOOR = 0.01

    def __init__(self, log_usual: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.log_usual = float(log_usual)

    @classmethod
    def for_targets(cls, y: np.ndarray, transform: str, non_negative: bool) -> NumberLikelihood:
        return cls(math.log(max(y.mean(), 1 / len(y))))

    def build(self, output_shape: Shape) -> None:
        super().build(output_shape)
        self.log_noise = self.add_weight((self.width,), "zeros", autocast=False, name="log_noise")
        self.slope = self.add_weight((self.width,), "zeros", autocast=False, name="slope")

    def parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        # The power stays between 1 and 3. Far from the usual count it stops having an effect.
        slope = ops.tanh(self._SLOPE_GAIN * self.slope) / 2
        log_noise = self._NOISE_GAIN * self.log_noise + slope * ops.clip(outputs, -10, 10)
        return outputs + self.log_usual, ops.exp(log_noise) + self._NOISE_FLOOR

    def check_targets(self, y: np.ndarray) -> None:
        if (wrong := y[(y < 0) | (y % 1 != 0)]).size:
            raise ValueError(f"Counts must be whole numbers from 0 upwards. Received: {wrong[0]}")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"log_usual": self.log_usual}
