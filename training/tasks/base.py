"""What a run asks of a task."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.data.dataset import Inputs, Rows
from keras_lbd.training.evaluation.scoring import Scores

if TYPE_CHECKING:
    from keras_lbd.training.plan import Fold, Plan

Finished = tuple[Predictor, dict[str, float]]  # with its metrics on held-out rows


@dataclass
class Evaluation:
    """What the test rows show.

    Attributes:
        others: The metrics of what the model is set beside, by name.
        curves: `reliability` and `deferral`, for tasks that have them.
    """

    scores: Scores
    others: dict[str, dict[str, float]] = field(default_factory=dict)
    curves: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Task:
    """Holds no state: there is one for each kind of data set."""

    monitor = ("val_nll", "min")  # what `keep_best` goes by
    held_out_share = 0.2  # of a single network's rows
    calibrates_conformally = False  # which takes half of those
    scales: tuple[str, ...] = ()  # the fields of `Scales` that calibration fits
    logged_rows = 1000  # how many validation rows are sampled after every epoch

    def compiled_metrics(self) -> list[Any]:
        """For `compile`."""
        return []

    def callbacks(self, plan: "Plan", fold: "Fold") -> list[keras.callbacks.Callback]:
        """Those that add to an epoch's logs."""
        return []

    def assemble(self, plan: "Plan", members: list[BayesianModel]) -> Predictor:
        """One model that takes raw rows, from networks that take encoded ones."""
        return members[0]

    def finish(self, plan: "Plan", members: list[BayesianModel], worker: BayesianModel) -> Finished:
        """One calibrated model from the trained `members`. `worker` may be given their weights."""
        raise NotImplementedError

    def evaluate(self, plan: "Plan", model: Predictor, other_inputs: Inputs | None) -> Evaluation:
        """The only place that reads the test rows. Nothing found here changes the model."""
        raise NotImplementedError

    def score(self, model: Predictor, rows: Rows) -> Scores:
        """The test metrics, for `lbd evaluate`."""
        raise NotImplementedError

    def outputs(self, model: Predictor, x: Inputs) -> dict[str, np.ndarray]:
        """The columns that `lbd predict` adds to each row."""
        raise NotImplementedError

    def validate(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, float]:
        """Metrics under sampled masks for one epoch, named apart from Keras's, which use none."""
        raise NotImplementedError

    def pictures(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, Figure]:
        """Figures of validation rows, for the end of a user's own `fit`."""
        return {}


def validation_names(metrics: dict[str, float], unmasked: Collection[str]) -> dict[str, float]:
    """With `val_`, or `val_predictive_` where Keras logs that name for a pass with no masks."""
    return {
        f"val_predictive_{name}" if name in unmasked else f"val_{name}": value
        for name, value in metrics.items()
    }
