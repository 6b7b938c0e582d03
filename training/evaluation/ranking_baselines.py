"""What a recommender must beat: popularity, and EASE (Steck, 2019)."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh
from scipy.sparse import csr_array

from keras_lbd.training.evaluation.ranking_metrics import HEADLINE, Scorer, user_metrics

_PENALTIES = (3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)
_MOST_EASE_SIDE, _MOST_EASE_CELLS = 6_000, 200_000_000


def baseline_scorers(x: csr_array, validation: tuple[csr_array, csr_array]) -> dict[str, Scorer]:
    """Fitted to the users `x`. EASE is tuned on `validation`, and left out if `x` is too large."""
    counts = x.sum(axis=0)
    scorers: dict[str, Scorer] = {"popularity": lambda shown: np.tile(counts, (shown.shape[0], 1))}
    side = min(x.shape)
    if side <= _MOST_EASE_SIDE and side * x.shape[1] <= _MOST_EASE_CELLS:
        scorers["ease"] = max(
            map(ease(x), _PENALTIES),
            key=lambda scorer: user_metrics(scorer, *validation)[HEADLINE].mean(),
        )
    return scorers


def ease(x: csr_array) -> Callable[[float], Scorer]:
    """EASE for any L2 penalty, from one decomposition of the smaller of `x`'s two Gram matrices.

    Its weights are `I - P / diag(P)`, where `P = (x'x + penalty I)^-1`. With `x'x = A A'` and
    `A'A = diag(e)`, `penalty * P = I - A diag(1 / (e + penalty)) A'`.
    """
    few_users = x.shape[0] < x.shape[1]
    values, vectors = eigh((x @ x.T if few_users else x.T @ x).toarray(), driver="evd")
    values = np.maximum(values, 0)
    factors = x.T @ vectors if few_users else vectors * np.sqrt(values)

    def with_penalty(penalty: float) -> Scorer:
        shrink = 1 / (values + penalty)
        diagonal = 1 - np.einsum("ik,ik,k->i", factors, factors, shrink)
        # Right for the items not shown, and only those are ranked.
        return lambda shown: (shown @ factors * shrink) @ factors.T / diagonal

    return with_penalty
