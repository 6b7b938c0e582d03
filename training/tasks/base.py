"""The base class of tasks, and the types that its methods return."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.ensemble import Model
from keras_lbd.models.export.saved_model import rows_at_once
from keras_lbd.models.predictions import Familiarity
from keras_lbd.training.config.fields import TaskTrait
from keras_lbd.training.config.options import PredictOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset, EarlierRows, Inputs, Rows
from keras_lbd.training.data.new_rows import NewRows, Notes
from keras_lbd.training.data.splits import TrainingRows
from keras_lbd.training.data.tables.writing import join_outputs
from keras_lbd.training.errors import as_user_error
from keras_lbd.training.evaluation.metrics import NLL, Scores, explained, format_number
from keras_lbd.training.evaluation.plots import CLASS_AXES, Figure
from keras_lbd.training.evaluation.sampling_error import Interval
from keras_lbd.training.evaluation.unfamiliar import Tally, novelty_columns
from keras_lbd.training.tasks.wording import Description, unfamiliar_limit

OOD_METRICS = ("ood_auroc", "ood_auroc_novelty")  # in a comparison's table

TRAINING, HELD_OUT, TESTING = "Training", "Held out, to check and tune it", "Testing"  # rows' uses

OutputColumns = tuple[dict[str, np.ndarray], Familiarity]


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
    """A model's results on the test rows.

    Attributes:
        others: The metrics of what the model is set beside, by name.
        curves: `reliability` and `deferral`, for tasks that have them.
        explanation: What `lbd explain` shows, for a model with columns.
        rows: How many were scored, if not the data set's test rows.
        intervals: The sampling error of some metrics.
        leads: By other model and metric, 1 if this one is clearly ahead, -1 if behind, or else 0.
        no_skill: The targets on which it does not beat guessing. A single target's name is empty.
        captions: By figure, how to read it, unless the model card knows.
        bounds: Sentences on each bound that held, or was missed only by chance.
        automation: Sentences on the share of rows that the model can answer within a bound.
    """

    scores: Scores
    others: dict[str, dict[str, float]] = field(default_factory=dict)
    curves: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    rows: int | None = None
    intervals: dict[str, Interval] = field(default_factory=dict)
    leads: dict[str, dict[str, int]] = field(default_factory=dict)
    no_skill: list[str] = field(default_factory=list)
    captions: dict[str, str] = field(default_factory=dict)
    explanation: dict[str, Any] | None = None
    bounds: list[str] = field(default_factory=list)
    automation: list[str] = field(default_factory=list)


class Task:
    """One kind of target: the likelihood that it has, its metrics, and its output columns.

    Training and calibration are in `fit/`, which reads only the attributes.
    """

    has: tuple[TaskTrait, ...] = ()  # of the things that only some tasks have
    monitor = ("val_nll", "min")  # what `keep_best` goes by
    held_out_share = 0.2  # of a single network's rows
    stratifies = False  # whether those hold each class in proportion
    scales: tuple[str, ...] = ()  # the fields of `Scales` that calibration fits
    predict_flags: tuple[str, ...] = ()  # the flags of `lbd predict` that only some tasks do
    logged_rows = 1000  # how many validation rows are sampled after every epoch

    headline = NLL  # what a comparison ranks by
    compared_metrics: tuple[str, ...] = ()  # the columns of a comparison's table
    default_summary: tuple[str, ...] = ()  # for a run's last table, if not the same
    progress_metrics: tuple[str, ...] = ("val_nll", "val_accuracy")
    detectors: Mapping[str, str] = {
        "total uncertainty": "ood_auroc",
        "epistemic": "ood_auroc_epistemic",
        "novelty": "ood_auroc_novelty",
    }
    curve_axes = CLASS_AXES
    usual_output = "predictions.csv"
    row_word = "row"  # what a page calls one example

    def recognises(self, model: Model) -> bool:
        """Returns whether the model does this task."""
        raise NotImplementedError

    def summary_metrics(self, model: Model, metrics: Mapping[str, float]) -> list[str]:
        """Names the few metrics that matter most, of those that were measured."""
        wanted = (*(self.default_summary or self.compared_metrics), "unfamiliar", *OOD_METRICS)
        return [name for name in dict.fromkeys(wanted) if name in metrics]

    def compiled_metrics(self) -> list[Any]:
        """Returns the metrics for `compile`."""
        return []

    def evaluate(
        self,
        model: Model,
        test: Rows,
        ood_inputs: Inputs | None,
        rows: TrainingRows,
        config: RunConfig,
    ) -> Evaluation:
        """Scores the test rows, which nothing else reads. Nothing found here changes the model."""
        raise NotImplementedError

    def describe(self, model: Model, evaluation: Evaluation, dataset: Dataset) -> Description:
        """Returns the plain sentences with which the model card opens."""
        metrics = evaluation.scores.metrics
        name = self.summary_metrics(model, metrics)[0]
        return Description(
            f"This model was trained for {dataset.task}.",
            f"Its test score is {format_number(metrics[name])}. {explained(name)}",
            "It makes no promise on its errors, so have a person check its answers.",
            unfamiliar_limit(metrics.get("unfamiliar"), self.noun(dataset)),
        )

    def noun(self, dataset: Dataset) -> str:
        """Returns what one example of this data is called."""
        is_image = dataset.spec.reads_images or dataset.spec.is_image_folder
        return "image" if is_image else self.row_word

    def row_uses(self, dataset: Dataset, rows: TrainingRows) -> dict[str, int]:
        """Counts the rows by what they were used for. With those left out, that is all of them."""
        held, stream = len(held_out_of_all(rows)), dataset.stream
        held *= len(rows.raw) == len(dataset.train)  # an update's last fit has the test rows too
        later = stream.whole.rows - stream.rows if isinstance(stream, EarlierRows) else 0
        return {
            TRAINING: dataset.training_rows - held,
            HELD_OUT: held,
            TESTING: len(dataset.test),
            "In the test period, but not sampled for the test": later,
        }

    def read_labelled(self, model: Model, new: NewRows) -> tuple[Rows, Notes]:
        """Reads the rows for `lbd evaluate`, with whatever labels the task needs, and notes."""
        return new.labelled()

    def score(self, model: Model, rows: Rows) -> Scores:
        """Computes the test metrics, for `lbd evaluate`."""
        raise NotImplementedError

    def predict_chunks(
        self, model: Model, new: NewRows, options: PredictOptions, tally: Tally
    ) -> Iterator[pd.DataFrame]:
        """Yields the rows that `lbd predict` writes, a few thousand at a time."""
        kept = model.predictor.values_per_sample * (options.samples or DEFAULT_SAMPLES)
        for cells, x in new.chunks(int(rows_at_once(kept))):
            with as_user_error():
                outputs, familiarity = self.outputs(model, x, options)
            tally.add(familiarity)
            yield join_outputs(cells, outputs | novelty_columns(familiarity))

    def outputs(self, model: Model, x: Inputs, options: PredictOptions) -> OutputColumns:
        """Returns the task's own columns for `lbd predict`, and each row's novelty."""
        raise NotImplementedError

    def served_columns(self, model: Model) -> list[ServedColumn]:
        """Describes the task's own columns of the MLflow model."""
        raise NotImplementedError

    def validate(self, model: Model, x: Any, y: Any, samples: int) -> dict[str, float]:
        """Computes an epoch's metrics under sampled masks, named apart from Keras's own."""
        raise NotImplementedError

    def plots(self, model: Model, x: Any, y: Any, samples: int) -> dict[str, Figure]:
        """Draws figures of validation rows, for the end of a user's own `fit`."""
        return {}


def held_out_of_all(rows: TrainingRows) -> np.ndarray:
    """Returns the positions of the training rows that no network is fitted to."""
    is_fitted = np.zeros(len(rows.raw), bool)
    for fold in rows.folds:
        is_fitted[fold.fit] = True
    return np.flatnonzero(~is_fitted)


def validation_names(metrics: dict[str, float], unmasked: Collection[str]) -> dict[str, float]:
    """Prefixes names with `val_`, or with `val_predictive_` if Keras logs the same name."""
    return {
        f"val_predictive_{name}" if name in unmasked else f"val_{name}": value
        for name, value in metrics.items()
    }
