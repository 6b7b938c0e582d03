"""Stores a trained model: the `.keras` file, the SavedModel, and an MLflow model that serves it."""

import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import keras
import mlflow
import numpy as np
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType

from keras_lbd.models.predictor import Predictor
from keras_lbd.models.serving.export import DEFAULT_SAMPLES, drafted
from keras_lbd.training.dataset import Inputs, take
from keras_lbd.training.files import EXPORTED_MODEL, writing_to
from keras_lbd.training.tasks import task_of
from keras_lbd.training.tracking import store
from keras_lbd.training.tracking.writer import RunWriter, Writer

_EXAMPLE_ROWS = 3


def log_model_file(writer: Writer, model: keras.Model, folder: str = "") -> None:
    """Logs the file that `lbd predict`, `evaluate` and `export` start from."""
    tags = {store.MODEL_TAG: "true"} if isinstance(model, Predictor) and not folder else {}
    with writer.files("artifacts", folder=folder or None, tags=tags) as files:
        model.save(files / store.MODEL_FILE)
        writer.keep_model(files / store.MODEL_FILE)


def log_servable(writer: RunWriter, model: Predictor, inputs: Inputs) -> None:
    """Logs the export and an MLflow model that serves it, after `log_model_file`."""
    example = take(inputs, slice(_EXAMPLE_ROWS))
    example = example.toarray() if hasattr(example, "toarray") else example
    rows = pd.DataFrame(example) if isinstance(example, dict) else example.astype("float32")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, store.SAVED_MODEL_FOLDER)
        write_export(model, folder, writer.model_file)
        with writer.files("artifacts", folder=store.SAVED_MODEL_FOLDER, tags={}) as files:
            shutil.copytree(folder, files, dirs_exist_ok=True)
        (folder / EXPORTED_MODEL).unlink()  # serving has no use for it
        with writer.files("model") as files:
            mlflow.pyfunc.save_model(
                files,
                python_model=str(Path(__file__).with_name("served_model.py").resolve()),
                artifacts={"saved_model": str(folder)},
                model_config={"columns": task_of(model).served_columns(model)},
                signature=_signature(inputs),
                input_example=rows,
                pip_requirements=[f"{name}=={version(name)}" for name in ("tensorflow", "pandas")],
            )


def write_export(model: Predictor, folder: Path, saved: Path | None = None) -> None:
    """The SavedModel, and within it the `.keras` file; a copy of `saved`, if that is given."""
    with writing_to(folder), drafted(folder) as draft:
        model.export(draft)
        if saved:
            shutil.copyfile(saved, draft / EXPORTED_MODEL)
        else:
            model.save(draft / EXPORTED_MODEL)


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
