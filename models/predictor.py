"""What a single network and an ensemble share: predictive distributions and export."""

import json
from collections.abc import Callable
from dataclasses import asdict
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import ops, tree

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.engine import fit_data
from keras_lbd.models.engine.tracing import ON_TENSORFLOW, trace_once
from keras_lbd.models.inference.batches import batches, conform
from keras_lbd.models.inference.calibration import Calibration
from keras_lbd.models.inference.results import Prediction
from keras_lbd.models.inference.sampling import Sampler
from keras_lbd.models.likelihoods.base import Likelihood, Tensors
from keras_lbd.models.serving.encoders import Encoder
from keras_lbd.models.serving.export import DEFAULT_SAMPLES, Endpoints, write_saved_model

FORMAT_VERSION = 2
_MOST_SAMPLES = 100_000


class _Plain:
    """Values that Keras must not wrap in its tracked lists and dicts."""

    def __init__(self) -> None:
        self.metadata: dict[str, Any] = {}
        self.traced: dict[str, Callable[..., Any]] = {}


class Predictor(keras.Model):
    """A model that samples networks to say how sure it is."""

    likelihood: Likelihood
    encoder: Encoder | None = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self._plain = _Plain()
        self.calibration = Calibration()  # a run fits it; `predict_distribution` applies it

    @property
    def metadata(self) -> dict[str, Any]:
        """Holds JSON values that are saved and exported with the model, such as class names."""
        return self._plain.metadata

    def predict_distribution(
        self, x: Any, samples: int = DEFAULT_SAMPLES, seed: int = 0, batch_size: int | None = None
    ) -> Prediction:
        """Averages the prediction over sampled networks, and measures its uncertainty.

        All rows share each sample's masks, so a row's answer depends on neither its batch nor its
        position. BatchNorm is in inference mode.

        Args:
            x: Arrays, or batches from a `tf.data.Dataset` or `PyDataset`; targets are ignored.
            samples: How many networks to sample; in an ensemble, from each member.
            seed: The same seed gives the same networks.
            batch_size: Rows at a time, for arrays. It affects only speed and memory.

        Returns:
            A `ClassPrediction`, a `RegressionPrediction` or a `VaePrediction`.

        Example:
            >>> result = model.predict_distribution(x, samples=100)
            >>> doubtful = x[result.entropy > 0.5]
        """
        summary = self._over_batches(self._summary, x, samples, seed, batch_size)
        return self._result(summary, self.calibration)

    def export(self, filepath: str | Path, format: str = "tf_saved_model", **_: Any) -> None:
        """Writes a SavedModel that needs only TensorFlow.

        `serving_default` takes raw inputs and returns `mean` and the uncertainty outputs, from 50
        samples and seed 0. `sample` also takes `samples` (int32) and `seed` (int64).

        Example:
            >>> model.export("saved_model")
            >>> tf.saved_model.load("saved_model").serve(x)["mean"]
        """
        if format != "tf_saved_model":
            raise ValueError(
                "Only format='tf_saved_model' keeps the masks random and seeded. "
                f"Received: {format!r}"
            )
        if not ON_TENSORFLOW:
            raise ValueError(
                "Exporting needs the TensorFlow backend. Call `model.save('model.keras')`, then "
                "load that file with KERAS_BACKEND=tensorflow and export it there."
            )
        if not self.built:
            raise ValueError("Train the model, or call it once, before exporting it.")
        specs, others = self._input_specs(), self._other_endpoints()
        write_saved_model(self, self._served, specs, others, self._manifest(), Path(filepath))

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "format_version": FORMAT_VERSION,
            "calibration": asdict(self.calibration),
            "metadata": json.dumps(self.metadata),  # as text, so that Keras builds nothing from it
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        if config.pop("format_version") > FORMAT_VERSION:
            raise ValueError("This model was saved by a newer keras-lbd. Upgrade to open it.")
        calibration = keras.saving.deserialize_keras_object(config.pop("calibration"))
        metadata = json.loads(config.pop("metadata"))
        model = cls(**config)
        model.calibration = Calibration(**calibration)
        model.metadata.update(metadata)
        return model

    def _input_specs(self) -> Any:
        """The `tf.TensorSpec` of each raw input."""
        raise NotImplementedError

    def _samplers(self, x: Any) -> list[Sampler]:
        """Each member network, with everything before its first mask computed for `x`."""
        raise NotImplementedError

    def _other_endpoints(self) -> Endpoints:
        return self.encoder.endpoints() if self.encoder else {}

    def _manifest(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "likelihood": self.likelihood.kind,
            "level": self.calibration.level,
            **self.metadata,
        }

    def _summary(self, x: Any, samples: Tensor, seed: Tensor, scales: Tensor) -> Tensors:
        return self.likelihood.summarise(self._samplers(x), scales, samples, seed)

    def _both_summaries(self, x: Any, samples: Tensor, seed: Tensor, scales: Tensor) -> Any:
        kept = [each.replayed(samples, seed, i) for i, each in enumerate(self._samplers(x))]
        both = scales, Calibration().scales()
        return [self.likelihood.summarise(kept, each, samples, seed) for each in both]

    def _result(self, summary: dict[str, np.ndarray], calibration: Calibration) -> Prediction:
        return self.likelihood.result(summary, calibration)

    def _served(self, x: Any, samples: Tensor, seed: Tensor) -> Tensors:
        summary = self._summary(x, samples, seed, self.calibration.scales())
        return self.likelihood.served(summary, self.calibration)

    def _raw_samples(self, x: Any, samples: Tensor, seed: Tensor, scales: Tensor) -> Tensors:
        return {"outputs": ops.moveaxis(self._samplers(x)[0].stack(samples, seed), 0, 1)}

    def _over_batches(
        self, method: Callable[..., Any], x: Any, samples: int, seed: int, batch_size: int | None
    ) -> Any:
        if not isinstance(samples, Integral) or not 1 <= samples <= _MOST_SAMPLES:
            raise ValueError(
                f"`samples` must be from 1 to {_MOST_SAMPLES:,}. Received: {samples!r}"
            )
        if not isinstance(seed, Integral):
            raise ValueError(f"`seed` must be a whole number. Received: {seed!r}")
        parts = []
        for batch in batches(x, batch_size):
            if not self.built:
                self.build(fit_data.input_shape(batch))
            specs = self._input_specs()
            if method.__name__ not in self._plain.traced:
                self._plain.traced[method.__name__] = trace_once(method, specs)
            traced = self._plain.traced[method.__name__]
            outputs = traced(conform(batch, specs), samples, seed, self.calibration.scales())
            parts.append(tree.map_structure(ops.convert_to_numpy, outputs))
        if not parts:
            raise ValueError("`x` gave no batches to predict.")
        return tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)


def input_shape_of(model: Predictor) -> tuple[int, ...]:
    """Gives the shape of one row, or `()` unless the model takes a single array."""
    specs = model._input_specs()
    return () if tree.is_nested(specs) else tuple(specs.shape[1:])


def with_and_without_calibration(model: Predictor, x: Any) -> tuple[Any, Any]:
    """`predict_distribution(x)`, and the same before calibration, for the cost of one."""
    fitted, raw = model._over_batches(model._both_summaries, x, DEFAULT_SAMPLES, 0, None)
    plain = Calibration(level=model.calibration.level)
    return model._result(fitted, model.calibration), model._result(raw, plain)


def sample_outputs(model: Predictor, x: Any, samples: int, seed: int) -> np.ndarray:
    """The uncalibrated raw outputs of a single network; `(rows, samples, outputs)`."""
    return model._over_batches(model._raw_samples, x, samples, seed, None)["outputs"]
