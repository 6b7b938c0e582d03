"""Writes a SavedModel whose sample count and seed are inputs."""

import errno
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_lbd.layers.graph import nested_layers
from keras_lbd.models.encoders import Endpoints
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.export.files import MANIFEST, atomic_export, signature_names

_MAX_VALUES = 2**20  # of rows times samples
_MIN_ROWS = 32  # with fewer, drawing the masks would take most of the time

Outputs = dict[str, tf.Tensor]


@dataclass(frozen=True)
class Serving:
    """The functions and settings that a model provides to an export.

    Attributes:
        summarise: Returns the summary for `(x, samples, seed, one_pass)`.
        summarise_default: Returns the default summary for `(x, one_pass)`, with constant masks.
        to_outputs: Returns the export's outputs for `(summary, level, one_pass)`.
        has_every_level: Whether the level may be an input.
        prefers_one_pass: Whether the default signature predicts in one pass.
        values_per_sample: The number of values that a summary holds for each row and sample.
        specs: The specs of the raw inputs.
        extra_endpoints: Further signatures, by name.
        background: Encoded background rows for explanations, if the model has any.
        constant_layers: Those whose weights are constants in these functions.
    """

    summarise: Callable[..., Any]
    summarise_default: Callable[..., Any]
    to_outputs: Callable[..., Any]
    level: float
    has_every_level: bool
    has_one_pass: bool
    prefers_one_pass: bool
    values_per_sample: int
    specs: Any
    extra_endpoints: Endpoints
    background: Any = None
    constant_layers: Sequence[keras.Layer] = ()

    def inputs(self, signature: Any) -> list[tf.TensorSpec]:
        """Returns an export's own inputs, flat and named, or as a user's `input_signature` asks."""
        each = zip(tree.flatten(self.specs), input_names(self.specs).values(), strict=True)
        inputs = [tf.TensorSpec(spec.shape, spec.dtype, name) for spec, name in each]
        return inputs if signature is None else _apply_signature(inputs, signature)

    def pack_inputs(self, tensors: Sequence[tf.Tensor]) -> Any:
        """Returns the flat inputs in the structure and dtypes that the model takes."""
        each = zip(tensors, tree.flatten(self.specs), strict=True)
        return tree.pack_sequence_as(self.specs, [tf.cast(x, spec.dtype) for x, spec in each])

    def manifest_entries(self, inputs: Sequence[tf.TensorSpec]) -> dict[str, Any]:
        """Returns the manifest's entry that maps each column to its input."""
        if not isinstance(self.specs, dict):
            return {}
        names = tree.pack_sequence_as(self.specs, [spec.name for spec in inputs])
        return {"inputs": {column: names[column] for column in self.specs}}


def write_saved_model(
    model: keras.Model,
    serving: Serving,
    input_signature: Any,
    manifest: dict[str, Any],
    folder: Path,
) -> None:
    """Exports to a new or empty folder, or over an earlier export."""
    inputs = serving.inputs(input_signature)
    manifest = manifest | serving.manifest_entries(inputs)
    sampling = [tf.TensorSpec((), "int32", "samples"), tf.TensorSpec((), "int64", "seed")]
    any_rows = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in inputs]

    def summary(x: list[tf.Tensor], samples: tf.Tensor, *options: tf.Tensor) -> Any:
        tf.debugging.assert_positive(samples, "`samples` must be at least 1")
        return serving.summarise(serving.pack_inputs(x), samples, *options)

    # As a concrete function it is traced once, and not again while the archive is written.
    summarise = tf.function(summary, autograph=False).get_concrete_function(
        any_rows, *sampling, tf.TensorSpec((), "bool")
    )

    def sampled(x: list[tf.Tensor], samples: tf.Tensor, seed: tf.Tensor, level: Any) -> Any:
        def predict_chunk(rows: list[tf.Tensor]) -> Any:
            return serving.to_outputs(
                summarise(rows, samples, seed, tf.constant(False)), level, False
            )

        if not serving.values_per_sample:
            return predict_chunk(x)
        return in_chunks(
            predict_chunk, x, rows_at_once(tf.cast(samples, "int64") * serving.values_per_sample)
        )

    @tf.function(input_signature=inputs + sampling, autograph=False)
    def sample(*tensors: tf.Tensor) -> Any:
        *x, samples, seed = tensors
        return sampled(x, samples, seed, serving.level)

    def serve(*x: tf.Tensor) -> Any:
        if serving.prefers_one_pass:
            return one_pass(*x)
        return sample(*x, tf.constant(DEFAULT_SAMPLES), tf.constant(0, "int64"))

    def at_level(*tensors: tf.Tensor) -> Any:
        *x, samples, seed, level = tensors
        tf.debugging.Assert((level > 0) & (level < 0.9991), ["`level` must be from 0 to 0.999"])
        return sampled(x, samples, seed, level)

    def one_pass(*x: tf.Tensor) -> Any:
        unused = tf.constant(1), tf.constant(0, "int64")
        return serving.to_outputs(
            summarise(list(x), *unused, tf.constant(True)), serving.level, True
        )

    def encode(*x: tf.Tensor) -> Any:
        read = summarise(list(x), tf.constant(1), tf.constant(0, "int64"), tf.constant(False))
        background = tf.constant(serving.background)
        return {"features": read["_features"], "values": read["_values"], "background": background}

    with atomic_export(folder) as draft:
        archive = keras.export.ExportArchive()
        for layer in nested_layers(model):
            # A model would be traced again.
            if layer.built and not (
                isinstance(layer, keras.Model) or layer in serving.constant_layers
            ):
                archive.track(layer)
        archive.add_endpoint("serve", serve, inputs)  # the first one is also `serving_default`
        archive.add_endpoint("sample", sample)
        if serving.has_one_pass:
            archive.add_endpoint("one_pass", one_pass, inputs)
        if serving.has_every_level:
            is_taken = any(spec.name == "level" for spec in inputs)  # by a column
            name = "interval_level" if is_taken else "level"
            level, manifest = tf.TensorSpec((), "float32", name), manifest | {"level_input": name}
            archive.add_endpoint("at_level", at_level, [*inputs, *sampling, level])
        if serving.background is not None:
            archive.add_endpoint("encode", encode, inputs)
        for name, (function, spec) in serving.extra_endpoints.items():
            archive.add_endpoint(name, function, [spec])
        try:
            archive.write_out(str(draft), verbose=False)
        except tf.errors.OpError as error:
            raise _as_os_error(error) from error
        returned = sample.get_concrete_function().structured_outputs.items()
        manifest = manifest | {"returns": {k: [x.dtype.name, list(x.shape)] for k, x in returned}}
        (draft / MANIFEST).parent.mkdir()
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")


def rows_at_once(values_per_row: Any) -> tf.Tensor:
    """Returns how many rows to summarise together, if each needs that many values."""
    return tf.cast(tf.maximum(_MAX_VALUES // tf.maximum(values_per_row, 1), _MIN_ROWS), "int32")


def in_chunks(
    function: Callable[[list[tf.Tensor]], Outputs], inputs: list[tf.Tensor], size: tf.Tensor
) -> Outputs:
    """Calls the function on `size` rows at a time, inside a graph, and joins its outputs."""
    any_rows = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in inputs]
    traced = tf.function(function, autograph=False).get_concrete_function(any_rows)
    count = tf.maximum(-(-tf.shape(inputs[0])[0] // size), 1)
    shapes = {name: (None, *x.shape[1:]) for name, x in traced.structured_outputs.items()}
    parts = {
        name: tf.TensorArray(x.dtype, count, infer_shape=False, element_shape=shapes[name])
        for name, x in traced.structured_outputs.items()
    }

    def add(index: tf.Tensor, parts: dict[str, tf.TensorArray]) -> Any:
        outputs = traced([x[index * size : (index + 1) * size] for x in inputs])
        return index + 1, {name: parts[name].write(index, x) for name, x in outputs.items()}

    _, parts = tf.while_loop(lambda index, _: index < count, add, (0, parts), parallel_iterations=1)
    return {name: tf.ensure_shape(each.concat(), shapes[name]) for name, each in parts.items()}


def input_names(specs: Any) -> dict[str, str]:
    """Returns the signature's name for each of the model's inputs, in their flat order."""
    if isinstance(specs, dict):
        names = signature_names(specs)
        return {column: names[column] for (column, *_), _ in tree.flatten_with_path(specs)}
    flat = tree.flatten(specs)
    return signature_names(spec.name for spec in flat) if len(flat) > 1 else {"inputs": "inputs"}


def _apply_signature(inputs: list[tf.TensorSpec], signature: Any) -> list[tf.TensorSpec]:
    """Takes the names, shapes and types of a user's `input_signature`, if the model can."""
    asked = tree.flatten(signature)
    if len(asked) != len(inputs) or not all(
        spec.shape.is_compatible_with(wanted.shape)
        for spec, wanted in zip(inputs, asked, strict=True)
    ):
        raise ValueError(f"`input_signature` must fit the inputs, {inputs}. Received: {signature}")
    return [
        tf.TensorSpec(
            spec.shape.merge_with(wanted.shape),
            wanted.dtype or spec.dtype,
            wanted.name or spec.name,
        )
        for spec, wanted in zip(inputs, asked, strict=True)
    ]


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the description of the model that is stored in an export."""
    return json.loads((folder / MANIFEST).read_bytes())


def _as_os_error(error: tf.errors.OpError) -> Exception:
    """Returns the OSError behind a failed write, which TensorFlow reports only as text."""
    causes = (code for code in errno.errorcode if f"; {os.strerror(code)}" in error.message)
    return OSError(code, os.strerror(code)) if (code := next(causes, None)) else error
