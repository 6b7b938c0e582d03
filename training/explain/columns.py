"""A model's inputs as named columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.models.asking import input_shape_of
from keras_lbd.models.by_column import ByColumn
from keras_lbd.models.inference.background import features_by_column
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.serving.table_encoder import TableEncoder
from keras_lbd.models.serving.vocabulary import gap_code
from keras_lbd.training.dataset import Inputs
from keras_lbd.training.errors import UserError
from keras_lbd.training.explain.shapley import number_text

MOST_ARRAY_FEATURES = 255  # an array with more is taken for an image


@dataclass(frozen=True)
class Cells:
    """One column of some rows.

    Attributes:
        shown: The cells as they were read: numbers with NaN for missing, or else text.
        order: For numbers, dates and times, a number that ranks each. A category has none.
    """

    shown: np.ndarray
    order: np.ndarray | None
    keeps_case: bool = False

    def levels(self) -> pd.Series:
        """Returns a category's cells in one spelling for each level."""
        return pd.Series(self.shown) if self.keeps_case else pd.Series(self.shown).str.lower()

    def text(self, row: int) -> str:
        """Writes one cell for a reader."""
        cell = self.shown[row]
        if isinstance(cell, str):
            return cell or "missing"
        return "missing" if np.isnan(cell) else number_text(cell)


def has_columns(model: Predictor) -> bool:
    """Says whether the model takes a table or a short flat row, and gives plain answers."""
    shape = input_shape_of(model)
    is_flat = len(shape) == 1 and (shape[0] or np.inf) <= MOST_ARRAY_FEATURES
    is_flat = is_flat and model._input_specs().dtype.is_floating
    is_plain = all(part.has_one_answer for part in model.likelihood.parts())
    return is_plain and (isinstance(model.encoder, TableEncoder) or is_flat)


class Columns:
    """The columns of one model.

    Attributes:
        names: The user's names, or `feature 0`, `feature 1`, ... for an array.
        owners: For each encoded feature, the number of its column.
    """

    def __init__(self, model: Predictor) -> None:
        if not has_columns(model):
            raise UserError(
                "Only a classifier or regressor of tables, or of flat rows with up to "
                f"{MOST_ARRAY_FEATURES} features, has columns to explain it by."
            )
        self._model, self._table = model, None
        if isinstance(model.encoder, TableEncoder):
            self._table = model.encoder
            self.names = [column.name for column in self._table.read_order]
            self.owners = self._table.owners()
        else:
            self.owners = np.arange(input_shape_of(model)[0])
            self.names = [f"feature {index}" for index in self.owners]

    def networks(self) -> list[ByColumn]:
        """Gives each of the model's networks, ready for many passes."""
        model, columns = self._model, features_by_column(self.owners)
        return [ByColumn(x, columns, model.calibration) for x in getattr(model, "members", [model])]

    def features(self, x: Inputs) -> np.ndarray:
        """Encodes the rows as the networks take them."""
        encoder = self._model.encoder
        return np.asarray(encoder.encode(x) if encoder else x, "float32")

    def described(self) -> list[dict[str, Any]]:
        """Describes each column as `shapley.cell_text` takes it, in JSON values."""
        if self._table is None:
            return [{"name": name, "kind": "number"} for name in self.names]
        measured = [{"name": x.name, "kind": x.kind} for x in self._table.measured]
        coded = [
            {"name": x.name, "kind": x.kind, "gap_code": gap_code(x)} for x in self._table.coded
        ]
        return measured + coded

    def values(self, x: Inputs) -> np.ndarray:
        """Returns `(rows, columns)` of what the model reads: numbers, and the codes of levels."""
        return np.hstack(self._table.read(x)) if self._table else np.asarray(x, "float64")  # type: ignore[arg-type]

    def cells(self, x: Inputs) -> dict[str, Cells]:
        """Gives each column's cells."""
        if self._table is None:
            each = zip(self.names, np.asarray(x, "float64").T, strict=True)
            return {name: Cells(cells, cells) for name, cells in each}
        names = (column.name for column in self._table.measured)
        orders = dict(zip(names, np.asarray(self._table.read(x).numbers).T, strict=True))  # type: ignore[arg-type]
        return {
            c.name: Cells(x[c.name], orders.get(c.name), c.keeps_case)
            for c in self._table.read_order
        }
