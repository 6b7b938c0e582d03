"""A stored model, ready for new rows."""

import zipfile
from pathlib import Path
from typing import Any

import keras
import pandas as pd
from mlflow.entities import Run

from keras_lbd.models.predictor import Predictor
from keras_lbd.training import predicting
from keras_lbd.training.data.tables.options import TableOptions
from keras_lbd.training.errors import UserError
from keras_lbd.training.tracking import store
from keras_lbd.training.tracking.artifacts import write_export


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

    def __repr__(self) -> str:
        rounded = {name: float(f"{value:.4g}") for name, value in self.metrics.items()}
        return f"TrainedModel(run_id={self.run_id!r}, metrics={rounded})"

    def predict(self, data: Any, *, top: int | None = None, **reading: Any) -> pd.DataFrame:
        """Every row of `data`, in order, with the prediction and its uncertainty added.

        Args:
            data: A DataFrame or table file; for a model trained on arrays, an array, an `.npz`
                file or images.
            top: For a recommender, which returns a row for each user and item, how many items.
            **reading: `encoding`, `decimal` or `date_order`, for a file that is ambiguous.
        """
        chunks = predicting.predicted_chunks(self.model, data, TableOptions(**reading), top)
        keeps_index = isinstance(data, pd.DataFrame) and bool(self.model.metadata.get("schema"))
        return pd.concat(chunks, ignore_index=not keeps_index)

    def evaluate(self, data: Any, **reading: Any) -> dict[str, float]:
        """The test metrics on new labelled rows: a table, an `.npz` file, images or `(x, y)`."""
        return predicting.evaluate(self.model, data, TableOptions(**reading))[0].metrics

    def export(self, folder: str | Path) -> None:
        """Writes a SavedModel, which `load` and `lbd predict` open too."""
        write_export(self.model, Path(folder).expanduser())


def open_trained(path: Path, run: Run | None) -> TrainedModel:
    """Opens what `model_file` found."""
    if run is None:
        return TrainedModel(_open(path))
    return TrainedModel(_open(path), run.info.run_id, store.test_metrics(run))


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
