"""Writes a SavedModel whose sample count and seed are inputs."""

import errno
import json
import keyword
import os
import re
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_lbd.layers.graph import nested_layers

DEFAULT_SAMPLES = 50
_MANIFEST = Path("assets.extra/keras_lbd.json")

_KERAS_FILE = _MANIFEST.with_name("model.keras")
_GRAPH = Path("saved_model.pb")
_SCRATCH = ".export-"
_OTHER_FORMATS = (".tflite", ".litert", ".onnx", ".xml", ".keras", ".h5")

Endpoints = dict[str, tuple[Callable[..., Any], tf.TensorSpec]]  # functions of one input, by name


@dataclass(frozen=True)
class Serving:
    """What a model offers to an export.

    Attributes:
        answer: From raw inputs, a sample count and a seed, gives a summary.
        finish: From that and a level, gives the outputs.
        has_every_level: Whether the level may be an input.
        specs: Of the raw inputs.
    """

    answer: Callable[..., Any]
    finish: Callable[..., Any]
    level: float
    has_every_level: bool
    specs: Any
    others: Endpoints


def check_export(path: Path, format: str, options: dict[str, Any]) -> None:
    """Refuses what would otherwise be accepted and then ignored."""
    if format != "tf_saved_model" or path.suffix.lower() in _OTHER_FORMATS:
        asked = format if format != "tf_saved_model" else path.name
        raise ValueError(
            "`export` writes a SavedModel folder, since only that keeps the masks random and "
            f"seeded. Name a folder, with format='tf_saved_model'. Received: {asked!r}"
        )
    if options:
        raise ValueError(f"`export` has no use for {', '.join(options)}. Leave it out.")


def write_saved_model(
    model: keras.Model,
    serving: Serving,
    input_signature: Any,
    manifest: dict[str, Any],
    folder: Path,
) -> None:
    """Exports to a new or empty folder, or over an earlier export."""
    specs, flat = serving.specs, tree.flatten(serving.specs)
    arguments = list(input_names(specs).values())
    inputs = [
        tf.TensorSpec(s.shape, s.dtype, name) for s, name in zip(flat, arguments, strict=True)
    ]
    inputs = inputs if input_signature is None else _as_asked(inputs, input_signature)
    if isinstance(specs, dict):
        names = tree.pack_sequence_as(specs, [spec.name for spec in inputs])
        manifest = manifest | {"inputs": {column: names[column] for column in specs}}
    sampling = [tf.TensorSpec((), "int32", "samples"), tf.TensorSpec((), "int64", "seed")]

    @tf.function(input_signature=inputs + sampling, autograph=False)
    def answer(*tensors: tf.Tensor) -> Any:
        *x, samples, seed = tensors
        tf.debugging.assert_positive(samples, "`samples` must be at least 1")
        x = [tf.cast(each, spec.dtype) for each, spec in zip(x, flat, strict=True)]
        return serving.answer(tree.pack_sequence_as(specs, x), samples, seed)

    @tf.function(input_signature=inputs + sampling, autograph=False)
    def sample(*tensors: tf.Tensor) -> Any:
        return serving.finish(answer(*tensors), serving.level)

    def serve(*x: tf.Tensor) -> Any:
        return sample(*x, tf.constant(DEFAULT_SAMPLES), tf.constant(0, "int64"))

    def at_level(*tensors: tf.Tensor) -> Any:
        *others, level = tensors
        tf.debugging.Assert((level > 0) & (level < 0.9991), ["`level` must be from 0 to 0.999"])
        return serving.finish(answer(*others), level)

    with drafted(folder) as draft:
        archive = keras.export.ExportArchive()
        for layer in nested_layers(model):
            if layer.built and not isinstance(layer, keras.Model):  # a model would be traced again
                archive.track(layer)
        archive.add_endpoint("serve", serve, inputs)  # the first one is also `serving_default`
        archive.add_endpoint("sample", sample)
        if serving.has_every_level:
            name = "interval_level" if "level" in arguments else "level"  # a column may have it
            level, manifest = tf.TensorSpec((), "float32", name), manifest | {"level_input": name}
            archive.add_endpoint("at_level", at_level, [*inputs, *sampling, level])
        for name, (function, spec) in serving.others.items():
            archive.add_endpoint(name, function, [spec])
        try:
            archive.write_out(str(draft), verbose=False)
        except tf.errors.OpError as error:
            raise _as_os_error(error) from error
        returned = sample.get_concrete_function().structured_outputs.items()
        manifest = manifest | {"returns": {k: [x.dtype.name, list(x.shape)] for k, x in returned}}
        (draft / _MANIFEST).parent.mkdir()
        (draft / _MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")


def input_names(specs: Any) -> dict[str, str]:
    """Gives the signature's name for each of the model's inputs, in their flat order."""
    if isinstance(specs, dict):
        names = signature_names(specs)
        return {column: names[column] for (column, *_), _ in tree.flatten_with_path(specs)}
    flat = tree.flatten(specs)
    return signature_names(spec.name for spec in flat) if flat[1:] else {"inputs": "inputs"}


def _as_asked(inputs: list[tf.TensorSpec], signature: Any) -> list[tf.TensorSpec]:
    """Takes the names, shapes and types of a user's `input_signature`, if the model can."""
    asked = tree.flatten(signature)
    if len(asked) != len(inputs) or not all(
        ours.shape.is_compatible_with(theirs.shape)
        for ours, theirs in zip(inputs, asked, strict=True)
    ):
        raise ValueError(f"`input_signature` must fit the inputs, {inputs}. Received: {signature}")
    return [
        tf.TensorSpec(
            ours.shape.merge_with(theirs.shape),
            theirs.dtype or ours.dtype,
            theirs.name or ours.name,
        )
        for ours, theirs in zip(inputs, asked, strict=True)
    ]


def read_manifest(folder: Path) -> dict[str, Any]:
    """Reads what an export says of itself."""
    return json.loads((folder / _MANIFEST).read_bytes())


@contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """Where to write an export that goes to `folder` only once it is complete."""
    is_free = folder.is_dir() and all(x.name.startswith(_SCRATCH) for x in folder.iterdir())
    if folder.exists() and not is_free and not (folder / _MANIFEST).exists():
        raise FileExistsError(f"{folder} already holds something else. Export to a new folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    nearest = folder if folder.exists() else folder.parent  # on the same disk, even as a mount
    with tempfile.TemporaryDirectory(dir=nearest, prefix=_SCRATCH) as scratch:
        draft = Path(scratch, "new")
        yield draft
        if folder.exists():
            _move_in(draft, folder, Path(scratch))
        else:
            draft.rename(folder)


def _move_in(draft: Path, folder: Path, discarded: Path) -> None:
    """By renames alone, and leaving whatever the user has put beside an earlier export.

    What a loader looks for first leaves first and arrives last, so a mixture never loads.
    """
    for old in (_GRAPH, _KERAS_FILE):
        if (folder / old).exists():
            (folder / old).rename(discarded / old.name)
    paths = [path.relative_to(draft) for path in draft.rglob("*")]
    for path in sorted(paths, key=lambda path: (path == _GRAPH, path != _MANIFEST)):
        if (draft / path).is_file():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).replace(folder / path)


def _as_os_error(error: tf.errors.OpError) -> Exception:
    """TensorFlow gives a failed write's cause only as text."""
    causes = (code for code in errno.errorcode if f"; {os.strerror(code)}" in error.message)
    return OSError(code, os.strerror(code)) if (code := next(causes, None)) else error


def signature_names(columns: Iterable[str]) -> dict[str, str]:
    """A unique name for each column that is valid in a signature: `C6H6(GT)` gives `c6h6_gt`."""
    names: dict[str, str] = {}
    taken = {"samples", "seed", "self"}
    for column in columns:
        plain = unicodedata.normalize("NFKD", column).encode("ascii", "ignore").decode()
        stem = re.sub(r"[^a-z0-9]+", "_", plain.lower()).strip("_")
        if not stem[:1].isalpha() or keyword.iskeyword(stem):
            stem = f"column_{stem}".rstrip("_")
        name, number = stem, 1
        while name in taken:
            number += 1
            name = f"{stem}_{number}"
        taken.add(name)
        names[column] = name
    return names
