"""Stores a trained model: the `.keras` file, the SavedModel, and an MLflow model that serves it."""

import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import keras
import mlflow
import numpy as np
import pandas as pd
from mlflow import MlflowClient
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType

from keras_lbd.models.export import DEFAULT_SAMPLES
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.data.dataset import Inputs, take
from keras_lbd.training.locate import EXPORTED_MODEL
from keras_lbd.training.tracking import store
from keras_lbd.training.tracking.delivery import MODEL_URI_TAG
from keras_lbd.training.tracking.writer import Writer

_EXAMPLE_ROWS = 3


def log_model_file(writer: Writer, model: keras.Model, folder: str = "") -> None:
    """Logs the file that `lbd predict`, `evaluate` and `export` start from."""
    tags = {store.MODEL_TAG: "true"} if isinstance(model, Predictor) and not folder else {}
    with writer.files("artifacts", folder=folder or None, tags=tags) as files:
        model.save(files / store.MODEL_FILE)
        writer.keep_model(files / store.MODEL_FILE)


def log_keras_file(client: MlflowClient, run_id: str, model: Predictor) -> None:
    """Logs the file that `lbd predict`, `evaluate` and `export` start from."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, store.MODEL_FILE))
        client.log_artifact(run_id, str(path))
    client.set_tag(run_id, store.MODEL_TAG, "true")


def log_servable(client: MlflowClient, run_id: str, model: Predictor, inputs: Inputs) -> str:
    """Logs the SavedModel and the MLflow model to the active run. Returns the latter's URI."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, store.SAVED_MODEL_FOLDER)
        model.export(folder)
        example = take(inputs, slice(_EXAMPLE_ROWS))
        example = example.toarray() if hasattr(example, "toarray") else example
        rows = pd.DataFrame(example) if isinstance(example, dict) else example.astype("float32")
        logged = mlflow.pyfunc.log_model(
            name="model",
            python_model=str(Path(__file__).with_name("served_model.py").resolve()),
            artifacts={"saved_model": str(folder)},
            signature=_signature(inputs),
            input_example=rows,
            pip_requirements=[f"{name}=={version(name)}" for name in ("tensorflow", "pandas")],
        )
        model.save(folder / EXPORTED_MODEL)
        client.log_artifacts(run_id, str(folder), store.SAVED_MODEL_FOLDER)
    client.set_tag(run_id, MODEL_URI_TAG, logged.model_uri)
    return logged.model_uri


def _signature(x: Inputs) -> ModelSignature:
    if isinstance(x, dict):
        # Optional, which is how MLflow lets a cell be null.
        inputs: list[Any] = [ColSpec(_cell_type(x[name]), name, required=False) for name in x]
    else:
        inputs = [TensorSpec(np.dtype("float32"), (-1, *x.shape[1:]))]
    params = [ParamSpec("samples", "integer", DEFAULT_SAMPLES), ParamSpec("seed", "long", 0)]
    return ModelSignature(Schema(inputs), params=ParamSchema(params))


def _cell_type(cells: np.ndarray) -> Any:
    """Any, where pandas may hold integers or booleans, which MLflow refuses to convert."""
    if cells.dtype == float:
        return "double" if np.any(cells % 1 > 0) else AnyType()
    is_text = any(cell not in ("", "true", "false") and not cell.isdigit() for cell in cells)
    return "string" if is_text else AnyType()
