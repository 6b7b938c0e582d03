"""What a single network and an ensemble share: predictive distributions and export."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import ops, tree

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.encoders import Encoder
from keras_lbd.models.engine import fit_data
from keras_lbd.models.engine.batches import batches, conform, to_array
from keras_lbd.models.engine.runner import pooled
from keras_lbd.models.engine.sampling import ONE_PASS_DRAWS, Sampler
from keras_lbd.models.engine.tracing import trace_once
from keras_lbd.models.export.exporter import export_model
from keras_lbd.models.export.saved_model import DEFAULT_SAMPLES, Endpoints
from keras_lbd.models.likelihoods.base import BaseLikelihood, Tensors
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.novelty import (
    Novelty,
    OodFeatures,
    TableBatch,
    as_text,
    contrast_of,
    from_text,
    judge,
)
from keras_lbd.models.predictions import Predictions
from keras_lbd.models.tabular.encoder import TableEncoder

FORMAT_VERSION = 3
_MAX_SAMPLES = 100_000
_ROWS_OF_ANY_SIZE = 32


class _Plain:
    """Values that Keras must not wrap in its tracked lists and dicts."""

    def __init__(self) -> None:
        self.metadata: dict[str, Any] = {}
        self.traced: dict[str, Callable[..., Any]] = {}
        self.novelty: Novelty | None = None
        self.background: np.ndarray | None = None


@dataclass(frozen=True)
class Batch:
    """Rows as the networks take them, those networks, and for a table what its cells held."""

    features: Any
    samplers: list[Sampler]
    table: TableBatch | None = None


class Predictor(keras.Model):
    """A model that samples networks to say how sure it is."""

    likelihood: BaseLikelihood
    encoder: Encoder | None = None
    _SCORES_ANOMALIES = False  # whether its summary has an `anomaly_score`

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self._plain = _Plain()
        self.calibration = Calibration()  # `predict_distribution` applies it

    @property
    def metadata(self) -> dict[str, Any]:
        """Holds JSON values that are saved and exported with the model, such as class names."""
        return self._plain.metadata

    @property
    def novelty(self) -> Novelty | None:
        """Tells unfamiliar rows. A run or `calibrate` fits it."""
        return self._plain.novelty

    @novelty.setter
    def novelty(self, novelty: Novelty | None) -> None:
        if novelty is not self._plain.novelty:
            self._plain.novelty = novelty
            self._plain.traced.clear()

    def predict_distribution(
        self,
        x: Any,
        samples: int = DEFAULT_SAMPLES,
        seed: int = 0,
        batch_size: int | None = None,
        *,
        one_pass: bool = False,
    ) -> Predictions:
        """Averages the prediction over sampled networks, and measures its uncertainty.

        All rows share each sample's masks, so a row's answer depends on neither its batch nor its
        position. BatchNorm is in inference mode.

        Args:
            x: Arrays, or batches from a `tf.data.Dataset` or `PyDataset`; targets are ignored.
            samples: How many networks to sample; in an ensemble, from each member.
            seed: The same seed gives the same networks.
            batch_size: Rows at a time, for arrays. It affects only speed and memory.
            one_pass: Whether to carry means and variances through the network, which is several
                times faster than sampling it. `samples` and `seed` then have no effect.

        Returns:
            A `ClassPrediction`, a `RegressionPrediction` or a `VaePrediction`. For several outputs,
            a dict or list of those, as `likelihood` was given.

        Example:
            >>> result = model.predict_distribution(x, samples=100)
            >>> doubtful = x[result.entropy > 0.5]
        """
        method = self._answer_in_one_pass if one_pass else self._answer
        calibration = self.calibration.suited(one_pass)
        summary = self._over_batches(method, x, samples, seed, batch_size, calibration)
        return self._result(summary, calibration)

    def save(self, filepath: str | Path, *args: Any, **kwargs: Any) -> None:
        """Saves as Keras does, in a file whose name ends in `.keras`."""
        fit_data.check_file_name(filepath)
        super().save(filepath, *args, **kwargs)

    def export(
        self,
        filepath: str | Path,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        *,
        one_pass: bool = False,
        **kwargs: Any,
    ) -> None:
        """Writes a SavedModel that needs only TensorFlow, or an ONNX or LiteRT file.

        `serving_default` takes raw inputs and returns `mean` and the uncertainty outputs, from 50
        samples and seed 0. `sample` also takes `samples` (int32) and `seed` (int64). For a
        calibrated model, `at_level` takes those and `level` (float32). `one_pass` samples nothing.
        An ONNX or LiteRT file answers as `serving_default` does.

        Args:
            filepath: A new file, a new or empty folder, or an earlier export.
            format: `"tf_saved_model"`, `"onnx"` or `"litert"`. The endings `.onnx` and `.tflite`
                choose theirs.
            verbose: Whether to say where the model went.
            input_signature: As in Keras: specs that name the inputs, or fix more of their shape.
            one_pass: Whether the default answer is that of one pass.

        Example:
            >>> model.export("saved_model")
            >>> saved = tf.saved_model.load("saved_model")
            >>> saved.serve(x)["mean"]
        """
        if kwargs:
            raise ValueError(f"`export` has no use for {', '.join(kwargs)}. Leave it out.")
        export_model(self, Path(filepath), format, input_signature, one_pass)
        if verbose:
            print(f"Saved the model in {filepath}.")

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "format_version": FORMAT_VERSION,
            "calibration": asdict(self.calibration),
            "metadata": json.dumps(self.metadata),  # as text, so that Keras builds nothing from it
            "novelty": self.novelty and self.novelty.to_text(),
            "background": None
            if self._plain.background is None
            else as_text(self._plain.background),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        if config.pop("format_version") > FORMAT_VERSION:
            raise ValueError("This model was saved by a newer keras-lbd. Upgrade to open it.")
        calibration = keras.saving.deserialize_keras_object(config.pop("calibration"))
        metadata = json.loads(config.pop("metadata"))
        novelty = config.pop("novelty", None)
        background = config.pop("background", None)
        model = cls(**config)
        model.novelty = Novelty.from_text(novelty) if novelty else None
        model._plain.background = from_text(background)["arr_0"] if background else None
        model.calibration = Calibration.from_json(calibration)
        model.metadata.update(metadata)
        return model

    def _input_specs(self) -> Any:
        """The `tf.TensorSpec` of each raw input."""
        raise NotImplementedError

    def _samplers(self, features: Any) -> list[Sampler]:
        """Gives each member network, with everything before its first mask computed."""
        raise NotImplementedError

    def _one_pass_obstacle(self) -> str | None:
        """Names what keeps the model from predicting in one pass, if anything does."""
        raise NotImplementedError

    def _values_per_sample(self) -> int:
        """Counts the numbers that a summary holds for each row and sample."""
        raise NotImplementedError

    def _features(self, x: Any) -> Any:
        return self.encoder.encode(x) if self.encoder else x

    def _batch(self, x: Any) -> Batch:
        if not isinstance(self.encoder, TableEncoder):
            features = self._features(x)
            return Batch(features, self._samplers(features))
        table = TableBatch(self.encoder, x, self.encoder.read(x))
        features = self.encoder.features(table.values)
        return Batch(features, self._samplers(features), table)

    def _other_endpoints(self) -> Endpoints:
        return self.encoder.endpoints() if self.encoder else {}

    def _manifest(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "likelihood": self.likelihood.kind,
            "level": self.calibration.level,
            **self.likelihood.described(),
            **(self.novelty.thresholds if self.novelty else {}),
            **self.metadata,
        }

    def _summary(self, batch: Batch, samples: Tensor, seed: Tensor, scales: Tensor) -> Tensors:
        return self.likelihood.summarise(batch.samplers, scales, samples, seed)

    def _answer(self, x: Any, samples: Tensor, seed: Tensor, scales: Tensor) -> Tensors:
        batch = self._batch(x)
        return self._judged(batch, self._summary(batch, samples, seed, scales), scales)

    def _answer_in_one_pass(self, x: Any, samples: Tensor, seed: Tensor, scales: Tensor) -> Tensors:
        batch = self._batch(x)
        summary = self._summary(self._in_one_pass(batch, scales), ONE_PASS_DRAWS, seed, scales)
        return self._judged(batch, summary, scales)

    def _in_one_pass(self, batch: Batch, scales: Any) -> Batch:
        self._check_one_pass()
        widenings = [each.widening for each in self.likelihood.split(scales)]
        samplers = [x.in_one_pass(member, widenings) for member, x in enumerate(batch.samplers)]
        return replace(batch, samplers=samplers)

    def _check_one_pass(self) -> None:
        if obstacle := self._one_pass_obstacle():
            raise ValueError(
                f"One pass cannot carry a variance through {obstacle}. Behind a mask it takes "
                "dense, convolutional, normalisation, pooling and ReLU layers. Sample this model."
            )

    def _judged(self, batch: Batch, summary: Tensors, scales: Tensor) -> Tensors:
        """Adds each row's novelty to its summary, and makes unfamiliar rows' answers humbler."""
        if self.novelty is None:
            return summary
        signs = self._signs(batch, summary)[0]
        distance, verdict = judge(self.novelty, signs, batch.table, self._misfits(batch))
        if not self._SCORES_ANOMALIES:  # a score of how unusual a row is needs no humbling
            summary = self.likelihood.humbled(summary, ops.relu(distance - 1), scales)
        return summary | verdict

    def _signs(self, batch: Batch, summary: Tensors) -> tuple[OodFeatures, Tensor]:
        """Gives the first network's signs, and the gist of its answer, which drift watches."""
        first = batch.samplers[0]
        if self.novelty and self.novelty.counted.size:
            first = self._samplers(batch.features * self.novelty.counted)[0]
        outputs, hidden = first.unmasked()
        contrast = contrast_of(tree.flatten(batch.features)[0])
        if self._SCORES_ANOMALIES:
            anomaly = summary["anomaly_score"][:, None]
            return OodFeatures(hidden, contrast, anomaly), anomaly
        each = zip(first.likelihood.parts(), tree.flatten(outputs), strict=True)
        means = [part.mean(own) for part, own in each]
        gists = [pooled(mean) if mean.ndim > 2 else mean for mean in means]
        return OodFeatures(hidden, contrast, hidden[0][:, :0]), ops.concatenate(gists, axis=1)

    def _misfits(self, batch: Batch) -> Tensor | None:
        """Says how badly each feature is rebuilt, for a model that rebuilds them."""
        return None

    def _result(self, summary: dict[str, Any], calibration: Calibration) -> Predictions:
        return self.likelihood.result(summary, calibration)

    def _served(self, batch: Batch, summary: Tensors, scales: Any) -> Tensors:
        """Gives what an export computes before it knows the level."""
        return self._judged(batch, summary, scales)

    def _most_batch_rows(self) -> int | None:
        """A network for images of any size may enlarge them, so small ones are no small work."""
        specs = tree.flatten(self._input_specs()) if self.built else []
        takes_any_size = any(len(x.shape) == 4 and x.shape[1] is None for x in specs)
        return _ROWS_OF_ANY_SIZE if takes_any_size else None

    def _over_batches(
        self,
        method: Callable[..., Any],
        x: Any,
        samples: int,
        seed: int,
        batch_size: int | None,
        calibration: Calibration | None = None,
    ) -> Any:
        if not isinstance(samples, Integral) or not 1 <= samples <= _MAX_SAMPLES:
            raise ValueError(f"`samples` must be from 1 to {_MAX_SAMPLES:,}. Received: {samples!r}")
        if not isinstance(seed, Integral):
            raise ValueError(f"`seed` must be a whole number. Received: {seed!r}")
        parts, scales = [], self.likelihood.scales(calibration or self.calibration)
        for batch in batches(x, batch_size, self._most_batch_rows()):
            if not self.built:
                self.build(fit_data.input_shape(batch))
            specs = self._input_specs()
            if method.__name__ not in self._plain.traced:
                self._plain.traced[method.__name__] = trace_once(method, specs, scales)
            traced = self._plain.traced[method.__name__]
            outputs = traced(conform(batch, specs), samples, seed, scales)
            parts.append(tree.map_structure(to_array, outputs))
        if not parts:
            raise ValueError("`x` gave no batches to predict.")
        return tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)
