"""Data sets from tensorflow-datasets, read into memory or streamed."""

import hashlib
import math
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import requests
import tensorflow as tf
import tensorflow_datasets as tfds

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data import limits, streaming
from keras_lbd.training.data.arrays import MAX_ARRAY_BYTES, Arrays, to_dataset
from keras_lbd.training.data.dataset import Dataset, Rows
from keras_lbd.training.data.images import COMMON_SIDE, resized
from keras_lbd.training.data.npz import read_test
from keras_lbd.training.data.streaming import CHUNK_BYTES, Reader, rows_within
from keras_lbd.training.data.tables.loading import load_table
from keras_lbd.training.data.tables.table import Origin, Table
from keras_lbd.training.errors import UserError, check_limit, suggest
from keras_lbd.training.recipes import recipe_of

Keys = tuple[Any, str | None]  # the input's feature, or a dict of them, and the target's

_PROBE_SECONDS = 8

_BATCH_ROWS = 4_096


def find_builder(name: str) -> Any:
    """Returns the builder of a data set that comes with TFDS."""
    known = tfds.list_builders(with_community_datasets=False)
    if (base := re.split("[/:]", name)[0]) not in known:
        raise UserError(f"tensorflow-datasets has no {base!r}. {suggest(base, known)}")
    try:
        return tfds.builder(name)
    except (ValueError, AssertionError) as error:
        raise UserError(f"Cannot open tfds:{name}: {error}") from error


def find_keys(builder: Any, needs_target: bool) -> Keys:
    """Returns the names of an input and a target that the zoo can learn from."""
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
    if missing and not has_its_part and not _responds(next(iter(missing))):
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
    """Refuses a file with the wrong checksum, which TFDS would cache as this data set."""
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != checksum:
            raise UserError(f"{path} is not the file of tfds:{name}. Check --manual-dir.")


def _responds(url: str) -> bool:
    """Returns whether a URL responds.

    It tries once, where TFDS would retry for minutes, and in a thread so that the name look-up is
    bounded too.
    """
    answered = threading.Event()

    def ask() -> None:
        with suppress(OSError), requests.get(url, stream=True, timeout=_PROBE_SECONDS) as response:
            response.raise_for_status()
            answered.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_PROBE_SECONDS)
    return answered.is_set()


def load(config: RunConfig) -> Dataset:
    """Loads the `train` split, and tests on `test` or else `validation` if that has labels."""
    builder = find_builder(config.data.partition(":")[2].strip())
    keys = find_keys(builder, needs_target=recipe_of(config).needs_labels)
    inputs = input_features(builder, keys)
    if config.image_size and not isinstance(inputs, tfds.features.Image):
        raise UserError(f"tfds:{builder.name} has no images. Leave out --image-size.")
    if not builder.is_prepared():
        prepare(builder, config.manual_dir)
    splits = list(builder.info.splits)
    train = "train" if "train" in splits else splits[0]
    tests = [split for split in ("test", "validation") if split in splits and split != train]
    load_splits = _load_table if isinstance(inputs, tfds.features.FeaturesDict) else _load_arrays
    return load_splits(builder, keys, [train] if config.test else [train, *tests], config)


def _load_arrays(builder: Any, keys: Keys, splits: list[str], config: RunConfig) -> Dataset:
    inputs, names = input_features(builder, keys), _class_names(builder, keys)
    side = config.image_size or (COMMON_SIDE if None in inputs.shape else None)
    shape = (side, side, inputs.shape[-1] or 3) if side else inputs.shape
    row_bytes = math.prod(shape) * np.dtype(inputs.np_dtype).itemsize
    batch = rows_within(row_bytes, CHUNK_BYTES, _BATCH_ROWS)
    only_labelled = bool(names) and recipe_of(config).needs_labels
    read = partial(_read_arrays, builder.data_dir, keys, side, batch, only_labelled)
    train, *tests = _readers(builder, splits, read, row_bytes)
    size = max(reader.rows for reader in (train, *tests[:1])) * row_bytes
    streams = size > MAX_ARRAY_BYTES if config.stream is None else config.stream
    if not streams:
        check_limit(size, MAX_ARRAY_BYTES, f"bytes in tfds:{builder.name}", "Pass --stream.")

    def held(reader: Reader) -> Arrays:
        if not streams:
            return streaming.joined(list(reader.read()))
        return streaming.joined(streaming.sample(reader, train.sample_rows, config.split_seed)[0])

    test = next((rows for rows in map(held, tests) if len(rows[0])), None)
    if streams:
        return streaming.load_streamed_arrays(train, test, config, names)
    rows = held(train)
    return to_dataset(rows, test or read_test(config, rows, names), config, names)


def _load_table(builder: Any, keys: Keys, splits: list[str], config: RunConfig) -> Dataset:
    names, columns = _class_names(builder, keys), len(input_features(builder, keys)) + 1
    task = config.task or ("classification" if names else None)
    features = input_features(builder, keys).items()
    labels = {name: each.names for name, each in features if getattr(each, "names", None)}
    config = replace(config, target=keys[1], task=task, type=tuple(f"{x}=category" for x in labels))
    read = partial(
        _read_tables, builder.data_dir, keys, labels | ({keys[1]: names} if names else {})
    )
    train, *tests = _readers(builder, splits, read, columns * streaming.CELL_BYTES)
    if train.rows * columns > limits.MAX_CELLS if config.stream is None else config.stream:
        return streaming.load_streamed_table(train, next(iter(tests), config.test), config)
    limits.check_size(f"tfds:{builder.name}", train.rows * columns)
    test = Table.join(list(tests[0].read())) if tests else config.test
    table, options = Table.join(list(train.read())), config.table_options()
    return load_table(
        table, test, options, config.split_seed, supervised=recipe_of(config).needs_labels
    )


def _class_names(builder: Any, keys: Keys) -> list[str] | None:
    return getattr(builder.info.features[keys[1]], "names", None) if keys[1] else None


def _readers(builder: Any, splits: list[str], read: Any, row_bytes: int) -> list[Reader]:
    sizes = builder.info.splits
    return [Reader(partial(read, split), sizes[split].num_examples, row_bytes) for split in splits]


def _examples(folder: str, keys: Keys, split: str) -> Any:
    options = tf.data.Options()
    # A stream may be read from inside another pipeline, which then holds the shared threads.
    options.threading.private_threadpool_size = 4
    reading = tfds.ReadConfig(options=options, try_autocache=False)
    examples = tfds.builder_from_directory(folder).as_dataset(split, read_config=reading)
    return examples.map(
        lambda row: (tf.nest.map_structure(row.get, keys[0]), row[keys[1]] if keys[1] else 0)
    )


def _read_arrays(
    folder: str, keys: Keys, side: int | None, batch: int, only_labelled: bool, split: str
) -> Iterator[Rows]:
    examples = _examples(folder, keys, split)
    if side:
        resize = partial(resized, size=(side, side))
        examples = examples.map(lambda x, y: (tf.numpy_function(resize, [x], x.dtype), y))
    for x, y in examples.batch(batch).as_numpy_iterator():
        rows = Rows(x, y.reshape(len(y)))
        yield rows[rows.y >= 0] if only_labelled else rows  # TFDS gives a withheld label as -1


def _read_tables(
    folder: str, keys: Keys, labels: dict[Any, list[str]], split: str
) -> Iterator[Table]:
    origin, first = Origin(f"the {split} split"), 1
    for x, y in _examples(folder, keys, split).batch(_BATCH_ROWS).as_numpy_iterator():
        columns = x | {keys[1]: y}
        for name, names in labels.items():
            columns[name] = np.array([*names, ""])[
                columns[name]
            ]  # a withheld label, -1, is missing
        columns = {name: _cells(values) for name, values in columns.items()}
        yield Table(pd.DataFrame(columns), np.arange(first, first + len(y)), origin)
        first += len(y)


def _cells(values: np.ndarray) -> Any:
    return list(values) if values.ndim > 1 else values
