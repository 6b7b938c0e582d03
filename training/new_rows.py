"""Reads rows for a stored model in the way that its training rows were read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.models.predictor import Predictor, input_shape_of
from keras_lbd.models.variational import Vae
from keras_lbd.training.data import arrays, images, interactions, npz, segmentation
from keras_lbd.training.data.dataset import Inputs, Rows, count_rows
from keras_lbd.training.data.sources import check_file
from keras_lbd.training.data.tables import prediction as tables
from keras_lbd.training.data.tables.options import TableOptions, is_table
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.errors import UserError

Notes = tuple[str, ...]

_CHUNK_ROWS, _CHUNK_VALUES = 10_000, 2**24


def input_chunks(
    model: Predictor, data: Any, options: TableOptions
) -> Iterator[tuple[pd.DataFrame, Inputs]]:
    """A few thousand rows at a time: the cells to repeat beside the outputs, and the inputs."""
    if schema := _schema(model, data):
        yield from tables.read_chunks(data, schema, options, _CHUNK_ROWS)
        return
    cells, x = read_arrays(model, data)
    size = int(np.clip(_CHUNK_VALUES // x[0].size, 1, _CHUNK_ROWS))
    for start in range(0, len(x), size):
        yield cells.iloc[start : start + size], x[start : start + size]


def read_arrays(model: Predictor, data: Any) -> tuple[pd.DataFrame, np.ndarray]:
    """The inputs in an array, an `.npz` or images, and for images a column of their names."""
    _check_is_arrays(model, data)
    if _names_images(data):
        files, x = images.read_images(data, input_shape_of(model))
        return pd.DataFrame({"file": files}), x
    x = npz.read_inputs(data) if _is_path(data) else arrays.checked_inputs(data, "new")
    return pd.DataFrame(index=range(len(x))), x


def read_users(model: Predictor, data: Any, options: TableOptions) -> tuple[np.ndarray, Any, Notes]:
    """For a recommender: the users' ids, their items, and notes."""
    if "items" not in model.metadata:
        raise UserError("This model was not trained by `lbd train`. Use its `recommend` method.")
    _check_is_table(data, "a table of users and items")
    return interactions.read_users(data, model.metadata, options)


def scored_rows(model: Predictor, data: Any, options: TableOptions) -> tuple[Rows, Notes]:
    """The rows for `lbd evaluate`, with whatever labels the model's task needs, and notes."""
    about = model.metadata
    if "class_names" not in about:
        raise UserError("This model was not trained by `lbd train`. Use its own `evaluate` method.")
    if "items" in about:
        _, x, notes = read_users(model, data, options)
        rows, skipped = interactions.scorable_users(x)
        return rows, (*notes, *skipped)
    schema, names = _schema(model, data), about["class_names"]
    if isinstance(model, Vae):
        data = data[0] if isinstance(data, tuple) else data
        x = tables.read_inputs(data, schema, options) if schema else read_arrays(model, data)[1]
        return Rows(x, np.zeros(count_rows(x))), ()
    if schema:
        rows, notes = tables.read_labelled(data, schema, options)
    else:
        rows, notes = _labelled_arrays(model, data), ()
    if not names and model.likelihood.target.log:
        arrays.check_positive(rows.y)
    return rows, notes


def _labelled_arrays(model: Predictor, data: Any) -> Rows:
    names = model.metadata["class_names"]
    if _names_images(data) and model.metadata.get("task") == "classification":
        return images.read_labelled(data, input_shape_of(model), names)
    x, y = npz.read_labelled(data) if _is_path(data) else data
    if model.metadata.get("task") == "segmentation":
        return segmentation.labelled_rows(x, y, names, model.metadata["ignore_label"])
    x, y = arrays.checked(x, y, "test")
    if y.dtype.kind in "iu" and not any(name.lstrip("-").isdigit() for name in names):
        names = [str(index) for index in range(len(names))]  # as TFDS numbers them
    return Rows(x, arrays.encode_targets(y, names))


def _schema(model: Predictor, data: Any) -> Schema | None:
    """How the model's table was read, once `data` is seen to be of the kind it was trained on."""
    if stored := model.metadata.get("schema"):
        _check_is_table(data, "a table with the same columns")
        return Schema.from_json(stored)
    _check_is_arrays(model, data)
    return None


def _check_is_arrays(model: Predictor, data: Any) -> None:
    if _is_path(data):
        check_file(str(data))
        if is_table(data):
            raise UserError(
                "This model was trained on arrays. Give it an .npz file with an array 'x'."
            )
    if _names_images(data) and not model.metadata.get("reads_images"):
        raise UserError(
            "This model was not trained on images with pixels from 0 to 255, as image files have. "
            "Give it an .npz file that is scaled as its training rows were."
        )


def _check_is_table(data: Any, wanted: str) -> None:
    if _is_path(data):
        check_file(str(data))
    if not (is_table(data) if _is_path(data) else isinstance(data, pd.DataFrame)):
        raise UserError(f"This model was trained on a table. Give it {wanted}.")


def _is_path(data: Any) -> bool:
    return isinstance(data, str | Path)


def _names_images(data: Any) -> bool:
    return _is_path(data) and images.names_images(data)
