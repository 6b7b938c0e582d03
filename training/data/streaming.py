"""Data that stays on disk: a sample in memory decides how the stream of other rows is read.

Neither Parquet nor TFRecord files can be read at random, and a shuffle buffer cannot mix a file
that is sorted by its target.
"""

import math
import pickle
import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data import arrays, limits
from keras_lbd.training.data.arrays import Arrays, to_dataset
from keras_lbd.training.data.dataset import Dataset, EarlierRows, Rows, fingerprint
from keras_lbd.training.data.formats.opening import parquet_size, stream_table
from keras_lbd.training.data.formats.suffixes import is_parquet
from keras_lbd.training.data.limits import MAX_CLASSES, MIN_ROWS
from keras_lbd.training.data.npz import read_test
from keras_lbd.training.data.splits import hold_out
from keras_lbd.training.data.tables.apply_schema import NO_TARGET, labelled_part
from keras_lbd.training.data.tables.cells import Cells
from keras_lbd.training.data.tables.features import Roles
from keras_lbd.training.data.tables.loading import load_table
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.data.tables.table import Source, Table
from keras_lbd.training.data.tables.values import read_features
from keras_lbd.training.data.targets import check_values
from keras_lbd.training.errors import UserError
from keras_lbd.training.recipes import recipe_of

CHUNK_ROWS, CHUNK_BYTES = 8_192, 2**24
_BLOCKS_IN_A_CHUNK = 128

Chunk = Any  # Rows or a Table: whatever has a length and takes an index
Labels = Callable[[Chunk], np.ndarray]

SAMPLE_ROWS, _SAMPLE_BYTES = 20_000, 2**28
_SHARES = 5  # a small source gives each sample a fifth

CELL_BYTES = 32  # at most, with the copies made while a sample is parsed


class Spool:
    """Rows in small blocks, in a file that has no name and so cannot be left behind."""

    def __init__(self, chunks: Iterable[Rows]) -> None:
        self.rows, self.digest = 0, ""
        self._columns: dict[np.dtype, list[str]] = {}  # a table's names, by type
        self._starts, self._lock = array("q"), threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        random = np.random.default_rng(0)
        for rows in filter(len, chunks):
            self.rows += len(rows)
            self.digest = fingerprint(np.array(self.digest), rows.x, rows.y)
            self._write(self._packed(rows[random.permutation(len(rows))]))
        self._starts.append(self._file.tell())

    def chunks(self, seed: int) -> Iterator[Rows]:
        """Yields every row once. Each chunk has a random block from each stretch of the source."""
        random, blocks = np.random.default_rng(seed), len(self._starts) - 1
        count = math.ceil(blocks / self._blocks_in_a_chunk)
        order = np.argsort(np.arange(blocks) // count + random.random(blocks))
        for first in range(count):
            parts = zip(*map(self._read, order[first::count]), strict=True)
            rows = self._unpacked([np.concatenate(part) for part in parts])
            yield rows[random.permutation(len(rows))]

    def _write(self, arrays: list[np.ndarray]) -> None:
        chunk_rows = rows_within(sum(part[:1].nbytes for part in arrays), CHUNK_BYTES, CHUNK_ROWS)
        self._blocks_in_a_chunk = min(chunk_rows, _BLOCKS_IN_A_CHUNK)
        size = chunk_rows // self._blocks_in_a_chunk
        try:
            for start in range(0, len(arrays[0]), size):
                self._starts.append(self._file.tell())
                pickle.dump([part[start : start + size] for part in arrays], self._file)
            self._file.flush()
        except OSError as error:
            raise UserError(
                f"Cannot keep the streamed rows in {tempfile.gettempdir()} ({error.strerror}). "
                "Set TMPDIR to a folder on a disk with room for them."
            ) from error

    def _read(self, block: int) -> Any:
        with self._lock:
            self._file.seek(self._starts[block])
            return pickle.load(self._file)

    def _packed(self, rows: Rows) -> list[np.ndarray]:
        """Packs a table into one array for each dtype, so that a wide table is fast too."""
        x = rows.x
        if not isinstance(x, dict):
            return [rows.y, x]
        if not self._columns:
            for name, values in x.items():
                self._columns.setdefault(values.dtype, []).append(name)
        stacks = (np.column_stack([x[name] for name in names]) for names in self._columns.values())
        return [rows.y, *stacks]

    def _unpacked(self, arrays: list[np.ndarray]) -> Rows:
        y, *stacks = arrays
        x: dict[str, np.ndarray] = {}
        for names, stack in zip(self._columns.values(), stacks, strict=False):
            x.update(zip(names, stack.T, strict=True))
        return Rows(x or stacks[0], y)


def rows_within(row_bytes: int, most_bytes: int, most_rows: int) -> int:
    """Returns how many rows fit both bounds; at least one."""
    return max(1, min(most_rows, most_bytes // max(row_bytes, 1)))


@dataclass(frozen=True)
class Reader:
    """A source that is too large to hold.

    Attributes:
        read: Gives its chunks, in the same order each time. It must be picklable.
        rows: How many it has.
        row_bytes: About how much memory one takes.
    """

    read: Callable[[], Iterator[Chunk]]
    rows: int
    row_bytes: int

    @property
    def sample_rows(self) -> int:
        """How many to hold in memory for training, and as many for testing."""
        return rows_within(self.row_bytes, _SAMPLE_BYTES, SAMPLE_ROWS)


class SpooledStream:
    """A source's rows, less those at the positions `sampled`.

    Making one reads and so checks every row. A pickled copy reads them again when first used.
    """

    def __init__(self, reader: Reader, sampled: np.ndarray, parse: Callable[[Chunk], Rows]) -> None:
        self._reader, self._sampled, self._parse = reader, sampled, parse
        self._spool: Spool | None = Spool(self._parsed())
        self.rows, self.digest = self._spool.rows, self._spool.digest

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_spool": None}

    def chunks(self, seed: int) -> Iterator[Rows]:
        """Yields all rows once, in an order that `seed` decides."""
        self._spool = self._spool or Spool(self._parsed())
        if self._spool.digest != self.digest:
            raise UserError("The data changed while it was in use. Start again.")
        return self._spool.chunks(seed)

    def _parsed(self) -> Iterator[Rows]:
        for positions, chunk in _numbered(self._reader.read()):
            if (others := ~np.isin(positions, self._sampled)).any():
                yield self._parse(chunk[others])


def training_sample(
    reader: Reader, config: RunConfig, has_test: bool, labels: Labels | None
) -> tuple[list[Chunk], np.ndarray]:
    """Draws a sample to validate on, twice as large if it must supply the test rows too."""
    if reader.rows < _SHARES * MIN_ROWS:
        raise UserError(
            f"There are too few rows to stream: {reader.rows}, and at least {_SHARES * MIN_ROWS} "
            "are needed. Leave out --stream."
        )
    size = max(min(reader.sample_rows, reader.rows // _SHARES), MIN_ROWS)
    return sample(reader, size if has_test else 2 * size, config.split_seed, labels)


def sample(
    reader: Reader, size: int, seed: int, labels: Labels | None = None
) -> tuple[list[Chunk], np.ndarray]:
    """Draws random rows, in pieces, with their positions. It adds a row for each missed class."""
    chosen = np.random.default_rng(seed).choice(reader.rows, min(size, reader.rows), replace=False)
    pieces: list[Chunk] = []
    seen: set[str] = set()
    first_rows: dict[str, tuple[int, Chunk]] = {}
    for positions, chunk in _numbered(reader.read()):
        is_chosen = np.isin(positions, chosen)
        pieces.append(chunk[is_chosen])
        if labels is None:
            continue
        values = pd.Series(labels(chunk))
        distinct = values.drop_duplicates()
        if max(len(distinct), len(first_rows)) > MAX_CLASSES:  # measurements, not classes
            labels, first_rows = None, {}
            continue
        seen.update(map(str, values[is_chosen].unique()))
        for row, label in distinct.items():
            if str(label) not in first_rows:
                first_rows[str(label)] = positions[row], chunk[np.array([row])]
    for label, (position, piece) in first_rows.items():
        if label not in seen:
            pieces.append(piece)
            chosen = np.append(chosen, position)
    return pieces, chosen


def with_stream(dataset: Dataset, stream: SpooledStream) -> Dataset:
    """Adds the stream of remaining rows to a data set that was made from a sample."""
    if not stream.rows:
        raise UserError("No row with a target is left to stream. Leave out --stream.")
    note = (
        f"Streaming {stream.rows:,} more training rows. The rows counted above are random "
        "samples, on which the inputs are judged and the model is validated and tested."
    )
    dataset = dataset.with_spec(stream_digest=stream.digest)
    return replace(dataset, notes=(*dataset.notes, note), stream=stream)


def checked_for_transform(rows: Rows, config: RunConfig) -> Rows:
    """Refuses a streamed target that would turn into NaN in the middle of training."""
    if rows.y.dtype.kind == "f" and len(rows):
        check_values(rows.y, config.likelihood, config.target_transform)
    return rows


def _numbered(chunks: Iterable[Chunk]) -> Iterator[tuple[np.ndarray, Chunk]]:
    start = 0
    for chunk in chunks:
        yield np.arange(start, start + len(chunk)), chunk
        start += len(chunk)


def load_streamed_arrays(
    reader: Reader, test: Arrays | None, config: RunConfig, names: Sequence[str] | None
) -> Dataset:
    """Returns samples of the training and test rows, with the other training rows as a stream."""
    has_test = test is not None or config.test is not None
    pieces, sampled = training_sample(reader, config, has_test, lambda rows: rows.y)
    x, y = joined(pieces)
    classes = (
        ()
        if not recipe_of(config).needs_labels
        else arrays.find_classes(y, config.task, bool(names))
    )
    if not has_test:
        kept, held = hold_out(Rows(x, y), 0.5, config.split_seed, stratify=bool(classes))
        x, y, test = x[kept], y[kept], (x[held], y[held])
    dataset = to_dataset((x, y), test or read_test(config, (x, y), names), config, names)
    parse = partial(_parse_arrays, classes, config)
    return with_stream(dataset, SpooledStream(reader, sampled, parse))


def joined(pieces: Sequence[Rows]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the inputs and the targets of all pieces."""
    x = np.concatenate([np.asarray(piece.x) for piece in pieces])
    return x, np.concatenate([piece.y for piece in pieces])


def _parse_arrays(classes: tuple[str, ...], config: RunConfig, rows: Rows) -> Rows:
    x = arrays.checked_inputs(np.asarray(rows.x), "streamed")
    if not recipe_of(config).needs_labels:
        return Rows(x, np.zeros(len(x), "int32"))
    y = arrays.encode_targets(arrays.checked_targets(rows.y, len(x), "streamed"), classes)
    return checked_for_transform(Rows(x, y), config)


def is_too_large(path: str) -> bool:
    """Returns whether a Parquet file is past the limits on a table that is read whole."""
    rows, columns, size = parquet_size(path)
    return rows * columns > limits.MAX_CELLS or size > limits.MAX_UNPACKED_BYTES


def parquet_reader(path: str) -> Reader:
    """Returns a picklable reader of a Parquet file's rows."""
    rows, columns, size = parquet_size(path)
    read = partial(stream_table, Path(path).expanduser().resolve(), (), None)
    return Reader(read, rows, max(columns * CELL_BYTES, size // max(rows, 1)))


def load_streamed_table(reader: Reader, test: Reader | Source | None, config: RunConfig) -> Dataset:
    """Returns samples of the training and test rows, with the other training rows as a stream."""
    options, supervised = config.table_options(), recipe_of(config).needs_labels
    if len(options.targets) > 1 or options.weight:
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

    pieces, sampled = training_sample(
        reader, config, test is not None, labels if supervised else None
    )
    table = Table.join(pieces)
    table.origin.is_sampled = True
    if isinstance(test, str) and is_parquet(test):
        test = parquet_reader(test)
    given = _sample(test, config) if isinstance(test, Reader) else test
    dataset = load_table(table, given, options, config.split_seed, 0.5, supervised)
    assert dataset.spec.schema is not None
    parse = partial(_parse_table, dataset.spec.schema, config, dict(table.origin.spellings))
    dataset = with_stream(dataset, stream := SpooledStream(reader, sampled, parse))
    dataset.left_out[NO_TARGET] += reader.rows - len(sampled) - stream.rows
    if isinstance(test, Reader) and dataset.left_out_of_test is not None:
        dataset.left_out_of_test["Not sampled"] = max(test.rows - test.sample_rows, 0)
    if not (dataset.split.refits and dataset.stream and (time := dataset.split.time_column)):
        return dataset
    return replace(dataset, stream=EarlierRows(dataset.stream, time, dataset.train))


def _sample(reader: Reader, config: RunConfig) -> Table:
    return Table.join(sample(reader, reader.sample_rows, config.split_seed)[0])


def _parse_table(
    schema: Schema, config: RunConfig, spellings: dict[str, str], table: Table
) -> Rows:
    table.origin.spellings.update(spellings)
    options = config.table_options()
    labelled, y, *_ = labelled_part(table, schema, options)
    x = read_features(labelled, schema, options) if len(y) else {}
    return checked_for_transform(Rows(x, y), config)
