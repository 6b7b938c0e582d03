"""Data sets from tensorflow-datasets, read into memory or streamed."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_datasets as tfds

from keras_lbd.training.data import limits
from keras_lbd.training.data.arrays.in_memory import to_dataset
from keras_lbd.training.data.arrays.labelled import MAX_ARRAY_BYTES, Arrays
from keras_lbd.training.data.arrays.npz import read_test
from keras_lbd.training.data.images.decoding import COMMON_SIDE, resized
from keras_lbd.training.data.streaming import stream, streamed_arrays, streamed_tables
from keras_lbd.training.data.streaming.spool import CHUNK_BYTES, rows_within
from keras_lbd.training.data.streaming.stream import Reader
from keras_lbd.training.data.tables.loading import load_table
from keras_lbd.training.data.tables.table import Origin, Table
from keras_lbd.training.data.tfds.builders import (
    Keys,
    find_builder,
    find_keys,
    input_features,
    prepare,
)
from keras_lbd.training.dataset import Dataset, Rows
from keras_lbd.training.errors import UserError, check_limit
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.settings.zoo import model_of

_BATCH_ROWS = 4_096


def load(config: RunConfig) -> Dataset:
    """The `train` split, with `test` or else `validation` as test rows if it has labels."""
    builder = find_builder(config.data.partition(":")[2].strip())
    keys = find_keys(builder, needs_target=model_of(config).needs_labels)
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
    only_labelled = bool(names) and model_of(config).needs_labels
    read = partial(_read_arrays, builder.data_dir, keys, side, batch, only_labelled)
    train, *tests = _readers(builder, splits, read, row_bytes)
    size = max(reader.rows for reader in (train, *tests[:1])) * row_bytes
    streams = size > MAX_ARRAY_BYTES if config.stream is None else config.stream
    if not streams:
        check_limit(size, MAX_ARRAY_BYTES, f"bytes in tfds:{builder.name}", "Pass --stream.")

    def held(reader: Reader) -> Arrays:
        if not streams:
            return streamed_arrays.joined(list(reader.read()))
        return streamed_arrays.joined(
            stream.sample(reader, train.sample_rows, config.split_seed)[0]
        )

    test = next((rows for rows in map(held, tests) if len(rows[0])), None)
    if streams:
        return streamed_arrays.load_streamed(train, test, config, names)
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
    train, *tests = _readers(builder, splits, read, columns * streamed_tables.CELL_BYTES)
    if train.rows * columns > limits.MAX_CELLS if config.stream is None else config.stream:
        return streamed_tables.load_streamed(train, next(iter(tests), config.test), config)
    limits.check_size(f"tfds:{builder.name}", train.rows * columns)
    test = Table.join(list(tests[0].read())) if tests else config.test
    table, options = Table.join(list(train.read())), config.table_options()
    return load_table(
        table, test, options, config.split_seed, supervised=model_of(config).needs_labels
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
