"""A stored model, ready for new rows."""

import logging
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np
import pandas as pd

from keras_lbd.models.export.files import SAVED_MODEL
from keras_lbd.models.predictor import Predictor
from keras_lbd.training import predicting
from keras_lbd.training.analysis import stored_explanation
from keras_lbd.training.analysis.active_learning import check_count
from keras_lbd.training.analysis.drift_report import measure_drift
from keras_lbd.training.config.options import PredictOptions, TableOptions
from keras_lbd.training.errors import UserError, as_user_error
from keras_lbd.training.evaluation.unfamiliar import Tally
from keras_lbd.training.exporting import write_export
from keras_lbd.training.files import check_plot
from keras_lbd.training.libraries import quiet_libraries
from keras_lbd.training.locate import Located

UserData: TypeAlias = str | Path | pd.DataFrame | np.ndarray | tuple[Any, Any]
Records: TypeAlias = Mapping[str, Any] | pd.Series | list[Mapping[str, Any]]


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

    def predict(
        self,
        data: UserData | Records,
        *,
        level: float | None = None,
        quantile: float | Sequence[float] | None = None,
        samples: int | None = None,
        reasons: int | None = None,
        top: int | None = None,
        one_pass: bool = False,
        encoding: str | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        missing: Sequence[str] = (),
    ) -> pd.DataFrame:
        """Returns every row of `data`, in order, with the prediction and its uncertainty added.

        Args:
            data: A DataFrame, a table's file, or one row as a dict or Series. A model that was
                trained on arrays takes an array, an `.npz` file or images.
            level: The coverage of the intervals or sets, if not the one it was trained for.
            quantile: Adds a regressor's quantile at each of these probabilities.
            samples: How many networks to sample from each member; 50 by default.
            reasons: How many columns to name for each row, of those that moved its answer most.
            top: How many items a recommender returns for each user.
            one_pass: Whether to carry means and variances through the networks, which is faster.
            encoding, decimal, date_order: These settle a file whose spelling is ambiguous.
            missing: Markers of a missing value, beside those of the training file.

        Example:
            >>> keras_lbd.load("latest").predict(houses)[["prediction", "lower", "upper"]]
        """
        options, data = _reading(encoding, decimal, date_order, missing), self._as_rows(data)
        question = PredictOptions(level, quantile, samples, reasons, top, bool(one_pass))
        tally = Tally(self.model)
        chunks = list(predicting.predicted_chunks(self.model, data, options, question, tally))
        _warn_of(tally)
        keeps_index = isinstance(data, pd.DataFrame) and bool(self.model.metadata.get("schema"))
        return pd.concat(chunks, ignore_index=not keeps_index)

    def evaluate(
        self,
        data: UserData | Records,
        *,
        encoding: str | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        missing: Sequence[str] = (),
    ) -> dict[str, float]:
        """Computes the test metrics on new labelled rows. The arguments are as in `predict`.

        Example:
            >>> keras_lbd.load("latest").evaluate("newly_sold.csv")["coverage"]
        """
        options = _reading(encoding, decimal, date_order, missing)
        tally = Tally(self.model)
        scores = predicting.evaluate(self.model, self._as_rows(data), options, tally)[0]
        _warn_of(tally)
        return scores.metrics

    @quiet_libraries()
    def explain(
        self,
        data: UserData | Records | None = None,
        *,
        plot: str | Path | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        missing: Sequence[str] = (),
    ) -> dict[str, Any]:
        """Says how much each column matters, and how well the model does on slices of the rows.

        Args:
            data: Labelled rows that it was not trained on. By default, the run's test rows.
            plot: A `.png` file for a picture of the importance.
            encoding, decimal, date_order, missing: These are as in `predict`.

        Returns:
            What `lbd explain --json` prints, with the `importance` of each column.

        Example:
            >>> keras_lbd.load("latest").explain()["importance"]
            {'tenure': 0.081, 'contract': 0.054, 'gender': 0.0}
        """
        options = _reading(encoding, decimal, date_order, missing)
        picture = check_plot(Path(plot)) if plot else None
        if data is None:
            found = stored_explanation.kept_explanation(self.run_id)
        else:
            found = predicting.explain(self.model, self._as_rows(data), options)[0]
        if picture:
            stored_explanation.draw(found, picture)
        return found

    @quiet_libraries()
    def drift(
        self,
        data: UserData | Records,
        *,
        plot: str | Path | None = None,
        log: bool = False,
        encoding: str | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        missing: Sequence[str] = (),
    ) -> dict[str, Any]:
        """Tests, with no labels, whether the rows still look like the training rows.

        Args:
            data, encoding, decimal, date_order, missing: These are as in `predict`.
            plot: A `.png` file for a picture of the worst columns.
            log: Whether to add the batch to this model's drift run in MLflow.

        Returns:
            What `lbd drift --json` prints, with `drifted` and the `columns` that did.

        Example:
            >>> keras_lbd.load("latest").drift("this_week.csv")["columns"]
            ['tenure']
        """
        options = _reading(encoding, decimal, date_order, missing)
        picture = check_plot(Path(plot)) if plot else None
        found = measure_drift(self.model, self._as_rows(data), options)
        if picture:
            found.draw(picture)
        if log:
            found.log(self.run_id, data)
        return found.to_json()

    def select(
        self,
        data: UserData | Records,
        count: int,
        *,
        wrong_labels: bool = False,
        encoding: str | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        missing: Sequence[str] = (),
    ) -> pd.DataFrame:
        """Returns the rows that would teach the model most if they were labelled.

        Each has its own cells, its `row` among the data, counted from 0, and `selected_because`.

        Args:
            data, encoding, decimal, date_order, missing: These are as in `predict`.
            count: How many rows to choose.
            wrong_labels: Whether to take labelled rows, and list the labels most likely to be
                wrong instead.

        Example:
            >>> keras_lbd.load("latest").select(unlabelled, count=50)
        """
        check_count(count)
        options = _reading(encoding, decimal, date_order, missing)
        return predicting.select(self.model, self._as_rows(data), options, count, wrong_labels)

    @quiet_libraries()
    def export(
        self, folder: str | Path, format: str = SAVED_MODEL, *, one_pass: bool = False
    ) -> None:
        """Writes a SavedModel, which `load` and `lbd predict` open too, or an ONNX or LiteRT file.

        Args:
            folder: A new folder, or for the other formats a new file.
            format: `"tf_saved_model"`, `"onnx"` or `"litert"`; by default, what `folder` ends in.
            one_pass: Whether the export's default answer is that of one pass.
        """
        with as_user_error():
            write_export(self.model, Path(folder).expanduser(), format, one_pass)

    def _as_rows(self, data: Any) -> Any:
        """Makes a DataFrame of one row, of a list of rows, or of a dict of columns."""
        if not (self.model.metadata.get("schema") or "items" in self.model.metadata):
            return data
        if isinstance(data, Mapping) and any(map(np.ndim, data.values())):
            return pd.DataFrame(data)
        if isinstance(data, Mapping | pd.Series):
            return pd.DataFrame([data])
        return pd.DataFrame(data) if isinstance(data, list) else data


def open_trained(found: Located) -> TrainedModel:
    """Opens what `locate_model` found."""
    return TrainedModel(_open(found.path), found.run_id, found.metrics)


def _warn_of(tally: Tally) -> None:
    if tally.is_alarming:
        logging.getLogger(__name__).warning(*tally.summary())


def _reading(
    encoding: str | None, decimal: str | None, date_order: str | None, missing: Sequence[str]
) -> TableOptions:
    return TableOptions(
        missing=(*missing,), encoding=encoding, decimal=decimal, date_order=date_order
    )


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
