"""Scores a method beyond a run's own metrics: under shift, without its corrections, and by cost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from keras_lbd.layers.graph import dropout_layers
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.ensemble import Model
from keras_lbd.models.posthoc.novelty import NoveltyDetector
from keras_lbd.models.predictions import RegressionPrediction, components_of
from keras_lbd.training.comparison.corruptions import Corruptions, corruptions_for
from keras_lbd.training.data.dataset import Inputs, Rows, count_rows, take
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation import classification, regression
from keras_lbd.training.evaluation.heads import Head, heads_of, targets_of
from keras_lbd.training.evaluation.metrics import Weights, average
from keras_lbd.training.fit.next_rows import are_test_groups, as_new_groups
from keras_lbd.training.fit.plan import Plan
from keras_lbd.training.libraries import own_random_state
from keras_lbd.training.tasks.supervised import Supervised

MAX_SHIFTED_ROWS = 1_000  # for each kind and strength

# By kind of corruption and then by metric, the values from strength 0, which is clean, to 5.
ShiftCurves = dict[str, dict[str, list[float]]]

_TIMED_ROWS, _TIMED_REPEATS, _TIMED_SECONDS = 1_000, 5, 1.0
_LEVELS = np.linspace(0.05, 0.95, 10)


@own_random_state()
def check_shift(plan: Plan) -> None:
    """Refuses `--shift` where no corruption would mean anything."""
    if not isinstance(plan.task, Supervised):
        reason = f"is for classification and regression, and this task is {plan.dataset.task}"
    elif _are_ids(plan):
        reason = "adds noise to measurements or pixels, and this network embeds its inputs as ids"
    elif not _corruptions(plan).kinds:
        reason = "leaves the id and the time as they are, and this table has no other column"
    else:
        return
    raise UserError(f"--shift {reason}. Leave it out.")


class Scorer:
    """Scores a fitted model that takes raw rows.

    Args:
        detector: The distance term that a baseline's model goes without.
    """

    def __init__(self, model: Model, plan: Plan, detector: NoveltyDetector | None = None) -> None:
        self._model, self._plan, self._detector = model, plan, detector or model.novelty
        self._rows = plan.dataset.test
        split = plan.dataset.split
        if model.predictor.routing and split.test_ids and split.kind == "group":
            every = plan.rows.raw.followed_by(self._rows)  # as for the run's own metrics
            self._rows = as_new_groups(plan, every[are_test_groups(plan, every)])

    def clean(self) -> dict[str, float]:
        """Returns the metrics of the test rows, with the NLL under each correction."""
        if not isinstance(self._plan.task, Supervised):
            return {}
        with self._with_distance() as has_own:
            return self._metrics(self._rows.x, self._rows, has_own)

    def shifted(self) -> ShiftCurves:
        """Returns those metrics on corrupted rows, which are the same for every method and seed."""
        chosen = np.random.default_rng(0).permutation(len(self._rows))[:MAX_SHIFTED_ROWS]
        rows, curves = self._rows[np.sort(chosen)], ShiftCurves()
        with self._with_distance() as has_own:
            clean = self._metrics(rows.x, rows, has_own)
            for kind, _, x in _corruptions(self._plan).each(rows.x):
                by_metric = curves.setdefault(kind, {name: [v] for name, v in clean.items()})
                for name, value in self._metrics(x, rows, has_own).items():
                    by_metric[name].append(value)
        return curves

    def cost(self) -> dict[str, float]:
        """Returns the number of networks, and the milliseconds to predict a thousand rows."""
        model = self._model
        cost = {"networks": float(len(model.predictor.members))}
        if not isinstance(self._plan.task, Supervised):
            return cost
        is_sampled = any(layer.samples_at_prediction for layer in dropout_layers(model))
        samples, x = DEFAULT_SAMPLES if is_sampled else 1, take(self._rows.x, slice(_TIMED_ROWS))
        model.predict_distribution(take(x, slice(1)), samples)  # traces it
        seconds: list[float] = []
        while len(seconds) < _TIMED_REPEATS and sum(seconds) < _TIMED_SECONDS:
            started = time.perf_counter()
            model.predict_distribution(x, samples)
            seconds.append(time.perf_counter() - started)
        return cost | {"predict_ms": min(seconds) * 1000 * _TIMED_ROWS / count_rows(x)}

    @contextmanager
    def _with_distance(self) -> Iterator[bool]:
        """Lends the model the distance term. Yields whether it had one of its own."""
        own, self._model.novelty = self._model.novelty, self._detector
        try:
            yield own is not None
        finally:
            self._model.novelty = own

    def _metrics(self, x: Inputs, rows: Rows, has_distance: bool) -> dict[str, float]:
        final, calibrated, raw = (
            self._of_prediction(each, rows) for each in self._model.predictor.predict_in_stages(x)
        )
        metrics = dict(final if has_distance else calibrated)
        if self._detector:
            metrics |= {
                "nll_with_distance": final["nll"],
                "nll_without_distance": calibrated["nll"],
            }
        return metrics | ({"nll_uncalibrated": raw["nll"]} if self._plan.config.calibrate else {})

    def _of_prediction(self, prediction: Any, rows: Rows) -> dict[str, float]:
        """Sums the targets' NLLs, and averages their other metrics, but not across units."""
        model, task = self._model, self._plan.task
        assert isinstance(task, Supervised)
        each = zip(
            heads_of(model),
            targets_of(model, rows.y),
            model.likelihood.split(prediction),
            strict=True,
        )
        by_head = [
            _head_metrics(head, *task.task_for(head).flatten(head, y, part), rows.weights)
            for head, y, part in each
        ]
        names = dict.fromkeys(name for metrics in by_head for name in metrics)
        if len(by_head) > 1 and "rmse" in names:
            del names["rmse"], names["aurc"]
        values = {name: [x[name] for x in by_head if name in x] for name in names}
        return {
            name: float((np.sum if name == "nll" else np.mean)(x)) for name, x in values.items()
        }


def shifted_means(curves: ShiftCurves) -> dict[str, float]:
    """Returns each metric's mean over all kinds and strengths, as `shifted_nll` and so on."""
    return {f"shifted_{name}": float(x[1:].mean()) for name, x in over_kinds(curves).items()}


def over_kinds(curves: ShiftCurves) -> dict[str, np.ndarray]:
    """Returns each metric at each strength, averaged over the kinds of corruption."""
    each = list(curves.values())
    return {name: np.mean([of_kind[name] for of_kind in each], axis=0) for name in each[0]}


def _corruptions(plan: Plan) -> Corruptions:
    split = plan.dataset.split
    untouched = [name for name in (split.id_column, split.time_column) if name]
    return corruptions_for(plan.dataset.train.x, untouched)


def _are_ids(plan: Plan) -> bool:
    """Returns whether the inputs go to an embedding. A network of images may embed positions."""
    dataset = plan.dataset
    is_whole = dataset.is_array and not dataset.has_image_axes and not (dataset.array % 1).any()
    return is_whole and plan.build().runner.embeds_inputs


def _head_metrics(head: Head, y: np.ndarray, prediction: Any, weights: Weights) -> dict[str, float]:
    level = head.calibration.level
    if isinstance(prediction, RegressionPrediction):
        found = regression.point_metrics(y, prediction, weights)
        squares = regression.losses(y, prediction.mean)
        found["aurc"] = risk_coverage_area(squares, prediction.std, weights, root=True)
        found["ece"] = interval_ece(y, prediction, weights)
        covered: Any = regression.covered(y, prediction, level)
    else:
        found = classification.probability_metrics(y, prediction.mean, weights)
        is_wrong = prediction.mean.argmax(axis=1) != y
        found["aurc"] = risk_coverage_area(is_wrong, prediction.entropy, weights)
        covered = classification.covered(y, prediction, level)
    if covered is not None:
        found["coverage"] = average(covered, weights)
    names = ("nll", "accuracy", "rmse", "ece", "coverage", "aurc")
    return {name: found[name] for name in names if name in found}


def risk_coverage_area(
    losses: np.ndarray, uncertainty: np.ndarray, weights: Weights = None, root: bool = False
) -> float:
    """Returns the area under the risk-coverage curve (AURC).

    The risk is the mean loss of the rows that are kept when the least certain are deferred, or with
    `root` its square root. Rows that are equally certain count in no particular order.
    """
    weights = np.ones(len(losses)) if weights is None else weights
    _, ties = np.unique(uncertainty, return_inverse=True)
    shared = (np.bincount(ties, losses * weights) / np.bincount(ties, weights))[ties]
    order = np.argsort(ties, kind="stable")
    risks = np.cumsum((shared * weights)[order]) / np.cumsum(weights[order])
    return average(np.sqrt(risks) if root else risks, weights[order])


def interval_ece(y: np.ndarray, prediction: RegressionPrediction, weights: Weights = None) -> float:
    """Returns the mean gap between the level of a central interval and the share that it holds.

    The intervals are those of the predictive distribution, before any conformal correction. A
    count is spread evenly over its own step of the distribution function.
    """
    high = regression.probability_below(y, prediction)
    step = components_of(prediction).family.step
    low = regression.probability_below(y - step, prediction) if step else high

    def share_below(probability: float) -> float:
        return average(np.clip((probability - low) / np.maximum(high - low, 1e-12), 0, 1), weights)

    held = [share_below((1 + level) / 2) - share_below((1 - level) / 2) for level in _LEVELS]
    return float(np.mean(np.abs(held - _LEVELS)))
