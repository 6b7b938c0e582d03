"""Divides a source into a sample for memory and a stream of all its other rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.training.data.limits import MAX_CLASSES, MIN_ROWS
from keras_lbd.training.data.streaming.spool import Spool, rows_within
from keras_lbd.training.dataset import Dataset, Rows
from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.target_values import check_values

Chunk = Any  # Rows or a Table: whatever has a length and takes an index
Labels = Callable[[Chunk], np.ndarray]

SAMPLE_ROWS, _SAMPLE_BYTES = 20_000, 2**28
_SHARES = 5  # a small source gives each sample a fifth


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
        """One pass, in an order that `seed` decides."""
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
    """A sample to validate on, twice as large if it must give the test rows too."""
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
    """Random rows, in pieces, and their positions. A row is added for each class they miss."""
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
    """A data set of samples, with the other rows behind it."""
    if not stream.rows:
        raise UserError("No row with a target is left to stream. Leave out --stream.")
    note = (
        f"Streaming {stream.rows:,} more training rows. The rows counted above are random "
        "samples, on which the inputs are judged and the model is validated and tested."
    )
    metadata = dataset.metadata | {"stream_digest": stream.digest}
    return replace(dataset, notes=(*dataset.notes, note), metadata=metadata, stream=stream)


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
