"""Computes a model's predictive distribution from sampled networks, a batch at a time.

`BayesianModel` and `Ensemble` each have a `Predictor`. Its methods that take `Batch` or tensors run
inside traced graphs and exports. Those that take the user's `x` run such a graph on every batch.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import chain, cycle, islice
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import keras
import numpy as np
from keras import ops, tree

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.backend import backend
from keras_lbd.models.encoders import Endpoints
from keras_lbd.models.engine import data
from keras_lbd.models.engine.groups import NEW_GROUP, GroupRouting, by_group, new_group_scales
from keras_lbd.models.engine.one_pass import ONE_PASS_DRAWS
from keras_lbd.models.engine.runner import pooled
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES, Samplers
from keras_lbd.models.likelihoods.base import BaseLikelihood, Tensors
from keras_lbd.models.likelihoods.categorical import ClassLikelihood
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.distance import Distance
from keras_lbd.models.posthoc.novelty import (
    NoveltyDetector,
    OodFeatures,
    as_text,
    contrast_of,
    from_text,
)
from keras_lbd.models.predictions import Familiarity, Predictions, as_fields

FORMAT_VERSION = 3
_MAX_SAMPLES = 100_000
_MAX_LIMITED_FEATURES = 5000
_MAX_VARIABLE_SIZE_IMAGES = 32  # in a batch of images that the network may enlarge

ClassNames = dict[str, list[str]]  # by output; a single output has an empty name
Restored = TypeVar("Restored")


class TableBatch(NamedTuple):
    """A batch of a table: its `encoder`, its raw `cells`, and their parsed `values`."""

    encoder: Any
    cells: Mapping[str, Any]
    values: Any


@dataclass(frozen=True)
class Batch:
    """A batch's encoded `features`, the networks' `samplers`, and its `table` if it is one.

    If the model has networks for new groups, `new_group_samplers` are theirs, and `is_new` says
    which rows they answer.
    """

    features: Any
    samplers: Samplers
    table: TableBatch | None = None
    is_new: Tensor | None = None
    new_group_samplers: Samplers | None = None

    def with_samplers(self, change: Callable[[Samplers], Samplers]) -> Self:
        """Returns the batch with a change made to the samplers of all its networks."""
        of_new = self.new_group_samplers and change(self.new_group_samplers)
        return replace(self, samplers=change(self.samplers), new_group_samplers=of_new)


class Stages(NamedTuple):
    """A prediction at three stages: final, before the distance variance, and uncalibrated."""

    final: Any
    calibrated: Any
    raw: Any


class NoveltyScores(NamedTuple):
    """The first network's novelty scores and predictions, from one pass without dropout.

    Attributes:
        points: Its class probabilities, predicted values or anomaly scores; `(rows, outputs)`.
        values: For a table, the parsed values of its cells.
    """

    familiarity: Familiarity
    points: np.ndarray
    values: Any


class Predictor:
    """Predicts with an equal mixture of a model's networks, under its calibration.

    It is not a Keras object, so that Keras neither tracks nor saves what it holds.

    Args:
        model: Holds the `likelihood`, `encoder`, `calibration`, `novelty` and `background`.
        members: The `BayesianModel` of each network.
        new_group_members: The networks for the rows that `routing` finds to be of new groups.
    """

    scores_anomalies = False  # whether its summary has an `anomaly_score`

    def __init__(
        self,
        model: Any,
        members: Sequence[Any],
        new_group_members: Sequence[Any] = (),
        routing: GroupRouting | None = None,
    ) -> None:
        self.model, self.members = model, list(members)
        self.new_group_members, self.routing = list(new_group_members), routing
        self.metadata: dict[str, Any] = {}
        self._traced: dict[str, Callable[..., Any]] = {}
        self._traced_with: tuple[Any, Any] = None, None
        self._skips_a_trace = False

    # Properties of the model.

    @property
    def likelihood(self) -> BaseLikelihood:
        """The model's likelihood."""
        return self.model.likelihood

    @property
    def input_specs(self) -> Any:
        """The shape, type and name of each raw input, for any number of rows."""
        if self.model.encoder:
            return self.model.encoder.specs
        return tree.map_structure(
            lambda x: backend.spec((None, *x.shape[1:]), x.dtype, x.name),
            self.members[0].runner.graph.inputs,
        )

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row, or `()` unless the model takes a single array."""
        if trained_on := self.metadata.get("image_shape"):  # by a model that takes any size
            return tuple(trained_on)
        specs = self.input_specs
        return () if tree.is_nested(specs) else tuple(specs.shape[1:])

    @property
    def takes_measurements(self) -> bool:
        """Whether the networks take one array of a fixed width, whose values are not ids."""
        runner = self.members[0].runner
        first, *others = tree.flatten(runner.graph.inputs)
        has_width = len(first.shape) > 1 and 0 < (first.shape[-1] or 0) <= _MAX_LIMITED_FEATURES
        return has_width and not (others or runner.embeds_inputs)

    @property
    def values_per_sample(self) -> int:
        """The number of values that a summary holds for each row and sample."""
        shapes = (head.output.shape[1:] for x in self.members for head in x.runner.heads)
        sizes = (math.prod(size or 1 for size in shape) for shape in shapes)
        return self.likelihood.keeps_samples * sum(sizes) * (2 if self.routing else 1)

    @property
    def class_names(self) -> ClassNames:
        """Each output's class names, or else their indices. A regression output has none."""
        parts = self.likelihood.parts()
        given = {"": self.metadata.get("class_names")}
        if len(parts) > 1:
            given = self.metadata.get("targets") or dict.fromkeys(self.model.likelihood.names)
        return {
            output: list(map(str, names or range(max(part.width, 2))))
            if isinstance(part, ClassLikelihood)
            else []
            for (output, names), part in zip(given.items(), parts, strict=True)
        }

    def one_pass_obstacle(self) -> str | None:
        """Returns the name of what prevents one-pass prediction, or None if nothing does."""
        return self.members[0].runner.one_pass_obstacle()

    def check_one_pass(self) -> None:
        """Raises a ValueError unless the model can predict in one pass."""
        if obstacle := self.one_pass_obstacle():
            raise ValueError(
                f"One pass cannot carry a variance through {obstacle}. Behind a mask it takes "
                "dense, convolutional, normalisation, pooling and ReLU layers. Sample this model."
            )

    # Predicting for a user's rows.

    def predict(
        self,
        x: Any,
        samples: int = DEFAULT_SAMPLES,
        seed: int = 0,
        batch_size: int | None = None,
        *,
        one_pass: bool = False,
    ) -> Predictions:
        """Implements `predict_distribution`."""

        def one_pass_step(x: Any, samples: Tensor, seed: Tensor, scales: Any) -> Tensors:
            batch = self.prepare(x)
            return self.with_novelty(batch, self.summarise_one_pass(batch, scales), scales)

        step = one_pass_step if one_pass else self.predict_step
        calibration = self.model.calibration.for_mode(one_pass)
        return self.result(self.run(step, x, samples, seed, batch_size, calibration), calibration)

    def predict_samples(self, x: Any, samples: int, seed: int, batch_size: int | None) -> Any:
        """Implements `predict_samples`."""

        def predictions_step(x: Any, samples: Tensor, seed: Tensor, scales: Any) -> Any:
            return self.sample_predictions(self.prepare(x), samples, seed, scales)

        by_row = tree.flatten(self.run(predictions_step, x, samples, seed, batch_size))
        return self.likelihood.pack([each.swapaxes(0, 1) for each in by_row])

    def predict_in_stages(self, x: Any) -> Stages:
        """Returns the default prediction and its earlier stages, for the cost of one."""

        def stages_step(x: Any, samples: Tensor, seed: Tensor, scales: Any) -> Any:
            batch = self.prepare(x)
            cached = batch.with_samplers(lambda samplers: samplers.cached(samples, seed))
            calibrated, raw = (
                self.summarise(cached, samples, seed, each)
                for each in (scales, self.likelihood.scales(Calibration()))
            )
            return self.with_novelty(batch, calibrated, scales), calibrated, raw

        fitted = self.model.calibration
        summaries = self.run(stages_step, x)
        return Stages(*map(self.result, summaries, (fitted, fitted, fitted.unscaled())))

    def predict_with_features(self, x: Any) -> tuple[Any, np.ndarray]:
        """Returns a quick prediction with no distance variance, and the last hidden features."""

        def features_step(x: Any, samples: Tensor, seed: Tensor, scales: Any) -> Any:
            batch, detector = self.prepare(x), self.model.novelty
            if self.one_pass_obstacle():
                summary = self.summarise(batch, samples, seed, scales)
            else:
                summary = self.summarise_one_pass(batch, scales)
            features, _ = self._ood_features(batch, summary)
            novelty = detector.apply(features, batch.features, batch.table)[1] if detector else {}
            return summary | novelty, features.hidden[-1]

        calibration = self.model.calibration.for_mode(one_pass=True)
        summary, hidden = self.run(features_step, x, calibration=calibration)
        return self.result(summary, calibration), hidden

    def sample_outputs(
        self,
        x: Any,
        samples: int = DEFAULT_SAMPLES,
        seed: int = 0,
        one_pass: bool = False,
        as_member: int = 0,
    ) -> list[np.ndarray]:
        """Returns the first network's uncalibrated raw outputs, each as `(rows, samples, ...)`.

        Its samples have the masks that they would have in the place `as_member` of an ensemble.
        """

        def by_row(drawn: Any) -> list[Tensor]:
            return [ops.moveaxis(outputs, 0, 1) for outputs in tree.flatten(drawn)]

        def samples_step(x: Any, samples: Tensor, seed: Tensor, scales: Any, member: Tensor) -> Any:
            sampler = replace(self.prepare(x).samplers.first, member=member)
            return by_row(sampler.stack(samples, seed))

        def points_step(x: Any, samples: Tensor, seed: Tensor, scales: Any) -> Any:
            samplers = self._in_one_pass(self.prepare(x), scales).samplers
            return by_row(samplers.stacks(ONE_PASS_DRAWS, seed)[0])

        if one_pass:
            return self.run(points_step, x, samples, seed)
        return self.run(samples_step, x, samples, seed, more=[as_member])

    def ood_features(self, x: Any, samples: int = DEFAULT_SAMPLES) -> tuple[OodFeatures, Any]:
        """Returns the first network's out-of-distribution features and its point predictions."""

        def ood_step(x: Any, samples: Tensor, seed: Tensor, scales: Any) -> Any:
            batch = self.prepare(x)
            summary = self.summarise(batch, samples, seed, scales) if self.scores_anomalies else {}
            return self._ood_features(batch, summary)

        return self.run(ood_step, x, samples)

    def novelty_scores(self, x: Any) -> NoveltyScores:
        """Scores the rows' novelty without sampling. The model must have a detector."""

        def novelty_step(x: Any, samples: Tensor, seed: Tensor, scales: Any) -> Any:
            batch = self.prepare(x)
            summary = self.summarise(batch, samples, seed, scales) if self.scores_anomalies else {}
            features, points = self._ood_features(batch, summary)
            _, outputs = self._detect(batch, features)
            return outputs, points, batch.table.values if batch.table else ()

        outputs, points, values = self.run(novelty_step, x)
        return NoveltyScores(Familiarity(**as_fields(outputs)), points, values or None)

    def drift_outputs(self, points: np.ndarray, class_names: ClassNames) -> dict[str, np.ndarray]:
        """Returns the named columns that drift tests compare, from the point predictions."""
        outputs = {}
        for (output, names), part in zip(class_names.items(), self.likelihood.parts(), strict=True):
            part_points, points = np.split(points, [part.predicted_width()], axis=1)
            for name, values in part.drift_outputs(part_points, names).items():
                outputs[f"{name}_{output}" if output else name] = values
        return outputs

    def padding_masks(self, x: Any) -> list[np.ndarray | None]:
        """Returns each output's padding mask, which is true at real positions, or None."""

        def padding_step(x: Any, samples: Tensor, seed: Tensor, scales: Any) -> Tensors:
            return self._padding_masks(x)

        masks = self.run(padding_step, x)
        return [masks.get(str(index)) for index in range(len(self.likelihood.parts()))]

    def unpadded_rows(self, x: Any) -> np.ndarray:
        """Returns, for each row, whether any of its outputs has a position that is not padding."""

        def unpadded_step(x: Any, samples: Tensor, seed: Tensor, scales: Any) -> Tensor:
            masks, rows = self._padding_masks(x), ops.shape(tree.flatten(x)[0])[0]
            if len(masks) < len(self.likelihood.parts()):
                return ops.ones((rows,), "bool")
            flat = [ops.reshape(mask, (rows, -1)) for mask in masks.values()]
            return ops.any(ops.concatenate(flat, axis=1), axis=1)

        return self.run(unpadded_step, x)

    @contextmanager
    def without_novelty(self) -> Iterator[None]:
        """Makes the model predict without novelty and the distance variance, inside the block."""
        detector, self.model.novelty = self.model.novelty, None
        try:
            yield
        finally:
            self.model.novelty = detector

    @contextmanager
    def predicting_once(self) -> Iterator[None]:
        """Runs the block's first prediction without tracing it, if its rows make a single batch.

        That is several times faster than tracing, and may round the seventh digit differently.
        Networks of images or sequences are still traced, or all their activations would be kept.
        """
        steps = self.members[0].runner.graph.steps
        outputs = tree.flatten([step.outputs for step in steps])
        self._skips_a_trace = all(x is None or len(x.shape) <= 2 for x in outputs)
        try:
            yield
        finally:
            self._skips_a_trace = False

    def run(
        self,
        step: Callable[..., Any],
        x: Any,
        samples: int = DEFAULT_SAMPLES,
        seed: int = 0,
        batch_size: int | None = None,
        calibration: Calibration | None = None,
        more: Sequence[int] = (),
    ) -> Any:
        """Runs `step(x, samples, seed, scales, *more)` on every batch, and joins its outputs.

        The step is traced once and kept under its name, so it must depend on nothing else.
        """
        if not isinstance(samples, Integral) or not 1 <= samples <= _MAX_SAMPLES:
            raise ValueError(f"`samples` must be from 1 to {_MAX_SAMPLES:,}. Received: {samples!r}")
        if not isinstance(seed, Integral):
            raise ValueError(f"`seed` must be a whole number. Received: {seed!r}")
        parts, scales = [], self.likelihood.scales(calibration or self.model.calibration)
        scale_specs = tree.map_structure(lambda _: backend.spec((), "float32"), scales)
        count, seed_spec = backend.spec((), "int32"), backend.spec((), "int64")
        batches = data.batches(x, batch_size, self._max_batch_rows())
        first_two = list(islice(batches, 2 * self._skips_a_trace))
        is_untraced, self._skips_a_trace = len(first_two) == 1, False
        for batch in chain(first_two, batches):
            if not self.model.built:
                self.model.build(data.input_shape(batch))
            specs = [self.input_specs, count, seed_spec, scale_specs, *[count] * len(more)]
            if is_untraced:
                function = backend.untraced(step, specs, self.model)
            else:
                function = self.traced(step.__name__, step, specs)
            outputs = function(data.conform(batch, specs[0]), samples, seed, scales, *more)
            parts.append(tree.map_structure(data.to_array, outputs))
        if not parts:
            raise ValueError("`x` gave no batches to predict.")
        return tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)

    def traced(self, name: str, function: Callable[..., Any], specs: Sequence[Any]) -> Any:
        """Returns the function's graph, which is kept until the encoder or detector changes."""
        encoder, detector = self._traced_with
        if encoder is not self.model.encoder or detector is not self.model.novelty:
            self._traced, self._traced_with = {}, (self.model.encoder, self.model.novelty)
        if name not in self._traced:
            self._traced[name] = backend.trace(function, specs, self.model)
        return self._traced[name]

    def result(self, summary: dict[str, Any], calibration: Calibration) -> Predictions:
        """Turns the summary of all rows into what `predict_distribution` returns."""
        return self.likelihood.result(summary, calibration)

    # The steps of a prediction, on one batch of tensors.

    def predict_step(self, x: Any, samples: Tensor, seed: Tensor, scales: Any) -> Tensors:
        """Returns the summary of one batch under sampled networks."""
        batch = self.prepare(x)
        return self.with_novelty(batch, self.summarise(batch, samples, seed, scales), scales)

    def encode(self, x: Any) -> Any:
        """Returns the networks' input features for raw rows."""
        return self.model.encoder.encode(x) if self.model.encoder else x

    def prepare(self, x: Any) -> Batch:
        """Encodes the rows, and runs each network up to its first mask."""
        encoder = self.model.encoder
        if not (encoder and isinstance(encoder.specs, dict)):
            features = self.encode(x)
            return Batch(features, self.samplers(features))
        table = TableBatch(encoder, x, encoder.read(x))
        features = ops.convert_to_tensor(encoder.features(table.values))  # they are TensorFlow's
        is_new = self.routing and self.routing.is_new(features)
        of_new = self.new_group_samplers(features)
        return Batch(features, self.samplers(features), table, is_new, of_new)

    def new_group_samplers(self, features: Any) -> Samplers | None:
        """Returns as many samplers for new groups as there are members, if it has such networks."""
        if not self.routing:
            return None
        members = list(islice(cycle(self.new_group_members), len(self.members)))
        return Samplers.of(members, features * self.routing.visible)

    def samplers(self, features: Any) -> Samplers:
        """Returns the networks' samplers, with the layers before the first mask already run."""
        return Samplers.of(self.members, features)

    def summarise(self, batch: Batch, samples: Tensor, seed: Tensor, scales: Any) -> Tensors:
        """Reduces the sampled networks to tensors with one entry for each row."""
        summarise = self.likelihood.summarise
        summary = summarise(batch.samplers, scales, samples, seed)
        if batch.new_group_samplers is None:
            return summary
        other = summarise(batch.new_group_samplers, new_group_scales(scales), samples, seed)
        return by_group(batch.is_new, other, summary) | {NEW_GROUP: batch.is_new}

    def sample_predictions(self, batch: Batch, samples: Tensor, seed: Tensor, scales: Any) -> Any:
        """Returns each sampled network's prediction, as `(rows, networks, ...)` for each output."""
        sample = self.likelihood.sample_predictions
        predictions = sample(batch.samplers, scales, samples, seed)
        if batch.new_group_samplers is None:
            return predictions
        other = sample(batch.new_group_samplers, new_group_scales(scales), samples, seed)
        return by_group(batch.is_new, other, predictions)

    def summarise_one_pass(self, batch: Batch, scales: Any) -> Tensors:
        """Returns the same summary from means and variances, without sampling."""
        return self.summarise(self._in_one_pass(batch, scales), ONE_PASS_DRAWS, 0, scales)

    def with_novelty(self, batch: Batch, summary: Tensors, scales: Any) -> Tensors:
        """Adds each row's novelty and distance variance to its summary."""
        if self.model.novelty is None:
            return summary
        distance, outputs = self._detect(batch, self._ood_features(batch, summary)[0])
        if not self.scores_anomalies:  # an anomaly score already says how unusual the row is
            summary = self.likelihood.add_distance_variance(summary, distance, scales)
        return summary | outputs | ({} if batch.is_new is None else {NEW_GROUP: batch.is_new})

    def feature_errors(self, batch: Batch) -> Tensor | None:
        """Returns each feature's reconstruction error, for a model that reconstructs them."""
        return None

    # Exports and files.

    def export(
        self,
        filepath: str | Path,
        format: str,
        verbose: bool | None,
        input_signature: Any,
        one_pass: bool,
        unknown: Mapping[str, Any],
    ) -> None:
        """Implements the model's `export`. `unknown` holds extra keywords, which it refuses."""
        if unknown:
            raise ValueError(f"`export` has no use for {', '.join(unknown)}. Leave it out.")
        if keras.backend.backend() != "tensorflow":
            raise ValueError(
                "Exporting needs the TensorFlow backend. Call `model.save('model.keras')`, then "
                "load that file with KERAS_BACKEND=tensorflow and export it there."
            )
        from keras_lbd.models.export.exporter import export_model

        export_model(self, Path(filepath), format, input_signature, one_pass)
        if verbose:
            print(f"Saved the model in {filepath}.")

    def export_summary(self, batch: Batch, summary: Tensors, scales: Any) -> Tensors:
        """Returns the part of an export's outputs that does not depend on the level."""
        return self.with_novelty(batch, summary, scales)

    def endpoints(self) -> Endpoints:
        """Returns the signatures that a SavedModel has beside those that predict."""
        return self.model.encoder.endpoints() if self.model.encoder else {}

    def manifest(self) -> dict[str, Any]:
        """Returns the description of the model that is stored in an export."""
        return {
            "format_version": FORMAT_VERSION,
            "likelihood": self.likelihood.kind,
            "level": self.model.calibration.level,
            **self.likelihood.manifest_entries(),
            **(self.model.novelty.thresholds if self.model.novelty else {}),
            **self.metadata,
        }

    def get_config(self) -> dict[str, Any]:
        """Returns the part of a model's config that `restore` reads."""
        model = self.model
        return {
            "name": model.name,
            "dtype": keras.dtype_policies.serialize(model.dtype_policy),
            "format_version": FORMAT_VERSION,
            "calibration": asdict(model.calibration),
            "metadata": json.dumps(self.metadata),  # as text, so that Keras builds nothing from it
            "novelty": model.novelty and model.novelty.to_text(),
            "background": None if model.background is None else as_text(model.background),
        }

    def _in_one_pass(self, batch: Batch, scales: Any) -> Batch:
        self.check_one_pass()

        def in_one_pass(samplers: Samplers, own: Any) -> Samplers:
            return samplers.in_one_pass([each.widening for each in self.likelihood.split(own)])

        of_new = batch.new_group_samplers
        of_new = of_new and in_one_pass(of_new, new_group_scales(scales))
        samplers = in_one_pass(batch.samplers, scales)
        return replace(batch, samplers=samplers, new_group_samplers=of_new)

    def _ood_features(self, batch: Batch, summary: Tensors) -> tuple[OodFeatures, Tensor]:
        """Returns the first member's hidden features, and its prediction without dropout."""
        first, detector = batch.samplers.first, self.model.novelty
        if detector and detector.counted.size:
            first = self.samplers(ops.multiply(batch.features, detector.counted)).first
        outputs, hidden = first.prefix.unmasked()
        contrast = contrast_of(tree.flatten(batch.features)[0])
        if self.scores_anomalies:
            anomaly = summary["anomaly_score"][:, None]
            return OodFeatures(hidden, contrast, anomaly), anomaly
        each = zip(first.likelihood.parts(), tree.flatten(outputs), strict=True)
        means = [part.mean(raw) for part, raw in each]
        points = [pooled(mean) if mean.ndim > 2 else mean for mean in means]
        return OodFeatures(hidden, contrast, hidden[0][:, :0]), ops.concatenate(points, axis=1)

    def _detect(self, batch: Batch, features: OodFeatures) -> tuple[Distance, Tensors]:
        errors = self.feature_errors(batch)
        return self.model.novelty.apply(features, batch.features, batch.table, errors)

    def _padding_masks(self, x: Any) -> Tensors:
        masks = enumerate(self.prepare(x).samplers.first.prefix.padding_masks())
        return {str(index): ops.cast(mask, "bool") for index, mask in masks if mask is not None}

    def _max_batch_rows(self) -> int | None:
        specs = tree.flatten(self.input_specs) if self.model.built else []
        takes_any_size = any(len(x.shape) == 4 and x.shape[1] is None for x in specs)
        return _MAX_VARIABLE_SIZE_IMAGES if takes_any_size else None


def restore(make: Callable[..., Restored], config: dict[str, Any]) -> Restored:
    """Makes a model from its config, with all that `Predictor.get_config` put there."""
    config = dict(config)
    if config.pop("format_version") > FORMAT_VERSION:
        raise ValueError("This model was saved by a newer keras-lbd. Upgrade to open it.")
    calibration = keras.saving.deserialize_keras_object(config.pop("calibration"))
    metadata = json.loads(config.pop("metadata"))
    novelty, background = config.pop("novelty", None), config.pop("background", None)
    model: Any = make(**config)
    model.calibration = Calibration.from_json(calibration)
    model.novelty = NoveltyDetector.from_text(novelty) if novelty else None
    model.background = from_text(background)["arr_0"] if background else None
    model.metadata.update(metadata)
    return model
