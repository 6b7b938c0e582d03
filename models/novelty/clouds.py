"""Where the training rows lie among one hidden layer's features."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.inference.calibration import place_of_largest

_ROWS_PER_CENTRE, _MOST_CENTRES = 100, 32
_LEAST_ROWS = 5  # in a cluster, so that no centre gives a training row away
_SHRINKAGE = 0.05  # of the mean variance, so that a unit that was always off is not infinitely far


@dataclass(frozen=True)
class Cloud:
    """Clusters of feature directions that share one covariance, after Lee et al. (2018).

    Attributes:
        whitening: Makes Mahalanobis distances Euclidean; `(units, units)`.
        centres: The clusters' centres, whitened; `(clusters, units)`.
    """

    whitening: np.ndarray
    centres: np.ndarray

    @classmethod
    def around(cls, features: np.ndarray) -> Self:
        """Fits the cloud to the features of training rows."""
        rows = ops.convert_to_numpy(_directions(features)).astype("float64")
        clusters = _clusters(rows)
        centres = np.stack([rows[clusters == each].mean(0) for each in range(clusters.max() + 1)])
        offsets = rows - centres[clusters]
        covariance = offsets.T @ offsets / len(rows)
        floor = _SHRINKAGE * max(covariance.diagonal().mean(), 1e-6)
        whitening = np.linalg.cholesky(np.linalg.inv(covariance + floor * np.eye(len(covariance))))
        sizes = np.bincount(clusters)
        centres = centres[sizes >= min(_LEAST_ROWS, sizes.max())]
        return cls(whitening.astype("float32"), (centres @ whitening).astype("float32"))

    def distances(self, features: Tensor) -> Tensor:
        """Gives each row's Mahalanobis distance to the nearest centre, per unit."""
        rows = ops.matmul(_directions(features), self.whitening)
        closeness = 2 * ops.matmul(rows, self.centres.T) - np.square(self.centres).sum(axis=1)
        offsets = rows - ops.take(self.centres, place_of_largest(closeness), axis=0)
        return ops.sqrt(ops.mean(ops.square(offsets), axis=1))


def lengths(features: Tensor) -> Tensor:
    """Gives the length of each row of features."""
    return ops.sqrt(ops.sum(ops.square(features), axis=1))


def _directions(features: Tensor) -> Tensor:
    return features / ops.maximum(lengths(features), 1e-9)[:, None]


def _clusters(rows: np.ndarray) -> np.ndarray:
    """Numbers each row's cluster from 0, without gaps."""
    from sklearn.cluster import KMeans  # slow to import, and prediction has no use for it

    distinct = len(np.unique(rows.sum(axis=1).round(5)))
    count = np.clip(distinct // _ROWS_PER_CENTRE, 1, _MOST_CENTRES)
    found = KMeans(count, n_init=1, max_iter=20, random_state=0).fit_predict(rows)
    return np.unique(found, return_inverse=True)[1]
