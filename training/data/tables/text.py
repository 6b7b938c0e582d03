"""The `text` column type: hashed n-grams, and a linear model of the targets on them.

A network cannot take a million sparse inputs cheaply, so it gets two summaries of them. One is the
TF-IDF vector folded to a few hundred or thousand features. The other is what a ridge regression on
the whole vector predicts. That regression is cross-fitted, so it also shows whether the text says
anything. Like `column_types.py`, this module loads neither pandas nor TensorFlow when imported.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_lbd.training.data.tables.column_types import (
    ColumnType,
    Learned,
    Targets,
    register_column_type,
)
from keras_lbd.training.data.tables.schema import MIN_CATEGORY_ROWS, Column

if TYPE_CHECKING:
    from keras_lbd.models.tabular.ngrams import Buckets
    from keras_lbd.training.data.tables.cells import Cells

# The folded vector must carry many classes by itself. Otherwise the regression does most of that.
_WIDE, _NARROW, _MIN_WIDTH = 2048, 512, 32
_WIDE_SCALE, _NARROW_SCALE = 4.0, 2.0

_MAX_CHARACTERS = 10_000_000  # of all the texts that the regression is fitted to
_FOLDS, _ITERATIONS, _PENALTY, _PRIOR_ROWS = 5, 12, 1.0, 5.0
_MIN_Z_SCORE = 3.0

# Where training had few different n-grams, most of an ordinary rewording is unknown too.
_VOCABULARY_SIZES, _LEAST_LIMITS = (1_200, 2_500, 12_000), (0.9, 0.8, 0.35)


@register_column_type
class Text(ColumnType):
    """Free text, and short strings with many different values.

    Its state has the `buckets`, and the `width` and `scale` of the folded vector. It is None for a
    column that says nothing, whose one feature is always 0.
    """

    name = "text"
    is_free_text = True

    def recognize(self, cells: "Cells") -> bool:
        from keras_lbd.training.data.tables.categories import holds_text

        return holds_text(cells)

    def summary(self, column: Column, present: np.ndarray) -> str:
        length = np.median([len(text) for text in present])
        return f"{super().summary(column, present)}, of about {length:,.0f} characters"

    def fit(self, texts: list[str]) -> Any:
        from keras_lbd.models.tabular.ngrams import Buckets

        buckets = Buckets.fit(texts, MIN_CATEGORY_ROWS)
        return {"buckets": buckets.to_text(), "width": _NARROW, "scale": _NARROW_SCALE}

    def learn(self, texts: list[str], state: Any, targets: Targets) -> Learned:
        buckets, is_needed = _buckets(state), targets.must_keep and targets.embeddings is None
        wanted, scale = (_NARROW, _NARROW_SCALE) if targets.are_few else (_WIDE, _WIDE_SCALE)
        width = max(min(wanted, targets.max_width), _MIN_WIDTH)
        state = state | {"width": width, "scale": scale}
        if is_needed and not targets.are_few:
            return Learned(state)

        order = np.random.default_rng(0).permutation(len(texts))
        lengths = np.array([len(text) for text in texts])[order]
        rows = np.sort(order[np.cumsum(lengths) - lengths < _MAX_CHARACTERS])
        y, weights = targets.values[rows].astype("float32"), targets.weights[rows].astype("float32")
        y -= np.average(y, axis=0, weights=weights)
        fitted_to = list(_training_weights(targets.folds[rows], weights))
        x = buckets.matrix([texts[row] for row in rows])
        slopes, held_out = _cross_fitted_ridge(x, y, fitted_to, _relevance(x, y, fitted_to))

        left, uses_embeddings = y, False
        if targets.embeddings is not None:
            embedded = targets.embeddings[rows]
            embedded = embedded / np.sqrt(np.square(embedded).sum(axis=1).mean() + 1e-12)
            by_embeddings = _cross_fitted_ridge(embedded, y, fitted_to)[1]
            uses_embeddings = targets.must_keep or _tells(by_embeddings, y, weights)
            left = _unexplained(y, by_embeddings) if uses_embeddings else y
        further = _unexplained(held_out, by_embeddings) if uses_embeddings else held_out
        if not (is_needed or _tells(further, left, weights)):
            if uses_embeddings:
                note = "Held-out rows gain nothing from hashed n-grams of {}, beside the backbone."
                return Learned(state | {"width": 0}, note=note)
            note = "On held-out rows {} says nothing of the target, so its text is shut out."
            return Learned(None, uses_embeddings=False, note=note)
        if not targets.are_few:
            return Learned(state)

        # Scaled by what they are worth on held-out rows, so that a weak text has small effects.
        worth = np.sum(held_out * y, axis=0) / (np.square(held_out).sum(axis=0) + 1e-12)
        worth = 2 * np.clip(worth, 0.1, 2)
        buckets = buckets.with_effects(slopes * worth)
        state["buckets"] = buckets.to_text()
        return Learned(state, rows, held_out * worth)

    def updated(self, texts: list[str], state: Any) -> Any:
        if state is None:
            return None
        return state | {"buckets": _buckets(state).extended(texts, MIN_CATEGORY_ROWS).to_text()}

    def encode(self, texts: Any, state: Any) -> Any:
        import tensorflow as tf

        if not (state and state["width"]):
            return tf.zeros((tf.size(texts), 1))
        return _buckets(state).features(texts, state["width"], state["scale"])

    def measure(self, texts: Any, state: Any) -> Any:
        import tensorflow as tf

        return _buckets(state).rarity(texts) if state else tf.zeros(tf.shape(texts))

    def least_limit(self, state: Any) -> float:
        known = len(_buckets(state).ids) if state else 0
        return float(np.interp(np.log1p(known), np.log(_VOCABULARY_SIZES), _LEAST_LIMITS))

    def measure_left_out(self, texts: Any, state: Any) -> Any:
        if state is None:
            return self.measure(texts, state)
        return _buckets(state).rarity(texts, MIN_CATEGORY_ROWS)


def _buckets(state: dict[str, Any]) -> "Buckets":
    from keras_lbd.models.tabular.ngrams import Buckets

    return Buckets.from_text(state["buckets"])


def _training_weights(folds: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the rows' weights in the fit to all of them, and then in a fit without each fold."""
    yield weights
    # Neighbouring folds are joined, so that rows in time stay in blocks.
    joined = folds * _FOLDS // (folds.max() + 1)
    for fold in np.unique(joined):
        yield weights * (joined != fold)


def _relevance(x: Any, y: np.ndarray, fitted_to: list[np.ndarray]) -> np.ndarray:
    """Returns a scale for each n-gram in each fit, which is larger if its rows' mean stands out.

    That is the idea of NBSVM (Wang and Manning, 2012), for any target.
    """
    has, weights = (x > 0).astype("float32").T, np.stack(fitted_to, axis=1)
    totals = has @ (weights[:, :, None] * y[:, None]).reshape(len(y), -1)
    counts = np.repeat(has @ weights, y.shape[1], axis=1)
    sizes = np.abs(totals) / (counts + _PRIOR_ROWS)
    usual = (sizes * counts).sum(axis=0) / (counts.sum(axis=0) + 1e-12)
    return np.sqrt(sizes / (3 * usual + 1e-12))


def _cross_fitted_ridge(
    x: Any, y: np.ndarray, fitted_to: list[np.ndarray], scales: np.ndarray | float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the slopes of the fit to all rows, and each row's prediction by a fit without it.

    All fits and targets are solved side by side, by conjugate gradients.
    """
    weights = np.repeat(np.stack(fitted_to, axis=1), y.shape[1], axis=1)
    residual = scales * (x.T @ (weights * np.tile(y, len(fitted_to))))
    slopes, direction, size = np.zeros_like(residual), residual, np.square(residual).sum(axis=0)
    for _ in range(_ITERATIONS):
        change = scales * (x.T @ (weights * (x @ (scales * direction)))) + _PENALTY * direction
        step = size / ((direction * change).sum(axis=0) + 1e-20)
        slopes, residual = slopes + step * direction, residual - step * change
        size, last = np.square(residual).sum(axis=0), size
        direction = residual + size / (last + 1e-20) * direction
    slopes *= scales
    held_out = ((x @ slopes) * (weights == 0)).reshape(len(y), len(fitted_to), -1).sum(axis=1)
    return slopes[:, : y.shape[1]], held_out


def _unexplained(values: np.ndarray, by: np.ndarray) -> np.ndarray:
    return values - by * np.sum(values * by) / (np.square(by).sum() + 1e-12)


def _tells(predicted: np.ndarray, y: np.ndarray, weights: np.ndarray) -> bool:
    """Returns whether held-out predictions go with the targets by more than chance explains."""
    weighted = weights[:, None] * (predicted - predicted.mean(axis=0))
    products = (weighted * y).sum(axis=1)
    # The few rows of a rare class inflate the products' own spread, but not that of a shuffle.
    if_shuffled = np.sqrt(np.sum((weighted.T @ weighted) * (y.T @ y))) / len(y)
    return bool(products.mean() * np.sqrt(len(y)) > _MIN_Z_SCORE * min(products.std(), if_shuffled))
