"""Stores a trained model: the `.keras` file, the SavedModel, and an MLflow model that serves it."""

import inspect
import json
import shutil
import tempfile
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import keras
import mlflow
import numpy as np
import pandas as pd
from keras import tree
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType

from keras_lbd.models.predictor import Predictor
from keras_lbd.models.serving.export import DEFAULT_SAMPLES, drafted, input_names
from keras_lbd.models.serving.table_encoder import TableEncoder
from keras_lbd.training.dataset import Inputs, take
from keras_lbd.training.evaluation import forms
from keras_lbd.training.evaluation.unfamiliar import novelty_names
from keras_lbd.training.files import EXPORTED_MODEL, writing_to
from keras_lbd.training.tasks import task_of
from keras_lbd.training.tasks.base import ServedColumn
from keras_lbd.training.tracking import store
from keras_lbd.training.tracking.writer import RunWriter, Writer

_EXAMPLE_ROWS = 3


def log_model_file(writer: Writer, model: keras.Model, folder: str = "") -> None:
    """Logs the file that `lbd predict`, `evaluate` and `export` start from."""
    tags = {store.MODEL_TAG: "true"} if isinstance(model, Predictor) and not folder else {}
    with writer.files("artifacts", folder=folder or None, tags=tags) as files:
        model.save(files / store.MODEL_FILE)
        writer.keep_model(files / store.MODEL_FILE)


def log_servable(
    writer: RunWriter, model: Predictor, inputs: Inputs | None = None, name: str = "model"
) -> None:
    """Logs the export and an MLflow model that serves it, after `log_model_file`.

    The first few of `inputs` become the model's example.
    """
    is_table, specs = isinstance(model.encoder, TableEncoder), model._input_specs()
    novelty = [
        ServedColumn(each, form="text" if each == "unfamiliar_because" else "value")
        for each in novelty_names(model)
    ]
    serving = {
        "columns": list(map(asdict, task_of(model).served_columns(model) + novelty)),
        "headers": _headers(model),
        "arrays": {} if is_table else input_names(specs),
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, store.SAVED_MODEL_FOLDER)
        write_export(model, folder, writer.model_file)
        with writer.files("artifacts", folder=store.SAVED_MODEL_FOLDER, tags={}) as files:
            shutil.copytree(folder, files, dirs_exist_ok=True)
        (folder / EXPORTED_MODEL).unlink()  # serving has no use for it
        with writer.files("model", name=name) as files:
            mlflow.pyfunc.save_model(
                files,
                python_model=str(_write_serving_code(Path(scratch))),
                artifacts={"saved_model": str(folder)},
                model_config=json.loads(json.dumps(serving)),
                signature=_signature(model, is_table),
                input_example=None if inputs is None else _example(inputs, specs),
                pip_requirements=[f"{each}=={version(each)}" for each in ("tensorflow", "pandas")],
            )


def write_export(model: Predictor, folder: Path, saved: Path | None = None) -> None:
    """The SavedModel, and within it the `.keras` file; a copy of `saved`, if that is given."""
    with writing_to(folder), drafted(folder) as draft:
        model.export(draft)
        if saved:
            shutil.copyfile(saved, draft / EXPORTED_MODEL)
        else:
            model.save(draft / EXPORTED_MODEL)


def _write_serving_code(folder: Path) -> Path:
    path, shared = folder / "served_model.py", inspect.getsource(forms)
    code = Path(__file__).with_name(path.name).read_text(encoding="utf-8")
    path.write_text(code.replace(f"from {forms.__name__} import made", shared), encoding="utf-8")
    return path


def _example(inputs: Inputs, specs: Any) -> Any:
    rows = take(inputs, slice(_EXAMPLE_ROWS))
    if isinstance(rows, dict):
        return pd.DataFrame(rows)
    return (rows.toarray() if hasattr(rows, "toarray") else rows).astype(specs.dtype.name)


def _signature(model: Predictor, is_table: bool) -> ModelSignature:
    specs = model._input_specs()
    if is_table:
        # Any type, since the model reads cells itself, and optional, so that a cell may be null.
        names = [*specs, *_headers(model)]
        inputs: list[Any] = [ColSpec(AnyType(), name, required=False) for name in names]
    else:
        each = zip(input_names(specs), tree.flatten(specs), strict=True)
        inputs = [_tensor(spec, name if tree.is_nested(specs) else None) for name, spec in each]
    params = [ParamSpec("samples", "integer", DEFAULT_SAMPLES), ParamSpec("seed", "long", 0)]
    if model.calibration.has_every_level:
        params.append(ParamSpec("level", "double", model.calibration.level))
    return ModelSignature(Schema(inputs), params=ParamSchema(params))


def _tensor(spec: Any, name: str | None) -> TensorSpec:
    dtype = np.dtype(str if spec.dtype == "string" else spec.dtype.name)
    return TensorSpec(dtype, tuple(size or -1 for size in spec.shape), name)


def _headers(model: Predictor) -> dict[str, str]:
    """Gives the column for each header that the training file spelt in another way."""
    columns = (model.metadata.get("schema") or {}).get("columns", ())
    return {column["header"]: column["name"] for column in columns if "header" in column}
