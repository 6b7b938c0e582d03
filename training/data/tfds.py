"""Supervised data sets from tensorflow-datasets, read into memory."""

import hashlib
import re
import sys
import threading
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import requests
import tensorflow as tf
import tensorflow_datasets as tfds

from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.arrays import MAX_ARRAY_BYTES, Arrays
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.data.in_memory import to_dataset
from keras_lbd.training.data.npz import read_test
from keras_lbd.training.data.tables.limits import check_limit
from keras_lbd.training.data.tables.loading import load_table
from keras_lbd.training.errors import UserError, suggest

IMAGE_SIZE = (64, 64)  # for data sets whose images differ in size
_PROBE_SECONDS = 8


def load(config: RunConfig) -> Dataset:
    """The `train` split, with `test` or else `validation` as test rows if it has labels."""
    builder = _builder(config.data.partition(":")[2].strip())
    inputs, target = _supervised_features(builder)
    if not builder.is_prepared():
        _prepare(builder, config.manual_dir)
    splits = list(builder.info.splits)
    train = "train" if "train" in splits else splits[0]
    tests = [split for split in ("test", "validation") if split in splits and split != train]
    names = getattr(target, "names", None)
    if isinstance(inputs, tfds.features.FeaturesDict):
        frame, *others = (_frame(builder, split, names) for split in (train, *tests[:1]))
        task = config.task or ("classification" if names else None)
        options = replace(config, target=builder.info.supervised_keys[1], task=task).table_options()
        table = config.test or next(iter(others), None)
        return load_table(
            frame, table, options, config.split_seed, supervised=config.model != "vae"
        )

    def labelled(split: str) -> Arrays:
        x, y = _arrays(builder, split, inputs)
        return (x[y >= 0], y[y >= 0]) if names else (x, y)  # TFDS gives a withheld label as -1

    rows = labelled(train)
    test = read_test(config, rows, names)
    test = test or next((rows for rows in map(labelled, tests) if len(rows[0])), None)
    return to_dataset(rows, test, config, names)


def _builder(name: str) -> Any:
    known = tfds.list_builders(with_community_datasets=False)
    if (base := re.split("[/:]", name)[0]) not in known:
        raise UserError(f"tensorflow-datasets has no {base!r}. {suggest(base, known)}")
    try:
        return tfds.builder(name)
    except (ValueError, AssertionError) as error:
        raise UserError(f"Cannot open tfds:{name}: {error}") from error


def _supervised_features(builder: Any) -> tuple[Any, Any]:
    keys = builder.info.supervised_keys
    if not keys or not all(isinstance(key, str) for key in keys[:2]):
        raise UserError(f"tfds:{builder.name} names no input and target. Choose a supervised set.")
    inputs, target = (builder.info.features[key] for key in keys[:2])
    is_array = isinstance(inputs, tfds.features.Tensor) and None not in inputs.shape
    readable = isinstance(inputs, tfds.features.Image | tfds.features.FeaturesDict) or (
        is_array and not isinstance(inputs, tfds.features.Text)
    )
    if not readable or target.shape not in ((), (1,)):
        raise UserError(
            f"The zoo predicts one class or value from images, arrays or columns, but "
            f"tfds:{builder.name} maps {inputs} to {target}. Wrap your own network in "
            "BayesianModel for it."
        )
    return inputs, target


def _prepare(builder: Any, manual_dir: str | None) -> None:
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


def _arrays(builder: Any, split: str, inputs: Any) -> tuple[np.ndarray, np.ndarray]:
    examples = builder.as_dataset(split, as_supervised=True)
    if None in inputs.shape:
        examples = examples.map(lambda x, y: (tf.cast(tf.image.resize(x, IMAGE_SIZE), x.dtype), y))
    batches = examples.batch(1024).as_numpy_iterator()
    first = next(batches)
    size = first[0][0].nbytes * builder.info.splits[split].num_examples
    check_limit(size, MAX_ARRAY_BYTES, f"bytes in tfds:{builder.name}", "Choose a smaller set.")
    x, y = map(np.concatenate, zip(first, *batches, strict=True))
    return x, y.reshape(len(y))


def _frame(builder: Any, split: str, names: list[str] | None) -> pd.DataFrame:
    examples = builder.as_dataset(split, as_supervised=True).as_numpy_iterator()
    target = builder.info.supervised_keys[1]
    frame = pd.DataFrame([x | {target: names[y] if names else y} for x, y in examples])
    return frame.map(lambda cell: cell.decode() if isinstance(cell, bytes) else cell)
