"""What a run asks of a task."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.encoders import Encoder
from keras_lbd.models.ensemble import Ensemble
from keras_lbd.models.export.saved_model import DEFAULT_SAMPLES, rows_at_once
from keras_lbd.models.predictions import Familiarity
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.config.fields import Job
from keras_lbd.training.config.options import PredictOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset, DataSpec, Inputs, Rows
from keras_lbd.training.data.new_rows import NewRows, Notes
from keras_lbd.training.data.tables.writing import join_outputs
from keras_lbd.training.errors import UserError, as_user_error
from keras_lbd.training.evaluation import diagnostics
from keras_lbd.training.evaluation.metrics import NLL, Scores, effective_rows
from keras_lbd.training.evaluation.plots import CLASS_AXES, Figure
from keras_lbd.training.evaluation.unfamiliar import Tally, novelty_columns

OOD_METRICS = ("ood_auroc", "ood_auroc_novelty")  # in a comparison's table

Finished = tuple[Predictor, dict[str, float]]  # with its metrics on held-out rows
Outputs = tuple[dict[str, np.ndarray], Familiarity]


@dataclass(frozen=True)
class Fold:
    """One network's rows, as positions in the training data.

    Attributes:
        fit: To train on.
        validation: To choose the epoch and fit the calibration scales.
        conformal: To fit intervals and sets. For a single network, apart from `validation`.
        gating: To train the column gates, and help choose the epoch. They are in no other part.
    """

    fit: np.ndarray
    validation: np.ndarray
    conformal: np.ndarray
    gating: np.ndarray = field(default_factory=lambda: np.arange(0))


@dataclass(frozen=True)
class TrainingRows:
    """The training rows as they were read, as the networks take them, and divided into folds."""

    raw: Rows
    features: Any
    encoder: Encoder | None
    folds: list[Fold]
    classes_by_target: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class ServedColumn:
    """How `served_model.py` makes one column from an export's outputs.

    Attributes:
        output: The output that it is made from, if that has another name.
        form: `"value"`, `"text"`, or from classes along the last axis `"likeliest"`, `"highest"`
            or `"set"`; `"label"` is from a class's index.
        part: Picks one of several targets or labels that share the output.
        of_yes: Whether the output is a probability of yes, which stands for two classes.
        index: Picks one class.
        labels: What the classes are called.
    """

    name: str
    output: str | None = None
    form: str = "value"
    part: int | None = None
    of_yes: bool = False
    index: int | None = None
    labels: Sequence[Any] = ()


@dataclass(frozen=True)
class ScoredRows:
    """The labelled rows that a run is scored on, and any that are out of distribution."""

    labelled: Rows
    other_inputs: Inputs | None = None


@dataclass
class Evaluation:
    """What the test rows show.

    Attributes:
        others: The metrics of what the model is set beside, by name.
        curves: `reliability` and `deferral`, for tasks that have them.
        explanation: What `lbd explain` shows, for a model with columns.
    """

    scores: Scores
    others: dict[str, dict[str, float]] = field(default_factory=dict)
    curves: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    explanation: dict[str, Any] | None = None


class Task:
    """One kind of target: how its models are trained, finished, scored, pictured and asked."""

    has: tuple[Job, ...] = ()  # of the things that only some tasks have
    monitor = ("val_nll", "min")  # what `keep_best` goes by
    held_out_share = 0.2  # of a single network's rows
    stratifies = False  # whether those hold each class in proportion
    scales: tuple[str, ...] = ()  # the fields of `Scales` that calibration fits
    takes: tuple[str, ...] = ()  # the flags of `lbd predict` that only some tasks do
    logged_rows = 1000  # how many validation rows are sampled after every epoch

    headline = NLL  # what a comparison ranks by
    compared_metrics: tuple[str, ...] = ()  # the columns of a comparison's table
    closing_metrics: tuple[str, ...] = ()  # the rows of a run's last table, by default those
    progress_metrics: tuple[str, ...] = ("val_nll", "val_accuracy")
    detectors: Mapping[str, str] = {
        "total uncertainty": "ood_auroc",
        "epistemic": "ood_auroc_epistemic",
        "novelty": "ood_auroc_novelty",
    }
    curve_axes = CLASS_AXES
    usual_output = "predictions.csv"

    def recognises(self, model: Predictor) -> bool:
        """Says whether the model does this task."""
        raise NotImplementedError

    def offers(self, dataset: Dataset) -> set[Job]:
        """Gives what a run on this data has, of the things that settings may need."""
        return {*self.has, *([Job.COLUMNS] if dataset.is_table else [])}

    def shrinks_ensembles(self, config: RunConfig) -> bool:
        """Says whether calibration measures what averaging the members gains."""
        return False

    def fitted_scales(self, model: Predictor) -> dict[str, float]:
        """Gives the scales that calibration has fitted, by name."""
        return {name: float(getattr(model.calibration.scales(), name)) for name in self.scales}

    def closing(self, model: Predictor, metrics: Mapping[str, float]) -> list[str]:
        """Names the few metrics that matter most, of those that were measured."""
        wanted = (*(self.closing_metrics or self.compared_metrics), "unfamiliar", *OOD_METRICS)
        return [name for name in dict.fromkeys(wanted) if name in metrics]

    def compiled_metrics(self) -> list[Any]:
        """Gives the metrics for `compile`."""
        return []

    def callbacks(self, rows: TrainingRows) -> list[keras.callbacks.Callback]:
        """Gives the callbacks that add to an epoch's logs."""
        return []

    def assemble(self, members: list[BayesianModel], encoder: Encoder | None) -> Predictor:
        """Makes one model that takes raw rows, from networks that take encoded ones."""
        return Ensemble(members, encoder) if encoder or members[1:] else members[0]

    def finish(
        self,
        members: list[BayesianModel],
        worker: BayesianModel,
        rows: TrainingRows,
        config: RunConfig,
    ) -> Finished:
        """Makes one calibrated model of the trained members. `worker` may take their weights."""
        raise NotImplementedError

    def evaluate(
        self, model: Predictor, test: ScoredRows, rows: TrainingRows, config: RunConfig
    ) -> Evaluation:
        """Scores the test rows, which nothing else reads. Nothing found here changes the model."""
        raise NotImplementedError

    def read_scored(self, model: Predictor, new: NewRows) -> tuple[Rows, Notes]:
        """Reads the rows for `lbd evaluate`, with whatever labels the task needs, and notes."""
        return new.labelled()

    def coverage_warnings(self, model: Predictor, scores: Scores, rows: Rows) -> list[str]:
        """Warns of intervals or sets that cover too few of the scored rows."""
        count = effective_rows(len(rows), rows.weights)
        classes = DataSpec.from_metadata(model.metadata).class_names
        names = classes or range(len(model.calibration.set_scores))
        return diagnostics.coverage_warnings(scores, count, model.calibration, names)

    def explain(self, model: Predictor, rows: Rows) -> dict[str, Any]:
        """Measures which columns matter on labelled rows, for `lbd explain`."""
        raise UserError("`lbd explain` is for a classifier or regressor, which this model is not.")

    def score(self, model: Predictor, rows: Rows) -> Scores:
        """Computes the test metrics, for `lbd evaluate`."""
        raise NotImplementedError

    def answers(
        self, model: Predictor, new: NewRows, question: PredictOptions, tally: Tally
    ) -> Iterator[pd.DataFrame]:
        """Gives the rows that `lbd predict` writes, a few thousand at a time."""
        kept = model._values_per_sample() * (question.samples or DEFAULT_SAMPLES)
        for cells, x in new.chunks(int(rows_at_once(kept))):
            with as_user_error():
                outputs, judged = self.outputs(model, x, question)
            tally.add(judged)
            yield join_outputs(cells, outputs | novelty_columns(judged))

    def outputs(self, model: Predictor, x: Inputs, question: PredictOptions) -> Outputs:
        """Gives the task's own columns for `lbd predict`, and the verdict on each row."""
        raise NotImplementedError

    def maps(
        self, model: Predictor, new: NewRows, samples: int, tally: Tally
    ) -> dict[str, np.ndarray]:
        """Gives the arrays that `lbd predict` writes to an `.npz` file."""
        raise UserError("Only a segmenter writes an .npz. End --output in .csv, .tsv or .parquet.")

    def served_columns(self, model: Predictor) -> list[ServedColumn]:
        """Describes the task's own columns of the MLflow model."""
        raise NotImplementedError

    def watched(self, model: Predictor, gist: np.ndarray) -> dict[str, np.ndarray]:
        """Names what `lbd drift` watches of the first network's answers. Text is a category."""
        raise NotImplementedError

    def validate(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, float]:
        """Computes an epoch's metrics under sampled masks, named apart from Keras's own."""
        raise NotImplementedError

    def pictures(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, Figure]:
        """Draws figures of validation rows, for the end of a user's own `fit`."""
        return {}


def validation_names(metrics: dict[str, float], unmasked: Collection[str]) -> dict[str, float]:
    """With `val_`, or `val_predictive_` where Keras logs that name for a pass with no masks."""
    return {
        f"val_predictive_{name}" if name in unmasked else f"val_{name}": value
        for name, value in metrics.items()
    }
