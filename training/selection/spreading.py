"""Picks rows that differ from one another (Zhdanov, 2019)."""

import warnings

import numpy as np
from sklearn.cluster import KMeans, kmeans_plusplus
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning

_MOST_DIMENSIONS, _ITERATIONS = 32, 10


def spread_out(features: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Clusters rows that come best first, and picks the most central row of each cluster.

    Returns:
        The positions of `count` rows, in order, and how many rows each stands for.
    """
    if len(features) <= count:
        return np.arange(len(features)), np.ones(len(features), int)
    points = np.nan_to_num(features, posinf=0, neginf=0).astype("float64")
    with (
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        np.errstate(all="ignore"),
    ):
        if min(points.shape) > _MOST_DIMENSIONS:
            points = PCA(_MOST_DIMENSIONS, random_state=0).fit_transform(points)
        start, _ = kmeans_plusplus(points, count, random_state=0, n_local_trials=2)
        clusters = KMeans(count, init=start, n_init=1, max_iter=_ITERATIONS).fit(points)
    offsets = np.linalg.norm(points - clusters.cluster_centers_[clusters.labels_], axis=1)
    central_first = np.argsort(offsets.round(9), kind="stable")
    _, firsts, sizes = np.unique(clusters.labels_[central_first], True, return_counts=True)
    stands_for = np.zeros(len(points), int)
    stands_for[central_first[firsts]] = sizes
    # A network may see fewer distinct rows than are wanted.
    stands_for[np.flatnonzero(stands_for == 0)[: count - len(sizes)]] = 1
    return np.flatnonzero(stands_for), stands_for[stands_for > 0]
