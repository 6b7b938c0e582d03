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

Endpoints = dict[str, tuple[Callable[..., Any], tf.TensorSpec]]  # functions of one input, by name


def write_saved_model(
    model: keras.Model,
    predict: Callable[..., Any],
    specs: Any,
    others: Endpoints,
    manifest: dict[str, Any],
    folder: Path,
) -> None:
    """Exports `predict(x, samples, seed)` to a new or empty folder, or over an earlier export."""
    flat = tree.flatten(specs)
    if isinstance(specs, dict):
        names = signature_names(specs)
        manifest = manifest | {"inputs": names}
        arguments = tree.flatten(names)
    else:
        arguments = list(signature_names(s.name for s in flat).values()) if flat[1:] else ["inputs"]
    inputs = [
        tf.TensorSpec(s.shape, s.dtype, name) for s, name in zip(flat, arguments, strict=True)
    ]
    sampling = [tf.TensorSpec((), "int32", "samples"), tf.TensorSpec((), "int64", "seed")]

    @tf.function(input_signature=inputs + sampling, autograph=False)
    def sample(*tensors: tf.Tensor) -> Any:
        *x, samples, seed = tensors
        tf.debugging.assert_positive(samples, "`samples` must be at least 1")
        return predict(tree.pack_sequence_as(specs, x), samples, seed)

    def serve(*x: tf.Tensor) -> Any:
        return sample(*x, tf.constant(DEFAULT_SAMPLES), tf.constant(0, "int64"))

    with drafted(folder) as draft:
        archive = keras.export.ExportArchive()
        for layer in nested_layers(model):
            if layer.built and not isinstance(layer, keras.Model):  # a model would be traced again
                archive.track(layer)
        archive.add_endpoint("serve", serve, inputs)  # the first one is also `serving_default`
        archive.add_endpoint("sample", sample)
        for name, (function, spec) in others.items():
            archive.add_endpoint(name, function, [spec])
        try:
            archive.write_out(str(draft), verbose=False)
        except tf.errors.OpError as error:
            raise _as_os_error(error) from error
        (draft / _MANIFEST).parent.mkdir()
        (draft / _MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")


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
