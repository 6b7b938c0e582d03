"""Several outputs, each with its own likelihood."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import keras

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.engine.sampling import Samplers
from keras_lbd.models.export.files import signature_names
from keras_lbd.models.likelihoods.base import BaseLikelihood, Tensors
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.distance import Distance

_PARTS = "_parts"  # the key of the outputs' summaries, beside the row's novelty scores


@keras.saving.register_keras_serializable("keras_lbd")
class Joint(BaseLikelihood):
    """Independent targets. Its methods take the network's raw outputs as a tuple.

    Args:
        likelihoods: One for each output.
        names: The outputs' names.
        is_named: Whether predictions come as a dict, and not as a list.
    """

    kind = "several"
    keeps_samples = True

    def __init__(
        self,
        likelihoods: Sequence[BaseLikelihood],
        names: Sequence[str],
        is_named: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.likelihoods, self.names, self.is_named = list(likelihoods), tuple(names), is_named
        self.built = True

    def parts(self) -> Sequence[BaseLikelihood]:
        return tuple(self.likelihoods)

    def split(self, structure: Any) -> list[Any]:
        """Takes a dict by name, a list in order, or one array with a column for each output."""
        count = len(self.names)
        if isinstance(structure, Mapping) and set(self.names) <= set(structure):
            return [structure[name] for name in self.names]
        if isinstance(structure, list | tuple) and len(structure) == count:
            return list(structure)
        if tuple(getattr(structure, "shape", ()))[1:] == (count,):
            columns = structure.to_numpy() if hasattr(structure, "to_numpy") else structure
            return [columns[:, index] for index in range(count)]
        received = list(structure) if isinstance(structure, Mapping) else type(structure).__name__
        raise ValueError(
            f"The model has the outputs {list(self.names)}. Give a dict with those keys, or a "
            f"list in that order. Received: {received}"
        )

    def pack(self, parts: Sequence[Any]) -> Any:
        return dict(zip(self.names, parts, strict=True)) if self.is_named else list(parts)

    def manifest_entries(self) -> dict[str, Any]:
        return {"outputs": signature_names(self.names)}

    def scales(self, calibration: Calibration) -> Any:
        return tuple(calibration.of(index).scales() for index in range(len(self.names)))

    def summarise(self, samplers: Samplers, scales: Any, samples: Tensor, seed: Tensor) -> Tensors:
        each = zip(self.parts(), self._by_output(samplers, samples, seed), scales, strict=True)
        return {_PARTS: tuple(part.summarise(x, scale, samples, seed) for part, x, scale in each)}

    def sample_predictions(
        self, samplers: Samplers, scales: Any, samples: Tensor, seed: Tensor
    ) -> Any:
        each = zip(self.parts(), self._by_output(samplers, samples, seed), scales, strict=True)
        return tuple(part.sample_predictions(x, scale, samples, seed) for part, x, scale in each)

    def _by_output(self, samplers: Samplers, samples: Tensor, seed: Tensor) -> list[Samplers]:
        """Samples the networks once, and returns samplers that hold each output's draws."""
        drawn = samplers.stacks(samples, seed)
        return [
            replace(
                samplers,
                likelihoods=[each.parts()[index] for each in samplers.likelihoods],
                drawn=[outputs[index] for outputs in drawn],
            )
            for index in range(len(self.names))
        ]

    def add_distance_variance(self, summary: Tensors, distance: Distance, scales: Any) -> Tensors:
        each = zip(self.parts(), summary[_PARTS], scales, strict=True)
        return {
            _PARTS: tuple(
                part.add_distance_variance(entries, distance, scale)
                for part, entries, scale in each
            )
        }

    def result(self, summary: dict[str, Any], calibration: Calibration) -> Any:
        each = enumerate(zip(self.parts(), summary[_PARTS], strict=True))
        shared = _row_level_outputs(summary)
        return self.pack(
            [part.result(entries | shared, calibration.of(i)) for i, (part, entries) in each]
        )

    def export_outputs(self, summary: Tensors, calibration: Calibration, level: Tensor) -> Tensors:
        shared, outputs = _row_level_outputs(summary), Tensors()
        names = signature_names(self.names).values()
        for index, (part, name) in enumerate(zip(self.parts(), names, strict=True)):
            entries = part.export_outputs(
                summary[_PARTS][index] | shared, calibration.of(index), level
            )
            outputs |= {f"{key}_{name}": x for key, x in entries.items() if key not in shared}
        return outputs | shared

    def get_config(self) -> dict[str, Any]:
        likelihoods = [keras.saving.serialize_keras_object(part) for part in self.parts()]
        entries = {"likelihoods": likelihoods, "names": list(self.names), "is_named": self.is_named}
        return super().get_config() | entries

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        likelihoods = keras.saving.deserialize_keras_object(config["likelihoods"])
        return cls(**config | {"likelihoods": likelihoods})


def _row_level_outputs(summary: Tensors) -> Tensors:
    return {name: values for name, values in summary.items() if name != _PARTS}
