"""Reads rows for a stored model in the way that its training rows were read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.training.data.arrays import labelled, npz, several
from keras_lbd.training.data.arrays.labelled import Arrays
from keras_lbd.training.data.images import finding
from keras_lbd.training.data.sources import check_file
from keras_lbd.training.data.tables import rereading
from keras_lbd.training.data.tables.formats.suffixes import is_table
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.dataset import Inputs, Rows
from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.table_options import TableOptions

Notes = tuple[str, ...]

_CHUNK_ROWS, _CHUNK_VALUES = 10_000, 2**24


@dataclass(frozen=True)
class NewRows:
    """What a user gives a model, which is a path, a DataFrame or arrays.

    Attributes:
        about: The model's metadata.
        shape: The shape of one row, for a model that takes an array.
    """

    data: Any
    options: TableOptions
    about: dict[str, Any]
    shape: tuple[int, ...]

    @property
    def is_path(self) -> bool:
        """Whether the rows are in a file or folder."""
        return isinstance(self.data, str | Path)

    @property
    def are_images(self) -> bool:
        """Whether the rows are image files."""
        return self.is_path and finding.names_images(self.data)

    def schema(self) -> Schema | None:
        """Says how the model's table was read, and refuses rows of another kind than its own."""
        if stored := self.about.get("schema"):
            self.check_is_table("a table with the same columns")
            return Schema.from_json(stored)
        if self.is_path:
            check_file(str(self.data))
        if self.is_path and is_table(self.data):
            raise UserError(
                "This model was trained on arrays. Give it an .npz file with an array 'x'."
            )
        if self.are_images and not (self.about.get("reads_images") or "pixel_range" in self.about):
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

    def chunks(self) -> Iterator[tuple[pd.DataFrame, Inputs]]:
        """Gives a few thousand rows at a time: the cells to repeat, and the model's inputs."""
        if schema := self.schema():
            yield from rereading.read_chunks(self.data, schema, self.options, _CHUNK_ROWS)
            return
        cells, x = self.arrays()
        size = int(np.clip(_CHUNK_VALUES // x[0].size, 1, _CHUNK_ROWS))
        for start in range(0, len(x), size):
            yield cells.iloc[start : start + size], x[start : start + size]

    def arrays(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Reads an array, an `.npz` or images, and for images also gives a column of names."""
        self.schema()
        if self.are_images:
            files, x = finding.read_images(self.data, self.shape)
            return pd.DataFrame({"file": files}), self._scaled(x)
        x = (
            npz.read_inputs(self.data)
            if self.is_path
            else labelled.checked_inputs(self.data, "new")
        )
        return pd.DataFrame(index=range(len(x))), x

    def labelled_arrays(self) -> Arrays:
        """Reads `(x, y)`, as they are or from an `.npz` file."""
        self.schema()
        return npz.read_labelled(self.data) if self.is_path else self.data

    def labelled(self) -> tuple[Rows, Notes]:
        """Reads rows that each have one class or value, and notes on what was left out."""
        if schema := self.schema():
            return rereading.read_labelled(self.data, schema, self.options)
        if targets := self.about.get("targets"):
            return several.read(self.labelled_arrays(), targets, "new"), ()
        names = self.about["class_names"]
        if self.are_images and names:
            rows = finding.read_labelled(self.data, self.shape, names)
            return replace(rows, x=self._scaled(np.asarray(rows.x))), ()
        x, y = labelled.checked(*self.labelled_arrays(), "new")
        if y.dtype.kind in "iu" and not any(name.lstrip("-").isdigit() for name in names):
            names = [str(index) for index in range(len(names))]  # as TFDS numbers them
        return Rows(x, labelled.encode_targets(y, names)), ()

    def _scaled(self, pixels: np.ndarray) -> np.ndarray:
        """Puts an image file's pixels in the range that a user's own model takes."""
        low, high = self.about.get("pixel_range", (0, 255))
        return pixels if (low, high) == (0, 255) else pixels * np.float32((high - low) / 255) + low
