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

# Scores count in proportion below this, and by their logarithm above it.
_SCORE_SCALE = 0.05

# A blend holds the weights of the network's logits, of the linear scores and of popularity.
_NETWORK_ALONE = (1.0, 0.0, 0.0)
_DEFAULT_BLEND = (0.5, 1.5, 0.3)
# The network always keeps a say, since the disagreement of its samples is the mutual information.
_BLEND_BOUNDS = ((0.1, 2.0), (0.0, 10.0), (0.0, 1.0))
_CANDIDATES = 1000
_PRIOR_USERS = 1.0  # the pull of the default blend, so that a few users cannot take it far


class LinearTerm(keras.layers.Layer):
    """Holds each item's neighbours and their weights, and blends their scores into logits.

    With `scores[j]` the sum of the weights of those neighbours of item j that a user has, the
    blended logits are

        a * logits + b * log(1 + max(scores, 0) / 0.05) - c * log(1 + the item's users)

    Both models favour popular items, so the last part keeps that from counting twice. It fades out
    for a user whose scores add up to less than 1. Until it is fitted, the term changes nothing.
    """

    def __init__(self, num_items: int, neighbours: int) -> None:
        super().__init__(name="linear_term")
        shape = min(neighbours, num_items - 1), num_items
        fixed = {"dtype": "float32", "trainable": False, "autocast": False}
        # Indices are floats too: JAX has no int64, and TensorFlow's XLA reads no int32 on a GPU.
        self.indices = self.add_weight(shape, "zeros", name="indices", **fixed)
        self.coefficients = self.add_weight(shape, "zeros", name="coefficients", **fixed)
        self.popularity = self.add_weight((num_items,), "zeros", name="popularity", **fixed)
        self.blend = self.add_weight((3,), "zeros", name="blend", **fixed)
        self.built = True
        self.clear()

    def clear(self) -> None:
        """Forgets all that was fitted."""
        for variable in (self.indices, self.coefficients, self.popularity):
            variable.assign(ops.zeros(variable.shape, "float32"))
        self.blend.assign(np.array(_NETWORK_ALONE, "float32"))

    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()):
            super().load_own_variables(store)
        else:  # the weights are of a VAE alone
            self.clear()

    def fit(self, x: csr_array) -> None:
        """Fits the weights to the users `x`, of 0 and 1, and sets the default blend."""
        indices, coefficients = neighbour_weights(x, self.indices.shape[0])
        self.indices.assign(indices.astype("float32"))
        self.coefficients.assign(coefficients)
        self.popularity.assign(np.log1p(x.sum(axis=0), dtype="float32"))
        self.blend.assign(np.array(_DEFAULT_BLEND, "float32"))

    def tune(self, logits: np.ndarray, shown: csr_array, hidden: csr_array) -> None:
        """Chooses the blend on held-out users. `logits` are the network's, for the items shown."""
        parts = map(ops.convert_to_numpy, self._offsets(ops.convert_to_tensor(shown.toarray())))
        self.blend.assign(best_blend(np.stack([logits, *parts]), shown, hidden).astype("float32"))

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
        network, linear, popular = ops.unstack(ops.convert_to_tensor(self.blend))

        def offsets() -> Tensor:
            of_scores, of_popularity = self._offsets(x)
            return linear * of_scores + popular * of_popularity

        # The condition spares every training step the loop over the neighbours.
        return network, ops.cond(
            linear + popular > 0, offsets, lambda: ops.zeros_like(x, "float32")
        )

    def _offsets(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = ops.relu(self.scores(x))
        evidence = ops.minimum(ops.sum(scores, axis=1, keepdims=True), 1.0)
        return ops.log1p(scores / _SCORE_SCALE), ops.multiply(-evidence, self.popularity)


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


def best_blend(parts: np.ndarray, shown: csr_array, hidden: csr_array) -> np.ndarray:
    """Returns the weights of `(3, users, items)` logits that make the hidden items likeliest.

    Only each user's best candidates under the default blend compete. Otherwise the long tail, which
    is never recommended, would decide.
    """
    users, seen = shown.shape[0], shown.toarray() > 0
    usual = np.where(seen, -np.inf, np.tensordot(np.array(_DEFAULT_BLEND, parts.dtype), parts, 1))
    best = np.argsort(-usual, axis=1)[:, :_CANDIDATES]
    parts, seen = np.take_along_axis(parts, best[None], 2), np.take_along_axis(seen, best, 1)
    wanted = np.take_along_axis(hidden.toarray(), best, 1) / hidden.sum(axis=1)[:, None]
    shares = wanted.sum(axis=1, keepdims=True)
    of_wanted = np.sum(parts * wanted, axis=(1, 2), dtype=float)

    def loss(blend: np.ndarray) -> tuple[float, np.ndarray]:
        logits = np.tensordot(blend.astype(parts.dtype), parts, 1)
        logits[seen] = -np.inf
        largest = logits.max(axis=1, keepdims=True)
        odds = np.exp(logits - largest)
        totals = odds.sum(axis=1, keepdims=True)
        nll = np.sum(shares * (np.log(totals) + largest), dtype=float) - blend @ of_wanted
        gradient = np.sum(parts * (odds * (shares / totals)), axis=(1, 2), dtype=float) - of_wanted
        away = blend - _DEFAULT_BLEND
        prior = _PRIOR_USERS * away @ away / 2
        return (nll + prior) / users, (gradient + _PRIOR_USERS * away) / users

    return scipy.optimize.minimize(loss, _DEFAULT_BLEND, jac=True, bounds=_BLEND_BOUNDS, tol=1e-6).x
