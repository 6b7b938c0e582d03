"""What the likelihoods of numbers share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.inference.calibration import Calibration, Scales
from keras_lbd.models.inference.families import Normal
from keras_lbd.models.inference.held_out import HeldOut
from keras_lbd.models.inference.mixture import Mixture
from keras_lbd.models.inference.results import Prediction, RegressionPrediction
from keras_lbd.models.inference.sampling import Sampler
from keras_lbd.models.inference.target_scale import TargetScale
from keras_lbd.models.likelihoods.base import BaseLikelihood, Tensors, doubt_at, shaped_like

_MOST_LOG_SPREAD = 2.0  # a factor of 7, past which the spread of a log target means nothing
_COMPONENTS = ("_locations", "_scales")


class NumberLikelihood(BaseLikelihood):
    """A likelihood whose outputs give each target a location and a scale."""

    family = Normal()
    target = TargetScale()
    keeps_samples = True
    outputs_per_target = 1
    output_initializer = "glorot_uniform"

    def predicted_width(self) -> int:
        return self.width // self.outputs_per_target

    @property
    def has_one_answer(self) -> bool:
        return self.rank == 2 and self.predicted_width() == 1

    def parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the standardised location and scale, both of the same shape."""
        raise NotImplementedError

    def mean(self, outputs: Tensor) -> Tensor:
        mean, _ = self.target.moments(*self.family.moments(*self.parameters(outputs)))
        return self.target.absolute(mean)

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        return self._nll(y, *self.parameters(outputs))

    def softened_nll(self, y: Tensor, outputs: Tensor, softness: Tensor) -> Tensor:
        locations, scales = self.parameters(outputs)
        samples = zip(ops.unstack(_stretch(locations, softness)), ops.unstack(scales), strict=True)
        return ops.stack([self._nll(y, location, softness * scale) for location, scale in samples])

    def _nll(self, y: Tensor, location: Tensor, scale: Tensor) -> Tensor:
        deviation = shaped_like(self.target.deviation(y), location)
        terms = self.family.nll(self.target.standardise(deviation), location, scale)
        return ops.sum(terms + self.target.log_stretch(deviation), axis=-1)

    def held_out(self, y: np.ndarray, outputs: np.ndarray) -> HeldOut:
        locations, scales = map(np.asarray, self.parameters(outputs))
        y = self.target.standardise_array(y).reshape(shaped_like(y, locations[:, 0]).shape)
        floor = (
            float(self.target.standardise_array(np.zeros(()))) if self.target.non_negative else None
        )
        return replace(HeldOut.of(y, locations, scales), family=self.family, floor=floor)

    def summarise(
        self, samplers: Sequence[Sampler], scales: Scales, samples: Tensor, seed: Tensor
    ) -> Tensors:
        all_locations, all_noise = [], []
        for member, sampler in enumerate(samplers):
            locations, noise = sampler.likelihood.parameters(sampler.stack(samples, seed, member))
            all_locations.append(_stretch(locations, scales.spread))
            all_noise.append(noise * scales.noise)
        locations = _stretch(ops.concatenate(all_locations), scales.overall)
        noise = ops.concatenate(all_noise) * scales.overall
        if locations.shape[-1] == 1:  # a single target loses its axis
            locations, noise = locations[..., 0], noise[..., 0]
        by_row = {
            "_locations": ops.moveaxis(locations, 0, -1),
            "_scales": ops.moveaxis(noise, 0, -1),
        }
        return Mixture(locations, noise, self.target, self.family).moments() | by_row

    def humbled(self, summary: Tensors, excess: Tensor, scales: Scales) -> Tensors:
        """Widens each component, until far rows' intervals take in the training targets too."""
        mixture = self._mixture(summary)
        excess = ops.reshape(excess, (-1, *[1] * (len(mixture.scales.shape) - 2)))
        weight = ops.sqrt(doubt_at(excess) * ops.log(1 + ops.square(excess)))
        offset = mixture.standardised_moments()[0] - scales.target_mean
        extra = weight * (ops.square(scales.target_std) + ops.square(offset))
        if self.target.log:
            extra = ops.minimum(extra, (_MOST_LOG_SPREAD / self.target.scale) ** 2)
        wider = self.family.widened(mixture.locations, mixture.scales, extra)
        noise = ops.where(excess > 0, wider, mixture.scales)
        old_std, epistemic = summary["std"], summary["epistemic_std"]
        std = Mixture(mixture.locations, noise, self.target, self.family).moments()["std"]
        gained = ops.relu(ops.square(std) - ops.square(old_std))
        return summary | {
            "_scales": ops.moveaxis(noise, 0, -1),
            "std": ops.where(excess > 0, std, old_std),
            "epistemic_std": ops.where(excess > 0, ops.sqrt(epistemic**2 + gained), epistemic),
        }

    def result(self, summary: dict[str, Any], calibration: Calibration) -> Prediction:
        return RegressionPrediction(
            **summary, _target=self.target, _calibration=calibration, _family=self.family
        )

    def served(self, summary: Tensors, calibration: Calibration, level: Tensor) -> Tensors:
        lower, upper = self._mixture(summary).interval(level, calibration)
        return summary | {"lower": lower, "upper": upper}

    def _mixture(self, summary: Tensors) -> Mixture:
        locations, scales = (ops.moveaxis(summary[name], -1, 0) for name in _COMPONENTS)
        return Mixture(locations, scales, self.target, self.family)


def _stretch(locations: Tensor, factor: Tensor) -> Tensor:
    centre = ops.mean(locations, axis=0)
    return centre + (locations - centre) * factor
