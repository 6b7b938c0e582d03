"""Learns what familiar rows are like: the novelty threshold, and the reference for drift."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_lbd.models.asking import signs_of
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.export.saved_model import DEFAULT_SAMPLES
from keras_lbd.models.posthoc.novelty import (
    Cloud,
    Novelty,
    OodFeatures,
    fit_thresholds,
    raised_limit,
    repeated_rows,
    row_keys,
    separate_copies,
    verdict,
)
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.tabular.encoder import TableEncoder, TableValues
from keras_lbd.models.tabular.limits import FittedLimits, fit_limits
from keras_lbd.training.analysis.drift import Reference, columns_of
from keras_lbd.training.data.dataset import Rows, take
from keras_lbd.training.data.tables.table import name_key
from keras_lbd.training.fit.plan import Plan

_MAX_ROWS = 10_000  # to fit a cloud, and over all members to set the threshold
_FEW_ROWS = 50  # held out, which by chance may all lie close together
_MAX_REFERENCE_VALUES = 50_000_000
_TIME_BLOCKS = 5
_CALENDARS = ((1950, 2100), (1950_01, 2100_12), (1950_01_01, 2100_12_31))
_UNIX_TIMES, _MIN_UNIX_SPAN = ((9e8, 4e9), (9e11, 4e12)), 5e-5  # seconds or milliseconds; a day


@dataclass(frozen=True)
class Survey:
    """What the networks showed of their rows.

    Attributes:
        answers: The first network's gist and novelty, on its held-out rows.
        judged_rows: How many rows set the threshold.
        values: For a table, what all training rows' cells hold.
    """

    novelty: Novelty
    answers: tuple[np.ndarray, np.ndarray]
    judged_rows: int
    values: TableValues | None
    timelines: list[str]


def survey(members: list[BayesianModel], worker: BayesianModel, plan: Plan) -> Survey:
    """Sets the threshold on the rows that were held out from each member."""
    rows, share, encoder = plan.rows, plan.config.unfamiliar_share, plan.rows.encoder
    values, table, timelines = None, None, list[str]()
    counted = np.empty(0, "float32")
    if isinstance(encoder, TableEncoder) and isinstance(rows.raw.x, dict):
        values = encoder.read(rows.raw.x)
        timelines = _timelines(encoder, values, plan.config.split_by)
        table = fit_limits(encoder, values, _groups(rows.raw), share, timelines)
        counted = _counted(encoder, table)

    def as_new(chosen: np.ndarray) -> np.ndarray:
        if not (table and isinstance(encoder, TableEncoder)):
            return rows.features[chosen]
        return encoder.features(TableValues(*(part[chosen] for part in table.as_new))).numpy()

    def signs_for(features: np.ndarray, samples: int = DEFAULT_SAMPLES) -> tuple[OodFeatures, Any]:
        if not counted.size:
            return signs_of(worker, features, samples)
        signs, gist = signs_of(worker, features * counted, samples)
        if signs.anomaly.size:  # a VAE's score is of the whole row
            whole, gist = signs_of(worker, features, samples)
            signs = signs._replace(anomaly=whole.anomaly)
        return signs, gist

    keys = row_keys(rows.features)
    clouds, scores, gists, distinct_scores, distinct_rows = [], [], [], [], []
    for member, fold in zip(members, rows.folds, strict=True):
        worker.set_weights(member.get_weights())  # so that it is traced only once
        # The gates' rows count too: their targets were used, but a distance takes no target.
        unfitted = np.union1d(np.union1d(fold.validation, fold.conformal), fold.gating)
        held = _thinned(unfitted, _MAX_ROWS // len(members))
        in_cloud, is_distinct = separate_copies(keys, fold.fit, held)
        fitted = signs_for(rows.features[_thinned(in_cloud, _MAX_ROWS)], samples=1)[0]
        clouds.append([Cloud.around(layer) for layer in fitted.hidden])
        signs, gist = signs_for(as_new(held))
        scores.append(np.asarray(signs.scores(clouds[-1])))
        gists.append(gist)
        distinct_scores.append(scores[-1][is_distinct])
        distinct_rows.append(held[is_distinct])

    def first_members_scores(chosen: np.ndarray) -> np.ndarray:
        worker.set_weights(members[0].get_weights())
        signs, _ = signs_for(rows.features[_thinned(chosen, _MAX_ROWS)])
        return np.asarray(signs.scores(clouds[0]))

    judged = np.concatenate(distinct_rows)
    flagged = table.surprising[judged] if table else np.zeros(len(judged), bool)
    usual, limit = fit_thresholds(distinct_scores, flagged, share)
    if len(judged) < _FEW_ROWS:  # then no more than the share of its own rows may be flagged
        own_scores = first_members_scores(rows.folds[0].fit)
        limit = np.fmax(limit, np.quantile(own_scores, 1 - share, 0), dtype="float32")
    repeated, familiar_share = repeated_rows(keys, share)
    if len(repeated):
        limit = raised_limit(usual, limit, first_members_scores(repeated), familiar_share)
    novelty = Novelty(clouds[0], usual, limit, share, counted, table.limits if table else None)
    held_out_novelty = np.asarray(verdict(novelty.distance(scores[0], None))["novelty"])
    return Survey(novelty, (gists[0], held_out_novelty), len(judged), values, timelines)


def with_reference(seen: Survey, model: Predictor, plan: Plan) -> Novelty:
    """Adds the histograms of the training rows, and of the answers for held-out ones."""
    rows = plan.rows
    row_values = 1 if seen.values else math.prod(rows.features.shape[1:])
    step = math.ceil(len(rows.raw) * row_values / _MAX_REFERENCE_VALUES)
    columns = columns_of(take(rows.raw.x, slice(None, None, step)), rows.encoder, seen.values)
    columns = {name: cells for name, cells in columns.items() if name not in seen.timelines}
    gist, novelty = seen.answers
    answers = plan.task.watched(model, gist) | {"novelty": novelty}
    reference = Reference.of(columns, answers, seen.judged_rows, seen.timelines)
    return replace(seen.novelty, reference=reference.to_text())


def _timelines(encoder: TableEncoder, values: TableValues, split_by: str | None) -> list[str]:
    """Names the columns in which every new row may well lie beyond the training rows."""
    return [
        column.name
        for column, cells in zip(encoder.measured, np.asarray(values.numbers).T, strict=True)
        if column.kind == "date"
        or (split_by and name_key(column.name) == name_key(split_by))
        or _tell_the_time(cells[~np.isnan(cells)])
    ]


def _tell_the_time(numbers: np.ndarray) -> bool:
    """Says whether they are all years, months or days such as 20240131, or Unix times."""
    low, high = numbers.min(initial=np.inf), numbers.max(initial=0)
    if any(first <= low <= high <= last for first, last in _UNIX_TIMES):
        return bool(high - low > _MIN_UNIX_SPAN * low)
    fits = any(first <= low <= high <= last for first, last in _CALENDARS)
    return fits and not np.any(numbers % 1)


def _groups(rows: Rows) -> np.ndarray:
    """Numbers the rows that are left out together. In time, those are long stretches."""
    if rows.groups is None:
        return np.arange(len(rows))
    if not rows.ordered:
        return rows.groups
    return np.searchsorted(np.sort(rows.groups), rows.groups) * _TIME_BLOCKS // len(rows)


def _counted(encoder: TableEncoder, table: FittedLimits) -> np.ndarray:
    if not table.changing:
        return np.empty(0, "float32")
    counts = np.array([column.name not in table.changing for column in encoder.read_order])
    return counts[encoder.owners()].astype("float32")


def _thinned(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), most)).astype(int)]
