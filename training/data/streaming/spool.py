"""Keeps streamed rows in a temporary file, from which they can be read in any order.

Neither Parquet nor TFRecord files can be read at random, and a shuffle buffer cannot mix a file
that is sorted by its target.
"""

import math
import pickle
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_lbd.training.data.fingerprints import fingerprint
from keras_lbd.training.dataset import Rows
from keras_lbd.training.errors import UserError

CHUNK_ROWS, CHUNK_BYTES = 8_192, 2**24
_BLOCKS_IN_A_CHUNK = 128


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
        """Every row once. Each chunk has a random block from each stretch of the source."""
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
        """A table as one array for each type, so that a wide one is as quick as a narrow one."""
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
    """How many rows fit both bounds; at least one."""
    return max(1, min(most_rows, most_bytes // max(row_bytes, 1)))
