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
from keras_lbd.training.evaluation.unfamiliar import novelty_names
from keras_lbd.training.files import EXPORTED_MODEL, writing_to
from keras_lbd.training.tasks import task_of
from keras_lbd.training.tasks.classification import typed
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
    dtype = "float64" if model.encoder else "float32"
    rows = pd.DataFrame(example) if isinstance(example, dict) else example.astype(dtype)
    columns = task_of(model).served_columns(model) + novelty_names(model)
    serving = {"columns": columns, "headers": _headers(model)}
    serving["labels"] = typed(np.array(model.metadata["class_names"], object)).tolist()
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
                model_config=serving,
                signature=_signature(model, rows),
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


def _signature(model: Predictor, example: Any) -> ModelSignature:
    if isinstance(example, pd.DataFrame):
        # Any type, since the model reads cells itself, and optional, so that a cell may be null.
        names = [*example, *_headers(model)]
        inputs: list[Any] = [ColSpec(AnyType(), name, required=False) for name in names]
    else:
        inputs = [TensorSpec(example.dtype, (-1, *example.shape[1:]))]
    params = [ParamSpec("samples", "integer", DEFAULT_SAMPLES), ParamSpec("seed", "long", 0)]
    return ModelSignature(Schema(inputs), params=ParamSchema(params))


def _headers(model: Predictor) -> dict[str, str]:
    """Gives the column for each header that the training file spelt in another way."""
    columns = (model.metadata["schema"] or {}).get("columns", ())
    return {column["header"]: column["name"] for column in columns if "header" in column}
