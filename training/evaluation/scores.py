"""What the metrics of all tasks share."""

from dataclasses import dataclass, field

import numpy as np

Curve = dict[str, list[float]]  # "x" and "y"
Weights = np.ndarray | None  # of the rows

_KEPT_SHARES = np.linspace(0.05, 1, 96)


@dataclass(frozen=True)
class Scores:
    """Metrics, and what they come to for each class.

    Attributes:
        class_coverage, class_rows: Of the prediction sets.
        confusion_matrix: For each true class, how many of its rows were predicted as each class.
    """

    metrics: dict[str, float]
    class_coverage: dict[str, float] = field(default_factory=dict)
    class_rows: dict[str, int] = field(default_factory=dict)
    confusion_matrix: dict[str, dict[str, int]] = field(default_factory=dict)


def average(values: np.ndarray, weights: Weights) -> float:
    """Gives the mean, by the rows' weights if they have any."""
    return float(np.average(values, weights=weights))


def effective_rows(rows: int, weights: Weights) -> float:
    """Says how many equal rows would give as precise a mean: Kish's effective sample size."""
    return rows if weights is None else float(weights.sum() ** 2 / np.square(weights).sum())


def deferral_curve(outcomes: np.ndarray, doubt: np.ndarray) -> Curve:
    """Averages the outcomes of the rows that are kept when the most doubtful are deferred."""
    kept = np.unique(np.ceil(_KEPT_SHARES * len(doubt)).astype(int))
    means = np.cumsum(outcomes[np.argsort(doubt)])[kept - 1] / kept
    return {"x": (kept / len(doubt)).tolist(), "y": means.tolist()}


def auroc(usual: np.ndarray, unusual: np.ndarray, floor: float = -np.inf) -> float:
    """Measures how well a score tells unusual rows from usual ones; 0.5 is chance.

    Scores below `floor` are rounding error, and scores that overflowed count as the highest.
    """
    from sklearn.metrics import roc_auc_score  # slow to import, and prediction has no use for it

    scores = np.nan_to_num(np.maximum(np.concatenate([usual, unusual]), floor), nan=np.inf)
    is_unusual = np.repeat([0, 1], [len(usual), len(unusual)])
    return float(roc_auc_score(is_unusual, scores.clip(max=1e38)))


@dataclass(frozen=True)
class Headline:
    """The test metric that strategies are ranked by. Times `sign`, it is a loss."""

    name: str
    label: str
    sign: int = 1


NLL = Headline("nll", "NLL")
