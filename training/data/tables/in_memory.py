"""Inputs and targets that come apart, as scikit-learn hands them over, read as one table."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.training.data.arrays.labelled import TEST_FRACTION, check_enough
from keras_lbd.training.data.tables.loading import load_table
from keras_lbd.training.data.tables.rereading import read_inputs
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.data.tables.table import name_key
from keras_lbd.training.dataset import Dataset, Inputs
from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.settings.table_options import TableOptions


def dataset_of(
    x: np.ndarray | pd.DataFrame,
    y: np.ndarray,
    class_names: tuple[str, ...],
    config: RunConfig,
    holds_out_test: bool,
) -> tuple[RunConfig, Dataset]:
    """Gives the config with its target named, and the data. `y` has indices into any classes."""
    if len(x) != len(y):
        raise UserError(f"X has {len(x):,} rows, but y has {len(y):,}.")
    check_enough(len(y))
    frame, target = _as_frame(x), "target"
    while target in map(name_key, frame.columns):
        target += "s"
    config = replace(config, target=target)
    options = replace(config.table_options(), missing_in_targets=False)
    if isinstance(x, np.ndarray):  # no column of an array is an id
        options = replace(options, types=(*(f"{name}=number" for name in frame), *options.types))
    share = TEST_FRACTION if holds_out_test else 0
    dataset = load_table(frame.assign(**{target: y}), None, options, config.split_seed, share)
    schema = (dataset.schema or {}) | {"class_names": list(class_names)}
    return config, replace(dataset, class_names=class_names, schema=schema)


def new_inputs(x: np.ndarray | pd.DataFrame, about: dict[str, Any]) -> Inputs:
    """Reads new rows as the model's own were. An array's columns are taken in order."""
    schema = Schema.from_json(about["schema"])
    frame = _as_frame(x).set_axis([column.name for column in schema.columns], axis=1)
    return read_inputs(frame, schema, TableOptions())


def with_weight_column(x: Any, about: dict[str, Any]) -> Any:
    """Puts back the column of row weights if new rows lack it, since a prediction needs none."""
    schema = Schema.from_json(about["schema"])
    names = [column.name for column in schema.columns]
    if schema.weight is None or np.shape(x)[1:] != (len(names) - 1,):
        return x
    place, name = names.index(schema.weight.name), schema.weight.header or schema.weight.name
    if not isinstance(x, pd.DataFrame):
        return np.insert(x, place, 1, axis=1)
    if name_key(name) not in map(name_key, x.columns):
        (x := x.copy(deep=False)).insert(place, name, 1.0)
    return x


def _as_frame(x: np.ndarray | pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(x).add_prefix("x") if isinstance(x, np.ndarray) else x
