"""Finds a tensorflow-datasets builder, and prepares its files."""

import hashlib
import re
import sys
import threading
from contextlib import redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import requests
import tensorflow as tf
import tensorflow_datasets as tfds

from keras_lbd.training.errors import UserError, suggest

Keys = tuple[Any, str | None]  # the input's feature, or a dict of them, and the target's

_PROBE_SECONDS = 8


def find_builder(name: str) -> Any:
    """The builder of a data set that comes with TFDS."""
    known = tfds.list_builders(with_community_datasets=False)
    if (base := re.split("[/:]", name)[0]) not in known:
        raise UserError(f"tensorflow-datasets has no {base!r}. {suggest(base, known)}")
    try:
        return tfds.builder(name)
    except (ValueError, AssertionError) as error:
        raise UserError(f"Cannot open tfds:{name}: {error}") from error


def find_keys(builder: Any, needs_target: bool) -> Keys:
    """The names of an input and a target that the zoo can learn from."""
    keys, features = builder.info.supervised_keys, builder.info.features
    is_pair = keys and isinstance(keys[0], str | dict) and isinstance(keys[1], str)
    if not needs_target and not (is_pair and features[keys[1]].shape in ((), (1,))):
        for name, feature in features.items():
            if isinstance(feature, tfds.features.Image):
                return name, None
    if not is_pair:
        raise UserError(f"tfds:{builder.name} names no input and target. Choose a supervised set.")
    inputs, target = input_features(builder, keys), features[keys[1]]
    parts = inputs.values() if isinstance(inputs, tfds.features.FeaturesDict) else [inputs]
    is_fixed = all(isinstance(part.shape, tuple) and None not in part.shape for part in parts)
    is_tabular = isinstance(inputs, tfds.features.Tensor | tfds.features.FeaturesDict)
    readable = isinstance(inputs, tfds.features.Image) or (
        is_tabular and is_fixed and not isinstance(inputs, tfds.features.Text)
    )
    if not readable or target.shape not in ((), (1,)):
        raise UserError(
            f"The zoo predicts one class or value from images, arrays or columns, but "
            f"tfds:{builder.name} maps {inputs} to {target}. Wrap your own network in "
            "BayesianModel for it."
        )
    return keys[0], keys[1]


def input_features(builder: Any, keys: Keys) -> Any:
    """Describes the input, which for a table is a `FeaturesDict` of its columns."""
    chosen = tf.nest.map_structure(builder.info.features.__getitem__, keys[0])
    return tfds.features.FeaturesDict(chosen) if isinstance(chosen, dict) else chosen


def prepare(builder: Any, manual_dir: str | None) -> None:
    """Builds the data set from the files in `manual_dir`, or else downloads them."""
    folder = Path(manual_dir).expanduser() if manual_dir else None
    downloads = builder.url_infos or {}
    missing = {
        url: info.filename
        for url, info in downloads.items()
        if not (folder and info.filename and (folder / info.filename).exists())
    }
    # The list covers all of a data set's configurations, of which one's files are enough.
    has_its_part = builder.BUILDER_CONFIGS and len(missing) < len(downloads)
    if missing and not has_its_part and not _answers(next(iter(missing))):
        raise UserError(
            f"Cannot download tfds:{builder.name}: there is no network, or its host is down. "
            f"Pass a folder with these files as --manual-dir: {', '.join(list(missing)[:8])}"
        )
    for info in downloads.values():
        if folder and info.filename and (path := folder / info.filename).is_file():
            _check_is_original(path, info.checksum, builder.name)
    try:
        # TFDS caches what it unpacks by file name, which MNIST and Fashion-MNIST have in common.
        # It also prints its progress, and stdout is for results.
        Path(builder.data_dir_root).mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=builder.data_dir_root) as unpacked, redirect_stdout(sys.stderr):
            options = tfds.download.DownloadConfig(
                manual_dir=folder, extract_dir=unpacked, try_download_gcs=False
            )
            builder.download_and_prepare(download_config=options)
    except Exception as error:  # each data set's own code runs here, and fails in its own way
        raise UserError(f"Cannot prepare tfds:{builder.name}: {error}") from error


def _check_is_original(path: Path, checksum: str, name: str) -> None:
    """Another set's file of the same name would be prepared, and then cached, as this one."""
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != checksum:
            raise UserError(f"{path} is not the file of tfds:{name}. Check --manual-dir.")


def _answers(url: str) -> bool:
    """Asks once, where TFDS would retry for minutes. A thread bounds name look-ups too."""
    answered = threading.Event()

    def ask() -> None:
        with suppress(OSError), requests.get(url, stream=True, timeout=_PROBE_SECONDS) as response:
            response.raise_for_status()
            answered.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_PROBE_SECONDS)
    return answered.is_set()
