"""Fits a model for the rows that come next: later ones, and those of new groups.

In time, backtests choose the epochs and show the errors of looking ahead, and the members then
learn from all periods. With an id, further networks learn without it, on folds of whole groups.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from statistics import fmean
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine.groups import GroupRouting
from keras_lbd.models.ensemble import Ensemble
from keras_lbd.models.posthoc.attribution import features_by_column
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.training.data.dataset import EarlierRows, Rows
from keras_lbd.training.data.splits import Fold, TrainingRows
from keras_lbd.training.data.tables.structure import CONSTANT_SHARE, group_codes
from keras_lbd.training.fit.calibrate import (
    Calibrated,
    Forecast,
    calibrate,
    calibrate_new_groups,
    forecast_of,
)
from keras_lbd.training.fit.checkpoints import Checkpoint
from keras_lbd.training.fit.encoding import encode_rows, with_latest_times
from keras_lbd.training.fit.folds import backtest_folds, group_folds
from keras_lbd.training.fit.level_effects import fit_effects
from keras_lbd.training.fit.plan import Plan, make_plan, plan_for
from keras_lbd.training.fit.rolling_origins import RollingOrigins
from keras_lbd.training.tasks.ranking import Ranking, fit_linear_term

# A stage's networks, a network of their shape, and their checkpoints.
Trained = tuple[list[BayesianModel], BayesianModel, Sequence[Checkpoint]]

BACKTEST, NEW_GROUPS, REFIT = "backtest", "new_groups", "refit"  # the stages of a run

_MIN_EPOCH_SHARE = 1 / 3  # a backtest that is best at once says more of its period than of the fit
_MAX_TESTED_MEMBERS = 2  # of a model that is only scored, and then fitted again
_GROUP_FOLDS, _FEW_GROUP_FOLDS, _LARGE_TABLE_ROWS = 5, 3, 50_000
_MIN_GROUP_EPOCHS = 6
_MANY_GROUPS, _GROUPS_PER_FEATURE, _SIGNIFICANCE = 200, 5, 0.01
MIN_KNOWN_ROWS = 20  # of known groups, to calibrate on them alone
_NEW_ID = "(a new group)"

# By task, what takes over `fit` and `refit` if the rows are not divided into folds.
_OWN_STAGES: dict[str, Callable[..., Any]] = {"forecasting": RollingOrigins}


def _timed(method: Callable[..., Calibrated]) -> Callable[..., Calibrated]:
    @wraps(method)
    def timed(self: "ModelFitter", *args: Any, **kwargs: Any) -> Calibrated:
        started = time.perf_counter()
        result = method(self, *args, **kwargs)
        self.seconds += time.perf_counter() - started
        return result

    return timed


class ModelFitter:
    """Fits and calibrates a plan's model, in as many stages as its rows need.

    Args:
        stages: Makes an object with its own `fit` and `refit`, from the plan and `train`.

    Attributes:
        epochs: How many the backtests chose, if there were any.
        seconds: What fitting has taken, with the time before any interruption.
    """

    def __init__(
        self, plan: Plan, train: Callable[[Plan], Trained], stages: Callable[..., Any] | None = None
    ) -> None:
        self.epochs: int | None = None
        self.seconds = 0.0
        self._plan, self._train_networks = plan, train
        self._forecasts: list[Forecast] = []
        stages = stages or _OWN_STAGES.get(plan.dataset.task)
        self._stages = stages(plan, self._train) if stages else None

    @_timed
    def fit(self, will_refit: bool = False) -> Calibrated:
        """Returns the model of the training rows, with its metrics on held-out rows."""
        if self._stages:
            return self._stages.fit()
        plan = self._plan
        if plan.looks_ahead:
            self._backtest()
            folds = plan.rows.folds[: _MAX_TESTED_MEMBERS if will_refit else None]
            plan = self._for_chosen_epochs(replace(plan.rows, folds=folds), plan)
        return self._fit(plan)

    @_timed
    def refit(self) -> Calibrated:
        """Returns a model of all rows, which is also calibrated on the errors of `fit`'s model."""
        if self._stages:
            return self._stages.refit()
        plan, (members, network, tested) = self._plan, self._fitted
        test = plan.dataset.test[_with_known_ids(plan, plan.dataset.test)]
        assert tested.rows.encoder is not None
        features = encode_rows(tested.rows.encoder, test)
        self._forecasts.append(forecast_of(members, network, test, features, plan.config))
        stream = plan.dataset.stream
        everything = replace(
            plan.dataset,
            stream=stream.whole if isinstance(stream, EarlierRows) else stream,
            train=plan.dataset.train.followed_by(plan.dataset.test),
            split=replace(plan.dataset.split, test_ids=frozenset()),
        )
        whole = replace(make_plan(plan.config, everything), stage=REFIT)
        return self._fit(self._for_chosen_epochs(whole.rows, whole))

    def _train(self, plan: Plan) -> Trained:
        members, network, checkpoints = self._train_networks(plan)
        self.seconds += sum(each.earlier_seconds for each in checkpoints)
        if isinstance(plan.task, Ranking):
            fit_linear_term(members[0], plan.rows)
        return members, network, checkpoints

    def _train_members(self, plan: Plan) -> tuple[list[BayesianModel], BayesianModel, Plan]:
        """Also returns the plan, less any folds that a time limit left without a network."""
        members, network, _ = self._train(plan)
        rows = replace(plan.rows, folds=plan.rows.folds[: len(members)])
        return members, network, replace(plan, rows=rows)

    def _backtest(self) -> None:
        plan = _backtest_plan(self._plan)
        members, network, checkpoints = self._train(plan)
        rows, most = plan.rows, plan.config.epochs or 1
        for member, fold in zip(members, rows.folds, strict=True):
            later = rows.raw[fold.conformal], rows.features[fold.conformal]
            self._forecasts.append(forecast_of([member], network, *later, plan.config))
        best = fmean(each.best_epoch or most for each in checkpoints[: len(members)])
        # A pruned network spends half of its epochs on the search.
        self.epochs = most if plan.config.prune else math.ceil(max(best, most * _MIN_EPOCH_SHARE))

    def _for_chosen_epochs(self, rows: TrainingRows, plan: Plan) -> Plan:
        config = replace(plan.config, epochs=self.epochs, keep_best=False, patience=0)
        steps = self._plan.steps_per_epoch
        return plan_for(rows, config, plan.dataset, plan.unused, plan.stage, steps)

    def _fit(self, plan: Plan) -> Calibrated:
        if plan.dataset.split.id_column is None:
            self._fitted = members, network, plan = self._train_members(plan)
            return calibrate(members, network, plan, self._forecasts)

        plan = replace(plan, rows=_held_out_if_known(plan))
        self._fitted = members, network, plan = self._train_members(plan)
        other, routing, constant = _new_groups_plan(replace(plan, config=self._plan.config))
        known, metrics = calibrate(members, network, plan, self._forecasts, constant)
        others, network, other = self._train_members(other)
        count = min(len(members), len(others))
        calibration = calibrate_new_groups(others, network, other, routing, self._forecasts, count)
        model = Ensemble(members, plan.rows.encoder, others[:count], routing)
        model.calibration = known.calibration.with_new_groups(calibration)
        model.novelty, model.background = known.novelty, known.background
        model.metadata.update(known.metadata)
        return model, metrics


def _backtest_plan(plan: Plan) -> Plan:
    """Gives each backtest its own copy of the rows, encoded as they would be at its origin."""
    rows, encoder = plan.rows, plan.rows.encoder
    assert isinstance(encoder, TableEncoder)
    positions, features, folds = list[np.ndarray](), [], []
    for fold in backtest_folds(rows.raw, plan.config, is_streamed=rows.stream is not None):
        earlier = np.concatenate([fold.fit, fold.gating])
        past, of_past = rows.raw[earlier], rows.features[earlier]
        later = fold.conformal[_with_known_ids(plan, rows.raw[fold.conformal], past)]
        at_origin = with_latest_times(encoder, past.x, plan.dataset.split.time_column)
        at_origin = fit_effects(at_origin, replace(plan.dataset, train=past), of_past)
        copies = sum(map(len, positions)) + np.arange(len(earlier) + len(later))
        fit, gating, ahead = np.split(copies, [len(fold.fit), len(earlier)])
        positions += [earlier, later]
        features += [of_past, encode_rows(at_origin, rows.raw[later])]
        for column in encoder.texts:  # whose effects were fitted to the later rows too
            own = encoder.effect_positions(column.name)
            features[-1][:, own] = rows.features[np.ix_(later, own)]
        nearer = ahead[: math.ceil(len(ahead) / 2)]  # which choose the epoch
        folds.append(Fold(fit, nearer, ahead, gating, is_forward=True))
    raw = rows.raw[np.concatenate(positions)]
    stream = rows.stream and EarlierRows(rows.stream, str(plan.dataset.split.time_column), past)
    rows = replace(rows, raw=raw, features=np.concatenate(features), folds=folds, stream=stream)
    return plan_for(rows, plan.config, replace(plan.dataset, stream=stream), plan.unused, BACKTEST)


# Groups.


def ids_of(plan: Plan, rows: Rows) -> np.ndarray:
    """Returns the rows' ids, in the form that all spellings of one share."""
    schema, name = plan.dataset.spec.schema, plan.dataset.split.id_column
    assert schema is not None
    column = next(each for each in schema.features if each.name == name)
    return np.array(list(map(column.key, rows.x[column.name])), object)


def as_new_groups(plan: Plan, rows: Rows) -> Rows:
    """Returns the rows with an id that no model knows, and grouped by the id that they had."""
    ids, name = ids_of(plan, rows), str(plan.dataset.split.id_column)
    x = {**cast(Any, rows.x), name: np.full(len(rows), _NEW_ID, object)}
    return replace(rows, x=x, groups=group_codes(ids), ordered=False)


def are_test_groups(plan: Plan, rows: Rows) -> np.ndarray:
    """Returns whether each row is of a group that the networks for new groups must not see."""
    return pd.Series(ids_of(plan, rows)).isin(plan.dataset.split.test_ids).to_numpy()


def _with_known_ids(plan: Plan, rows: Rows, seen: Rows | None = None) -> np.ndarray:
    """Returns the positions of the rows that a network fitted to `seen` would answer for.

    If those are too few to calibrate on, it returns all, which errs towards wider intervals.
    """
    if plan.dataset.split.id_column is None:
        return np.arange(len(rows))
    ids, seen = ids_of(plan, rows), plan.rows.raw if seen is None else seen
    learned = set(ids_of(plan, seen)) & _learned_ids(plan)
    known = np.flatnonzero(pd.Series(ids).isin(learned))
    return known if len(known) >= min(MIN_KNOWN_ROWS, len(rows)) else np.arange(len(rows))


def _learned_ids(plan: Plan) -> set[str]:
    encoder, name = cast(TableEncoder, plan.rows.encoder), plan.dataset.split.id_column
    return {level[0] for each in encoder.coded if each.name == name for level in each.levels}


def _held_out_if_known(plan: Plan) -> TrainingRows:
    """Calibrates each member only on the rows of groups that it has learned."""
    raw, folds = plan.rows.raw, list[Fold]()
    for fold in plan.rows.folds:
        validation, conformal = (
            held[_with_known_ids(plan, raw[held], raw[fold.fit])]
            for held in (fold.validation, fold.conformal)
        )
        folds.append(replace(fold, validation=validation, conformal=conformal))
    return replace(plan.rows, folds=folds)


def _new_groups_plan(plan: Plan) -> tuple[Plan, GroupRouting, list[str]]:
    """Also returns the model's routing, and names the columns that are constant in each group."""
    config, encoder = plan.config, plan.rows.encoder
    assert isinstance(encoder, TableEncoder)
    kept = np.flatnonzero(~are_test_groups(plan, plan.rows.raw))
    raw, features = as_new_groups(plan, plan.rows.raw[kept]), plan.rows.features[kept]
    assert raw.groups is not None
    first_rows = np.unique(raw.groups, return_index=True)[1]
    later = np.setdiff1d(np.arange(len(raw)), first_rows)
    targets = pd.DataFrame(_target_columns(plan, raw)).groupby(raw.groups).mean().to_numpy()

    # The effects of other categories must not carry a group's own targets to its held-out rows.
    fit_effects(encoder, replace(plan.dataset, train=raw), features)

    values = encoder.read(cast(Any, raw.x), cell_features=False)
    by_column = np.nan_to_num(np.hstack([values.numbers, values.codes]), nan=np.inf).T
    known, visible = np.zeros(features.shape[1], "float32"), np.ones(features.shape[1], "float32")
    constant, positions = [], features_by_column(encoder.owners())
    for column, own, cells in zip(encoder.read_order, positions, by_column, strict=True):
        changes = np.sum(cells[later] != cells[first_rows[raw.groups[later]]])
        if changes > (1 - CONSTANT_SHARE) * np.sum(cells[later] != np.sort(cells)[len(cells) // 2]):
            continue
        constant.append(column.name)
        visible[own] = 0
        if column.name == plan.dataset.split.id_column:
            known[own] = 1
        else:  # bins would let a network look a group up by its value, so at most a trend is left
            smooth = own[~column.encoder.bins(column)]
            visible[smooth] = _explains_groups(features[np.ix_(first_rows, smooth)], targets)

    is_costly = len(raw) > _LARGE_TABLE_ROWS or plan.looks_ahead
    folds = group_folds(raw, _FEW_GROUP_FOLDS if is_costly else _GROUP_FOLDS, config)
    rows = replace(plan.rows, raw=raw, features=features * visible, folds=folds)
    epochs = config.epochs or 1  # without the id there is less to learn, and it is overfitted early
    config = replace(config, epochs=max(math.ceil(epochs / 2), min(epochs, _MIN_GROUP_EPOCHS)))
    stage = f"{plan.stage}_{NEW_GROUPS}".lstrip("_")
    routing = GroupRouting(known, visible)
    return plan_for(rows, config, plan.dataset, plan.unused, stage), routing, constant


def _target_columns(plan: Plan, rows: Rows) -> np.ndarray:
    """Returns each numeric target, and a column of 0 and 1 for each class."""
    each = zip(plan.rows.classes_by_target.values(), rows.y.reshape(len(rows), -1).T, strict=True)
    return np.column_stack([y[:, None] == range(len(names)) if names else y for names, y in each])


def _explains_groups(x: np.ndarray, targets: np.ndarray) -> bool:
    """Returns whether features of the groups tell more of their mean targets than chance would.

    With many groups, validation on held-out ones can be left to decide. With few, it is an F-test.
    """
    groups, width = x.shape
    if width * _GROUPS_PER_FEATURE > groups or groups >= _MANY_GROUPS:
        return width * _GROUPS_PER_FEATURE <= groups
    x, targets = (each.astype("float64") - each.mean(axis=0) for each in (x, targets))
    weights, _, rank, _ = np.linalg.lstsq(x, targets, rcond=1e-5)
    total, left = np.square(targets).sum(axis=0), np.square(targets - x @ weights).sum(axis=0)
    free = groups - rank - 1
    ratios = np.maximum(total - left, 0) / max(rank, 1) / np.maximum(left / free, 1e-30)
    return bool(rank and fdtrc(rank, free, ratios).min() * len(ratios) < _SIGNIFICANCE)
