"""Two-sample tests on counts, which hold for small batches and rare values too."""

import math
from collections.abc import Sequence

import numpy as np
import scipy  # which loads `stats` only when it is used

from keras_lbd.training.drift.histograms import Histogram

_LEAST_ROWS, _MOST_SKEW = 20, 0.05  # for a sum of ranks to be normal far into its tails
_SHIFT_PART, _SPREAD_PART, _CELLS_PART = 0.5, 0.2, 0.3  # of a column's chance of a false alarm


def p_value(training: Histogram, batch: Histogram) -> float:
    """Tests for a change in any one cell and, for numbers, in their level and their spread."""
    old, new = np.array(training.counts), np.array(batch.counts)
    if training.levels:
        return exact_p_value(old, old.sum(), new, new.sum())
    pooled = (old + new)[1:]
    ranks = (np.cumsum(pooled) - pooled / 2) / max(pooled.sum(), 1)
    return min(
        _rank_p_value(old[1:], new[1:], ranks) / _SHIFT_PART,
        _rank_p_value(old[1:], new[1:], np.abs(ranks - 0.5)) / _SPREAD_PART,
        exact_p_value(_with_tails(old), old.sum(), _with_tails(new), new.sum()) / _CELLS_PART,
        1.0,
    )


def exact_p_value(old: np.ndarray, old_rows: int, new: np.ndarray, new_rows: int) -> float:
    """Runs Fisher's test on each count, both ways, with Bonferroni's correction."""
    drawn = old_rows + new_rows, old + new, old_rows
    tails = np.minimum(
        scipy.stats.hypergeom.cdf(old, *drawn), scipy.stats.hypergeom.sf(old - 1, *drawn)
    )
    return float(np.minimum(2 * len(old) * np.nan_to_num(tails, nan=1).min(), 1))


def more_often_p_value(old: int, old_rows: int, new: int, new_rows: int) -> float:
    """Runs Fisher's test of whether a thing has become commoner."""
    return float(scipy.stats.hypergeom.cdf(old, old_rows + new_rows, old + new, old_rows))


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Corrects p-values for their number, whatever their dependence."""
    order = np.argsort(p_values)
    stepped = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(stepped), 1)[np.argsort(order)]


def _with_tails(counts: np.ndarray) -> np.ndarray:
    """Adds, to the single cells, the number of values up to each edge."""
    return np.concatenate([counts, np.cumsum(counts[1:])[1:-2]])


def _rank_p_value(old: np.ndarray, new: np.ndarray, scores: np.ndarray) -> float:
    """Compares the two mean scores. With ranks as scores, this is the Mann-Whitney test."""
    fewer, rows = min(old.sum(), new.sum()), old.sum() + new.sum()
    if fewer < _LEAST_ROWS:
        return 1.0
    scores = scores - np.average(scores, weights=old + new)
    variance, third = (np.average(scores**power, weights=old + new) for power in (2, 3))
    if variance < 1e-12 or abs(third) / variance**1.5 > _MOST_SKEW * math.sqrt(fewer):
        return 1.0
    error = math.sqrt(variance * old.sum() * new.sum() / (rows - 1))
    return float(2 * scipy.stats.norm.sf(abs(new @ scores) / error))
