"""An MLflow model around a SavedModel.

MLflow copies this file into each logged model and runs it there, so it must not import keras-lbd.
"""

import json
from collections.abc import Callable
from functools import partial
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
        self.columns = context.model_config["columns"]
        self.saved = tf.saved_model.load(str(folder))

    # Arrays arrive here too, but MLflow warns of any annotation that would say so, and of none.
    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        params = params or {}
        outputs = self.saved.signatures["sample"](
            **self._tensors(model_input),
            samples=tf.constant(params.get("samples", 50), "int32"),
            seed=tf.constant(params.get("seed", 0), "int64"),
        )
        return self._table({name: values.numpy() for name, values in outputs.items()})

    def _tensors(self, rows: Any) -> dict[str, tf.Tensor]:
        if "inputs" not in self.manifest:
            return {"inputs": tf.constant(np.asarray(rows, "float32"))}
        specs = self.saved.signatures["sample"].structured_input_signature[1]
        tensors = {}
        for column, name in self.manifest["inputs"].items():
            if column not in rows:
                raise mlflow.MlflowException.invalid_parameter_value(
                    f"The column {column!r} is missing. Send null for a value that is unknown."
                )
            cells = rows[column]
            if specs[name].dtype == tf.string:
                cells = cells.astype(object).where(cells.notna(), "").map(str)
            tensors[name] = tf.constant(
                cells.to_numpy(specs[name].dtype.as_numpy_dtype), specs[name].dtype
            )
        return tensors

    def _table(self, outputs: dict[str, np.ndarray]) -> pd.DataFrame:
        """Makes the columns that the model's task named. A cell may hold a whole map or list."""
        mean, names = outputs["mean"], np.array(self.manifest["class_names"], object)
        labels = names.astype(int) if "ignore_label" in self.manifest else names
        derived: dict[str, Callable[[], Any]] = {
            "prediction": lambda: labels[mean.argmax(-1)] if len(names) else mean,
            "confidence": lambda: mean.max(-1),
            "prediction_set": lambda: ["|".join(names[row]) for row in outputs["prediction_set"]],
            "top_items": lambda: np.vectorize(bytes.decode)(outputs["top_item_ids"]),
        }
        derived |= {f"probability_{name}": partial(mean.take, i, 1) for i, name in enumerate(names)}
        columns = {
            name: derived[name]() if name in derived else outputs[name] for name in self.columns
        }
        return pd.DataFrame({k: v.tolist() if np.ndim(v) > 1 else v for k, v in columns.items()})


mlflow.models.set_model(ServedModel())
