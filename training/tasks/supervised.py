"""What classification and regression share, for a model with one output or several."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.ensemble import Model
from keras_lbd.models.likelihoods.regression import NumberLikelihood
from keras_lbd.models.predictions import selected
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.training.analysis.explain import (
    Scored,
    explain,
    has_columns,
    reason_columns,
)
from keras_lbd.training.config.bounds import check_samples
from keras_lbd.training.config.options import PredictOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset, Inputs, Rows, take
from keras_lbd.training.data.new_rows import NewRows, Notes
from keras_lbd.training.data.splits import TrainingRows
from keras_lbd.training.data.targets import check_values
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation import diagnostics, risk
from keras_lbd.training.evaluation.heads import Head, heads_of, merged, targets_of
from keras_lbd.training.evaluation.metrics import Scores, Weights, average, class_shares
from keras_lbd.training.evaluation.plots import (
    Figure,
    calibration_figures,
    confusion_figure,
    importance_figure,
    plain,
    reliability_diagram,
)
from keras_lbd.training.evaluation.sampling_error import Interval, lead
from keras_lbd.training.evaluation.unfamiliar import flagged_share, novelty_detection
from keras_lbd.training.tasks import wording
from keras_lbd.training.tasks.base import (
    Evaluation,
    OutputColumns,
    ServedColumn,
    Task,
    validation_names,
)
from keras_lbd.training.tasks.wording import Description, joined, listed, quoted

_MAX_OTHER_ROWS, _MAX_DESCRIBED_TARGETS = 10_000, 3
_EFFORT_IN_A_RUN, _EFFORT_IF_ASKED = 1, 20  # for the importance of columns


class HeadPrediction(NamedTuple):
    """One output's targets and prediction, and the task that scores them."""

    head: Head
    task: "Supervised"
    y: np.ndarray
    prediction: Any

    def scores(self, weights: Weights) -> Scores:
        """Computes its test metrics, under their plain names."""
        calibration, names = self.prediction.calibration, self.head.class_names
        scores = self.task.metrics.score(self.y, self.prediction, calibration, names, weights)
        scores.metrics.update(
            risk.bound_metrics(self.y, self.prediction, calibration.bounds, weights)
        )
        return scores


class TargetWords(NamedTuple):
    """One target's part of a model's description.

    Attributes:
        what: What is predicted, such as "“price”".
        score: How well, such as "it was right 82% of the time".
        guess: What guessing means for this target.
        form: Formats a value of the task's `plain_metric`.
        sureness: What comes with each answer to say how sure it is, as a sentence.
        weakness: Any further reason for care, as a sentence.
    """

    what: str
    score: str
    guess: str
    form: Callable[[float], str]
    sureness: str = ""
    weakness: str = ""


class Supervised(Task):
    """A task whose targets can be calibrated conformally.

    The methods of `Task` loop over the model's outputs. What differs between a class and a number
    is in the methods at the end, which are called on each output's `task_for`.
    """

    metrics: ModuleType  # its `score`, curves, losses, and uncertainty and detection metrics
    plain_metric: str  # the one that needs no explaining

    def task_for(self, head: Head) -> "Supervised":
        """Returns the task that one of the model's outputs would have by itself."""
        return self

    def evaluate(
        self,
        model: Model,
        test: Rows,
        ood_inputs: Inputs | None,
        rows: TrainingRows,
        config: RunConfig,
    ) -> Evaluation:
        with model.predictor.predicting_once():
            stages = model.predictor.predict_in_stages(test.x)
        final, calibrated, raw = (self._by_head(model, test.y, each) for each in stages)
        evaluation = Evaluation(self._scores(final, test.weights))
        if config.calibrate:
            evaluation.others["uncalibrated"] = self._scores(raw, test.weights).metrics
        if ood_inputs is not None:
            other = model.predictor.predict_in_stages(take(ood_inputs, slice(_MAX_OTHER_ROWS)))
            # Without the distance variance, or all three scores would measure novelty.
            first, unusual = calibrated[0], model.likelihood.split(other.calibrated)[0]
            evaluation.scores.metrics.update(
                first.task.metrics.detection_metrics(first.prediction, unusual)
            )
            unusual = model.likelihood.split(other.final)[0]
            evaluation.scores.metrics.update(novelty_detection(final[0].prediction, unusual))
        evaluation.scores.metrics.update(flagged_share(final[0].prediction))
        evaluation.rows = len(test)
        for head, task, y, ours in final:
            evaluation.intervals |= head.with_names(task.intervals(head, y, ours, test))
        self._add_constant(evaluation, model, final, rows.raw, test)
        evaluation.warnings += (
            short := diagnostics.model_coverage_warnings(model, evaluation.scores, test)
        )
        evaluation.bounds, broken = risk.verdicts(model, evaluation.scores.metrics, test)
        evaluation.warnings += broken
        for head, _, y, prediction in final:
            evaluation.automation += risk.automation(head, y, prediction, test.weights)
        if isinstance(rows.encoder, TableEncoder) and config.baselines:
            self._add_baselines(evaluation, model, final, rows, test)
        for each, before in zip(final, raw, strict=True):
            _add_curves(evaluation, each, before.prediction if config.calibrate else None)
        is_of_images = config.backbone and not isinstance(rows.encoder, TableEncoder)
        if config.explain and has_columns(model) and not is_of_images:
            evaluation.explanation = _explain(model, test, final, _EFFORT_IN_A_RUN)
            evaluation.figures["importance"] = importance_figure(evaluation.explanation)
            # Where all rows are short, so is every slice.
            evaluation.warnings += evaluation.explanation["weak" if short else "warnings"]
        return evaluation

    def describe(self, model: Model, evaluation: Evaluation, dataset: Dataset) -> Description:
        heads, noun, found = heads_of(model), self.noun(dataset), evaluation.explanation or {}
        words = {x: self.task_for(x).in_words(x, evaluation, dataset) for x in heads}
        inputs = wording.inputs_in_words(dataset, list(found.get("importance", ())))
        tested = wording.counted(evaluation.rows or len(dataset.test), noun)
        first, failed = heads[:_MAX_DESCRIBED_TARGETS], evaluation.no_skill
        quality = joined(*(self._quality(head, words[head], evaluation) for head in first))
        if heads[len(first) :]:
            quality += f" It beats guessing on {len(heads) - len(failed)} of its targets."

        automation = joined(*evaluation.automation[: 2 * len(first)])
        automation = automation or "It makes no promise on its errors, so have a person check them."
        automation = joined(automation, words[heads[0]].sureness if len(heads) == 1 else "")
        useless = f"Do not rely on it for {listed(list(map(quoted, failed)))}, where the test did "
        useless += "not show that it beats guessing."
        if len(failed) == len(heads):
            automation, useless = wording.NOT_AUTOMATED, wording.NO_SKILL
        return Description(
            f"This model predicts {listed([x.what for x in words.values()])} from {inputs}.",
            f"On {tested} that it had not learned from, {quality[0].lower()}{quality[1:]}",
            automation,
            joined(
                useless if failed else "",
                *(words[head].weakness for head in first if head.name not in failed),
                _weak_slices(found),
                wording.unfamiliar_limit(evaluation.scores.metrics.get("unfamiliar"), noun),
                wording.split_limit(dataset),
            ),
        )

    def _quality(self, head: Head, words: TargetWords, evaluation: Evaluation) -> str:
        """Says how well one target is predicted, beside guessing and the best baseline."""
        metric = head.named(self.task_for(head).plain_metric)
        scores = {name: x[metric] for name, x in evaluation.others.items() if metric in x}
        leads = {name: x[metric] for name, x in evaluation.leads.items() if metric in x}

        def beside(name: str, title: str) -> str:
            return f"{wording.COMPARED[leads[name]]} {title} ({words.form(scores[name])})"

        text = f"For {quoted(head.name)}, {words.score}" if head.name else words.score
        text = f"{text[0].upper()}{text[1:]}. That is {beside('constant', words.guess)}"
        if baselines := [name for name in leads if name != "constant"]:
            sign = -1 if head.class_names else 1
            best = min(baselines, key=lambda name: sign * scores[name])
            text += (
                f", and {beside(best, f'the best standard method, {wording.OTHER_MODELS[best]}')}"
            )
        text += "."
        if head.class_names and leads["constant"] < 1 and head.name not in evaluation.no_skill:
            text += " Its probabilities do beat guessing, so use those rather than its answers."
        if "previous" in scores:
            text += f" The previous model's figure is {words.form(scores['previous'])}."
        return text

    def read_labelled(self, model: Model, new: NewRows) -> tuple[Rows, Notes]:
        """Refuses targets to which the model can give no likelihood."""
        rows, notes = new.labelled()
        for head, y in zip(heads_of(model), targets_of(model, rows.y), strict=True):
            if isinstance(head.likelihood, NumberLikelihood):
                check_values(y, head.likelihood.kind, head.likelihood.target.transform, head.name)
        return rows, notes

    def score(self, model: Model, rows: Rows) -> Scores:
        predictions = self._by_head(model, rows.y, model.predict_distribution(rows.x))
        return self._scores(predictions, rows.weights)

    def explain(self, model: Model, rows: Rows) -> dict[str, Any]:
        """Measures which columns matter on labelled rows, for `lbd explain`."""
        predictions = self._by_head(model, rows.y, model.predict_distribution(rows.x))
        return _explain(model, rows, predictions, _EFFORT_IF_ASKED)

    def outputs(self, model: Model, x: Inputs, options: PredictOptions) -> OutputColumns:
        samples = options.samples or DEFAULT_SAMPLES
        if risk.has_bounds(model):
            check_samples(samples, len(model.predictor.members), DEFAULT_SAMPLES)
        prediction = model.predict_distribution(x, samples, one_pass=options.one_pass)
        parts = model.likelihood.split(prediction)
        each = zip(heads_of(model), parts, strict=True)
        columns = merged({head: self.task_for(head).columns(head, x, options) for head, x in each})
        reasons = reason_columns(model, x, parts, options.reasons) if options.reasons else {}
        return columns | reasons, parts[0]

    def served_columns(self, model: Model) -> list[ServedColumn]:
        by_head = {
            head: {column.name: column for column in self.task_for(head).served(head)}
            for head in heads_of(model)
        }
        return [replace(column, name=name) for name, column in merged(by_head).items()]

    def validate(self, model: Model, x: Any, y: Any, samples: int) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for head, task, *scored in self._validated(model, x, y, samples):
            of_head = task.metrics.uncertainty_metrics(*scored)
            metrics |= head.with_names(
                validation_names(of_head, ("nll", "accuracy", "rmse", "mae"))
            )
        return metrics

    def plots(self, model: Model, x: Any, y: Any, samples: int) -> dict[str, Figure]:
        return {
            head.served("reliability"): reliability_diagram(
                {"model": task.metrics.reliability_curve(*scored)},
                task.curve_axes,
                "validation rows",
            )
            for head, task, *scored in self._validated(model, x, y, samples)
        }

    def _by_head(self, model: Model, y: np.ndarray, prediction: Any) -> list[HeadPrediction]:
        parts = model.likelihood.split(prediction)
        return [
            self._for_head(head, target, part)
            for head, target, part in zip(heads_of(model), targets_of(model, y), parts, strict=True)
        ]

    def _for_head(self, head: Head, y: np.ndarray, prediction: Any) -> HeadPrediction:
        task = self.task_for(head)
        return HeadPrediction(head, task, *task.flatten(head, y, prediction))

    def _scores(self, predictions: list[HeadPrediction], weights: Weights) -> Scores:
        return predictions[0].scores(weights)

    def _joined(self, metrics: Mapping[Head, Mapping[str, float]]) -> dict[str, float]:
        """Puts the outputs' metrics under one model's names."""
        return merged({head: head.with_names(dict(of_head)) for head, of_head in metrics.items()})

    def _add_constant(
        self,
        evaluation: Evaluation,
        model: Model,
        final: list[HeadPrediction],
        train: Rows,
        test: Rows,
    ) -> None:
        """Scores the training rows' mean or class shares, and warns unless the model beats them."""
        scores = {}
        for (head, task, y, ours), train_y in zip(final, targets_of(model, train.y), strict=True):
            if head.class_names:
                shares = class_shares(train_y, len(head.class_names), train.weights)
                constant, words = np.tile(shares, (len(y), 1)), "guessing by the classes' shares"
            else:
                constant = np.full(y.shape, average(train_y, train.weights))
                words = "always predicting the mean"
            scores[head] = task.score_baseline(head, y, constant, test.weights)
            _add_lead(evaluation, "constant", HeadPrediction(head, task, y, ours), constant, test)
            losses = [task.metrics.losses(y, each) for each in (ours.mean, constant)]
            if not diagnostics.is_gain_beyond_chance(losses[1] - losses[0], test):
                evaluation.no_skill.append(head.name)
                own, other = (task.metrics.error_of(average(x, test.weights)) for x in losses)
                words = f"a constant{f' for {head.name!r}' if head.name else ''} ({words})"
                evaluation.warnings.append(
                    diagnostics.no_skill_warning(
                        model, words, task.metrics.ERROR, own, other, own < other
                    )
                )
        evaluation.others["constant"] = self._joined(scores)

    def _add_baselines(
        self,
        evaluation: Evaluation,
        model: Any,
        final: list[HeadPrediction],
        rows: TrainingRows,
        test: Rows,
    ) -> None:
        from keras_lbd.training.evaluation.baselines import predict_baselines  # slow to import

        # A linear model may carry a trend on past the latest date.
        encoder = TableEncoder([replace(each, latest=None) for each in model.encoder.columns])
        by_baseline: dict[str, dict[Head, dict[str, float]]] = {}
        for (head, task, y, ours), train_y in zip(
            final, targets_of(model, rows.raw.y), strict=True
        ):
            train = replace(rows.raw, y=train_y)
            baselines = predict_baselines(
                train, test.x, len(head.class_names), encoder, rows.features
            )
            for name, predicted in baselines.items():
                _add_lead(evaluation, name, HeadPrediction(head, task, y, ours), predicted, test)
                by_baseline.setdefault(name, {})[head] = task.score_baseline(
                    head, y, predicted, test.weights
                )
            losses = {
                k: task.metrics.losses(y, x) for k, x in ({"": ours.mean} | baselines).items()
            }
            errors = {k: task.metrics.error_of(average(x, test.weights)) for k, x in losses.items()}
            metric = head.named(task.metrics.ERROR)
            evaluation.warnings += diagnostics.baseline_warnings(
                losses, errors, metric, rows.raw.ordered
            )
        evaluation.others |= {name: self._joined(metrics) for name, metrics in by_baseline.items()}

    def _validated(self, model: Model, x: Any, y: Any, samples: int) -> Iterator[HeadPrediction]:
        """Takes a user's own targets, and leaves out padded positions."""
        split, padded = model.likelihood.split, model.runner.may_have_padding
        kept = (
            model.predictor.padding_masks(x) if padded else [None] * len(model.likelihood.parts())
        )
        parts = split(model.predict_distribution(x, samples))
        for head, target, part, counts in zip(heads_of(model), split(y), parts, kept, strict=True):
            if counts is not None:
                target, part = target[counts], selected(part, operator.itemgetter(counts))
            if np.isfinite(part.mean).all():
                yield self._for_head(head, target, part)

    # Classification and regression each implement these, for one output.

    def flatten(self, head: Head, y: np.ndarray, prediction: Any) -> tuple[np.ndarray, Any]:
        """Shapes targets and predictions as the metrics take them."""
        raise NotImplementedError

    def columns(
        self, head: Head, prediction: Any, options: PredictOptions
    ) -> dict[str, np.ndarray]:
        """Returns one output's columns for `lbd predict`."""
        raise NotImplementedError

    def served(self, head: Head) -> list[ServedColumn]:
        """Describes those columns for the MLflow model."""
        raise NotImplementedError

    def score_baseline(
        self, head: Head, y: np.ndarray, predicted: np.ndarray, weights: Weights
    ) -> dict[str, float]:
        """Scores a baseline's probabilities or values."""
        raise NotImplementedError

    def plain_errors(self, y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Returns each row's error, as `plain_metric` counts it."""
        raise NotImplementedError

    def intervals(
        self, head: Head, y: np.ndarray, prediction: Any, test: Rows
    ) -> dict[str, Interval]:
        """Returns the sampling error of the main metrics."""
        raise NotImplementedError

    def in_words(self, head: Head, evaluation: Evaluation, dataset: Dataset) -> TargetWords:
        """Returns one target's part of the model's description."""
        raise NotImplementedError


def _add_lead(
    evaluation: Evaluation, name: str, ours: HeadPrediction, theirs: np.ndarray, test: Rows
) -> None:
    head, task, y, prediction = ours
    gains = task.plain_errors(y, theirs) - task.plain_errors(y, prediction.mean)
    evaluation.leads.setdefault(name, {})[head.named(task.plain_metric)] = lead(gains, test)


def _weak_slices(explanation: Mapping[str, Any]) -> str:
    """Names the slices of which an explanation warns."""
    slices, sentences = [(x["column"], x["value"]) for x in explanation.get("slices", ())], []
    for of_recall, how in ((False, "errs far more"), (True, "misses far more of one class")):
        weak = (x for x in explanation.get("weak", ()) if (" of the class " in x) == of_recall)
        warned = " ".join(weak)
        if named := [f"{quoted(a)} is {b}" for a, b in slices if f" where {a} is {b}, " in warned]:
            sentences.append(f"It {how} where {listed(named[:3], last='or')}.")
    return joined(*sentences)


def target_name(head: Head, dataset: Dataset) -> str:
    """Returns what the user calls one output's target, or nothing if the data has no names."""
    return head.name or (dataset.spec.schema.target if dataset.spec.schema else "")


def _add_curves(evaluation: Evaluation, result: HeadPrediction, uncalibrated: Any) -> None:
    head, task, y, prediction = result
    reliability = {"model": task.metrics.reliability_curve(y, prediction)}
    if uncalibrated is not None:
        reliability["before calibration"] = task.metrics.reliability_curve(y, uncalibrated)
    curves = {
        "reliability": reliability,
        "deferral": task.metrics.risk_coverage_curve(y, prediction),
    }
    evaluation.curves |= head.with_names(curves)
    if head.name:  # one figure is enough for each of several targets
        title = f"test rows: {plain(head.name[:30])}"
        figure = reliability_diagram(reliability, task.curve_axes, title)
        evaluation.figures[head.served("reliability")] = figure
        return
    evaluation.figures |= calibration_figures(curves, task.curve_axes)
    if matrix := evaluation.scores.confusion_matrix:
        evaluation.figures["confusion"] = confusion_figure(matrix)


def _explain(
    model: Model, rows: Rows, predictions: list[HeadPrediction], effort: int
) -> dict[str, Any]:
    targets = [Scored(each.y, each.task.metrics) for each in predictions]
    return explain(model, rows, targets, [each.prediction for each in predictions], effort)


def single_output(mean: np.ndarray, max_rank: int) -> np.ndarray:
    """Refuses a prediction that does not fit in one row of a table."""
    if mean.ndim > max_rank:
        raise UserError("This model answers at each position. Use its `predict_distribution`.")
    return mean
