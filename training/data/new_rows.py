"""Reads rows for a stored model in the way that its training rows were read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.data import arrays, images, npz
from keras_lbd.training.data.arrays import Arrays
from keras_lbd.training.data.dataset import DataSpec, Inputs, Rows
from keras_lbd.training.data.formats.suffixes import is_table
from keras_lbd.training.data.images import decode
from keras_lbd.training.data.sources import check_file
from keras_lbd.training.data.tables import apply_schema
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.errors import UserError

Notes = tuple[str, ...]

_CHUNK_ROWS, _CHUNK_VALUES = 10_000, 2**24


@dataclass(frozen=True)
class NewRows:
    """What a user gives a model, which is a path, a DataFrame or arrays.

    Attributes:
        spec: What the model's training data was.
        shape: The shape of one row, for a model that takes an array.
        max_labelled: The most rows that `labelled` returns. Of more, it takes a sample.
    """

    data: Any
    options: TableOptions
    spec: DataSpec
    shape: tuple[int, ...]
    max_labelled: int | None = None

    @property
    def is_path(self) -> bool:
        """Whether the rows are in a file or folder."""
        return isinstance(self.data, str | Path)

    @property
    def are_images(self) -> bool:
        """Whether the rows are image files."""
        return self.is_path and images.names_images(self.data)

    def schema(self) -> Schema | None:
        """Says how the model's table was read, and refuses rows of another kind than its own."""
        if self.spec.schema:
            self.check_is_table("a table with the same columns")
            return self.spec.schema
        if self.is_path:
            check_file(str(self.data))
        if self.is_path and is_table(self.data):
            raise UserError(
                "This model was trained on arrays. Give it an .npz file with an array 'x'."
            )
        if self.are_images and not (self.spec.reads_images or self.spec.pixel_range):
            raise UserError(
                "This model was not trained on images with pixels from 0 to 255, as image files "
                "have. Give it an .npz file that is scaled as its training rows were. For a "
                "model of your own, you can also set `model.metadata['pixel_range']`."
            )
        return None

    def check_is_table(self, wanted: str) -> None:
        """Refuses anything but a table, with words on the one that is `wanted`."""
        if self.is_path:
            check_file(str(self.data))
        if not (is_table(self.data) if self.is_path else isinstance(self.data, pd.DataFrame)):
            raise UserError(f"This model was trained on a table. Give it {wanted}.")

    def chunks(self, most_rows: int = _CHUNK_ROWS) -> Iterator[tuple[pd.DataFrame, Inputs]]:
        """Yields a few thousand rows at a time: the cells to repeat, and the model's inputs."""
        most_rows = min(most_rows, _CHUNK_ROWS)
        if schema := self.schema():
            yield from apply_schema.read_chunks(self.data, schema, self.options, most_rows)
            return
        if self.are_images:
            yield from self._decoded(*images.list_images(self.data), most_rows)
            return
        cells, x = self.arrays()
        for rows in _slices(len(x), x[0].size, most_rows):
            yield cells.iloc[rows], x[rows]

    def labelled_chunks(self) -> Iterator[tuple[pd.DataFrame, np.ndarray, Rows]]:
        """Yields the rows that have a target: their cells, their places from 0, and the rows."""
        if schema := self.schema():
            yield from apply_schema.read_labelled_chunks(self.data, schema, self.options)
        elif self.are_images and self.spec.class_names:
            names, files, y = images.list_labelled(self.data, self.spec.class_names)
            for cells, x in self._decoded(names, files, _CHUNK_ROWS):
                yield cells, cells.index.to_numpy(), Rows(x, y[cells.index])
        else:
            whole, _ = self.labelled()
            for rows in _slices(len(whole), np.asarray(whole.x)[0].size, _CHUNK_ROWS):
                places = np.arange(len(whole))[rows]
                yield pd.DataFrame(index=places), places, whole[rows]

    def arrays(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Reads an array, an `.npz` or images, and for images also gives a column of names."""
        self.schema()
        if self.are_images:
            files, x = images.read_images(self.data, self.shape, self.spec.exact_decoding)
            return pd.DataFrame({"file": files}), self._scaled(x)
        x = npz.read_inputs(self.data) if self.is_path else arrays.checked_inputs(self.data, "new")
        return pd.DataFrame(index=range(len(x))), x

    def labelled_arrays(self) -> Arrays:
        """Reads `(x, y)`, as they are or from an `.npz` file."""
        self.schema()
        return npz.read_labelled(self.data) if self.is_path else self.data

    def labelled(self) -> tuple[Rows, Notes]:
        """Reads rows that each have one class or value, and notes on what was left out."""
        if not (limit := self.max_labelled):
            return self._all_labelled()
        if schema := self.schema():
            return apply_schema.read_labelled_sample(self.data, schema, self.options, limit)
        rows, notes = self._all_labelled()
        chosen = apply_schema.spread_sample(np.arange(len(rows)), limit)
        return rows[chosen], (*notes, *apply_schema.sample_notes(len(chosen), len(rows), limit))

    def _all_labelled(self) -> tuple[Rows, Notes]:
        if schema := self.schema():
            return apply_schema.read_labelled(self.data, schema, self.options)
        if targets := self.spec.targets:
            return arrays.read(self.labelled_arrays(), targets, "new"), ()
        names = self.spec.class_names
        if self.are_images and names:
            rows = images.read_labelled(self.data, self.shape, names, self.spec.exact_decoding)
            return replace(rows, x=self._scaled(np.asarray(rows.x))), ()
        x, y = arrays.checked(*self.labelled_arrays(), "new")
        if y.dtype.kind in "iu" and not any(name.lstrip("-").isdigit() for name in names):
            names = tuple(map(str, range(len(names))))  # as TFDS numbers them
        return Rows(x, arrays.encode_targets(y, names)), ()

    def _decoded(
        self, names: list[str], files: list[Path], most_rows: int
    ) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
        cells = pd.DataFrame({"file": names})
        for rows in _slices(len(files), prod(size or 1 for size in self.shape), most_rows):
            yield (
                cells.iloc[rows],
                self._scaled(decode(files[rows], self.shape, self.spec.exact_decoding)),
            )

    def _scaled(self, pixels: np.ndarray) -> np.ndarray:
        """Puts an image file's pixels in the range that a user's own model takes."""
        low, high = self.spec.pixel_range or (0, 255)
        return pixels if (low, high) == (0, 255) else pixels * np.float32((high - low) / 255) + low


def _slices(rows: int, row_values: int, most_rows: int) -> Iterator[slice]:
    size = int(np.clip(_CHUNK_VALUES // row_values, 1, most_rows))
    return (slice(start, start + size) for start in range(0, rows, size))
