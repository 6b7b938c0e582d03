"""Several targets for each row, each a number or a class."""

from collections.abc import Mapping

import numpy as np

from keras_lbd.models.likelihoods.categorical import ClassLikelihood
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.config.fields import Job
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset, Rows
from keras_lbd.training.evaluation import diagnostics
from keras_lbd.training.evaluation.heads import Head, heads_of
from keras_lbd.training.evaluation.metrics import Scores, Weights, effective_rows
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

    def offers(self, dataset: Dataset) -> set[Job]:
        kinds = (_CLASSES if classes else _NUMBERS for classes in dataset.spec.targets.values())
        return super().offers(dataset).union(*(kind.has for kind in kinds))

    def shrinks_ensembles(self, config: RunConfig) -> bool:
        return config.sharpen_ensemble

    def closing(self, model: Predictor, metrics: Mapping[str, float]) -> list[str]:
        """Shows each target's own error, and then what holds for them all."""
        own = [x.named("roc_auc" if x.class_names else "rmse") for x in heads_of(model)]
        shared = ("accuracy", "nll", "coverage", "set_coverage", "cost", "cost_of_prediction")
        shared_rows = [name for name in (*shared, "unfamiliar") if name in metrics]
        own = [name for name in own if name in metrics]
        return own[: _MAX_CLOSING_ROWS - len(shared_rows)] + shared_rows

    def coverage_warnings(self, model: Predictor, scores: Scores, rows: Rows) -> list[str]:
        heads, level = heads_of(model), model.calibration.level
        shares = {
            head: scores.metrics.get(
                head.named("set_coverage" if head.class_names else "coverage"), 1
            )
            for head in heads
        }
        count = effective_rows(len(rows), rows.weights)
        significance = diagnostics.OVERALL_SIGNIFICANCE / len(heads)
        short = [
            f"{share:.0%} of {head.name!r}"
            for head, share in shares.items()
            if diagnostics.falls_short(share, count, head.calibration, significance)
        ]
        if not short:
            return []
        return [
            f"The {level * 100:g}% intervals or sets cover only {', '.join(short[:5])}. These rows "
            "may differ from those that the model was calibrated on."
        ]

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
