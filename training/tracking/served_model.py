"""An MLflow model around a SavedModel.

MLflow copies this file into each logged model and runs it there, so it must not import keras-lbd.
"""

import json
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
        mean = outputs.pop("mean")
        if (task := self.manifest.get("task")) in ("segmentation", "density", "ranking"):
            # A cell holds the row's whole map, latent vector or list of items.
            if task == "ranking":
                outputs["top_items"] = np.vectorize(bytes.decode)(outputs.pop("top_item_ids"))
            elif task == "segmentation":
                labels = np.array(self.manifest["class_names"], int)
                outputs |= {"prediction": labels[mean.argmax(-1)], "confidence": mean.max(-1)}
            return pd.DataFrame({name: outputs[name].tolist() for name in sorted(outputs)})
        if not (classes := self.manifest.get("class_names")):
            return pd.DataFrame({"prediction": mean} | dict(sorted(outputs.items())))
        names = np.array(classes, object)
        columns: dict[str, Any] = {"prediction": names[mean.argmax(1)], "confidence": mean.max(1)}
        columns |= {name: outputs[name] for name in ("entropy", "mutual_information")}
        if "prediction_set" in outputs:
            columns["prediction_set"] = ["|".join(names[row]) for row in outputs["prediction_set"]]
        columns |= {f"probability_{name}": mean[:, i] for i, name in enumerate(classes)}
        return pd.DataFrame(columns)


mlflow.models.set_model(ServedModel())
