"""Several targets for each row, each a number or a class."""

from collections.abc import Mapping

import numpy as np

from keras_lbd.models.ensemble import Model
from keras_lbd.models.likelihoods.categorical import ClassLikelihood
from keras_lbd.training.config.fields import TaskTrait
from keras_lbd.training.evaluation import risk
from keras_lbd.training.evaluation.heads import Head, heads_of
from keras_lbd.training.evaluation.metrics import Scores, Weights
from keras_lbd.training.tasks.base import OOD_METRICS
from keras_lbd.training.tasks.classification import Classification
from keras_lbd.training.tasks.regression import Regression
from keras_lbd.training.tasks.supervised import HeadPrediction, Supervised

_CLASSES, _NUMBERS = Classification(), Regression()
_AVERAGED = ("accuracy", "roc_auc", "average_precision", "ece", "set_coverage", "coverage")
_MAX_SUMMARY_ROWS = 12


class MultiOutput(Supervised):
    """Several targets. Each one's metrics and columns end in its name."""

    has = (TaskTrait.CALIBRATION, TaskTrait.COVERAGE)
    predict_flags = ("level", "quantile", "reasons", "one_pass")
    compared_metrics = ("nll", "accuracy", "roc_auc", "coverage", *OOD_METRICS)
    progress_metrics = ("val_nll",)

    def recognises(self, model: Model) -> bool:
        return len(model.likelihood.parts()) > 1

    def task_for(self, head: Head) -> Supervised:
        return _CLASSES if isinstance(head.likelihood, ClassLikelihood) else _NUMBERS

    def summary_metrics(self, model: Model, metrics: Mapping[str, float]) -> list[str]:
        """Shows each target's own error, and then what holds for them all."""
        by_target = [x.named("roc_auc" if x.class_names else "rmse") for x in heads_of(model)]
        shared = ("accuracy", "nll", "coverage", "set_coverage", "cost", "cost_of_prediction")
        shared_rows = [name for name in (*shared, "unfamiliar") if name in metrics]
        by_target = [name for name in by_target if name in metrics]
        bounded = [x.named(name) for x in heads_of(model) for name in risk.METRICS]
        bounded = [name for name in bounded if name in metrics][:_MAX_SUMMARY_ROWS]
        return by_target[: _MAX_SUMMARY_ROWS - len(shared_rows)] + shared_rows + bounded

    def _scores(self, predictions: list[HeadPrediction], weights: Weights) -> Scores:
        each = {one.head: one.scores(weights) for one in predictions}
        joined = Scores(self._joined({head: scores.metrics for head, scores in each.items()}))
        for head, scores in each.items():
            for table in ("class_coverage", "class_rows", "confusion_matrix"):
                by_class = getattr(scores, table).items()
                getattr(joined, table).update({f"{head.name}={k}": x for k, x in by_class})
        return joined

    def _joined(self, metrics: Mapping[Head, Mapping[str, float]]) -> dict[str, float]:
        """Adds the sums of the NLLs and of the costs, and the means of the shares."""
        joined = {}
        for name in ("nll", "cost", "cost_of_prediction", *_AVERAGED):
            values = [scores[name] for scores in metrics.values() if name in scores]
            if values and (name != "nll" or len(values) == len(metrics)):
                joined[name] = float(np.mean(values) if name in _AVERAGED else np.sum(values))
        return joined | super()._joined(metrics)
