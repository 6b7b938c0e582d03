"""An MLflow model around a forecaster's SavedModel.

Each logged model gets a copy of this file, and must not need keras-lbd. In that copy, the text of
`adaptive.py`, `time_grid.py` and `panel.py` takes the place of the imports from them.
"""

import json
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
import tensorflow as tf
from mlflow.pyfunc import PythonModel

from keras_lbd.models.posthoc.adaptive import Forecasts
from keras_lbd.training.data.panel import Panel, SeriesSpec, SeriesTable
from keras_lbd.training.data.time_grid import as_date_texts

_PARAM_RANGES = {"samples": (1, 100_000), "seed": (-(2**63), 2**63 - 1), "level": (0.001, 0.999)}
_TRUE_WORDS = ("true", "t", "yes", "y", "1")


class ServedForecaster(PythonModel):
    """Takes each series' history, with any future rows. Returns the rows that follow it."""

    def load_context(self, context: Any) -> None:
        folder = Path(context.artifacts["saved_model"])
        self.manifest = json.loads((folder / "assets.extra/keras_lbd.json").read_bytes())
        self.spec = SeriesSpec.from_json(self.manifest["series"])
        self.half_widths = context.model_config["half_widths"]
        self.saved = tf.saved_model.load(str(folder))

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        given = {name: value for name, value in (params or {}).items() if value is not None}
        params = {"samples": 50, "seed": 0, "level": self.manifest["level"]} | given

        def network(windows: dict[str, np.ndarray]) -> Forecasts:
            outputs = self.saved.signatures["sample"](
                **{name: tf.constant(values) for name, values in windows.items()},
                samples=tf.constant(params["samples"], "int32"),
                seed=tf.constant(params["seed"], "int64"),
            )
            fields = ("quantiles", "widths", "resolution", "zero_below")
            return Forecasts(
                **{x: outputs[x].numpy() for x in fields}, half_widths=self.half_widths
            )

        try:
            for name, (low, high) in _PARAM_RANGES.items():
                if not low <= params[name] <= high:
                    raise ValueError(f"The param `{name}` must be from {low} to {high}.")
            panel = Panel.of(self._parsed(model_input), self.spec)
            if panel.empty:
                raise ValueError(f"The series {panel.empty[0]!r} has no value. Leave it out.")
        except ValueError as error:  # a server answers this one with a 400, and its message
            raise mlflow.MlflowException.invalid_parameter_value(str(error)) from None
        cells, outputs = panel.next_rows(network, params["level"])
        return cells.assign(**{f"lbd_{k}" if k in cells else k: x for k, x in outputs.items()})

    def _parsed(self, rows: pd.DataFrame) -> SeriesTable:
        spec, columns = self.spec, {}
        keys = [*spec.series, spec.time]
        if absent := [name for name in (*keys, spec.target) if name not in rows]:
            raise ValueError(f"The column {absent[0]!r} is missing.")
        texts = {name: _texts(rows[name]) for name in keys}
        if gaps := [name for name in keys if (texts[name] == "").any()]:
            raise ValueError(f"The column {gaps[0]!r} has an empty cell. Fill it in.")
        for column in (x for x in spec.schema["columns"] if x["name"] in rows):
            cells = _texts(rows[column["name"]])
            cells = cells.mask(cells.isin(spec.schema["missing"]), "")
            if column["kind"] == "number":
                columns[column["name"]] = _numbers(cells, column.get("decimal"))
            else:
                if column["kind"] == "boolean":
                    cells = cells.mask(cells.str.lower().isin(_TRUE_WORDS), "true")
                columns[column["name"]] = cells.to_numpy(object)
        names = np.full(len(rows), spec.target, object)
        for number, name in enumerate(spec.series):
            names = (names + ", " if number else "") + texts[name].to_numpy(object)
        times, values = self._times(texts[spec.time]), columns.pop(spec.target)
        return SeriesTable(rows[keys], names, times, values, columns, lambda row: f"row {row + 1}")

    def _times(self, texts: pd.Series) -> np.ndarray:
        if self.spec.grid.unit == "number":
            return texts.astype("int64").to_numpy()
        # The local clock counts, as it did in training.
        texts = as_date_texts(texts, self.spec.grid.unit).str.replace(
            r"(:\d\d)(\.\d+)?(Z|[-+]\d\d:?\d\d)$", r"\1", regex=True
        )
        dates = pd.to_datetime(texts, format="ISO8601", errors="coerce")
        if dates.isna().any():
            dates = pd.to_datetime(texts, format="mixed", dayfirst=self.spec.date_order == "dmy")
        return dates.to_numpy("M8[s]").astype("int64")


def _texts(cells: pd.Series) -> pd.Series:
    if isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.start_time
    texts = cells.astype(object).map(str, na_action="ignore").fillna("").astype("str")
    return texts.str.strip().str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)


def _numbers(texts: pd.Series, decimal: str | None) -> np.ndarray:
    if decimal == ",":
        texts = texts.str.replace(r"^(-?\d+),(\d+)$", r"\1.\2", regex=True)
    numbers = pd.to_numeric(texts, errors="coerce").to_numpy(float, na_value=np.nan)
    if (wrong := ~np.isfinite(numbers) & (texts != "").to_numpy()).any():
        raise ValueError(
            f"Row {wrong.argmax() + 1} has {texts[wrong].iloc[0][:80]!r} in {texts.name!r}. Send "
            "a plain number, or null."
        )
    return numbers


mlflow.models.set_model(ServedForecaster())
