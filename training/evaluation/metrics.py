"""What the metrics of all tasks share, and their names in plain words."""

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
        warnings: What scoring has found wrong, if the task checks that itself.
    """

    metrics: dict[str, float]
    class_coverage: dict[str, float] = field(default_factory=dict)
    class_rows: dict[str, int] = field(default_factory=dict)
    confusion_matrix: dict[str, dict[str, int]] = field(default_factory=dict)
    warnings: tuple[str, ...] | None = None


def average(values: np.ndarray, weights: Weights) -> float:
    """Returns the mean, by the rows' weights if they have any."""
    return float(np.average(values, weights=weights))


def class_shares(y: np.ndarray, classes: int, weights: Weights = None) -> np.ndarray:
    """Returns each class's share of the rows. One that has none counts as half a row."""
    counts = np.bincount(y, None if weights is None else weights / weights.mean(), classes)
    counts = np.where(counts > 0, counts, 0.5)
    return counts / counts.sum()


def effective_rows(rows: int, weights: Weights) -> float:
    """Returns how many equal rows would give as precise a mean: Kish's effective sample size."""
    return rows if weights is None else float(weights.sum() ** 2 / np.square(weights).sum())


def mean_by_coverage(outcomes: np.ndarray, uncertainty: np.ndarray) -> Curve:
    """Averages the outcomes of the rows that are kept when the most uncertain are deferred."""
    kept = np.unique(np.ceil(_KEPT_SHARES * len(uncertainty)).astype(int))
    means = np.cumsum(outcomes[np.argsort(uncertainty)])[kept - 1] / kept
    return {"x": (kept / len(uncertainty)).tolist(), "y": means.tolist()}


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


_HIGHER, _LOWER, _LEVEL = (
    "Higher is better.",
    "Lower is better.",
    "It should be near the share promised.",
)
# A few words for a terminal, then a sentence for a page, then which way is better.
_WORDS = {
    "accuracy": ("share predicted right", "The share that is predicted right.", _HIGHER),
    "roc_auc": (
        "ranking; 0.5 is chance",
        "How well the probabilities rank a class's rows above the others; 0.5 is chance.",
        _HIGHER,
    ),
    "average_precision": ("", "The precision, averaged over all thresholds.", _HIGHER),
    "recall": ("share of that class found", "The share of the class that is found.", _HIGHER),
    "precision": ("", "The share of the rows predicted as the class that are in it.", _HIGHER),
    "nll": (
        "log loss; lower is better",
        "Negative log-likelihood: a penalty, small if right and sure, and large if wrong and sure.",
        _LOWER,
    ),
    "brier": ("squared error; 0 is best", "The squared error of the probabilities.", _LOWER),
    "ece": (
        "confidence's error",
        "Expected calibration error: the usual gap between how sure it is and how often right.",
        _LOWER,
    ),
    "aurc": (
        "",
        "The area under the risk-coverage curve: the mean error as the least certain are deferred.",
        _LOWER,
    ),
    "pavpu": (
        "sure only when right",
        "The share that is right and sure, or else wrong and unsure.",
        _HIGHER,
    ),
    "set_coverage": ("share inside their sets", "How often its shortlist has the truth.", _LEVEL),
    "set_size": ("classes in a set", "The mean number of answers that it shortlists.", _LOWER),
    "cost": ("per row, of the decision", "The mean cost of following the decision.", _LOWER),
    "cost_of_prediction": (
        "per row, of the prediction",
        "The mean cost of following the likeliest class instead.",
        _LOWER,
    ),
    "accepted": ("share within the bound", "The share that is accepted.", _HIGHER),
    "accepted_error": (
        "share of those that is wrong",
        "The share of the accepted rows that is wrong.",
        "It should be under the bound.",
    ),
    "caught": (
        "recall of the decision",
        "The share of the chosen class that the decision catches.",
        "It should be over the bound.",
    ),
    "false_alarms": (
        "share of the other rows",
        "The share of the other rows that the decision takes for that class.",
        _LOWER,
    ),
    "rmse": ("typical error", "The typical error: the root of the mean squared error.", _LOWER),
    "mae": ("mean size of the error", "The mean size of the error, in the target's units.", _LOWER),
    "mase": (
        "error over naive's in the past",
        "The mean absolute scaled error: each series' error, over that of repeating the last "
        "season in its past.",
        _LOWER,
    ),
    "wql": (
        "error of the quantiles",
        "The weighted quantile loss: the error of the nine deciles, as a share of the values.",
        _LOWER,
    ),
    "crps": (
        "error of the distribution",
        "The error, counting also how well it judged its doubt.",
        _LOWER,
    ),
    "coverage": (
        "share inside their intervals",
        "How often its range or shortlist holds the truth.",
        _LEVEL,
    ),
    "interval_width": ("mean width of an interval", "The mean width of an answer's range.", _LOWER),
    "unfamiliar": (
        "share unlike the training rows",
        "The share that is flagged as unlike the training rows.",
        "It should be near the share that was asked for.",
    ),
    "ood_auroc": (
        "doubt tells --ood rows",
        "How well uncertainty tells other data from the test rows; 0.5 is chance.",
        _HIGHER,
    ),
    "ood_auroc_novelty": (
        "novelty tells --ood rows",
        "How well novelty tells other data from the test rows; 0.5 is chance.",
        _HIGHER,
    ),
    "mean_iou": ("overlap with the masks", "The mean overlap with each true class.", _HIGHER),
    "bound": (
        "on the log density",
        "How probable it finds a row: a lower bound on the log density.",
        _HIGHER,
    ),
    "active_units": (
        "latent units in use",
        "How many of the numbers that sum up a row (latent units) are in use.",
        "Neither way is better.",
    ),
    "ndcg_at_100": ("ranking; 1 is best", "How high the hidden items rank in 100.", _HIGHER),
    "recall_at_20": ("share found in the top 20", "The share of items in the top 20.", _HIGHER),
    "recall_at_50": ("share found in the top 50", "The share of items in the top 50.", _HIGHER),
    "nll_with_distance": ("", "With the variance that grows away from the training rows.", _LOWER),
    "nll_without_distance": ("", "With the fitted temperature or scales alone.", _LOWER),
    "nll_uncalibrated": ("", "With neither of those corrections.", _LOWER),
    "networks": ("", "How many networks the model holds.", ""),
    "train_seconds": ("", "The time to train and calibrate, with any fit that it shares.", _LOWER),
    "predict_ms": ("", "The milliseconds to predict 1,000 rows with their uncertainty.", _LOWER),
}


def in_words(metric: str) -> str:
    """Describes a metric in a few words. Its name may end in that of a class or a target."""
    return _entry(metric)[0]


def explained(metric: str) -> str:
    """Says what a metric is, and which way is better."""
    return " ".join(_entry(metric)[1:]).strip()


def format_number(value: float) -> str:
    """Formats a number with four significant digits or decimals, and no exponent if it is large."""
    size = abs(value)
    return (
        f"{value:,.0f}" if size >= 1000 else f"{value:.4f}" if 1e-3 <= size < 1 else f"{value:.4g}"
    )


def _entry(metric: str) -> tuple[str, str, str]:
    stems = (
        stem for stem in _WORDS if metric == stem or metric.startswith((f"{stem}_", f"{stem}/"))
    )
    return _WORDS.get(max(stems, key=len, default=""), ("", "", ""))
