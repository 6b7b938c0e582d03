"""An MLflow model around a SavedModel.

Each logged model gets a copy of this file, and must not need keras-lbd. In that copy, the text of
`forms.py` takes the place of the one import from it.
"""

import json
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
import tensorflow as tf
from mlflow.pyfunc import PythonModel

from keras_lbd.training.evaluation.forms import made


class ServedModel(PythonModel):
    """Takes a table under its original column names, or an array. Returns a row for each row."""

    def load_context(self, context: Any) -> None:
        folder = Path(context.artifacts["saved_model"])
        self.manifest = json.loads((folder / "assets.extra/keras_lbd.json").read_bytes())
        self.config = context.model_config
        self.saved = tf.saved_model.load(str(folder))

    # Arrays arrive here too, but MLflow warns of any annotation that would say so, and of none.
    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        params = params or {}
        sampling = {
            "samples": tf.constant(params.get("samples", 50), "int32"),
            "seed": tf.constant(params.get("seed", 0), "int64"),
        }
        signature = "sample"
        if params.get("level", self.manifest["level"]) != self.manifest["level"]:
            signature = "at_level"
            sampling[self.manifest["level_input"]] = tf.constant(params["level"], "float32")
        try:
            outputs = self.saved.signatures[signature](**self._tensors(model_input), **sampling)
        except tf.errors.InvalidArgumentError as error:  # so that a server answers 400, not 500
            raise mlflow.MlflowException.invalid_parameter_value(_reason(error)) from None
        outputs = {name: values.numpy() for name, values in outputs.items()}
        columns = {each["name"]: made(each, outputs) for each in self.config["columns"]}
        return pd.DataFrame({k: v.tolist() if v.ndim > 1 else v for k, v in columns.items()})

    def _tensors(self, rows: Any) -> dict[str, tf.Tensor]:
        specs = self.saved.signatures["sample"].structured_input_signature[1]
        if arrays := self.config["arrays"]:  # the signature's name for each of the user's
            given = rows if isinstance(rows, dict) else dict.fromkeys(arrays, rows)
            return {
                x: tf.constant(np.asarray(given[name]), specs[x].dtype)
                for name, x in arrays.items()
            }
        rows = rows.rename(columns=self.config["headers"])
        if absent := [column for column in self.manifest["inputs"] if column not in rows]:
            raise mlflow.MlflowException.invalid_parameter_value(
                f"The column {absent[0]!r} is missing. Send null for a value that is unknown."
            )
        cells = {name: rows[column] for column, name in self.manifest["inputs"].items()}
        numbers = {name: cells.pop(name) for name in list(cells) if specs[name].dtype != tf.string}
        texts = {name: tf.constant(_texts(column), tf.string) for name, column in cells.items()}
        return texts | self._numbers(numbers)

    def _numbers(self, columns: dict[str, pd.Series]) -> dict[str, tf.Tensor]:
        """Numbers pass as they are, and the SavedModel reads any cell that is text."""
        if not columns:
            return {}
        numbers, texts = map(np.column_stack, zip(*map(_split, columns.values()), strict=True))
        if (has_text := texts != "").any():
            read = self.saved.signatures["read_numbers"](cells=tf.constant(texts, tf.string))
            numbers = np.where(has_text, read["numbers"], numbers)
        return dict(zip(columns, map(tf.constant, numbers.T), strict=True))


def _reason(error: tf.errors.OpError) -> str:
    """TensorFlow puts each part of an assertion's message in brackets, with its bytes escaped."""
    parts = error.message.rpartition("assertion failed: ")[2].splitlines()[0]
    escaped = parts.removeprefix("[").removesuffix("]").replace("] [", " ")
    return escaped.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def _texts(cells: pd.Series) -> np.ndarray:
    texts = (cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in cells)
    texts = (cell.start_time if isinstance(cell, pd.Period) else cell for cell in texts)
    return np.array(["" if pd.isna(cell) else str(cell) for cell in texts], object)


def _split(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Gives the cells that are numbers, with NaN for the others, and those others as text."""
    if cells.dtype.kind in "iuf":
        return cells.to_numpy(float, na_value=np.nan), np.full(len(cells), "", object)
    is_number = np.array(
        [isinstance(c, Real | Decimal) and not isinstance(c, bool) for c in cells], bool
    )
    numbers = cells.astype(object).where(is_number).to_numpy(float, na_value=np.nan)
    return numbers, np.where(is_number, "", _texts(cells))


mlflow.models.set_model(ServedModel())
