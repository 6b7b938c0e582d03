"""Stores a trained model: the `.keras` file, the SavedModel, and an MLflow model that serves it."""

import csv
import inspect
import io
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import keras
import mlflow
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import tree
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType, Array, DataType

from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.ensemble import Model
from keras_lbd.models.export.saved_model import input_names, read_manifest
from keras_lbd.models.posthoc import adaptive, risk
from keras_lbd.models.posthoc.conformal import LEVEL_STEPS
from keras_lbd.models.tabular.columns import ColumnEncoding
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.models.tabular.vocabulary import Vocabulary
from keras_lbd.models.zoo.forecaster import Forecaster
from keras_lbd.training import errors, pages
from keras_lbd.training.analysis import shapley
from keras_lbd.training.analysis.explain import Columns, has_columns
from keras_lbd.training.config import bounds
from keras_lbd.training.data import panel, time_grid
from keras_lbd.training.data.dataset import DataSpec
from keras_lbd.training.data.tables.schema import Column
from keras_lbd.training.evaluation import output_columns
from keras_lbd.training.evaluation.heads import heads_of
from keras_lbd.training.evaluation.unfamiliar import novelty_names
from keras_lbd.training.files import EXPORTED_MODEL, exported_files, write_export, writing_to
from keras_lbd.training.libraries import environment
from keras_lbd.training.tasks import task_of
from keras_lbd.training.tasks.base import ServedColumn
from keras_lbd.training.tasks.classification import with_native_types
from keras_lbd.training.tracking import store
from keras_lbd.training.tracking.writer import RunWriter, Writer, shortened, tag_value
from keras_lbd.training.workers import has_second_process, in_background

_MAX_DESCRIBED_COLUMNS = 40
_TYPES = {
    "bool": "boolean",
    "int32": "integer",
    "int64": "long",
    "float32": "float",
    "float64": "double",
}

_COLUMN_TYPES = {"number": "double", "boolean": "boolean", "date": "datetime"}  # or else string

_MAX_SENT_BYTES = 50_000_000
_NO_PROJECT_FILES = {"MLFLOW_UV_AUTO_DETECT": "false", "MLFLOW_LOG_UV_FILES": "false"}

Exported = Callable[[], dict[Path, bytes]]  # waits for a SavedModel's files


def config_of(model: Model) -> dict[str, Any]:
    """Returns what `served_model.py` must know, as JSON values."""
    novelty = [
        ServedColumn(each, form="text" if each == "unfamiliar_because" else "value")
        for each in novelty_names(model)
    ]
    columns = list(map(asdict, task_of(model).served_columns(model) + novelty))
    arrays = (
        {} if isinstance(model.encoder, TableEncoder) else input_names(model.predictor.input_specs)
    )
    config = {
        "columns": columns,
        "headers": _headers(model),
        "arrays": arrays,
        "levels": _level_range(model),
        "reasons": _for_reasons(model),
        "lost_in_csv": _levels_lost_in_csv(model),
        "any_type": _columns_of_any_type(model),
    }
    return json.loads(json.dumps(config))


def write_code(folder: Path, name: str = "served_model.py") -> Path:
    """Writes a served model's file, with the text of each module that it imports from us."""
    path = folder / name
    code = Path(__file__).with_name(path.name).read_text(encoding="utf-8")
    for module in (output_columns, shapley, risk, bounds, errors, panel, adaptive, time_grid):
        statement = rf"from {module.__name__} import (?:\([^)]*\)|.*)"
        first, *others = re.split(statement, code)  # the text goes where it is first imported
        code = "".join([first, inspect.getsource(module) if others else "", *others])
    path.write_text(code, encoding="utf-8")
    return path


def example_of(model: Model) -> Any:
    """Makes up one row, since a real one would go to everyone who gets the model.

    A table's row has each column's rounded mean or commonest level. An array is all zeros.
    A forecaster gets a short, constant series.
    """
    if isinstance(model, Forecaster):
        spec = panel.SeriesSpec.from_json(model.metadata["series"])
        times = spec.grid.times_at(max(spec.ends.values()) + np.arange(3), np.array(0))
        column = {spec.time: spec.grid.written(times, pd.Series([""]), 0), spec.target: 1.0}
        return pd.DataFrame(dict.fromkeys(spec.series, "example") | column)
    if isinstance(model.encoder, TableEncoder):
        row = model.encoder.decode(np.zeros((1, len(model.encoder.indicators))))
        cells = {k: x if isinstance(x, str) else float(f"{x:.3g}") for k, (x,) in row.items()}
        return pd.DataFrame([cells], dtype=object)  # MLflow takes a number for a string only so
    shape = model.predictor.row_shape
    if not shape or None in shape or not model.predictor.input_specs.dtype.is_floating:
        return None
    return np.zeros((1, *shape), model.predictor.input_specs.dtype.name)


def signature_of(model: Model, config: dict[str, Any], returns: dict[str, Any]) -> ModelSignature:
    """Returns the MLflow signature. `returns` has the dtype and shape of each exported output."""
    specs = model.predictor.input_specs
    if config["arrays"]:
        each = zip(config["arrays"], tree.flatten(specs), strict=True)
        inputs: list[Any] = [
            _tensor(x, name if tree.is_nested(specs) else None) for name, x in each
        ]
    else:
        inputs = _table_inputs(model, config)
    one_row = {
        name: np.full(
            [size or 1 for size in shape],
            b"" if kind == "string" else 0,
            object if kind == "string" else kind,
        )
        for name, (kind, shape) in returns.items()
    }
    outputs: list[Any] = [
        _column(each["name"], output_columns.made(each, one_row)) for each in config["columns"]
    ]
    params = [ParamSpec("samples", "integer", DEFAULT_SAMPLES), ParamSpec("seed", "long", 0)]
    # MLflow drops a param that is not declared, so one that this model must refuse is declared too.
    if "level" in task_of(model).predict_flags:
        params.append(ParamSpec("level", "double", model.calibration.level))
        # 0 and the empty text leave the run's own bounds.
        params += [ParamSpec(name, "double", 0.0) for name in ("max_error", "bound_confidence")]
        params += [ParamSpec(name, "string", "") for name in ("tolerance", "min_recall")]
    if "reasons" in task_of(model).predict_flags:
        params.append(ParamSpec("reasons", "integer", 0))
    return ModelSignature(Schema(inputs), Schema(outputs), ParamSchema(params))


def forecaster_signature(model: Forecaster) -> ModelSignature:
    """Returns the signature from a history to the rows that follow it."""
    spec = panel.SeriesSpec.from_json(model.metadata["series"])
    keys = [ColSpec(AnyType(), name) for name in (*spec.series, spec.time)]
    others = (
        ColSpec(AnyType(), x, x == spec.target) for x in (spec.target, *spec.known, *spec.fixed)
    )
    outputs = (ColSpec("double", name) for name in ("prediction", "lower", "upper"))
    params = [ParamSpec("samples", "integer", DEFAULT_SAMPLES), ParamSpec("seed", "long", 0)]
    params.append(ParamSpec("level", "double", model.calibration.level))
    return ModelSignature(Schema([*keys, *others]), Schema([*keys, *outputs]), ParamSchema(params))


def description_of(model: Model, run_id: str, signature: ModelSignature) -> str:
    """Returns Markdown on how to load and serve the model."""
    uri = f"runs:/{run_id}/model"
    usage = [
        f'mlflow.pyfunc.load_model("{uri}").predict(rows)  # needs no keras-lbd',
        f'keras_lbd.load("{run_id[:8]}").predict(rows)',
        store.serving_command(uri),
    ]
    takes = "It takes arrays of the shapes in its signature."
    if isinstance(model.encoder, TableEncoder):
        columns = model.encoder.columns[:_MAX_DESCRIBED_COLUMNS]
        kinds = pages.plain(", ".join(f"{x.name[:40]} ({x.kind})" for x in columns))
        more = ", ..." if model.encoder.columns[_MAX_DESCRIBED_COLUMNS:] else ""
        takes = f"It takes a table, with null for a missing cell. Its columns are {kinds}{more}."
    params = ", ".join(f"`{each.name}`" for each in signature.params)
    gives = f"It gives each row's prediction and uncertainty, and its params are {params}."
    if isinstance(model, Forecaster):
        takes = "It takes each series' history, and any future rows with a null target."
        gives = f"It gives the rows that follow, with their intervals, and its params are {params}."
    return f"{takes} {gives}\n\n{pages.code(usage)}"


def _table_inputs(model: Model, config: dict[str, Any]) -> list[ColSpec]:
    """Declares a table's columns as the served model takes them."""
    assert isinstance(model.encoder, TableEncoder)
    types, headers = dict.fromkeys(config["any_type"], AnyType()), config["headers"]
    either = {*headers, *headers.values()}  # a column that has two spellings may go by either
    return [
        ColSpec(types.get(headers.get(name, name), "string"), name, name not in either)
        for name in (*model.encoder.specs, *headers)
    ]


def _with_real_types(inputs: Schema, model: Model) -> Schema:
    """Gives each column of any type the one that it had in training, for people to read.

    The served model still takes any type there; see `_take_any_type` in `served_model.py`.
    """
    if not isinstance(model.encoder, TableEncoder):
        return inputs
    types = {x.name: _COLUMN_TYPES.get(x.kind, "string") for x in model.encoder.columns}
    types |= {header: types.get(name, "string") for header, name in _headers(model).items()}
    return Schema(
        [
            ColSpec(types.get(x.name, "string"), x.name, x.required) if x.type == AnyType() else x
            for x in inputs
        ]
    )


def _columns_of_any_type(model: Model) -> list[str]:
    """Names the columns whose cells MLflow should hand to the served model as they come.

    The server lets pandas type such a column of a CSV, which turns `0117` into 117. So a column in
    which that would change the answer is left out, and MLflow reads it as text.
    """
    if not isinstance(model.encoder, TableEncoder):
        return []
    as_text = {x.name for x in _table_columns(model) if x.decimal == "," and x.marks_thousands}
    as_text |= {x.name for x in model.encoder.coded if _has_levels_that_pandas_changes(x)}
    as_text |= set(_levels_lost_in_csv(model))
    return [name for name in model.encoder.specs if name not in as_text]


def _has_levels_that_pandas_changes(column: ColumnEncoding) -> bool:
    typed = {text: x for text, x in _as_pandas_reads(column).items() if not isinstance(x, str)}
    # Beside a gap or a fraction, a whole number becomes a float.
    rows = [
        [text, str(x), str(x if isinstance(x, bool) else float(x))] for text, x in typed.items()
    ]
    if not rows:
        return False
    codes = Vocabulary([column]).codes(tf.reshape(rows, (-1, 1))).numpy().reshape(-1, 3)
    return bool((codes != codes[:, :1]).any())


def _levels_lost_in_csv(model: Model) -> dict[str, str]:
    """Returns, for each column that has one, a level such as `None` that pandas reads as a gap."""
    columns = model.encoder.coded if isinstance(model.encoder, TableEncoder) else []
    return {
        column.name: text
        for column in columns
        for text, value in _as_pandas_reads(column).items()
        if pd.isna(value)
    }


def _as_pandas_reads(column: ColumnEncoding) -> dict[str, Any]:
    """Returns what `read_csv` makes of each level. It knows `None` and `NA`, but not `none`."""
    levels = [text for level in column.levels for text in level if text]
    texts = [case(text) for text in levels for case in (str.upper, str.title, str)]
    if not texts:
        return {}
    csv.writer(line := io.StringIO()).writerow(texts)
    row = pd.read_csv(io.StringIO(line.getvalue()), header=None).astype(object).iloc[0]
    return dict(zip(texts, row, strict=True))


def _level_range(model: Model) -> list[float]:
    """Returns the lowest and highest level at which the export gives finite bounds."""
    calibration = model.calibration
    if not calibration.has_every_level:
        return [calibration.level] * 2
    steps = [len(x.half_widths) for x in calibration.parts or [calibration] if x.half_widths]
    return [1 / LEVEL_STEPS, min([LEVEL_STEPS - 1, *steps]) / LEVEL_STEPS]


def _for_reasons(model: Model) -> dict[str, Any] | None:
    """Describes the columns and outputs that reasons speak of, if the model can give any."""
    if not has_columns(model) or model.background is None:
        return None
    columns = Columns(model)
    outputs = [
        {
            "suffix": head.named(""),
            "mean": head.served("mean"),
            "width": head.likelihood.predicted_width(),
            "class_names": head.class_names,
        }
        for head in heads_of(model)
    ]
    return {"columns": columns.described(), "owners": columns.owners.tolist(), "outputs": outputs}


def _for_bounds(model: Model) -> dict[str, Any]:
    """Returns what the served model needs to apply other bounds than the run's."""
    targets = []
    for head in heads_of(model) if model.calibration.has_risk_counts else ():
        own, labels = head.calibration, with_native_types(np.array(head.class_names, object))
        decision = ServedColumn(head.named("decision"), "decision", "label", labels=labels.tolist())
        scored = ("mean", "network_mean", "std", "distance_std")
        targets.append(
            {
                "name": head.name,
                "classes": list(map(str, head.class_names)),
                "bounds": asdict(own.bounds),
                "costs": list(own.costs),
                "counts": [each.risk_counts for each in (own, own.new_groups) if each],
                "outputs": {name: head.served(name) for name in scored},
                "accept": head.named("accept"),
                "decision": asdict(decision),
            }
        )
    return {"targets": targets, "members": len(model.predictor.members)}


def _tensor(spec: Any, name: str | None) -> TensorSpec:
    dtype = np.dtype(str if spec.dtype == "string" else spec.dtype.name)
    return TensorSpec(dtype, tuple(size or -1 for size in spec.shape), name)


def _column(name: str, values: np.ndarray) -> ColSpec:
    kind: Any = DataType[_TYPES.get(values.dtype.name, "string")]
    for _ in values.shape[1:]:
        kind = Array(kind)
    return ColSpec(kind, name)


def _headers(model: Model) -> dict[str, str]:
    """Returns the column for each header that the training file spelt in another way."""
    return {x.header: x.name for x in _table_columns(model) if x.header is not None}


def _table_columns(model: Model) -> tuple[Column, ...]:
    schema = DataSpec.from_metadata(model.metadata).schema
    return schema.columns if schema else ()


def log_model_file(writer: Writer, model: keras.Model, folder: str = "") -> None:
    """Logs the file that `lbd predict`, `evaluate` and `export` start from."""
    tags = {store.MODEL_TAG: "true"} if isinstance(model, Model) and not folder else {}
    with writer.files("artifacts", folder=folder or None, tags=tags) as files:
        model.save(files / store.MODEL_FILE)
        writer.keep_model(files / store.MODEL_FILE)


def start_export(writer: RunWriter) -> Exported | None:
    """Has a second process export the logged file, if there is one and the model is small."""
    if not has_second_process() or writer.model_file.stat().st_size > _MAX_SENT_BYTES:
        return None
    return in_background(partial(exported_files, writer.model_file.read_bytes()))


def log_servable(
    writer: RunWriter,
    model: Model,
    name: str,
    tags: Mapping[str, str],
    exported: Exported | None = None,
) -> None:
    """Logs the export and an MLflow model that serves it, after `log_model_file`.

    Args:
        exported: The result of `start_export`, if that was called.
    """
    name = shortened(re.sub(r"[^\w-]+", "_", name))  # MLflow allows few other characters
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, store.SAVED_MODEL_FOLDER)
        if exported:
            for path, content in exported().items():
                with writing_to(folder):
                    (folder / path).parent.mkdir(parents=True, exist_ok=True)
                    (folder / path).write_bytes(content)
        else:
            write_export(model, folder, saved=writer.model_file)
        with writer.files("artifacts", folder=store.SAVED_MODEL_FOLDER, tags={}) as files:
            shutil.copytree(folder, files, dirs_exist_ok=True)
        (folder / EXPORTED_MODEL).unlink()  # serving has no use for it
        # The counts are too long for the config, which is part of `MLmodel`.
        (folder / "assets.extra/risk.json").write_text(json.dumps(_for_bounds(model)))
        if isinstance(model, Forecaster):  # its answers are not one to a row
            config: dict[str, Any] = {"half_widths": list(model.calibration.half_widths)}
            code = write_code(Path(scratch), "served_forecaster.py")
            signature = forecaster_signature(model)
        else:
            config, code = config_of(model), write_code(Path(scratch))
            signature = signature_of(model, config, read_manifest(folder)["returns"])
        words = description_of(model, writer.run_id, signature)
        tags = {**tags, "task": model.metadata.get("task", "own"), store.DESCRIPTION_TAG: words}
        tags = {key: tag_value(value) for key, value in tags.items()}
        # MLflow would copy the lock file and `pyproject.toml` of whatever project the user is in.
        with writer.files("model", name=name, tags=tags) as files, environment(_NO_PROJECT_FILES):
            mlflow.pyfunc.save_model(
                files,
                python_model=str(code),
                artifacts={"saved_model": str(folder)},
                model_config=config,
                signature=signature,
                input_example=example_of(model),
                pip_requirements=[f"{each}=={version(each)}" for each in ("tensorflow", "pandas")],
            )
            _finish_description(files, _with_real_types(signature.inputs, model))


def _finish_description(folder: Path, inputs: Schema) -> None:
    """Declares the inputs in `MLmodel`, and removes the paths that its files were copied from.

    Loading ignores those paths. Saving would have refused an example that is not of these types.
    """
    description = mlflow.models.Model.load(folder)
    description.signature.inputs = inputs
    flavor = description.flavors[mlflow.pyfunc.FLAVOR_NAME]
    flavor["model_code_path"] = Path(flavor["model_code_path"]).name
    for artifact in flavor["artifacts"].values():
        artifact["uri"] = artifact["path"]
    description.save(folder / "MLmodel")
