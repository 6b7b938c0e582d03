"""Writes a SavedModel whose sample count and seed are inputs."""

import json
import keyword
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_lbd.layers.graph import nested_layers

DEFAULT_SAMPLES = 50
MANIFEST = Path("assets.extra/keras_lbd.json")


def write_saved_model(
    model: keras.Model,
    predict: Callable[..., Any],
    specs: Any,
    manifest: dict[str, Any],
    folder: Path,
) -> None:
    """Exports `predict(x, samples, seed)` to a new or empty folder, or over an earlier export."""
    if folder.exists() and not (folder / MANIFEST).exists() and not is_empty_folder(folder):
        raise FileExistsError(f"{folder} already holds something else. Export to a new folder.")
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

    archive = keras.export.ExportArchive()
    for layer in nested_layers(model):
        if layer.built and not isinstance(layer, keras.Model):  # tracking a model traces it again
            archive.track(layer)
    archive.add_endpoint("serve", serve, inputs)  # the first one is also `serving_default`
    archive.add_endpoint("sample", sample)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".export-") as scratch:
        written = Path(scratch, "model")
        archive.write_out(str(written), verbose=False)
        (written / MANIFEST).parent.mkdir()
        (written / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
        if (folder / MANIFEST).exists():  # keep whatever the user has put beside it
            shutil.rmtree(folder / "variables", ignore_errors=True)
            (folder / MANIFEST).with_name("model.keras").unlink(missing_ok=True)
        if folder.exists():
            shutil.copytree(written, folder, dirs_exist_ok=True)
        else:
            written.rename(folder)


def is_empty_folder(path: Path) -> bool:
    """Whether `path` is a folder with nothing in it."""
    return path.is_dir() and not any(path.iterdir())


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
