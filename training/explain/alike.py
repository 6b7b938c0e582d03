"""Finds columns that say the same, so that shuffling one of them shows too little."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from keras_lbd.training.explain.columns import Cells

_ALIKE = 0.81  # the share of one column's variation that the other explains: a correlation of 0.9
_ROWS_PER_LEVEL = 10  # with fewer, levels match any column by chance
_MOST_ROWS, _MOST_CATEGORIES, _MOST_PAIRS = 2000, 100, 5


def alike_warnings(cells: Mapping[str, Cells], important: Collection[str]) -> list[str]:
    """Warns of such pairs, if either of the two matters."""
    names, shares = _explained(cells)
    matters = np.isin(names, list(important))
    is_alike = np.triu(np.maximum(shares, shares.T) >= _ALIKE, 1) & (matters | matters[:, None])
    pairs = [f"{names[a]!r} and {names[b]!r}" for a, b in np.argwhere(is_alike)]
    if not pairs:
        return []
    more = f"; and {len(pairs) - _MOST_PAIRS} more pairs" if pairs[_MOST_PAIRS:] else ""
    return [
        f"These columns are so alike that they mask each other: {'; '.join(pairs[:_MOST_PAIRS])}"
        f"{more}. Read each pair's importance together, or train with --drop for one of the two."
    ]


def _explained(cells: Mapping[str, Cells]) -> tuple[list[str], np.ndarray]:
    """Gives the share of each column's variation that each other one explains.

    For numbers that is the squared rank correlation. A category explains by its levels' means.
    """
    ranks = pd.DataFrame({k: x.order[:_MOST_ROWS] for k, x in cells.items() if x.order is not None})
    ranks = ranks.rank(pct=True).fillna(0.5)
    levels = {
        name: pd.get_dummies(x.levels()[:_MOST_ROWS]).to_numpy("float32")
        for name, x in [item for item in cells.items() if item[1].order is None][:_MOST_CATEGORIES]
    }
    levels = {k: x for k, x in levels.items() if x.shape[1] * _ROWS_PER_LEVEL <= len(x)}
    blocks = [
        *(column.to_numpy("float32")[:, None] for _, column in ranks.items()),
        *levels.values(),
    ]
    if not blocks:
        return [], np.zeros((0, 0))
    owners = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    centred = np.hstack(blocks) - np.hstack(blocks).mean(axis=0)
    variation = np.maximum(np.bincount(owners, np.square(centred).sum(axis=0)), 1e-9)
    # Each of these has length 1, and those of one column are at right angles.
    bases = np.hstack([centred[:, : ranks.shape[1]], *levels.values()])
    bases /= np.maximum(np.linalg.norm(bases, axis=0), 1e-9)
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    by_column = np.add.reduceat(np.add.reduceat(np.square(bases.T @ centred), starts), starts, 1)
    shares = by_column / variation
    # Between two categories, one that is merely finer than the other is not the same.
    between = slice(ranks.shape[1], None)
    shares[between, between] = np.minimum(shares[between, between], shares[between, between].T)
    return [*ranks, *levels], shares
