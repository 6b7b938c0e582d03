"""Made-up rows that stand for the training data, to explain an answer against."""

import numpy as np

_ROWS, _ROWS_IF_WIDE, _WIDE_COLUMNS = 32, 8, 128
_MAX_SORTED_ROWS = 10_000


def make_background(features: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Gives each column evenly spread values of its own, in an order of its own.

    The columns are thus independent, and no training row is given away.

    Args:
        features: The training rows as the networks take them; `(rows, features)`.
        owners: The number of each feature's column.
    """
    features = np.asarray(features[:: len(features) // _MAX_SORTED_ROWS + 1], "float32")
    count = _ROWS if owners.max() < _WIDE_COLUMNS else _ROWS_IF_WIDE
    places = ((np.arange(count) + 0.5) / count * len(features)).astype(int)
    background, random = np.empty((count, len(owners)), "float32"), np.random.default_rng(0)
    for own in features_by_column(owners):
        cells = features[:, own]
        background[:, own] = cells[random.permutation(np.lexsort(cells.T[::-1])[places])]
    return background


def features_by_column(owners: np.ndarray) -> list[np.ndarray]:
    """Lists the positions of each column's features."""
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])
