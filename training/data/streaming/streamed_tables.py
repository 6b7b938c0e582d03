"""Tables that stay on disk. A sample decides how their columns are read."""

from functools import partial
from pathlib import Path

import numpy as np

from keras_lbd.training.data import limits
from keras_lbd.training.data.streaming import stream
from keras_lbd.training.data.streaming.stream import Reader, SpooledStream
from keras_lbd.training.data.tables.features import Roles
from keras_lbd.training.data.tables.formats.opening import parquet_size, stream_table
from keras_lbd.training.data.tables.formats.suffixes import is_parquet
from keras_lbd.training.data.tables.loading import load_table
from keras_lbd.training.data.tables.parsing.cells import Cells
from keras_lbd.training.data.tables.parsing.values import read_features
from keras_lbd.training.data.tables.rereading import labelled_part
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.data.tables.table import Source, Table
from keras_lbd.training.dataset import Dataset, Rows
from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.settings.zoo import model_of

CELL_BYTES = 32  # at most, with the copies made while a sample is parsed


def is_too_large(path: str) -> bool:
    """Whether a Parquet file is past the limits on a table that is read whole."""
    rows, columns, size = parquet_size(path)
    return rows * columns > limits.MAX_CELLS or size > limits.MAX_UNPACKED_BYTES


def parquet_reader(path: str) -> Reader:
    """The file's rows, for this process or another."""
    rows, columns, size = parquet_size(path)
    read = partial(stream_table, Path(path).expanduser().resolve(), (), None)
    return Reader(read, rows, max(columns * CELL_BYTES, size // max(rows, 1)))


def load_streamed(reader: Reader, test: Reader | Source | None, config: RunConfig) -> Dataset:
    """Samples of the training and test rows, and a stream of the other training rows."""
    options, supervised = config.table_options(), model_of(config).needs_labels
    if options.targets[1:] or options.weight:
        raise UserError(
            "A streamed table takes one --target, and no --weight. Train on a sample of the rows "
            "that fits in memory."
        )
    # A misspelled flag shows now, and not after a pass over the source.
    target = Roles.find(next(reader.read()), options, supervised).target

    def labels(table: Table) -> np.ndarray:
        assert target is not None
        cells = Cells(table, target, options)
        return cells.by_row(cells.labels)

    pieces, sampled = stream.training_sample(
        reader, config, test is not None, labels if supervised else None
    )
    table = Table.join(pieces)
    table.origin.is_sampled = True
    if isinstance(test, str) and is_parquet(test):
        test = parquet_reader(test)
    given = _sample(test, config) if isinstance(test, Reader) else test
    dataset = load_table(table, given, options, config.split_seed, 0.5, supervised)
    schema = Schema.from_json(dataset.schema or {})
    parse = partial(_parse, schema, config, dict(table.origin.spellings))
    return stream.with_stream(dataset, SpooledStream(reader, sampled, parse))


def _sample(reader: Reader, config: RunConfig) -> Table:
    return Table.join(stream.sample(reader, reader.sample_rows, config.split_seed)[0])


def _parse(schema: Schema, config: RunConfig, spellings: dict[str, str], table: Table) -> Rows:
    table.origin.spellings.update(spellings)
    options = config.table_options()
    labelled, y, *_ = labelled_part(table, schema, options)
    x = read_features(labelled, schema, options) if len(y) else {}
    return stream.checked_for_transform(Rows(x, y), config)
