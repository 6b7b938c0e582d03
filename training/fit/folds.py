"""Divides the training rows into those that each network learns from, and those held out."""

import math
from dataclasses import replace

import numpy as np

from keras_lbd.models.posthoc.conformal import conformal_rank, highest_level
from keras_lbd.training.config.fields import TaskTrait
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data import splits
from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.data.splits import Fold
from keras_lbd.training.tasks.base import Task

_MAX_HELD_OUT_ROWS = 5_000  # for a single network
_SHARED_SHARE, _MAX_SHARED_ROWS = 0.25, 200  # of a fold, which a second member holds out too
_MAX_NESTED_ROWS = 200  # with more, choosing the epoch on a fold barely flatters its scores
_GATING_SHARE = 0.6  # of the validation rows that no second member holds out

_HORIZON, _ORIGINS = 0.25, (0.5, 0.625, 0.75)  # of the training rows; the test is as long
_USUAL_FOLDS = 5
_MAX_BACKTESTED_ROWS = 50_000  # a larger table gets a single backtest
_MAX_NESTED_GROUPS = 200


def make_folds(rows: Rows, task: Task, config: RunConfig) -> list[Fold]:
    """Returns a fold for each member, or fewer if the rows come in few groups."""
    is_single = (config.folds or 1) == 1
    if looks_ahead(rows, task, config):
        parts = splits.interleaved(rows, max(config.folds or 1, _USUAL_FOLDS), config.seed)
        folds = [Fold(fit, held, held) for fit, held in parts[: config.folds or 1]]
    elif is_single:
        folds = _single_fold(rows, task, config.seed)
    else:
        folds = _folds(rows, task, config)
    if not config.gates:
        return folds
    # Rows that two members hold out are scarce, so the gates get none of them.
    shared = np.bincount(np.concatenate([fold.validation for fold in folds]), minlength=len(rows))
    return [_with_gating_rows(fold, rows, shared > 1, config.seed) for fold in folds]


def looks_ahead(rows: Rows, task: Task, config: RunConfig) -> bool:
    """Returns whether the epochs and the calibration come from backtests."""
    return rows.ordered and config.time_and_groups and TaskTrait.COVERAGE in task.has


def backtest_folds(rows: Rows, config: RunConfig, is_streamed: bool = False) -> list[Fold]:
    """Returns folds that fit on the past, as a member does, and hold out what follows it."""
    origins = _ORIGINS[-1:] if is_streamed or len(rows) > _MAX_BACKTESTED_ROWS else _ORIGINS
    folds = []
    for past, later in splits.rolling_origins(rows, origins, _HORIZON):
        later = later[:: math.ceil(len(later) / _MAX_HELD_OUT_ROWS)]
        fit, gating = np.arange(len(past)), np.arange(0)
        if config.gates and len(past) > 1:
            fit, gating = splits.interleaved(rows[past], _USUAL_FOLDS, config.seed)[0]
        folds.append(Fold(past[fit], later, later, past[gating], is_forward=True))
    return folds


def group_folds(rows: Rows, count: int, config: RunConfig) -> list[Fold]:
    """Returns folds that each hold out whole groups."""
    assert rows.groups is not None
    parts = splits.folds(rows, count, config.seed, stratify=False)
    # A few groups are a few observations, however many rows they have.
    if len(np.unique(rows.groups)) < _MAX_NESTED_GROUPS:
        return _nested_folds(rows, parts, config.seed)
    folds, is_shared = [Fold(fit, held, held) for fit, held in parts], np.zeros(len(rows), bool)
    return [
        _with_gating_rows(x, rows, is_shared, config.seed) if config.gates else x for x in folds
    ]


def level_notes(rows: Rows, folds: list[Fold], task: Task, config: RunConfig) -> list[str]:
    """Names the highest level that the held-out rows support, if it is below the one asked for."""
    if not (config.calibrate and TaskTrait.COVERAGE in task.has):
        return []
    if looks_ahead(rows, task, config):
        folds = backtest_folds(rows, config)
    count = len(np.unique(np.concatenate([fold.conformal for fold in folds])))
    if conformal_rank(count, config.level) <= count:
        return []
    highest = highest_level(count)
    needed = math.ceil(round(config.level / (1 - config.level), 6))
    return [
        f"The {count:,} held-out rows support levels up to {highest:g}, and --level "
        f"{config.level:g} needs {needed:,}. So prediction sets hold every class, and intervals "
        "are the model's own, unchecked estimate. Lower --level, or bring more rows."
    ]


def _with_gating_rows(fold: Fold, rows: Rows, is_shared: np.ndarray, seed: int) -> Fold:
    """Gives the gates some of the validation rows, on which nothing is then calibrated."""
    free = fold.validation[~is_shared[fold.validation]]
    gating = free[_divide(replace(rows[free], ordered=False), _GATING_SHARE, seed)[1]]
    validation, conformal = (np.setdiff1d(x, gating) for x in (fold.validation, fold.conformal))
    gated = replace(fold, validation=validation, conformal=conformal, gating=gating)
    return gated if len(conformal) else fold


def _single_fold(rows: Rows, task: Task, seed: int) -> list[Fold]:
    share = min(task.held_out_share, _MAX_HELD_OUT_ROWS / len(rows))
    fit, held = splits.hold_out(rows, share, seed, task.stratifies)
    if TaskTrait.COVERAGE not in task.has:
        return [Fold(fit, held, held)]
    # At random and not by class or time, because the conformal rows must be like new ones.
    validation, conformal = _divide(replace(rows[held], ordered=False), 0.5, seed)
    return [Fold(fit, held[validation], held[conformal if len(conformal) else validation])]


def _folds(rows: Rows, task: Task, config: RunConfig) -> list[Fold]:
    seed = config.seed
    parts = splits.folds(rows, config.folds or 1, seed, task.stratifies)
    is_small = len(rows) < _MAX_NESTED_ROWS and config.cross_conformal
    if is_small and len(parts) > 2 and TaskTrait.COVERAGE in task.has:
        return _nested_folds(rows, parts, seed)
    # --no-sharpen-ensemble does not apply to a single number.
    is_wanted = config.sharpen_ensemble or TaskTrait.TARGET_VALUES in task.has
    folds, measures_gain = [], is_wanted and TaskTrait.COVERAGE in task.has
    for (fit, held), (_, following) in zip(parts, parts[1:] + parts[:1], strict=True):
        # Rows that two members hold out show how much averaging will shrink the error.
        # Later rows are harder to predict than folds suggest, so there nothing is shrunk.
        if measures_gain and not rows.ordered and len(parts) > 2:
            share = min(_SHARED_SHARE, _MAX_SHARED_ROWS / len(following))
            shared = following[_divide(rows[following], share, seed)[1]]
            folds.append(Fold(np.setdiff1d(fit, shared), np.concatenate([held, shared]), held))
        else:
            folds.append(Fold(fit, held, held))
    return folds


def _nested_folds(rows: Rows, parts: list[splits.Split], seed: int) -> list[Fold]:
    """Returns folds for cross-conformal prediction (Vovk, 2015), which holds on small tables.

    An epoch that is chosen on a handful of rows fits them by luck, and their errors then look too
    small. So each member chooses its epoch on half of the next fold, and is scored on its own.
    """
    folds = []
    for (fit, held), (_, following) in zip(parts, parts[1:] + parts[:1], strict=True):
        half = following[_divide(replace(rows[following], ordered=False), 0.5, seed)[1]]
        validation = half if len(half) else following
        folds.append(Fold(np.setdiff1d(fit, validation), validation, held, is_nested=True))
    return folds


def _divide(rows: Rows, share: float, seed: int) -> splits.Split:
    """Works as `hold_out`, but holds nothing out of rows that form a single group."""
    if len(rows) < 2 or (rows.groups is not None and np.ptp(rows.groups) == 0):
        return np.arange(len(rows)), np.arange(0)
    return splits.hold_out(rows, share, seed, stratify=False)
