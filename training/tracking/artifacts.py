"""Stores a trained model: the `.keras` file, the SavedModel, and an MLflow model that serves it."""

import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
from mlflow import MlflowClient
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec

from keras_lbd.models.export import DEFAULT_SAMPLES
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.data.dataset import Inputs
from keras_lbd.training.locate import EXPORTED_MODEL
from keras_lbd.training.tracking import store

MODEL_URI_TAG = "keras_lbd.model_uri"


def log_keras_file(client: MlflowClient, run_id: str, model: Predictor) -> None:
    """Logs the file that `lbd predict`, `evaluate` and `export` start from."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, store.MODEL_FILE))
        client.log_artifact(run_id, str(path))
    client.set_tag(run_id, store.MODEL_TAG, "true")


def log_servable(client: MlflowClient, run_id: str, model: Predictor, example: Inputs) -> str:
    """Logs the SavedModel and the MLflow model to the active run. Returns the latter's URI."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, store.SAVED_MODEL_FOLDER)
        model.export(folder)
        rows = pd.DataFrame(example) if isinstance(example, dict) else example.astype("float32")
        logged = mlflow.pyfunc.log_model(
            name="model",
            python_model=str(Path(__file__).with_name("served_model.py").resolve()),
            artifacts={"saved_model": str(folder)},
            signature=_signature(rows),
            input_example=rows,
            pip_requirements=[f"{name}=={version(name)}" for name in ("tensorflow", "pandas")],
        )
        model.save(folder / EXPORTED_MODEL)
        client.log_artifacts(run_id, str(folder), store.SAVED_MODEL_FOLDER)
    client.set_tag(run_id, MODEL_URI_TAG, logged.model_uri)
    return logged.model_uri


def _signature(rows: Any) -> ModelSignature:
    if isinstance(rows, pd.DataFrame):
        # Optional, which is how MLflow lets a cell be null.
        kinds = {name: "double" if rows[name].dtype == float else "string" for name in rows}
        inputs: list[Any] = [ColSpec(kind, name, required=False) for name, kind in kinds.items()]
    else:
        inputs = [TensorSpec(rows.dtype, (-1, *rows.shape[1:]))]
    params = [ParamSpec("samples", "integer", DEFAULT_SAMPLES), ParamSpec("seed", "long", 0)]
    return ModelSignature(Schema(inputs), params=ParamSchema(params))
