"""Scores a recommender, beside popularity and EASE (Steck, 2019)."""

from collections.abc import Callable

import numpy as np
import scipy  # which loads `linalg` only when it is used
from scipy.sparse import csr_array

HEADLINE = "ndcg_at_100"
_CHUNK_CELLS = 2**23

Scorer = Callable[[csr_array], np.ndarray]  # from users' shown items to a score for every item

_PENALTIES = (3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)
_MAX_EASE_SIDE, _MAX_EASE_CELLS = 6_000, 200_000_000


def user_metrics(
    scorer: Scorer, shown: csr_array, hidden: csr_array, probabilities: bool = False
) -> dict[str, np.ndarray]:
    """Returns each user's Recall@20, Recall@50 and NDCG@100, as Liang et al. (2018) define them.

    If scores are `probabilities`, also `nll`: of a hidden item, among those not shown.
    """
    step = max(_CHUNK_CELLS // shown.shape[1], 1)
    parts = []
    for start in range(0, shown.shape[0], step):
        seen, wanted = shown[start : start + step], hidden[start : start + step].toarray() > 0
        scores = np.where(seen.toarray() > 0, -np.inf, scorer(seen))
        parts.append(_ranked(scores, wanted) | (_nll(scores, wanted) if probabilities else {}))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def means(by_user: dict[str, np.ndarray]) -> dict[str, float]:
    """Averages each metric over the users."""
    return {name: float(values.mean()) for name, values in by_user.items()}


def _ranked(scores: np.ndarray, wanted: np.ndarray) -> dict[str, np.ndarray]:
    top = min(100, scores.shape[1])
    best = np.argpartition(-scores, top - 1, axis=1)[:, :top]
    order = np.argsort(-np.take_along_axis(scores, best, 1), axis=1, kind="stable")
    hits = np.take_along_axis(wanted, np.take_along_axis(best, order, 1), 1)
    counts, gains = wanted.sum(axis=1), 1 / np.log2(np.arange(top) + 2)
    ndcg = hits @ gains / np.cumsum(gains)[np.minimum(counts, top) - 1]
    recalls = {f"recall_at_{k}": hits[:, :k].sum(1) / np.minimum(counts, k) for k in (20, 50)}
    return {HEADLINE: ndcg} | recalls


def _nll(scores: np.ndarray, wanted: np.ndarray) -> dict[str, np.ndarray]:
    unseen = np.maximum(scores, 1e-30)
    losses = np.log(unseen.sum(axis=1, keepdims=True)) - np.log(unseen)
    return {"nll": losses.sum(axis=1, where=wanted) / wanted.sum(axis=1)}


def popularity(x: csr_array) -> Scorer:
    """Returns a scorer that ranks the items alike for everyone, by how many of `x` have each."""
    counts = x.sum(axis=0)
    return lambda shown: np.tile(counts, (shown.shape[0], 1))


def baseline_scorers(x: csr_array, validation: tuple[csr_array, csr_array]) -> dict[str, Scorer]:
    """Fits popularity and EASE to the users `x`.

    EASE is tuned on `validation`, and left out if `x` is too large.
    """
    scorers = {"popularity": popularity(x)}
    side = min(x.shape)
    if side <= _MAX_EASE_SIDE and side * x.shape[1] <= _MAX_EASE_CELLS:
        scorers["ease"] = max(
            map(ease(x), _PENALTIES),
            key=lambda scorer: user_metrics(scorer, *validation)[HEADLINE].mean(),
        )
    return scorers


def ease(x: csr_array) -> Callable[[float], Scorer]:
    """Returns a function that fits EASE for any L2 penalty, from one eigendecomposition.

    Its weights are `I - P / diag(P)`, where `P = (x'x + penalty I)^-1`. With `x'x = A A'` and
    `A'A = diag(e)`, `penalty * P = I - A diag(1 / (e + penalty)) A'`.
    """
    few_users = x.shape[0] < x.shape[1]
    products = (x @ x.T if few_users else x.T @ x).toarray()
    values, vectors = scipy.linalg.eigh(products, driver="evd")
    values = np.maximum(values, 0)
    factors = x.T @ vectors if few_users else vectors * np.sqrt(values)

    def with_penalty(penalty: float) -> Scorer:
        shrink = 1 / (values + penalty)
        diagonal = 1 - np.einsum("ik,ik,k->i", factors, factors, shrink)
        # Right for the items not shown, and only those are ranked.
        return lambda shown: (shown @ factors * shrink) @ factors.T / diagonal

    return with_penalty
