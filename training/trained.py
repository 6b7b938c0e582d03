"""`TrainedModel`: all that the command line and Python do with a model after training."""

import hashlib
import logging
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import keras
import numpy as np
import pandas as pd

from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.ensemble import Model
from keras_lbd.models.export.files import SAVED_MODEL
from keras_lbd.training.analysis.active_learning import check_count, labels_to_check, rows_to_label
from keras_lbd.training.analysis.drift import (
    Comparison,
    Finding,
    Reference,
    columns_of,
    worst_columns,
)
from keras_lbd.training.analysis.explain import Columns
from keras_lbd.training.config.bounds import BoundOptions
from keras_lbd.training.config.options import PredictOptions, TableOptions
from keras_lbd.training.data.dataset import DataSpec, Rows
from keras_lbd.training.data.new_rows import NewRows, Notes
from keras_lbd.training.data.tables.writing import write_table
from keras_lbd.training.errors import UserError, as_user_error
from keras_lbd.training.evaluation import risk
from keras_lbd.training.evaluation.diagnostics import model_coverage_warnings
from keras_lbd.training.evaluation.heads import heads_of
from keras_lbd.training.evaluation.metrics import Scores
from keras_lbd.training.evaluation.plots import importance_figure
from keras_lbd.training.evaluation.unfamiliar import Tally, flagged_share
from keras_lbd.training.files import (
    check_plot,
    check_replaceable,
    replacing_output,
    write_export,
    write_plot,
)
from keras_lbd.training.libraries import own_random_state, quiet_libraries
from keras_lbd.training.locate import ModelFile, stored_explanation
from keras_lbd.training.observer import Observer
from keras_lbd.training.tasks import task_of
from keras_lbd.training.tasks.segmentation import Segmentation
from keras_lbd.training.tasks.supervised import Supervised

if TYPE_CHECKING:
    from keras_lbd.training.update import Update

UserData: TypeAlias = str | Path | pd.DataFrame | np.ndarray | tuple[Any, Any]
Records: TypeAlias = Mapping[str, Any] | pd.Series | list[Mapping[str, Any]]
Tolerance: TypeAlias = float | str | Mapping[str, float | str] | None
MinRecall: TypeAlias = str | Mapping[Any, float | str] | None

_MAX_EXPLAINED_ROWS = 50_000  # so that neither memory nor time grows with the file


@dataclass(frozen=True)
class EvaluationReport:
    """What a model scores on new labelled rows.

    Attributes:
        summary_metrics: The names of the few metrics that matter most.
        notes: What was left out or decided while the rows were read.
        tally: How many of the rows were unfamiliar.
        bounds: Sentences on each bound that held, or was missed only by chance.
    """

    scores: Scores
    summary_metrics: list[str]
    notes: Notes
    warnings: list[str]
    tally: Tally
    bounds: list[str]


@dataclass(frozen=True)
class DriftReport:
    """The drift tests on one batch of rows, with those that found drift first."""

    findings: list[Finding]
    tally: Tally
    reference: Reference

    @property
    def drifted(self) -> bool:
        """Whether any test found more change than chance explains."""
        return any(each.drifted for each in self.findings)

    def plot(self, path: Path) -> None:
        """Writes a plot of the columns that drifted most."""
        write_plot(worst_columns(self.findings), path)

    def log(self, run_id: str | None, data: Any) -> tuple[str, int]:
        """Adds the batch to the model's drift run in MLflow, and returns its id and the step."""
        from keras_lbd.training.tracking.runs import log_drift  # MLflow is slow to import

        # A model has the same reference in its run and in all its exports.
        key = hashlib.sha256(self.reference.to_text().encode()).hexdigest()
        source = {"file": Path(data).name} if isinstance(data, str | Path) else {}
        report, figure = source | self.to_json(), worst_columns(self.findings)
        return log_drift(key, run_id, self._metrics(), report, figure)

    def to_json(self) -> dict[str, Any]:
        """Returns what `lbd drift --json` prints."""
        return {
            "drifted": self.drifted,
            "columns": [each.name for each in self.findings if each.drifted and each.is_column],
            "rows": self.tally.rows,
            **self.tally.to_json(),
            "untested": self.reference.untested,
            "tests": [each.to_json() for each in self.findings],
        }

    def _metrics(self) -> dict[str, float]:
        """Returns the metrics that MLflow charts from batch to batch."""
        metrics = {
            "drifted": float(self.drifted),
            "rows": self.tally.rows,
            "unfamiliar": self.tally.flagged / self.tally.rows,
            "drifted_columns": sum(each.drifted and each.is_column for each in self.findings),
        }
        for each in self.findings:
            metrics[f"{'column' if each.is_column else 'answer'}/{each.name}"] = each.effect
        return metrics


class TrainedModel:
    """A trained model that reads new rows as its training rows were read.

    `keras_lbd.train` and `keras_lbd.load` return one. Its methods are the commands of `lbd`.

    Attributes:
        model: The Keras model, with `predict_distribution`.
        run_id: The id of its MLflow run, or None if it was loaded from an exported folder.
        metrics: The run's test metrics.
        comparison: For a model that `update` returned, a DataFrame with a row for each metric, and
            the columns `previous` and `updated`, on the same test rows. Otherwise None.
    """

    comparison: pd.DataFrame | None = None

    def __init__(
        self, model: Model, run_id: str | None = None, metrics: dict[str, float] | None = None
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
        max_error: float | str | None = None,
        tolerance: Tolerance = None,
        min_recall: MinRecall = None,
        bound_confidence: float | str | None = None,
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
            max_error: Adds `accept`, so that at most this share of the accepted rows is wrong.
            tolerance: How far off a number may be and count as right, such as `5000` or `"10%"`.
            min_recall: Sets `decision` to catch that share of a class, as in `{"fraud": 0.95}`.
            bound_confidence: The probability that a bound is true. These four are by default the
                run's, and the last is otherwise 0.9.
            encoding, decimal, date_order: These settle a file whose spelling is ambiguous.
            missing: Markers of a missing value, beside those of the training file.

        Example:
            >>> import keras_lbd
            >>> from sklearn.datasets import load_diabetes
            >>> rows = load_diabetes(as_frame=True).frame
            >>> run = keras_lbd.train(rows[:300], "target", epochs=1, folds=1, verbose=False)
            >>> run.predict(rows[300:], level=0.8)[["prediction", "lower", "upper"]].shape
            (142, 3)
        """
        reading, data = _reading(encoding, decimal, date_order, missing), self._as_rows(data)
        options = PredictOptions(level, quantile, samples, reasons, top, bool(one_pass))
        tally = Tally(self.model)
        with self.bounded(BoundOptions(max_error, tolerance, min_recall, bound_confidence)):
            chunks = list(self._predict_chunks(data, options, reading, tally))
        _warn_if_unfamiliar(tally)
        keeps_index = isinstance(data, pd.DataFrame) and self._spec().schema is not None
        return pd.concat(chunks, ignore_index=not keeps_index)

    def evaluate(
        self,
        data: UserData | Records,
        *,
        max_error: float | str | None = None,
        tolerance: Tolerance = None,
        min_recall: MinRecall = None,
        bound_confidence: float | str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        missing: Sequence[str] = (),
    ) -> dict[str, float]:
        """Computes the test metrics on new labelled rows. The arguments are as in `predict`.

        With a bound, `max_error_held` or `min_recall_held` is 1 if the rows kept to it, and else 0.

        Example:
            >>> import keras_lbd
            >>> from sklearn.datasets import load_diabetes
            >>> rows = load_diabetes(as_frame=True).frame
            >>> run = keras_lbd.train(rows[:300], "target", epochs=1, folds=1, verbose=False)
            >>> run.evaluate(rows[300:])["coverage"] > 0.7
            True
        """
        with self.bounded(BoundOptions(max_error, tolerance, min_recall, bound_confidence)):
            report = self.evaluation_report(data, _reading(encoding, decimal, date_order, missing))
        _warn_if_unfamiliar(report.tally)
        return report.scores.metrics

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
        """Returns how much each column matters, and how well the model does on slices of the rows.

        Args:
            data: Labelled rows that it was not trained on. By default, the run's test rows.
            plot: A `.png` file for a plot of the importance.
            encoding, decimal, date_order, missing: These are as in `predict`.

        Returns:
            What `lbd explain --json` prints, with the `importance` of each column.

        Example:
            >>> import keras_lbd
            >>> from sklearn.datasets import load_diabetes
            >>> rows = load_diabetes(as_frame=True).frame
            >>> run = keras_lbd.train(rows[:300], "target", epochs=1, folds=1, verbose=False)
            >>> "bmi" in run.explain()["importance"]
            True
        """
        reading = _reading(encoding, decimal, date_order, missing)
        plot_file = check_plot(Path(plot)) if plot else None
        if data is None:
            explanation = stored_explanation(self.run_id)
        else:
            explanation, _ = self.explanation_report(data, reading)
        if plot_file:
            write_plot(importance_figure(explanation), plot_file)
        return explanation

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
            plot: A `.png` file for a plot of the worst columns.
            log: Whether to add the batch to this model's drift run in MLflow.

        Returns:
            What `lbd drift --json` prints, with `drifted` and the `columns` that did.

        Example:
            >>> import keras_lbd
            >>> from sklearn.datasets import load_diabetes
            >>> rows = load_diabetes(as_frame=True).frame
            >>> run = keras_lbd.train(rows[:300], "target", epochs=1, folds=1, verbose=False)
            >>> "bmi" in run.drift(rows[300:].assign(bmi=1.0))["columns"]
            True
        """
        reading = _reading(encoding, decimal, date_order, missing)
        plot_file = check_plot(Path(plot)) if plot else None
        report = self.drift_report(data, reading)
        if plot_file:
            report.plot(plot_file)
        if log:
            report.log(self.run_id, data)
        return report.to_json()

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
            >>> import keras_lbd
            >>> from sklearn.datasets import load_diabetes
            >>> rows = load_diabetes(as_frame=True).frame
            >>> run = keras_lbd.train(rows[:300], "target", epochs=1, folds=1, verbose=False)
            >>> len(run.select(rows[300:].drop(columns="target"), count=5))
            5
        """
        check_count(count)
        reading = _reading(encoding, decimal, date_order, missing)
        choose = labels_to_check if wrong_labels else rows_to_label
        return choose(self.model, self._new_rows(data, reading), count)

    @quiet_libraries()
    def update(
        self,
        data: UserData | Records,
        *,
        calibrate_only: bool = False,
        encoding: str | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        missing: Sequence[str] = (),
    ) -> "TrainedModel":
        """Makes a new run that has learned from new labelled rows. This model stays as it is.

        Args:
            data: At least 30 labelled rows that this model was not trained on.
            calibrate_only: Whether to keep the weights, and correct only the intervals or sets,
                and a shift of the target.
            encoding, decimal, date_order, missing: These are as in `predict`.

        Returns:
            The new run's model. Its `comparison` has both models' metrics on a fifth of the rows.

        Example:
            >>> import keras_lbd
            >>> from sklearn.datasets import load_diabetes
            >>> rows = load_diabetes(as_frame=True).frame
            >>> run = keras_lbd.train(rows[:200], "target", epochs=1, folds=1, verbose=False)
            >>> updated = run.update(rows[200:].assign(target=2 * rows.target), calibrate_only=True)
            >>> errors = updated.comparison.loc["rmse"]
            >>> bool(errors["updated"] < errors["previous"])
            True
        """
        reading = _reading(encoding, decimal, date_order, missing)
        done = self.update_report(data, reading, bool(calibrate_only), _LoggingObserver())
        _LoggingObserver().warn(done.result.warnings)
        updated = TrainedModel(done.result.model, done.result.run_id, done.result.metrics)
        updated.comparison = pd.DataFrame(done.side_by_side)
        return updated

    @quiet_libraries()
    def export(
        self,
        folder: str | Path,
        format: str = SAVED_MODEL,
        *,
        one_pass: bool = False,
        max_error: float | str | None = None,
        tolerance: Tolerance = None,
        min_recall: MinRecall = None,
        bound_confidence: float | str | None = None,
    ) -> None:
        """Writes a SavedModel, which `load` and `lbd predict` open too, or an ONNX or LiteRT file.

        Args:
            folder: A new folder, or for the other formats a new file.
            format: `"tf_saved_model"`, `"onnx"` or `"litert"`; by default, what `folder` ends in.
            one_pass: Whether the export's default answer is that of one pass.
            max_error, tolerance, min_recall, bound_confidence: These are as in `predict`.

        Example:
            >>> import keras_lbd
            >>> from sklearn.datasets import load_diabetes
            >>> rows = load_diabetes(as_frame=True).frame
            >>> run = keras_lbd.train(rows[:300], "target", epochs=1, folds=1, verbose=False)
            >>> run.export("saved_model")
            >>> len(keras_lbd.load("saved_model").predict(rows[300:]))
            142
        """
        bounds = BoundOptions(max_error, tolerance, min_recall, bound_confidence)
        with self.bounded(bounds), as_user_error():
            write_export(self.model, Path(folder).expanduser(), format, one_pass)

    # The command line calls the methods below, whose results hold all that it prints.

    @classmethod
    def from_file(cls, file: ModelFile) -> Self:
        """Loads the file that `locate_model` found."""
        return cls(_load_model(file.path), file.run_id, file.metrics)

    @contextmanager
    def bounded(self, options: BoundOptions) -> Iterator[None]:
        """Applies the bounds inside the block, and warns of any that cannot be promised."""
        with risk.with_bounds(self.model, options):
            _LoggingObserver().warn(risk.unmet_bounds(self.model))
            yield

    def write_predictions(
        self, data: Any, path: Path, options: PredictOptions, reading: TableOptions
    ) -> tuple[int, Tally]:
        """Writes predictions to a table a chunk at a time, or a segmenter's maps to an `.npz`.

        Returns:
            The number of rows written, and the count of the unfamiliar ones.
        """
        tally = Tally(self.model)
        if path.suffix.lower() == ".npz":
            return self._write_maps(data, path.expanduser(), options, tally), tally
        return write_table(self._predict_chunks(data, options, reading, tally), path), tally

    def evaluation_report(self, data: Any, reading: TableOptions) -> EvaluationReport:
        """Scores labelled rows."""
        model, task, tally = self.model, task_of(self.model), Tally(self.model)
        rows, notes = self._read_labelled(data, reading)
        with as_user_error():
            scores = task.score(model, rows)
            if model.novelty:
                tally.add(familiarity := model.predictor.novelty_scores(rows.x).familiarity)
                scores.metrics.update(flagged_share(familiarity))
        held, broken = risk.verdicts(model, scores.metrics, rows)
        warnings = model_coverage_warnings(model, scores, rows) + broken
        return EvaluationReport(
            scores, task.summary_metrics(model, scores.metrics), notes, warnings, tally, held
        )

    def explanation_report(self, data: Any, reading: TableOptions) -> tuple[dict[str, Any], Notes]:
        """Returns what `explain` does for labelled rows, and notes on how they were read."""
        Columns(self.model)  # refuses a model that has none, before any row is read
        rows, notes = self._read_labelled(data, reading, _MAX_EXPLAINED_ROWS)
        if not isinstance(task := task_of(self.model), Supervised):
            raise UserError(
                "`lbd explain` is for a classifier or regressor, which this model is not."
            )
        with as_user_error():
            return task.explain(self.model, rows), notes

    @own_random_state()
    def update_report(
        self, data: Any, reading: TableOptions, calibrate_only: bool, observer: Observer
    ) -> "Update":
        """Does what `update` does, and returns the whole result."""
        from keras_lbd.training.update import update  # MLflow is slow to import

        if isinstance(data, tuple) and isinstance(data[0], pd.DataFrame) and self._spec().schema:
            names = [part.target for part in self._spec().schema.targets]  # type: ignore[union-attr]
            columns = (cells.to_numpy() for _, cells in pd.DataFrame(data[1]).items())
            data = data[0].assign(**dict(zip(names, columns, strict=False)))
        new = self._new_rows(data, reading)
        return update(self.model, self.run_id, new, calibrate_only, observer)

    def drift_report(self, data: Any, reading: TableOptions) -> DriftReport:
        """Reads the rows a chunk at a time, and tests them against the model's reference."""
        model = self.model
        if self._spec().series:
            raise UserError("A forecaster has no drift tests. Check it with `lbd evaluate`.")
        if not (model.novelty and model.novelty.reference):
            raise UserError(
                "This model keeps no summary of its training rows, so retrain it with "
                "`lbd train`, or call its `calibrate`. Models from before 0.3.0 have none, and nor "
                "do recommenders or runs with --unfamiliar-share 0. With --config, pass "
                "--unfamiliar-share 0.01 too."
            )
        reference = Reference.from_text(model.novelty.reference)
        comparison, tally = Comparison(reference), Tally(model)
        class_names = reference.class_names or model.predictor.class_names
        for _, x in self._new_rows(data, reading).chunks():
            with as_user_error():
                familiarity, points, values = model.predictor.novelty_scores(x)
            tally.add(familiarity)
            outputs = model.predictor.drift_outputs(points, class_names)
            outputs["novelty"] = np.asarray(familiarity.novelty)
            comparison.add(columns_of(x, model.encoder, values), outputs)
        findings = comparison.findings(tally.rows, tally.flagged, tally.usual_share)
        return DriftReport(findings, tally, reference)

    def _predict_chunks(
        self, data: Any, options: PredictOptions, reading: TableOptions, tally: Tally
    ) -> Iterator[pd.DataFrame]:
        task = task_of(self.model)
        options.refuse_all_but(*task.predict_flags)
        return task.predict_chunks(self.model, self._new_rows(data, reading), options, tally)

    def _write_maps(self, data: Any, path: Path, options: PredictOptions, tally: Tally) -> int:
        if not path.parent.is_dir():
            raise UserError(f"Cannot write {str(path)!r}. Name a file in a folder that exists.")
        check_replaceable(path, "maps")
        options.refuse_all_but()
        new, samples = self._new_rows(data, TableOptions()), options.samples or DEFAULT_SAMPLES
        if not isinstance(task := task_of(self.model), Segmentation):
            raise UserError(
                "Only a segmenter writes an .npz. End --output in .csv, .tsv or .parquet."
            )
        maps = task.maps(self.model, new, samples, tally)
        with replacing_output(path, "maps") as draft, draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **maps)
        return len(maps["prediction"])

    def _read_labelled(
        self, data: Any, reading: TableOptions, max_rows: int | None = None
    ) -> tuple[Rows, Notes]:
        model, new = self.model, replace(self._new_rows(data, reading), max_labelled=max_rows)
        has_one_target = len(model.likelihood.parts()) == 1 and model.likelihood.is_single_target
        if new.spec.task is None and not has_one_target:
            raise UserError("This model was not trained by `lbd train`. Use its own `evaluate`.")
        return task_of(model).read_labelled(model, new)

    def _new_rows(self, data: Any, reading: TableOptions) -> NewRows:
        return NewRows(self._as_rows(data), reading, self._spec(), self.model.predictor.row_shape)

    def _spec(self) -> DataSpec:
        """Reads the metadata at each call, because a user may edit it."""
        spec = DataSpec.from_metadata(self.model.metadata)
        if spec.task is None:  # the user built the model, and may not have named its classes
            return replace(spec, class_names=tuple(map(str, heads_of(self.model)[0].class_names)))
        return spec

    def _as_rows(self, data: Any) -> Any:
        """Makes a DataFrame of one row, of a list of rows, or of a dict of columns."""
        if not self._spec().reads_tables:
            return data
        if isinstance(data, Mapping) and any(map(np.ndim, data.values())):
            return pd.DataFrame(data)
        if isinstance(data, Mapping | pd.Series):
            return pd.DataFrame([data])
        return pd.DataFrame(data) if isinstance(data, list) else data


class _LoggingObserver(Observer):
    """Passes an update's notes and warnings to Python's logging."""

    def noted(self, notes: Sequence[str]) -> None:
        for note in notes:
            logging.getLogger(__name__).info(note)

    def warn(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            logging.getLogger(__name__).warning(warning)


def _warn_if_unfamiliar(tally: Tally) -> None:
    if tally.is_alarming:
        logging.getLogger(__name__).warning(*tally.summary())


def _reading(
    encoding: str | None, decimal: str | None, date_order: str | None, missing: Sequence[str]
) -> TableOptions:
    return TableOptions(
        missing=(*missing,), encoding=encoding, decimal=decimal, date_order=date_order
    )


def _load_model(path: Path) -> Model:
    try:
        model = keras.saving.load_model(path.resolve(), safe_mode=True)
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        reason = str(error).strip().splitlines()[-1][:300]
        raise UserError(
            f"Cannot open {path.name}: {reason}\nIf it is damaged, export it again. If it has "
            "layers of your own, import them and use `keras_lbd.load` from Python."
        ) from error
    if not isinstance(model, Model):
        raise UserError(f"{path.name} holds a plain Keras model. Wrap it in BayesianModel first.")
    return model
