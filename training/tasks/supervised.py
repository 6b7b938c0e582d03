"""What classification and regression share, for a model with one output or several."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from keras_lbd.models.asking import kept_positions, predict_in_stages
from keras_lbd.models.export.saved_model import DEFAULT_SAMPLES
from keras_lbd.models.likelihoods.regression import NumberLikelihood
from keras_lbd.models.predictions import selected
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.training.analysis.explain import (
    Scored,
    explain,
    has_columns,
    reason_columns,
)
from keras_lbd.training.config.options import PredictOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Inputs, Rows, take
from keras_lbd.training.data.new_rows import NewRows, Notes
from keras_lbd.training.data.splits import TrainingRows
from keras_lbd.training.data.targets import check_values
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation import diagnostics
from keras_lbd.training.evaluation.heads import Head, heads_of, merged, targets_of
from keras_lbd.training.evaluation.metrics import Scores, Weights, average
from keras_lbd.training.evaluation.plots import (
    Figure,
    calibration_figures,
    confusion_figure,
    importance_figure,
    plain,
    reliability_diagram,
)
from keras_lbd.training.evaluation.unfamiliar import flagged_share, novelty_detection
from keras_lbd.training.tasks.base import Evaluation, Outputs, ServedColumn, Task, validation_names

_MAX_OTHER_ROWS = 10_000
_EFFORT_IN_A_RUN, _EFFORT_IF_ASKED = 1, 20  # for the importance of columns


class Answered(NamedTuple):
    """One output's targets and prediction, and the task that knows their kind."""

    head: Head
    kind: "Supervised"
    y: np.ndarray
    prediction: Any

    def scores(self, weights: Weights) -> Scores:
        """Computes its test metrics, under their plain names."""
        calibration, names = self.prediction._calibration, self.head.class_names
        return self.kind.metrics.score(self.y, self.prediction, calibration, names, weights)


class Supervised(Task):
    """A task whose targets can be calibrated conformally.

    Its own methods go through the model's outputs. For each they ask `kind_of`, whose methods are
    at the end.
    """

    metrics: ModuleType  # its `score`, curves, losses, and uncertainty and detection metrics

    def kind_of(self, head: Head) -> "Supervised":
        """Gives the task that one of the model's outputs would have by itself."""
        return self

    def evaluate(
        self,
        model: Predictor,
        test: Rows,
        ood_inputs: Inputs | None,
        rows: TrainingRows,
        config: RunConfig,
    ) -> Evaluation:
        stages = predict_in_stages(model, test.x)
        final, calibrated, raw = (self._answered(model, test.y, each) for each in stages)
        found = Evaluation(self._scores(final, test.weights))
        if config.calibrate:
            found.others["uncalibrated"] = self._scores(raw, test.weights).metrics
        if ood_inputs is not None:
            other = predict_in_stages(model, take(ood_inputs, slice(_MAX_OTHER_ROWS)))
            # Before humbling, or novelty would lend its own skill to the other two.
            first, unusual = calibrated[0], model.likelihood.split(other.calibrated)[0]
            found.scores.metrics.update(
                first.kind.metrics.detection_metrics(first.prediction, unusual)
            )
            unusual = model.likelihood.split(other.final)[0]
            found.scores.metrics.update(novelty_detection(final[0].prediction, unusual))
        found.scores.metrics.update(flagged_share(final[0].prediction))
        found.warnings += (short := diagnostics.model_coverage_warnings(model, found.scores, test))
        if isinstance(rows.encoder, TableEncoder) and config.baselines:
            self._set_beside_baselines(found, model, final, rows, test)
        for each, before in zip(final, raw, strict=True):
            _draw(found, each, before.prediction if config.calibrate else None)
        if config.explain and has_columns(model) and not config.backbone:
            found.explanation = _explained(model, test, final, _EFFORT_IN_A_RUN)
            found.figures["importance"] = importance_figure(found.explanation)
            # Where all rows are short, so is every slice.
            found.warnings += [] if short else found.explanation["warnings"]
        return found

    def read_scored(self, model: Predictor, new: NewRows) -> tuple[Rows, Notes]:
        """Refuses targets to which the model can give no likelihood."""
        rows, notes = new.labelled()
        for head, y in zip(heads_of(model), targets_of(model, rows.y), strict=True):
            if isinstance(head.likelihood, NumberLikelihood):
                check_values(y, head.likelihood.kind, head.likelihood.target.transform, head.name)
        return rows, notes

    def score(self, model: Predictor, rows: Rows) -> Scores:
        answered = self._answered(model, rows.y, model.predict_distribution(rows.x))
        return self._scores(answered, rows.weights)

    def explain(self, model: Predictor, rows: Rows) -> dict[str, Any]:
        """Measures which columns matter on labelled rows, for `lbd explain`."""
        answered = self._answered(model, rows.y, model.predict_distribution(rows.x))
        return _explained(model, rows, answered, _EFFORT_IF_ASKED)

    def outputs(self, model: Predictor, x: Inputs, question: PredictOptions) -> Outputs:
        samples = question.samples or DEFAULT_SAMPLES
        prediction = model.predict_distribution(x, samples, one_pass=question.one_pass)
        parts = model.likelihood.split(prediction)
        each = zip(heads_of(model), parts, strict=True)
        columns = merged({head: self.kind_of(head).columns(head, x, question) for head, x in each})
        reasons = reason_columns(model, x, parts, question.reasons) if question.reasons else {}
        return columns | reasons, parts[0]

    def served_columns(self, model: Predictor) -> list[ServedColumn]:
        by_head = {
            head: {column.name: column for column in self.kind_of(head).served(head)}
            for head in heads_of(model)
        }
        return [replace(column, name=name) for name, column in merged(by_head).items()]

    def watched(self, model: Predictor, gist: np.ndarray) -> dict[str, np.ndarray]:
        watched: dict[str, np.ndarray] = {}
        for head in heads_of(model):
            own, gist = np.split(gist, [len(head.class_names) or 1], axis=1)
            watched |= head.with_names(self.kind_of(head).watched_of(head, own))
        return watched

    def validate(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for head, kind, *scored in self._validated(model, x, y, samples):
            own = kind.metrics.uncertainty_metrics(*scored)
            metrics |= head.with_names(validation_names(own, ("nll", "accuracy", "rmse", "mae")))
        return metrics

    def pictures(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, Figure]:
        return {
            head.served("reliability"): reliability_diagram(
                {"model": kind.metrics.reliability_curve(*scored)},
                kind.curve_axes,
                "validation rows",
            )
            for head, kind, *scored in self._validated(model, x, y, samples)
        }

    def _answered(self, model: Predictor, y: np.ndarray, prediction: Any) -> list[Answered]:
        parts = model.likelihood.split(prediction)
        return [
            self._one_answered(head, own, part)
            for head, own, part in zip(heads_of(model), targets_of(model, y), parts, strict=True)
        ]

    def _one_answered(self, head: Head, y: np.ndarray, prediction: Any) -> Answered:
        kind = self.kind_of(head)
        return Answered(head, kind, *kind.flattened(head, y, prediction))

    def _scores(self, answered: list[Answered], weights: Weights) -> Scores:
        return answered[0].scores(weights)

    def _joined(self, metrics: Mapping[Head, Mapping[str, float]]) -> dict[str, float]:
        """Puts the outputs' metrics under one model's names."""
        return merged({head: head.with_names(dict(own)) for head, own in metrics.items()})

    def _set_beside_baselines(
        self, found: Evaluation, model: Any, final: list[Answered], rows: TrainingRows, test: Rows
    ) -> None:
        from keras_lbd.training.evaluation.baselines import predict_baselines  # slow to import

        by_rival: dict[str, dict[Head, dict[str, float]]] = {}
        for (head, kind, y, ours), train_y in zip(
            final, targets_of(model, rows.raw.y), strict=True
        ):
            train = replace(rows.raw, y=train_y)
            rivals = predict_baselines(train, test.x, len(head.class_names), model.encoder)
            for name, answers in rivals.items():
                by_rival.setdefault(name, {})[head] = kind.of_baseline(
                    head, y, answers, test.weights
                )
            losses = {k: kind.metrics.losses(y, x) for k, x in ({"": ours.mean} | rivals).items()}
            errors = {k: kind.metrics.error_of(average(x, test.weights)) for k, x in losses.items()}
            metric = head.named(kind.metrics.ERROR)
            found.warnings += diagnostics.baseline_warnings(
                losses, errors, metric, rows.raw.ordered
            )
        found.others |= {name: self._joined(metrics) for name, metrics in by_rival.items()}

    def _validated(self, model: Predictor, x: Any, y: Any, samples: int) -> Iterator[Answered]:
        """Takes a user's own targets, and leaves out padded positions."""
        split, padded = model.likelihood.split, model._runner.may_pad
        kept = kept_positions(model, x) if padded else [None] * len(model.likelihood.parts())
        parts = split(model.predict_distribution(x, samples))
        for head, own, part, counts in zip(heads_of(model), split(y), parts, kept, strict=True):
            if counts is not None:
                own, part = own[counts], selected(part, operator.itemgetter(counts))
            if np.isfinite(part.mean).all():
                yield self._one_answered(head, own, part)

    # What each kind of target has of its own.

    def flattened(self, head: Head, y: np.ndarray, prediction: Any) -> tuple[np.ndarray, Any]:
        """Shapes targets and predictions as the metrics take them."""
        raise NotImplementedError

    def columns(
        self, head: Head, prediction: Any, question: PredictOptions
    ) -> dict[str, np.ndarray]:
        """Gives one output's columns for `lbd predict`."""
        raise NotImplementedError

    def served(self, head: Head) -> list[ServedColumn]:
        """Describes those columns for the MLflow model."""
        raise NotImplementedError

    def watched_of(self, head: Head, gist: np.ndarray) -> dict[str, np.ndarray]:
        """Names what `lbd drift` watches of one output."""
        raise NotImplementedError

    def of_baseline(
        self, head: Head, y: np.ndarray, answers: np.ndarray, weights: Weights
    ) -> dict[str, float]:
        """Scores a baseline's probabilities or values."""
        raise NotImplementedError


def _draw(found: Evaluation, answered: Answered, uncalibrated: Any) -> None:
    head, kind, y, prediction = answered
    reliability = {"model": kind.metrics.reliability_curve(y, prediction)}
    if uncalibrated is not None:
        reliability["before calibration"] = kind.metrics.reliability_curve(y, uncalibrated)
    curves = {
        "reliability": reliability,
        "deferral": kind.metrics.risk_coverage_curve(y, prediction),
    }
    found.curves |= head.with_names(curves)
    if head.name:  # one figure is enough for each of several targets
        title = f"test rows: {plain(head.name[:30])}"
        figure = reliability_diagram(reliability, kind.curve_axes, title)
        found.figures[head.served("reliability")] = figure
        return
    found.figures |= calibration_figures(curves, kind.curve_axes)
    if matrix := found.scores.confusion_matrix:
        found.figures["confusion"] = confusion_figure(matrix)


def _explained(
    model: Predictor, rows: Rows, answered: list[Answered], effort: int
) -> dict[str, Any]:
    targets = [Scored(each.y, each.kind.metrics) for each in answered]
    return explain(model, rows, targets, [each.prediction for each in answered], effort)


def single_output(mean: np.ndarray, most_rank: int) -> np.ndarray:
    """Refuses a prediction that does not fit in one row of a table."""
    if mean.ndim > most_rank:
        raise UserError("This model answers at each position. Use its `predict_distribution`.")
    return mean
