"""An MLflow model around a SavedModel.

MLflow copies this file into each logged model and runs it there, so it must not import keras-lbd.
"""

import json
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
import tensorflow as tf
from mlflow.pyfunc import PythonModel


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
        try:
            outputs = self.saved.signatures["sample"](
                **self._tensors(model_input),
                samples=tf.constant(params.get("samples", 50), "int32"),
                seed=tf.constant(params.get("seed", 0), "int64"),
            )
        except tf.errors.InvalidArgumentError as error:  # so that a server answers 400, not 500
            raise mlflow.MlflowException.invalid_parameter_value(_reason(error)) from None
        return self._table({name: values.numpy() for name, values in outputs.items()})

    def _tensors(self, rows: Any) -> dict[str, tf.Tensor]:
        specs = self.saved.signatures["sample"].structured_input_signature[1]
        if "inputs" not in self.manifest:
            return {"inputs": tf.constant(np.asarray(rows), specs["inputs"].dtype)}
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

    def _table(self, outputs: dict[str, np.ndarray]) -> pd.DataFrame:
        """Makes the columns that the model's task named. A cell may hold a whole map or list."""
        mean, names = outputs["mean"], np.array(self.manifest["class_names"], object)
        labels = np.array(self.config["labels"])
        derived: dict[str, Callable[[], Any]] = {
            "prediction": lambda: labels[mean.argmax(-1)] if len(names) else mean,
            "confidence": lambda: mean.max(-1),
            "prediction_set": lambda: ["|".join(names[row]) for row in outputs["prediction_set"]],
            "top_items": lambda: np.vectorize(bytes.decode)(outputs["top_item_ids"]),
            "unfamiliar_because": lambda: [x.decode() for x in outputs["unfamiliar_because"]],
        }
        derived |= {f"probability_{name}": partial(mean.take, i, 1) for i, name in enumerate(names)}
        columns = {
            name: derived[name]() if name in derived else outputs[name]
            for name in self.config["columns"]
        }
        return pd.DataFrame({k: v.tolist() if np.ndim(v) > 1 else v for k, v in columns.items()})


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
