"""What a run asks of a task."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.models.export.saved_model import DEFAULT_SAMPLES, rows_at_once
from keras_lbd.models.predictions import Familiarity
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.config.fields import Job
from keras_lbd.training.config.options import PredictOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Inputs, Rows
from keras_lbd.training.data.new_rows import NewRows, Notes
from keras_lbd.training.data.splits import TrainingRows
from keras_lbd.training.data.tables.writing import join_outputs
from keras_lbd.training.errors import as_user_error
from keras_lbd.training.evaluation.metrics import NLL, Scores
from keras_lbd.training.evaluation.plots import CLASS_AXES, Figure
from keras_lbd.training.evaluation.unfamiliar import Tally, novelty_columns

OOD_METRICS = ("ood_auroc", "ood_auroc_novelty")  # in a comparison's table

Outputs = tuple[dict[str, np.ndarray], Familiarity]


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

    def closing(self, model: Predictor, metrics: Mapping[str, float]) -> list[str]:
        """Names the few metrics that matter most, of those that were measured."""
        wanted = (*(self.closing_metrics or self.compared_metrics), "unfamiliar", *OOD_METRICS)
        return [name for name in dict.fromkeys(wanted) if name in metrics]

    def compiled_metrics(self) -> list[Any]:
        """Gives the metrics for `compile`."""
        return []

    def evaluate(
        self,
        model: Predictor,
        test: Rows,
        ood_inputs: Inputs | None,
        rows: TrainingRows,
        config: RunConfig,
    ) -> Evaluation:
        """Scores the test rows, which nothing else reads. Nothing found here changes the model."""
        raise NotImplementedError

    def read_scored(self, model: Predictor, new: NewRows) -> tuple[Rows, Notes]:
        """Reads the rows for `lbd evaluate`, with whatever labels the task needs, and notes."""
        return new.labelled()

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
