"""A stored model, ready for new rows."""

import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from mlflow.entities import Run

from keras_lbd.models.predictions import ClassPrediction
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.data import arrays, npz
from keras_lbd.training.data.dataset import Inputs, Rows
from keras_lbd.training.data.sources import check_file
from keras_lbd.training.data.tables import prediction as tables
from keras_lbd.training.data.tables.options import TableOptions, is_table
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.data.tables.writing import join_outputs
from keras_lbd.training.defaults import check_positive
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation import scoring
from keras_lbd.training.evaluation.advice import coverage_warnings
from keras_lbd.training.evaluation.classification import prediction_sets
from keras_lbd.training.locate import EXPORTED_MODEL
from keras_lbd.training.tracking import store

_CHUNK_ROWS = 10_000


class TrainedModel:
    """What `keras_lbd.train` and `keras_lbd.load` return.

    Attributes:
        model: The Keras model, with `predict_distribution`.
        run_id: Of its MLflow run; None if it was loaded from an exported folder.
        metrics: The run's test metrics.
    """

    def __init__(
        self, model: Predictor, run_id: str | None = None, metrics: dict[str, float] | None = None
    ) -> None:
        self.model, self.run_id, self.metrics = model, run_id, metrics or {}
        stored = model.metadata.get("schema")
        self._schema = Schema.from_json(stored) if stored else None

    def __repr__(self) -> str:
        rounded = {name: float(f"{value:.4g}") for name, value in self.metrics.items()}
        return f"TrainedModel(run_id={self.run_id!r}, metrics={rounded})"

    def predict(self, data: Any, **reading: Any) -> pd.DataFrame:
        """Every row of `data`, in order, with the prediction and its uncertainty added.

        Args:
            data: A DataFrame or table file; for a model trained on arrays, an array or `.npz`.
            **reading: `encoding`, `decimal` or `date_order`, for a file that is ambiguous.
        """
        chunks = predicted_chunks(self, data, TableOptions(**reading))
        return pd.concat(chunks, ignore_index=not isinstance(data, pd.DataFrame))

    def evaluate(self, data: Any, **reading: Any) -> dict[str, float]:
        """The test metrics on new labelled rows: a table, an `.npz` file or `(x, y)`."""
        return evaluate(self, data, TableOptions(**reading))[0].metrics

    def export(self, folder: str | Path) -> None:
        """Writes a SavedModel, which `load` and `lbd predict` open too."""
        folder = Path(folder).expanduser()
        try:
            self.model.export(folder)
            self.model.save(folder / EXPORTED_MODEL)
        except OSError as error:
            raise UserError(f"Cannot export: {error}") from error


def open_trained(path: Path, run: Run | None) -> TrainedModel:
    """Opens what `model_file` found."""
    if run is None:
        return TrainedModel(_open(path))
    return TrainedModel(_open(path), run.info.run_id, store.test_metrics(run))


def predicted_chunks(
    trained: TrainedModel, data: Any, options: TableOptions
) -> Iterator[pd.DataFrame]:
    """The rows of `TrainedModel.predict`, a few thousand at a time."""
    _check_source(trained, data)
    if trained._schema:
        for cells, columns in tables.read_chunks(data, trained._schema, options, _CHUNK_ROWS):
            yield join_outputs(cells, _outputs(trained.model, columns))
        return
    x = (
        npz.read_inputs(data)
        if isinstance(data, str | Path)
        else arrays.checked_inputs(data, "new")
    )
    for start in range(0, len(x), _CHUNK_ROWS):
        yield pd.DataFrame(_outputs(trained.model, x[start : start + _CHUNK_ROWS]))


def evaluate(
    trained: TrainedModel, data: Any, options: TableOptions
) -> tuple[scoring.Scores, tuple[str, ...], list[str]]:
    """The scores on labelled rows, with notes on the rows and warnings."""
    _check_source(trained, data)
    model = trained.model
    if "class_names" not in model.metadata:
        raise UserError("This model was not trained by `lbd train`. Use its own `evaluate` method.")
    names = model.metadata["class_names"]
    if trained._schema:
        rows, notes = tables.read_labelled(data, trained._schema, options)
    else:
        rows, notes = _labelled_arrays(data, names), ()
    if not names and model.likelihood.target.log:
        check_positive(rows.y)
    scores = scoring.score(rows.y, _predict(model, rows.x), model.calibration, names)
    return scores, notes, coverage_warnings(scores, len(rows), model.calibration.level)


def _labelled_arrays(data: Any, class_names: list[str]) -> Rows:
    x, y = npz.read_labelled(data) if isinstance(data, str | Path) else data
    x, y = arrays.checked(x, y, "test")
    if y.dtype.kind in "iu" and not any(name.lstrip("-").isdigit() for name in class_names):
        class_names = [str(index) for index in range(len(class_names))]  # as TFDS numbers them
    return Rows(x, arrays.encode_targets(y, class_names))


def _check_source(trained: TrainedModel, data: Any) -> None:
    is_path = isinstance(data, str | Path)
    if is_path:
        check_file(str(data))
    if trained._schema and not (is_table(data) if is_path else isinstance(data, pd.DataFrame)):
        raise UserError("This model was trained on a table. Give it a table with the same columns.")
    if not trained._schema and is_path and is_table(data):
        raise UserError("This model was trained on arrays. Give it an .npz file with an array 'x'.")


def _predict(model: Predictor, x: Inputs) -> Any:
    try:
        return model.predict_distribution(x)
    except ValueError as error:  # rows of another shape
        raise UserError(str(error)) from error


def _outputs(model: Predictor, x: Inputs) -> dict[str, np.ndarray]:
    prediction = _predict(model, x)
    mean = prediction.mean
    if mean.ndim != (2 if isinstance(prediction, ClassPrediction) else 1):
        raise UserError("This model has several outputs per row. Use its `predict_distribution`.")
    if not isinstance(prediction, ClassPrediction):
        lower, upper = prediction.interval(model.calibration.level)
        spreads = {"std": prediction.std, "epistemic_std": prediction.epistemic_std}
        return {"prediction": mean, **spreads, "lower": lower, "upper": upper}
    mean = np.hstack([1 - mean, mean]) if mean.shape[1] == 1 else mean
    names = np.array(model.metadata.get("class_names") or range(mean.shape[1]), object)
    outputs = {
        "prediction": _typed(names)[mean.argmax(axis=1)],
        "confidence": mean.max(axis=1),
        "entropy": prediction.entropy,
        "mutual_information": prediction.mutual_information,
    }
    if thresholds := model.calibration.set_thresholds:
        sets = prediction_sets(mean, thresholds)
        outputs["prediction_set"] = np.array(["|".join(names[row]) for row in sets], object)
    return outputs | {f"probability_{name}": mean[:, index] for index, name in enumerate(names)}


def _typed(names: np.ndarray) -> np.ndarray:
    """Classes that were numbers or booleans as such again, if that keeps their spelling."""
    for kind in (int, float, {"True": True, "False": False}.__getitem__):
        with suppress(KeyError, ValueError):
            if all(str(kind(name)) == str(name) for name in names):
                return np.array([kind(name) for name in names])
    return names


def _open(path: Path) -> Predictor:
    try:
        model = keras.saving.load_model(path.resolve(), safe_mode=True)
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        reason = str(error).strip().splitlines()[-1][:300]
        raise UserError(
            f"Cannot open {path.name}: {reason}\nIf it is damaged, export it again. If it has "
            "layers of your own, import them and use `keras_lbd.load` from Python."
        ) from error
    if not isinstance(model, Predictor):
        raise UserError(f"{path.name} holds a plain Keras model. Wrap it in BayesianModel first.")
    return model
