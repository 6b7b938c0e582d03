"""Averages over sampled networks, one at a time, so that activations never pile up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.calibration import Scales
from keras_lbd.models.likelihoods import Likelihood
from keras_lbd.models.mixture import Mixture


@dataclass(frozen=True)
class Sampler:
    """One network, ready for one batch. `draw(seed, index)` gives a sample's raw outputs."""

    likelihood: Likelihood
    draw: Callable[[Tensor, Tensor], Tensor]

    def stack(self, samples: Tensor, seed: Tensor, member: int = 0) -> Tensor:
        """The outputs of all samples; `(samples, rows, ...)`."""
        return ops.map(
            lambda i: self.draw(seed, member * samples + i), ops.arange(samples, dtype="int32")
        )

    def replayed(self, samples: Tensor, seed: Tensor, member: int) -> "Sampler":
        """The same samples, drawn once and kept, for summarising more than once."""
        outputs = self.stack(samples, seed, member)
        return Sampler(self.likelihood, lambda _, index: outputs[index - member * samples])


def summarise_classes(
    samplers: Sequence[Sampler], scales: Scales, samples: Tensor, seed: Tensor
) -> dict[str, Tensor]:
    """`mean`, `entropy` and `mutual_information`, from running sums."""
    likelihood = samplers[0].likelihood

    def member_sums(member: int) -> tuple[Tensor, Tensor]:
        def one(index: Tensor) -> tuple[Tensor, Tensor]:
            logits = samplers[member].draw(seed, member * samples + index)
            probabilities = likelihood.mean(logits / scales.temperature)
            return probabilities, likelihood.entropy(probabilities)

        def add(index: Tensor, sums: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            probabilities, entropy = one(index)
            return sums[0] + probabilities, sums[1] + entropy

        return ops.fori_loop(1, samples, add, one(0))

    count = ops.cast(samples, "float32") * len(samplers)
    sums = [member_sums(member) for member in range(len(samplers))]
    mean, mean_entropy = (sum(parts) / count for parts in zip(*sums, strict=True))
    entropy = likelihood.entropy(mean)
    return {
        "mean": mean,
        "entropy": entropy,
        "mutual_information": ops.relu(entropy - mean_entropy),
    }


def mix_gaussians(
    samplers: Sequence[Sampler], scales: Scales, samples: Tensor, seed: Tensor
) -> Mixture:
    """The mixture over all members' samples. A single target loses its axis."""
    all_means, all_stds = [], []
    for member, sampler in enumerate(samplers):
        means, stds = sampler.likelihood.parameters(sampler.stack(samples, seed, member))
        all_means.append(_stretch(means, scales.spread))
        all_stds.append(stds * scales.noise)
    means = _stretch(ops.concatenate(all_means), scales.overall)
    stds = ops.concatenate(all_stds) * scales.overall
    if means.shape[-1] == 1:
        means, stds = means[..., 0], stds[..., 0]
    return Mixture(means, stds, samplers[0].likelihood.target)


def _stretch(means: Tensor, factor: Tensor) -> Tensor:
    centre = ops.mean(means, axis=0)
    return centre + (means - centre) * factor
