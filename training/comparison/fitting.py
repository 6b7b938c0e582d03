"""Fits one method of a comparison. Methods that train the same networks share them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from keras_lbd.models.baselines import laplace
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.ensemble import Model
from keras_lbd.models.likelihoods.regression import NumberLikelihood
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.models.posthoc.laplace import last_dense
from keras_lbd.models.posthoc.novelty import NoveltyDetector
from keras_lbd.training.comparison.methods import Baseline, Method
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.data.splits import Fold, TrainingRows
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation.metrics import average
from keras_lbd.training.fit.calibrate import Calibrated
from keras_lbd.training.fit.members import fit_members, make_checkpoints
from keras_lbd.training.fit.next_rows import ModelFitter, Trained
from keras_lbd.training.fit.plan import Plan, make_plan
from keras_lbd.training.libraries import own_random_state
from keras_lbd.training.tasks.supervised import Supervised


class SharedFit(NamedTuple):
    """The networks that a method trained for one stage, their weights then, and the time taken."""

    method: str
    trained: Trained
    weights: list[list[np.ndarray]]
    seconds: float


SharedFits = dict[str, SharedFit]  # by stage, for runs with the same settings and seed


@own_random_state()
def check_baselines(methods: Sequence[Method], plan: Plan) -> None:
    """Refuses a baseline that does not suit the task, the settings or the network."""
    for method in (each for each in methods if isinstance(each, Baseline)):
        if not isinstance(plan.task, Supervised):
            raise UserError(
                f"The method {method.name} is for classification and regression, and this task is "
                f"{plan.dataset.task}. Compare dropout strategies, such as --method lbd,mc,none."
            )
        if method.name == "temperature" and not plan.config.calibrate:
            raise UserError("The method temperature is a calibration. Leave out --no-calibrate.")
        if method.has_laplace:
            runner = plan.build().runner
            try:
                for head in runner.heads:
                    last_dense(runner, head)
            except ValueError as error:
                raise UserError(f"{error} Change the network, or leave out laplace.") from None


def method_plan(method: Method, config: RunConfig, dataset: Dataset) -> Plan:
    """Returns the run's plan. An ensemble's networks repeat the other methods' folds."""
    plan = make_plan(config, dataset)
    networks = method.networks if isinstance(method, Baseline) else 1
    return replace(plan, rows=replace(plan.rows, folds=plan.rows.folds * networks))


def _train_untracked(plan: Plan) -> Trained:
    checkpoints = make_checkpoints(plan)
    return *fit_members(plan, checkpoints=checkpoints), checkpoints


class MethodFitter(ModelFitter):
    """Fits and calibrates a method's model, for a plan from `method_plan`.

    Args:
        shared: Holds the networks for the next method whose plan is the same.
        train: Trains one stage's networks. By default nothing is logged.

    Attributes:
        detector: After `fit`, the model's distance term, also if a baseline goes without it.
        seconds: As if the method had trained its networks itself.
    """

    detector: NoveltyDetector | None = None

    def __init__(
        self,
        method: Method,
        shared: SharedFits,
        plan: Plan,
        train: Callable[[Plan], Trained] = _train_untracked,
    ) -> None:
        super().__init__(plan, self._networks)
        self._method, self._shared, self._own_plan, self._train_anew = method, shared, plan, train

    def fit(self, will_refit: bool = False) -> Calibrated:
        model, metrics = super().fit(will_refit)
        method, plan, started = self._method, self._own_plan, time.perf_counter()
        # Backtests and new groups are calibrated on networks of their own, as for every method.
        is_plain = not (plan.looks_ahead or model.predictor.routing)
        if isinstance(method, Baseline) and method.networks > 1 and is_plain:
            model.calibration, metrics["nll"] = _calibrate_together(model, plan, method.networks)
        if method.postprocess:
            model = method.postprocess(model, plan.rows, plan.config)
        self.detector = model.novelty
        if isinstance(method, Baseline):
            model.novelty = None
        self.seconds += time.perf_counter() - started
        return model, metrics

    def _networks(self, plan: Plan) -> Trained:
        if known := self._shared.get(plan.stage):
            members, network, checkpoints = known.trained
            for member, weights in zip(members, known.weights, strict=True):
                member.set_weights(weights)  # the last method may have changed them
                member.calibration, member.novelty = Calibration(), None
            self.seconds += known.seconds
        else:
            started = time.perf_counter()
            members, network, checkpoints = trained = self._train_anew(plan)
            kept = [member.get_weights() for member in members]
            seconds = time.perf_counter() - started
            self._shared[plan.stage] = SharedFit(self._method.name, trained, kept, seconds)
        if isinstance(self._method, Baseline) and self._method.has_laplace:
            return *_with_laplace(members, network, plan.rows), checkpoints
        return members, network, checkpoints


@own_random_state()
def _with_laplace(
    members: list[BayesianModel], network: BayesianModel, rows: TrainingRows
) -> tuple[list[BayesianModel], BayesianModel]:
    """Returns the members with their posteriors, and a network of their new shape."""

    def fitted(member: BayesianModel, fold: Fold) -> BayesianModel:
        weights = np.ones(len(fold.fit)) if rows.raw.weights is None else rows.raw.weights[fold.fit]
        # The rows in memory stand for those that were streamed too.
        weights = weights * (member.num_examples or len(weights)) / weights.sum()
        held = rows.raw.by_weight(fold.validation)
        validation = rows.features[held], rows.raw.y[held]
        x = rows.features[fold.fit]
        return laplace(member, x, validation_data=validation, sample_weight=weights)

    sampled = list(map(fitted, members, rows.folds))
    if network is members[0]:
        return sampled, sampled[0]
    return sampled, laplace(network, rows.features[:1], prior_precision=1.0)


def _calibrate_together(model: Model, plan: Plan, networks: int) -> tuple[Calibration, float]:
    """Calibrates an ensemble's average, and returns its held-out NLL too.

    A run's members each hold out other rows, and so are calibrated one by one. These all hold out
    the same rows, and an average of calibrated networks would be too unsure.
    """
    rows, config, likelihood = plan.rows, plan.config, model.likelihood
    count = len(rows.folds) // networks
    members, folds = model.predictor.members, list(enumerate(rows.folds[:count]))
    for_scales = [_pooled(members[i::count], rows, fold.scaling) for i, fold in folds]
    conformal = [_pooled(members[i::count], rows, fold.conformal) for i, fold in folds]
    parts, nll = [], 0.0
    for index, part in enumerate(likelihood.parts()):
        first, second = (HeldOut.join([x[index] for x in by]) for by in (for_scales, conformal))
        fitted = Calibration(level=config.level)
        if config.calibrate:
            sets = config.per_class, config.likeliest_in_set
            fitted = Calibration.fit(first, second, config.level, count, *sets)
        nll += fitted.nll(HeldOut.join([first, second]).each_row_once())
        if isinstance(part, NumberLikelihood):  # into its own units
            y = likelihood.split(rows.raw.y)[index]
            nll += average(part.target.log_jacobian_array(y), rows.raw.weights)
        # The spread that was fitted is between networks, which only the overall scale stretches.
        spread, noise, overall = fitted.spread_scale, fitted.noise_scale, fitted.overall_scale
        fitted = replace(
            fitted, spread_scale=1.0, noise_scale=noise / spread, overall_scale=overall * spread
        )
        parts.append(replace(fitted, costs=model.calibration.of(index).costs))
    return Calibration.joined(parts), nll


def _pooled(members: Sequence[Any], rows: TrainingRows, chosen: np.ndarray) -> list[HeldOut]:
    """Returns each output's held-out rows, with one sample from each of the networks."""
    by_member = []
    for member in members:
        outputs = member.predictor.sample_outputs(rows.features[chosen], samples=1)
        targets = member.likelihood.split(rows.raw.y[chosen])
        each = zip(member.likelihood.parts(), targets, outputs, strict=True)
        by_member.append([part.held_out(y, sampled) for part, y, sampled in each])

    def joined(each: Sequence[HeldOut], name: str) -> Any:
        arrays = [getattr(held, name) for held in each]
        return None if arrays[0] is None else np.concatenate(arrays, axis=1)

    weights = None if rows.raw.weights is None else rows.raw.weights[chosen]
    return [
        replace(
            x[0], rows=chosen, weights=weights, **{k: joined(x, k) for k in ("outputs", "noise")}
        )
        for x in zip(*by_member, strict=True)
    ]
