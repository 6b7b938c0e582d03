"""How much the error grows when a column is shuffled among the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from keras_lbd.models.by_column import ByColumn
from keras_lbd.models.inference.results import both_answers
from keras_lbd.training.dataset import Rows, take
from keras_lbd.training.explain.columns import Columns

_CHUNK_VALUES = 2**24  # rows x columns x shuffles x units, in memory at a time
_LEAST_CHUNK_ROWS, _MOST_SHUFFLES = 50, 5


@dataclass(frozen=True)
class Scored:
    """One target of the rows, and the module of metrics that scores it."""

    y: np.ndarray
    metrics: ModuleType

    def losses(self, rows: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """Scores `(..., rows, outputs)` answers for the chosen rows."""
        if self.y.dtype.kind == "i" and answers.shape[-1] == 1:
            answers = np.asarray(both_answers(answers))
        y = np.broadcast_to(self.y[rows], answers.shape[:-1])
        return self.metrics.losses(y.ravel(), answers.reshape(y.size, -1)).reshape(y.shape)


def permutation_importance(
    columns: Columns, rows: Rows, targets: Sequence[Scored], chunks: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Gives each column's rise in error, its standard error, and how many rows were used.

    With several targets, the rise is the mean of each one's as a share of its own error. The cost
    is bounded by `chunks`, each of which takes a fraction of a second.
    """
    networks, random = columns.networks(), np.random.default_rng(0)
    widest = max(
        networks[0].width, sum(int(x.y.max()) + 1 for x in targets if x.y.dtype.kind == "i")
    )
    room = max(_CHUNK_VALUES // (len(columns.names) * widest), _LEAST_CHUNK_ROWS)
    used = random.permutation(len(rows))[: room * chunks]
    shuffles = int(np.clip(room * chunks // len(used), 1, _MOST_SHUFFLES))
    parts = [
        _losses(networks, columns.features(take(rows.x, part)), part, targets, shuffles, random)
        for part in np.array_split(used, np.ceil(len(used) / room))
    ]
    weights = np.ones(len(used)) if rows.weights is None else rows.weights[used]
    rises = []
    for target, losses in zip(targets, np.concatenate(parts, axis=-1), strict=True):
        means = np.average(losses, axis=1, weights=weights)
        errors = target.metrics.error_of(means)
        # Each row's share of the rise, in the error's own units.
        slopes = np.divide(
            errors - errors[0], means - means[0], where=means != means[0], out=0 * means
        )
        unit = max(errors[0], 1e-30) if targets[1:] else 1.0
        rises.append((slopes[:, None] * (losses - losses[0]))[1:] / unit)
    by_row, shares = np.mean(rises, axis=0), weights / weights.sum()
    importance = by_row @ shares
    return importance, np.sqrt(np.square(by_row - importance[:, None]) @ shares**2), len(used)


def _losses(
    networks: Sequence[ByColumn],
    features: np.ndarray,
    rows: np.ndarray,
    targets: Sequence[Scored],
    shuffles: int,
    random: np.random.Generator,
) -> np.ndarray:
    """Gives `(targets, 1 + columns, rows)`: as the rows are, and then with each column shuffled."""
    # The rows are in random order, so a roll shuffles them, and leaves none with its own cell.
    steps = 1 + random.permutation(max(len(rows) - 1, 1))[:shuffles]
    totals: list[list[Any]] = [[0.0] * len(targets) for _ in steps]
    for network in networks:
        terms = network.terms(features).swapaxes(0, 1)
        whole = terms.sum(axis=0, keepdims=True)
        for total, step in zip(totals, steps, strict=True):
            sums = np.concatenate([whole, whole - terms + np.roll(terms, step, axis=1)])
            total[:] = map(np.add, total, network.answers(sums))
    losses = [
        [
            target.losses(rows, own / len(networks))
            for target, own in zip(targets, total, strict=True)
        ]
        for total in totals
    ]
    return np.mean(losses, axis=0)
