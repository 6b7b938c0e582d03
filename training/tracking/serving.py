"""Describes the MLflow model around an export: its code, schemas, example and words."""

import inspect
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from keras import tree
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType, Array, DataType

from keras_lbd.models.inference.batches import conform
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.serving.export import DEFAULT_SAMPLES, input_names
from keras_lbd.models.serving.table_encoder import TableEncoder
from keras_lbd.training.dataset import Inputs, take
from keras_lbd.training.evaluation import forms
from keras_lbd.training.evaluation.unfamiliar import novelty_names
from keras_lbd.training.pages import markdown
from keras_lbd.training.tasks import task_of
from keras_lbd.training.tasks.base import ServedColumn

_EXAMPLE_ROWS, _MOST_DESCRIBED_COLUMNS = 3, 40
_TYPES = {
    "bool": "boolean",
    "int32": "integer",
    "int64": "long",
    "float32": "float",
    "float64": "double",
}


def config_of(model: Predictor) -> dict[str, Any]:
    """Gives what `served_model.py` must know, as JSON values."""
    novelty = [
        ServedColumn(each, form="text" if each == "unfamiliar_because" else "value")
        for each in novelty_names(model)
    ]
    columns = list(map(asdict, task_of(model).served_columns(model) + novelty))
    arrays = {} if isinstance(model.encoder, TableEncoder) else input_names(model._input_specs())
    return json.loads(
        json.dumps({"columns": columns, "headers": _headers(model), "arrays": arrays})
    )


def write_code(folder: Path) -> Path:
    """Writes `served_model.py` with `forms.py` inside it."""
    path, shared = folder / "served_model.py", inspect.getsource(forms)
    code = Path(__file__).with_name(path.name).read_text(encoding="utf-8")
    path.write_text(code.replace(f"from {forms.__name__} import made", shared), encoding="utf-8")
    return path


def example_of(model: Predictor, inputs: Inputs) -> Any:
    """Gives the first few rows, as the model takes them."""
    rows = take(inputs, slice(_EXAMPLE_ROWS))
    if isinstance(rows, dict):
        return pd.DataFrame(rows)
    dense = rows.toarray() if hasattr(rows, "toarray") else rows
    return conform(dense, model._input_specs())


def signature_of(
    model: Predictor, config: dict[str, Any], returns: dict[str, Any]
) -> ModelSignature:
    """`returns` has the type and shape of each of the export's outputs."""
    specs, headers = model._input_specs(), config["headers"]
    if config["arrays"]:
        each = zip(config["arrays"], tree.flatten(specs), strict=True)
        inputs: list[Any] = [
            _tensor(x, name if tree.is_nested(specs) else None) for name, x in each
        ]
    else:
        # Any type: MLflow would refuse a whole number for a double, and the model reads text too.
        # Only a column that has two spellings may go by either.
        either = {*headers, *headers.values()}
        inputs = [ColSpec(AnyType(), name, name not in either) for name in (*specs, *headers)]
    one_row = {
        name: np.full(
            [size or 1 for size in shape],
            b"" if kind == "string" else 0,
            object if kind == "string" else kind,
        )
        for name, (kind, shape) in returns.items()
    }
    outputs: list[Any] = [
        _column(each["name"], forms.made(each, one_row)) for each in config["columns"]
    ]
    params = [ParamSpec("samples", "integer", DEFAULT_SAMPLES), ParamSpec("seed", "long", 0)]
    if model.calibration.has_every_level:
        params.append(ParamSpec("level", "double", model.calibration.level))
    return ModelSignature(Schema(inputs), Schema(outputs), ParamSchema(params))


def description_of(model: Predictor, run_id: str, signature: ModelSignature) -> str:
    """Gives Markdown on how to load and serve the model."""
    uri = f"runs:/{run_id}/model"
    usage = [
        f'mlflow.pyfunc.load_model("{uri}").predict(rows)  # needs no keras-lbd',
        f'keras_lbd.load("{run_id[:8]}").predict(rows)',
        f"mlflow models serve -m {uri} --env-manager local --host 127.0.0.1",
    ]
    takes = "It takes arrays of the shapes in its signature."
    if isinstance(model.encoder, TableEncoder):
        columns = model.encoder.columns[:_MOST_DESCRIBED_COLUMNS]
        kinds = markdown.plain(", ".join(f"{x.name[:40]} ({x.kind})" for x in columns))
        more = ", ..." if model.encoder.columns[_MOST_DESCRIBED_COLUMNS:] else ""
        takes = f"It takes a table, with null for a missing cell. Its columns are {kinds}{more}."
    params = ", ".join(f"`{each.name}`" for each in signature.params)
    gives = f"It gives each row's prediction and uncertainty, and its params are {params}."
    return f"{takes} {gives}\n\n{markdown.code(usage)}"


def _tensor(spec: Any, name: str | None) -> TensorSpec:
    dtype = np.dtype(str if spec.dtype == "string" else spec.dtype.name)
    return TensorSpec(dtype, tuple(size or -1 for size in spec.shape), name)


def _column(name: str, values: np.ndarray) -> ColSpec:
    kind: Any = DataType[_TYPES.get(values.dtype.name, "string")]
    for _ in values.shape[1:]:
        kind = Array(kind)
    return ColSpec(kind, name)


def _headers(model: Predictor) -> dict[str, str]:
    """Gives the column for each header that the training file spelt in another way."""
    columns = (model.metadata.get("schema") or {}).get("columns", ())
    return {column["header"]: column["name"] for column in columns if "header" in column}
