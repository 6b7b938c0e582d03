"""An MLflow model around a SavedModel.

Each logged model gets a copy of this file, and must not need keras-lbd. In that copy, the text of
each of our modules takes the place of the import from it.
"""

import json
import re
from decimal import Decimal
from inspect import currentframe
from itertools import dropwhile, takewhile
from numbers import Real
from pathlib import Path
from traceback import walk_stack
from typing import Any

import mlflow
import numpy as np
import pandas as pd
import tensorflow as tf
from mlflow.pyfunc import PythonModel
from mlflow.types.schema import AnyType, ColSpec, Schema

from keras_lbd.models.posthoc.risk import Bounds, RiskControl
from keras_lbd.training.analysis.shapley import (
    MAX_REASONS,
    cells_to_show,
    format_cell,
    likeliest_class,
    reason_sentences,
    shapley_values,
)
from keras_lbd.training.config.bounds import BOUND_SETTINGS, BoundOptions, check_samples
from keras_lbd.training.evaluation.output_columns import made

_MAX_SAMPLES, _USUAL_SAMPLES = 100_000, 50
_NOVELTY = ("novelty", "unfamiliar", "unfamiliar_because")


class ServedModel(PythonModel):
    """Takes a table under its original column names, or an array. Returns a row for each row."""

    def load_context(self, context: Any) -> None:
        folder = Path(context.artifacts["saved_model"])
        self.manifest = json.loads((folder / "assets.extra/keras_lbd.json").read_bytes())
        self.config = context.model_config
        self.risk = json.loads((folder / "assets.extra/risk.json").read_bytes())
        self.saved = tf.saved_model.load(str(folder))
        _take_any_type(self.config["any_type"], self.config["headers"])

    # Arrays arrive here too, but MLflow warns of any annotation that would say so, and of none.
    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        params = self._check_params(params or {})
        bounds = self._check_bounds(params)
        sampling = {
            "samples": tf.constant(params["samples"], "int32"),
            "seed": tf.constant(params["seed"], "int64"),
        }
        signature = "sample"
        if params["level"] != self.manifest["level"]:
            signature = "at_level"
            sampling[self.manifest["level_input"]] = tf.constant(params["level"], "float32")
        try:
            inputs = self._to_tensors(model_input)
            outputs = self._call(signature, **inputs, **sampling)
        except tf.errors.InvalidArgumentError as error:
            raise _bad_request(_assertion_message(error)) from None
        columns = {each["name"]: made(each, outputs) for each in self.config["columns"]}
        _check_finite(columns)
        # `lbd predict` puts the columns on novelty last.
        novelty = {name: columns.pop(name) for name in _NOVELTY if name in columns}
        for target, own in zip(self.risk["targets"], bounds, strict=False):
            columns |= _bounded_columns(target, own, outputs)
        if params["reasons"]:
            columns |= self._reasons(inputs, outputs, params["reasons"])
        columns |= novelty
        return pd.DataFrame({k: v.tolist() if v.ndim > 1 else v for k, v in columns.items()})

    def _call(self, signature: str, **inputs: tf.Tensor) -> dict[str, np.ndarray]:
        outputs = self.saved.signatures[signature](**inputs)
        return {name: values.numpy() for name, values in outputs.items()}

    def _check_params(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns all params, and refuses one that is out of range. MLflow checks their types."""
        defaults = {
            "samples": _USUAL_SAMPLES,
            "seed": 0,
            "level": self.manifest["level"],
            "reasons": 0,
        }
        params = defaults | {name: value for name, value in given.items() if value is not None}
        if params["reasons"] and not self.config["reasons"]:
            raise _bad_request("This model has no columns to give `reasons` by. Leave it out.")
        ranges = {
            "samples": (1, _MAX_SAMPLES, ""),
            "seed": (-(2**63), 2**63 - 1, ""),
            "level": (*self.config["levels"], ", which is what its calibration vouches for"),
            "reasons": (0, MAX_REASONS, ""),
        }
        for name, (low, high, why) in ranges.items():
            if not low <= params[name] <= high:
                raise _bad_request(
                    f"The param `{name}` must be from {low} to {high}{why}. "
                    f"Received: {params[name]}"
                )
        return params

    def _check_bounds(self, params: dict[str, Any]) -> list[Bounds]:
        """Returns each target's bounds if a param changes them. The export applies its own."""
        targets = self.risk["targets"]
        try:
            options = BoundOptions(*(params.get(name) or None for name in BOUND_SETTINGS))
            if options and not targets:
                raise ValueError("This model keeps no counts of its errors, so it has no bounds.")
            if options or any(Bounds(**each["bounds"]).is_set for each in targets):
                check_samples(params["samples"], self.risk["members"], _USUAL_SAMPLES)
            if not options:
                return []
            classes = {each["name"]: each["classes"] for each in targets}
            return [Bounds(**x) for x in options.applied(classes, [x["bounds"] for x in targets])]
        except ValueError as error:
            # The messages name flags, which are params here.
            words = re.sub(r"--([a-z-]+)", lambda x: f"`{x[1].replace('-', '_')}`", str(error))
            raise _bad_request(words) from None

    def _reasons(
        self, inputs: dict[str, tf.Tensor], outputs: dict[str, np.ndarray], count: int
    ) -> dict[str, np.ndarray]:
        about, encoded = self.config["reasons"], self._call("encode", **inputs)
        classes = [
            likeliest_class(outputs[each["mean"]]) if each["class_names"] else None
            for each in about["outputs"]
        ]
        network = _ExportedNetwork(self.saved, about["owners"], about["outputs"])
        values = shapley_values([network], encoded["features"], encoded["background"], classes)
        texts = {
            column: inputs[name].numpy() for column, name in self.manifest.get("inputs", {}).items()
        }

        prose = {
            number: [text.decode() for text in texts[each["name"]]]
            for number, each in enumerate(about["columns"])
            if each["display"] == "words"
        }

        def encode(rows: np.ndarray, column: int, others: list[str]) -> np.ndarray:
            cells = {name: tf.gather(each, rows) for name, each in inputs.items()}
            cells[self.manifest["inputs"][about["columns"][column]["name"]]] = tf.constant(others)
            return self._call("encode", **cells)["features"]

        def describe_cell(row: int, column: int) -> str:
            described = about["columns"][column]
            text = texts[described["name"]][row].decode() if described["display"] == "text" else ""
            return format_cell(
                described, encoded["values"][row, column], words.get((row, column), text)
            )

        reasons: dict[str, np.ndarray] = {}
        for number, output in enumerate(about["outputs"]):
            own, explained = values[number], classes[number]
            words = cells_to_show([network], own, count, number, explained, prose, encode)
            found = reason_sentences(own, count, describe_cell, output["class_names"], explained)
            reasons |= {name + output["suffix"]: sentences for name, sentences in found.items()}
        return reasons

    def _to_tensors(self, rows: Any) -> dict[str, tf.Tensor]:
        specs = self.saved.signatures["sample"].structured_input_signature[1]
        if arrays := self.config["arrays"]:  # the signature's name for each of the user's
            given = rows if isinstance(rows, dict) else dict.fromkeys(arrays, rows)
            return {
                x: tf.constant(np.asarray(given[name]), specs[x].dtype)
                for name, x in arrays.items()
            }
        rows = rows.rename(columns=self.config["headers"])
        if absent := [column for column in self.manifest["inputs"] if column not in rows]:
            raise _bad_request(
                f"The column {absent[0]!r} is missing. Send null for a value that is unknown."
            )
        if rows.columns.has_duplicates:
            twice = rows.columns[rows.columns.duplicated()][0]
            raise _bad_request(f"The column {twice!r} is there under two spellings. Send one.")
        for column, level in self.config["lost_in_csv"].items():
            # A CSV's gaps arrive as NaN among objects, and JSON's as None or in a column of text.
            if rows[column].dtype == object and any(x != x for x in rows[column]):
                raise _bad_request(
                    f"In a CSV request, MLflow reads {level!r} as an empty cell, but {column!r} "
                    "has that category. Send these rows as JSON."
                )
        cells = {name: rows[column] for column, name in self.manifest["inputs"].items()}
        numbers = {name: cells.pop(name) for name in list(cells) if specs[name].dtype != tf.string}
        texts = {name: tf.constant(_texts(column), tf.string) for name, column in cells.items()}
        return texts | self._numbers(numbers)

    def _numbers(self, columns: dict[str, pd.Series]) -> dict[str, tf.Tensor]:
        """Returns the number columns as tensors. The SavedModel parses any cell that is text."""
        if not columns:
            return {}
        numbers, texts = map(
            np.column_stack, zip(*map(_split_numbers_and_text, columns.values()), strict=True)
        )
        if (has_text := texts != "").any():
            read = self.saved.signatures["read_numbers"](cells=tf.constant(texts, tf.string))
            numbers = np.where(has_text, read["numbers"], numbers)
        return dict(zip(columns, map(tf.constant, numbers.T), strict=True))


class _ExportedNetwork:
    """The export without dropout, as `shapley_values` takes it. A term is a column's features."""

    def __init__(self, saved: Any, owners: list[int], outputs: list[dict[str, Any]]) -> None:
        self.width, self._answer = len(owners), saved.signatures["without_dropout"]
        self._is_own = np.arange(max(owners) + 1)[:, None] == owners
        self._ends = np.cumsum([output["width"] for output in outputs])[:-1]

    def terms(self, features: np.ndarray) -> np.ndarray:
        return features[:, None] * self._is_own

    def answers(self, sums: np.ndarray) -> list[np.ndarray]:
        means = self._answer(features=tf.constant(sums.reshape(-1, self.width)))["mean"].numpy()
        return np.split(means.reshape(*sums.shape[:-1], -1), self._ends, axis=-1)


class _Unchecked(AnyType):
    """A type that is shown as it was declared, but that MLflow neither checks nor converts to."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def to_dict(self) -> dict[str, str]:
        return {"type": self.name}


def _take_any_type(columns: list[str], headers: dict[str, str]) -> None:
    """Keeps MLflow from enforcing these columns' types, since the model checks every cell itself.

    MLflow would refuse whole numbers or `12 kg` for a double, and read `no` as true. It does not
    hand a model its signature, so that is taken from the call that is loading the model.
    """

    def unchecked(column: Any) -> Any:
        if headers.get(column.name, column.name) not in columns:
            return column
        return ColSpec(_Unchecked(column.to_dict()["type"]), column.name, column.required)

    def is_mlflows(frame: Any) -> bool:
        return frame.f_globals.get("__name__", "").startswith("mlflow.")

    frames = (frame for frame, _ in walk_stack(currentframe()))
    callers = dropwhile(lambda frame: not is_mlflows(frame), frames)
    for frame in takewhile(is_mlflows, callers if columns else ()):
        for found in frame.f_locals.values():
            if isinstance(found, mlflow.models.Model) and found.signature:
                found.signature.inputs = Schema(list(map(unchecked, found.signature.inputs)))


def _bounded_columns(
    target: dict[str, Any], bounds: Bounds, outputs: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Returns one target's `decision` and `accept` under other bounds than the export's."""
    own = {name: outputs.get(served) for name, served in target["outputs"].items()}
    own = {name: x for name, x in own.items() if x is not None}
    own["unfamiliar"] = outputs.get("unfamiliar")

    def by_group(rule: Any) -> np.ndarray:
        known, *new = (rule(RiskControl(x, bounds, target["costs"]), own) for x in target["counts"])
        return np.where(outputs["new_group"], new[0].T, known.T).T if new else known

    columns = {}
    if bounds.min_recall is not None:
        decisions = {"decision": by_group(RiskControl.preferences).argmax(axis=1)}
        columns[target["decision"]["name"]] = made(target["decision"], decisions)
    if bounds.max_error is not None:
        columns[target["accept"]] = by_group(RiskControl.accept)
    return columns


def _bad_request(message: str) -> Exception:
    """Makes the error that a server answers with a 400, where any other would lose its message."""
    return mlflow.MlflowException.invalid_parameter_value(message)


def _check_finite(columns: dict[str, np.ndarray]) -> None:
    """Refuses an answer that JSON cannot hold."""
    for name, values in columns.items():
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            row = np.argwhere(~np.isfinite(values))[0, 0]
            raise _bad_request(
                f"Row {row + 1} has no finite `{name}`. Check it for missing or extreme values."
            )


def _assertion_message(error: tf.errors.OpError) -> str:
    """Extracts an assertion's message, whose parts TensorFlow brackets and escapes."""
    if "assertion failed: " not in error.message:
        return error.message
    parts = error.message.rpartition("assertion failed: ")[2].splitlines()[0]
    escaped = parts.removeprefix("[").removesuffix("]").replace("] [", " ")
    return escaped.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def _texts(cells: pd.Series) -> np.ndarray:
    if any(isinstance(cell, list | dict | np.ndarray) for cell in cells):
        raise _bad_request(f"A cell of {cells.name!r} holds several values. Send one in each cell.")
    texts = (cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in cells)
    texts = (cell.start_time if isinstance(cell, pd.Period) else cell for cell in texts)
    return np.array(["" if pd.isna(cell) else str(cell) for cell in texts], object)


def _split_numbers_and_text(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cells that are numbers, with NaN for the others, and those others as text."""
    if cells.dtype.kind in "iuf":
        return cells.to_numpy(float, na_value=np.nan), np.full(len(cells), "", object)
    is_number = np.array(
        [isinstance(c, Real | Decimal) and not isinstance(c, bool) for c in cells], bool
    )
    numbers = cells.astype(object).where(is_number).to_numpy(float, na_value=np.nan)
    return numbers, np.where(is_number, "", _texts(cells))


mlflow.models.set_model(ServedModel())
