"""Splits that keep each group of rows on one side, and keep time in order."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_lbd.training.data.dataset import Rows, Stream
from keras_lbd.training.errors import UserError

if TYPE_CHECKING:
    from keras_lbd.models.encoders import Encoder

Split = tuple[np.ndarray, np.ndarray]

_FEW_PATTERNS = 20
_BLOCKS_IN_A_FOLD = 4
_OUTSIZED_SHARE, _OUTSIZED_RATIO = 0.25, 10  # of the rows to hold out, and to the median group


@dataclass(frozen=True)
class Fold:
    """One network's rows, as positions in the training data.

    Attributes:
        fit: To train on.
        validation: To choose the epoch, and unless the fold is nested to fit the scales.
        conformal: To fit intervals and sets. For a single network, apart from `validation`.
        gating: To train the column gates, and help choose the epoch. They are in no other part.
        is_nested: Whether it is one of several whose `conformal` rows have chosen nothing.
        is_forward: Whether its `validation` and `conformal` rows are later than all its others.
    """

    fit: np.ndarray
    validation: np.ndarray
    conformal: np.ndarray
    gating: np.ndarray = field(default_factory=lambda: np.arange(0))
    is_nested: bool = False
    is_forward: bool = False

    @property
    def choosing(self) -> np.ndarray:
        """The rows that choose the epoch."""
        if self.is_forward:
            return self.validation
        return np.concatenate([self.validation, self.gating])

    @property
    def scaling(self) -> np.ndarray:
        """The rows that fit the temperature or the scales."""
        return self.conformal if self.is_nested or self.is_forward else self.validation


@dataclass(frozen=True)
class TrainingRows:
    """The training rows, divided into folds.

    Attributes:
        raw: The rows as they were read.
        features: Their inputs as the networks take them.
        encoder: What makes features of raw inputs, unless they are the same.
        stream: More rows that stay on disk, on which every network trains too.
        unrelated: A table's columns that show no relation to the targets.
    """

    raw: Rows
    features: Any
    encoder: "Encoder | None"
    folds: list[Fold]
    classes_by_target: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    stream: Stream | None = None
    unrelated: Collection[str] = ()


def hold_out(rows: Rows, fraction: float, seed: int, stratify: bool) -> Split:
    """Returns the indices of the rows kept, and of about `fraction` held out. Neither is empty.

    Ordered rows give up their latest groups. With `stratify`, each class gives up its share, and
    a class with a single group is kept. A group far larger than the others, such as a row with
    a thousand copies, is the last to be held out, because it would leave room for little else.
    """
    group_of_row, sizes, strata = _describe_groups(rows, stratify)
    if rows.ordered:
        order = np.arange(len(sizes))[::-1]
    else:
        is_outsized = sizes > max(
            _OUTSIZED_SHARE * fraction * len(rows), _OUTSIZED_RATIO * np.median(sizes)
        )
        shuffled = np.random.default_rng(seed).permutation(len(sizes))
        order = np.lexsort((shuffled, is_outsized, strata))

    held = np.zeros(len(sizes), bool)
    by_stratum = np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)
    for groups in by_stratum:
        held[groups] = _midpoints(sizes[groups]) < fraction
        held[groups[-1]] = False
    if not held.any():
        held[max(by_stratum, key=len)[0]] = True
    return _indices(held[group_of_row])


def folds(rows: Rows, k: int, seed: int, stratify: bool) -> list[Split]:
    """Returns up to `k` pairs of indices, to fit on and held out. Each row is held out once.

    Ordered rows are cut into blocks of time. Few or very uneven groups give fewer folds.
    """
    group_of_row, sizes, strata = _describe_groups(rows, stratify)
    if len(sizes) <= k:
        fold_of_group = np.arange(len(sizes))
    elif rows.ordered:
        fold_of_group = (_midpoints(sizes) * k).astype(int)
    else:
        # Dealing groups like cards, class by class and largest first, evens out the folds.
        order = np.lexsort((np.random.default_rng(seed).permutation(len(sizes)), -sizes, strata))
        fold_of_group = np.argsort(order) % k
    fold_of_row = fold_of_group[group_of_row]
    return [_indices(fold_of_row == fold) for fold in np.unique(fold_of_group)]


def interleaved(rows: Rows, k: int, seed: int) -> list[Split]:
    """Returns up to `k` pairs of indices, each of which holds out a few short blocks of time.

    Every pair thus fits on all periods, and none holds out the newest block.
    """
    assert rows.groups is not None
    order = np.lexsort((np.random.default_rng(seed).permutation(len(rows)), rows.groups))
    blocks = min(k * _BLOCKS_IN_A_FOLD + 1, len(rows))
    block_of_row = np.argsort(order) * blocks // len(rows)
    fold_of_row = np.where(block_of_row < blocks - 1, block_of_row % k, -1)
    return [_indices(fold_of_row == fold) for fold in range(fold_of_row.max() + 1)]


def rolling_origins(rows: Rows, origins: Sequence[float], horizon: float) -> list[Split]:
    """Returns the indices of the rows before each origin, and in order of those that follow it.

    Origins and the horizon are shares of the rows. Rows of one time stay together, so few
    distinct times give fewer pairs.
    """
    group_of_row, sizes, _ = _describe_groups(rows, stratify=False)
    order, midpoints = np.argsort(group_of_row, kind="stable"), _midpoints(sizes)
    starts = np.clip(np.searchsorted(midpoints, origins), 1, len(sizes) - 1)
    ends = np.maximum(np.searchsorted(midpoints, np.add(origins, horizon)), starts + 1)
    times = group_of_row[order]
    return [
        (np.flatnonzero(group_of_row < start), order[(times >= start) & (times < end)])
        for start, end in dict(zip(starts, ends, strict=True)).items()
    ]


def _describe_groups(rows: Rows, stratify: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each row's group from 0, each group's size, and the class of its first row."""
    groups = np.arange(len(rows)) if rows.groups is None else rows.groups
    _, first_rows, group_of_row, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    if len(sizes) < 2:
        raise UserError(
            "There are too few separate rows to hold any out: all are copies of one row, or share "
            "one --split-by value. Add rows, or split by a column with more values."
        )
    by_class = stratify and not rows.ordered
    return group_of_row, sizes, rows.y[first_rows] if by_class else np.zeros(len(sizes), int)


def _midpoints(sizes: np.ndarray) -> np.ndarray:
    """Returns where each group's middle falls, from 0 to 1, when the groups are laid end to end."""
    return (np.cumsum(sizes) - sizes / 2) / sizes.sum()


def _indices(held: np.ndarray) -> Split:
    return np.flatnonzero(~held), np.flatnonzero(held)


def repeats_by_nature(patterns: np.ndarray) -> bool:
    """Returns whether the inputs have so few combinations that new rows will repeat them too."""
    return len(np.unique(patterns)) <= min(_FEW_PATTERNS, len(patterns) / 3)


def copy_groups(images: np.ndarray) -> np.ndarray | None:
    """Returns each image a number that only its copies share, or None if there is no need."""
    numbers: dict[bytes, int] = {}
    digests = (hashlib.sha256(image.tobytes()).digest() for image in images)
    groups = np.array([numbers.setdefault(digest, len(numbers)) for digest in digests])
    return None if len(numbers) == len(images) or repeats_by_nature(groups) else groups
