"""Several targets for each row, each a number or a class."""

from collections.abc import Mapping

import numpy as np

from keras_lbd.models.likelihoods.categorical import ClassLikelihood
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.config.fields import Job
from keras_lbd.training.evaluation.heads import Head, heads_of
from keras_lbd.training.evaluation.metrics import Scores, Weights
from keras_lbd.training.tasks.base import OOD_METRICS
from keras_lbd.training.tasks.classification import Classification
from keras_lbd.training.tasks.regression import Regression
from keras_lbd.training.tasks.supervised import Answered, Supervised

_CLASSES, _NUMBERS = Classification(), Regression()
_AVERAGED = ("accuracy", "roc_auc", "average_precision", "ece", "set_coverage", "coverage")
_MAX_CLOSING_ROWS = 12


class MultiOutput(Supervised):
    """Each target's metrics and columns end in its name."""

    has = (Job.CALIBRATION, Job.COVERAGE)
    takes = ("level", "quantile", "reasons", "one_pass")
    compared_metrics = ("nll", "accuracy", "roc_auc", "coverage", *OOD_METRICS)
    progress_metrics = ("val_nll",)

    def recognises(self, model: Predictor) -> bool:
        return bool(model.likelihood.parts()[1:])

    def kind_of(self, head: Head) -> Supervised:
        return _CLASSES if isinstance(head.likelihood, ClassLikelihood) else _NUMBERS

    def closing(self, model: Predictor, metrics: Mapping[str, float]) -> list[str]:
        """Shows each target's own error, and then what holds for them all."""
        own = [x.named("roc_auc" if x.class_names else "rmse") for x in heads_of(model)]
        shared = ("accuracy", "nll", "coverage", "set_coverage", "cost", "cost_of_prediction")
        shared_rows = [name for name in (*shared, "unfamiliar") if name in metrics]
        own = [name for name in own if name in metrics]
        return own[: _MAX_CLOSING_ROWS - len(shared_rows)] + shared_rows

    def _scores(self, answered: list[Answered], weights: Weights) -> Scores:
        each = {one.head: one.scores(weights) for one in answered}
        joined = Scores(self._joined({head: own.metrics for head, own in each.items()}))
        for head, own in each.items():
            for table in ("class_coverage", "class_rows", "confusion_matrix"):
                by_class = getattr(own, table).items()
                getattr(joined, table).update({f"{head.name}={k}": x for k, x in by_class})
        return joined

    def _joined(self, metrics: Mapping[Head, Mapping[str, float]]) -> dict[str, float]:
        """Adds the sums of the NLLs and of the costs, and the means of the shares."""
        joined = {}
        for name in ("nll", "cost", "cost_of_prediction", *_AVERAGED):
            values = [own[name] for own in metrics.values() if name in own]
            if values and (name != "nll" or len(values) == len(metrics)):
                joined[name] = float(np.mean(values) if name in _AVERAGED else np.sum(values))
        return joined | super()._joined(metrics)
