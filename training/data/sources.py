"""Finds the reader for `DATA`. Readers are imported on demand, so a wrong path fails at once."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from keras_lbd.training.config import RunConfig, flag
from keras_lbd.training.data import images
from keras_lbd.training.data.dataset import Dataset, Inputs
from keras_lbd.training.data.fingerprints import fingerprint
from keras_lbd.training.data.tables.options import TABLE_SUFFIXES, is_parquet, is_table
from keras_lbd.training.errors import UserError, suggest

ARRAYS_IN_MEMORY, TABLE_IN_MEMORY = "arrays", "DataFrame"  # as a config's `data`
TRAINING_TAG, TEST_TAG = "data.train", "data.test"  # which hold those rows' fingerprints
_BUNDLED = ("digits", "diabetes")
_TABLE_SETTINGS = ("target", "drop", "type", "missing", "split_by", "decimal", "date_order")
_RECOMMENDER_SETTINGS = ("user_column", "item_column", "min_users")
_NOT_FOR_RECOMMENDER = ("target", "task", "drop", "type", "split_by", "ood", "stream")

# A module with `load(config) -> Dataset`, and the names that it reads.
_READERS = {
    "bundled": lambda name: name.lower() in _BUNDLED,
    "tfds": lambda name: name.lower().startswith("tfds:"),
    "npz": lambda name: name.lower().endswith(".npz"),
    "folders": images.names_images,
}


def check_sources(config: RunConfig) -> None:
    """Refuses names and paths that lead nowhere, without reading anything."""
    for name in filter(None, (config.data, config.ood)):
        if _reader(name) not in ("bundled", "tfds"):
            check_file(name, also=_BUNDLED)
    if config.test is not None:
        check_file(config.test)
    for folder in filter(None, (config.manual_dir, config.ood_manual_dir)):
        if not Path(folder).expanduser().is_dir():
            raise UserError(f"There is no folder {folder!r}. Name the one with the data's files.")
    _check_settings(config, is_table(config.data))


def check_file(name: str, also: tuple[str, ...] = ()) -> None:
    """Refuses a path that is no data file or folder of images, and suggests a neighbour."""
    path = Path(name).expanduser()
    if not (path.is_file() or (path.exists() and images.names_images(name))):
        beside = path.parent.iterdir() if path.parent.is_dir() else ()
        known = [*also, *(str(other) for other in sorted(beside) if _is_data_file(other.name))]
        raise UserError(f"There is no file {name!r}. {suggest(name, known) if known else ''}")
    if not (_is_data_file(name) or images.names_images(name)):
        endings = ", ".join((*TABLE_SUFFIXES, ".npz", ".png", ".jpg"))
        raise UserError(f"Cannot read {name!r}. Save it as one of: {endings}.")


def load_dataset(config: RunConfig, frame: Any = None, test_frame: Any = None) -> Dataset:
    """The data that `config` names. DataFrames or `(x, y)` stand in for its `data` and `test`."""
    if frame is None:
        check_sources(config)
    else:
        _check_settings(config, not isinstance(frame, tuple))
    reader = _reader(config.data) if frame is None else None
    if test_frame is not None and (
        reader or isinstance(frame, tuple) != isinstance(test_frame, tuple)
    ):
        raise UserError("Give `test` as a file, or in the same form as the data.")
    if reader:
        return import_module(f"keras_lbd.training.data.{reader}").load(config)
    if isinstance(frame, tuple):
        from keras_lbd.training.data import in_memory, npz

        return in_memory.to_dataset(frame, test_frame or npz.read_test(config, frame), config)
    source = config.data if frame is None else frame
    test = config.test if test_frame is None else test_frame
    if config.model == "recommender":
        from keras_lbd.training.data.interactions import load_interactions

        return load_interactions(source, test, config)
    from keras_lbd.training.data import streamed_tables
    from keras_lbd.training.data.tables.loading import load_table

    may_stream = frame is None and is_parquet(source) and not config.split_by
    if config.stream or (
        may_stream and config.stream is None and streamed_tables.is_too_large(source)
    ):
        return streamed_tables.load_streamed(streamed_tables.parquet_reader(source), test, config)
    options = config.table_options()
    return load_table(source, test, options, config.split_seed, supervised=config.model != "vae")


def load_other_inputs(config: RunConfig, dataset: Dataset) -> Inputs | None:
    """The inputs of `--ood`, in the form of the data set's own."""
    if config.ood is None:
        return None
    if isinstance(dataset.test.x, dict):
        from keras_lbd.training.data.tables.prediction import read_inputs
        from keras_lbd.training.data.tables.schema import Schema

        if not is_table(config.ood):
            raise UserError(f"--ood must be a table with the same columns; got {config.ood!r}.")
        options = replace(config.table_options(), missing=())
        return read_inputs(config.ood, Schema.from_json(dataset.schema or {}), options)
    if _reader(config.ood) == "npz":
        from keras_lbd.training.data.npz import read_inputs as read_array

        x: Inputs = read_array(config.ood)
    elif _reader(config.ood) == "folders":
        images.check_like_images(dataset.test.x, "--ood")
        x = images.read_images(config.ood, dataset.test.x.shape[1:])[1]
    else:
        side = config.image_size if _reader(config.ood) == "tfds" else None
        model = "vae" if config.model == "vae" else None  # which needs no labels
        other = RunConfig(
            config.ood, manual_dir=config.ood_manual_dir, image_size=side, model=model
        )
        x = load_dataset(other).test.x
    if isinstance(x, dict) or x.shape[1:] != dataset.test.x.shape[1:]:
        raise UserError(f"--ood must hold inputs of the data's shape, {dataset.test.x.shape[1:]}.")
    return x


def data_tags(dataset: Dataset) -> dict[str, str]:
    """Tags by which runs on other data, or on another split of it, can be told apart."""
    train, test = dataset.train, dataset.test
    streamed = np.array(dataset.metadata.get("stream_digest", "")) if dataset.stream else None
    return {
        "task": dataset.task,
        TRAINING_TAG: fingerprint(train.x, train.y, train.groups, streamed),
        TEST_TAG: fingerprint(test.x, test.y),
    }


def _check_settings(config: RunConfig, has_table: bool) -> None:
    if config.model == "recommender" and not has_table:
        raise UserError(
            f"The recommender needs a table, which {config.data!r} is not. Give it one with a "
            "column of users and a column of items."
        )
    for name, why in ignored_settings(config.data, config.model, has_table).items():
        if (value := getattr(config, name)) not in (None, ()) and value is not False:
            raise UserError(f"{flag(name)} {why}")
    if has_table and config.test is not None and not is_table(config.test):
        raise UserError(f"--test must be a table with the same columns; got {config.test!r}.")
    if config.stream and config.split_by:
        raise UserError("--split-by cannot be used with --stream. Give a --test file instead.")


def ignored_settings(data: str, model: str | None, has_table: bool) -> dict[str, str]:
    """The settings that this kind of data has no use for, each with the reason."""
    ignored = {}
    if not (is_parquet(data) or _reader(data) == "tfds"):
        ignored["stream"] = f"reads TFDS and Parquet files, and {data!r} is neither. Leave it out."
    if _reader(data) not in ("folders", "tfds"):
        ignored["image_size"] = "is for a folder of images or TFDS. Leave it out."
    if has_table:
        ignored["ignore_label"] = "is for masks. For a table's labels, use --missing."
    else:
        ignored |= dict.fromkeys(_TABLE_SETTINGS, f"is for tables, which {data!r} is not.")
    if model == "recommender":
        why = "does not apply to the recommender, which reads a user and an item from each row."
        return ignored | dict.fromkeys(_NOT_FOR_RECOMMENDER, f"{why} Leave it out.")
    why = "is for the recommender. Add --model recommender."
    return ignored | dict.fromkeys(_RECOMMENDER_SETTINGS, why)


def _reader(name: str) -> str | None:
    return next((module for module, reads in _READERS.items() if reads(name)), None)


def names_arrays(name: str) -> bool:
    """Whether `DATA` is something other than a table."""
    return name == ARRAYS_IN_MEMORY or _reader(name) is not None


def _is_data_file(name: str) -> bool:
    return is_table(name) or _reader(name) == "npz"
