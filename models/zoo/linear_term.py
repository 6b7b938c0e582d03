"""The recommender's linear term: a ridge regression of each item on its nearest neighbours.

A VAE squeezes a user through a few hundred latent units, and so blurs what a handful of users have
in common. A linear model such as EASE (Steck, 2019) keeps that, but has a weight for every pair of
items. Here each item has a fixed number, so memory grows only in proportion to the catalogue.
"""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import scipy  # which loads `linalg` and `optimize` only when they are used
from keras import ops
from scipy.sparse import csr_array, diags_array

from keras_lbd.layers.noise import Tensor

# A weight between two items that only one user shares would be a piece of that user's history.
MIN_SHARED_USERS = 2

_RIDGE = 30.0
_MAX_COUNTED_PAIRS = 2**22  # at a time

# A blend is the network's weight, the linear term's weight, and the scale of the linear scores.
_NETWORK_ALONE = (1.0, 0.0, 1.0)
_DEFAULT_BLEND = (0.5, 1.0, 0.02)
# The network always keeps a say, since the disagreement of its samples is the mutual information.
_BLEND_BOUNDS = ((0.1, 2.0), (0.001, 10.0), (1e-4, 1.0))
_PRIOR_USERS = 1.0  # the pull of the default blend, so that a few users cannot take it far


class LinearTerm(keras.layers.Layer):
    """Holds each item's neighbours and their weights, and blends their scores into logits.

    With `scores[j]` the sum of the weights of those neighbours of item j that a user has, the
    blended logits are `a * logits + b * log(1 + max(scores, 0) / c)`. Until it is fitted, it
    leaves the logits as they are.
    """

    def __init__(self, num_items: int, neighbours: int) -> None:
        super().__init__(name="linear_term")
        shape = min(neighbours, num_items - 1), num_items
        fixed = {"dtype": "float32", "trainable": False, "autocast": False}
        # Indices are floats too: JAX has no int64, and TensorFlow's XLA reads no int32 on a GPU.
        self.indices = self.add_weight(shape, "zeros", name="indices", **fixed)
        self.coefficients = self.add_weight(shape, "zeros", name="coefficients", **fixed)
        self.blend = self.add_weight((3,), "zeros", name="blend", **fixed)
        self.built = True
        self.clear()

    def clear(self) -> None:
        """Forgets all that was fitted."""
        for variable in (self.indices, self.coefficients):
            variable.assign(ops.zeros(variable.shape, "float32"))
        self.blend.assign(np.array(_NETWORK_ALONE, "float32"))

    def fit(self, x: csr_array) -> None:
        """Fits the weights to the users `x`, of 0 and 1, and sets the default blend."""
        indices, coefficients = neighbour_weights(x, self.indices.shape[0])
        self.indices.assign(indices.astype("float32"))
        self.coefficients.assign(coefficients)
        self.blend.assign(np.array(_DEFAULT_BLEND, "float32"))

    def tune(self, logits: np.ndarray, shown: csr_array, hidden: csr_array) -> None:
        """Chooses the blend on held-out users. `logits` are the network's, for the items shown."""
        scores = ops.convert_to_numpy(self.scores(ops.convert_to_tensor(shown.toarray())))
        self.blend.assign(best_blend(logits, scores, shown, hidden).astype("float32"))

    def scores(self, x: Tensor) -> Tensor:
        """Returns the linear model's score of every item; `(users, items)`."""
        seen = ops.transpose(ops.cast(x > 0, "float32"))
        indices = ops.cast(self.indices, "int32")
        coefficients = ops.convert_to_tensor(self.coefficients)

        # One neighbour of every item at a time, so that nothing is larger than the batch.
        def add(place: Tensor, total: Tensor) -> Tensor:
            return total + ops.take(seen, indices[place], axis=0) * coefficients[place][:, None]

        return ops.transpose(ops.fori_loop(0, indices.shape[0], add, ops.zeros_like(seen)))

    def scale_and_offsets(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the factor on the network's logits, and what is then added to them."""
        network, weight, scale = ops.unstack(ops.convert_to_tensor(self.blend))
        # The condition spares every training step the loop.
        return network, ops.cond(
            weight > 0,
            lambda: weight * ops.log1p(ops.relu(self.scores(x)) / scale),
            lambda: ops.zeros_like(x, "float32"),
        )


def neighbour_weights(x: csr_array, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each item's neighbours and their weights, both `(count, items)`, padded with 0.

    A user with n items counts in proportion to `1 / sqrt(n)`, so that the busiest do not decide
    everything. A neighbour's penalty grows with its users, as if half the inputs were dropped.
    """
    sizes = np.diff(x.indptr)
    user_weights = np.sqrt(x.nnz / max(np.count_nonzero(sizes), 1) / np.maximum(sizes, 1))
    by_item = csr_array((diags_array(np.sqrt(user_weights)) @ x).T)
    penalties = _RIDGE + x.sum(axis=0)
    indices, weights = (np.zeros((count, x.shape[1]), dtype) for dtype in ("int32", "float32"))
    for item, others in _nearest_neighbours(x, count):
        columns = by_item[np.append(others, item)]
        gram = (columns @ columns.T).toarray()
        indices[: len(others), item] = others
        weights[: len(others), item] = np.linalg.solve(
            gram[:-1, :-1] + np.diag(penalties[others]), gram[:-1, -1]
        )
    return indices, weights


def _nearest_neighbours(x: csr_array, count: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each item that has neighbours, with the `count` that are nearest by cosine."""
    by_item, counts = csr_array(x.T), x.sum(axis=0)
    items, norms = np.flatnonzero(counts >= MIN_SHARED_USERS), np.sqrt(counts)
    step = max(_MAX_COUNTED_PAIRS // x.shape[1], 1)
    for start in range(0, len(items), step):
        block = items[start : start + step]
        shared = (by_item[block] @ x).sorted_indices()
        rows = (np.split(each, shared.indptr[1:-1]) for each in (shared.indices, shared.data))
        for item, others, users in zip(block, *rows, strict=True):
            allowed = (users >= MIN_SHARED_USERS) & (others != item)
            if allowed.any():
                others, users = others[allowed], users[allowed]
                yield item, others[np.argsort(-users / norms[others], kind="stable")[:count]]


def best_blend(
    logits: np.ndarray, scores: np.ndarray, shown: csr_array, hidden: csr_array
) -> np.ndarray:
    """Returns the blend under which the hidden items are likeliest, among those not shown."""
    scores, seen = np.maximum(scores, 0), shown.nonzero()
    wanted = hidden.toarray() / hidden.sum(axis=1)[:, None]
    logits = logits - logits.max(axis=1, keepdims=True)
    default, users = np.log(_DEFAULT_BLEND), len(logits)

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        network, weight, scale = np.exp(logs).tolist()
        offsets = weight * np.log1p(scores / scale)
        blended = network * logits + offsets
        blended[seen] = blended.min() - 100
        blended -= blended.max(axis=1, keepdims=True)
        odds = np.exp(np.maximum(blended, -60))
        totals = odds.sum(axis=1, keepdims=True)
        nll = np.log(totals).sum(dtype=float) - np.sum(wanted * blended, dtype=float)
        errors = odds / totals - wanted
        slopes = network * logits, offsets, -weight * scores / (scores + scale)
        gradient = np.array([np.sum(errors * each, dtype=float) for each in slopes])
        away = logs - default
        prior = _PRIOR_USERS * away @ away / 2
        return (nll + prior) / users, (gradient + _PRIOR_USERS * away) / users

    bounds: Any = np.log(_BLEND_BOUNDS)
    return np.exp(scipy.optimize.minimize(loss, default, jac=True, bounds=bounds, tol=1e-6).x)
