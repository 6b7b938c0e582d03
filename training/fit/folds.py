"""Divides the training rows into those that each network learns from, and those held out."""

from dataclasses import replace

import numpy as np

from keras_lbd.training.data import splits
from keras_lbd.training.dataset import Rows
from keras_lbd.training.settings.needs import Job
from keras_lbd.training.tasks.base import Fold, Task

_MOST_HELD_OUT_ROWS = 5_000  # for a single network
_SHARED_SHARE, _MOST_SHARED_ROWS = 0.25, 200  # of a fold, which a second member holds out too


def make_folds(rows: Rows, task: Task, count: int, seed: int) -> list[Fold]:
    """Gives a fold for each member, or fewer if the rows come in few groups."""
    return _single_fold(rows, task, seed) if count == 1 else _folds(rows, task, count, seed)


def with_gating_rows(fold: Fold, rows: Rows, seed: int) -> Fold:
    """Gives the gates half of the validation rows, on which nothing is then calibrated."""
    gating = fold.validation[_divide(replace(rows[fold.validation], ordered=False), 0.5, seed)[1]]
    validation, conformal = (np.setdiff1d(x, gating) for x in (fold.validation, fold.conformal))
    return Fold(fold.fit, validation, conformal, gating) if len(conformal) else fold


def _single_fold(rows: Rows, task: Task, seed: int) -> list[Fold]:
    share = min(task.held_out_share, _MOST_HELD_OUT_ROWS / len(rows))
    fit, held = splits.hold_out(rows, share, seed, task.stratifies)
    if Job.COVERAGE not in task.has:
        return [Fold(fit, held, held)]
    # At random and not by class or time, because the conformal rows must be like new ones.
    validation, conformal = _divide(replace(rows[held], ordered=False), 0.5, seed)
    return [Fold(fit, held[validation], held[conformal if len(conformal) else validation])]


def _folds(rows: Rows, task: Task, count: int, seed: int) -> list[Fold]:
    parts = splits.folds(rows, count, seed, task.stratifies)
    folds = []
    for (fit, held), (_, following) in zip(parts, parts[1:] + parts[:1], strict=True):
        # Rows that two members hold out show how much averaging will shrink a regressor's error.
        # Later rows are harder to predict than folds suggest, so there nothing is shrunk.
        if task.shrinks_ensembles and not rows.ordered and len(parts) > 2:
            share = min(_SHARED_SHARE, _MOST_SHARED_ROWS / len(following))
            shared = following[_divide(rows[following], share, seed)[1]]
            folds.append(Fold(np.setdiff1d(fit, shared), np.concatenate([held, shared]), held))
        else:
            folds.append(Fold(fit, held, held))
    return folds


def _divide(rows: Rows, share: float, seed: int) -> splits.Split:
    """Like `hold_out`, but a single group of rows is kept whole."""
    if len(rows) < 2 or (rows.groups is not None and np.ptp(rows.groups) == 0):
        return np.arange(len(rows)), np.arange(0)
    return splits.hold_out(rows, share, seed, stratify=False)
