"""What the likelihoods of classes and labels share."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.inference.calibration import Calibration, Scales
from keras_lbd.models.inference.loops import summed
from keras_lbd.models.inference.results import ClassPrediction, both_answers
from keras_lbd.models.inference.sampling import Sampler
from keras_lbd.models.likelihoods.base import BaseLikelihood, Tensors, doubt_at


class ClassLikelihood(BaseLikelihood):
    """A likelihood whose outputs are logits."""

    has_labels = False  # whether each output is a yes-or-no label of its own

    def entropy(self, probabilities: Tensor) -> Tensor:
        """In nats; removes the last axis."""
        return -ops.sum(probabilities * ops.log(ops.maximum(probabilities, 1e-30)), axis=-1)

    def summarise(
        self, samplers: Sequence[Sampler], scales: Scales, samples: Tensor, seed: Tensor
    ) -> Tensors:
        def member_sums(member: int) -> tuple[Tensor, Tensor]:
            def one(index: Tensor) -> tuple[Tensor, Tensor]:
                logits = samplers[member].draw(seed, member * samples + index)
                probabilities = self.mean(logits / scales.temperature)
                return probabilities, self.entropy(probabilities)

            if (drawn := samplers[member].drawn) is not None:
                each = self.mean(drawn / scales.temperature)
                return ops.sum(each, axis=0), ops.sum(self.entropy(each), axis=0)

            return summed(one, samples)

        count = ops.cast(samples, "float32") * len(samplers)
        sums = [member_sums(member) for member in range(len(samplers))]
        mean, mean_entropy = (sum(parts) / count for parts in zip(*sums, strict=True))
        entropy = self.entropy(mean)
        information = ops.relu(entropy - mean_entropy)
        return {"mean": mean, "entropy": entropy, "mutual_information": information}

    def humbled(self, summary: Tensors, excess: Tensor, scales: Scales) -> Tensors:
        """Mixes in networks that are each sure of a random class, which keeps the likeliest."""
        mean, entropy = summary["mean"], summary["entropy"]
        doubt = ops.reshape(doubt_at(excess), (-1, *[1] * (len(entropy.shape) - 1)))
        mean += doubt[..., None] * (self.mean(ops.zeros((self.width,))) - mean)
        new_entropy = ops.where(doubt > 0, self.entropy(mean), entropy)
        information = summary["mutual_information"]
        information += new_entropy - entropy + doubt * (entropy - information)
        return {"mean": mean, "entropy": new_entropy, "mutual_information": ops.relu(information)}

    def result(self, summary: dict[str, Any], calibration: Calibration) -> ClassPrediction:
        return ClassPrediction(**summary, _calibration=calibration, _has_labels=self.has_labels)

    def served(self, summary: Tensors, calibration: Calibration, level: Tensor) -> Tensors:
        mean = both_answers(summary["mean"]) if self.has_labels else summary["mean"]
        outputs = dict(summary)
        if calibration.set_thresholds:
            unfamiliar = summary.get("unfamiliar")
            outputs["prediction_set"] = calibration.prediction_sets(mean, unfamiliar, level)
        if calibration.costs:
            outputs["decision"] = calibration.decisions(mean)
        return outputs
