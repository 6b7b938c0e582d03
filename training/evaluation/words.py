"""What each metric means, in a few plain words."""

_WORDS = {
    "accuracy": "share predicted right",
    "roc_auc": "ranking; 0.5 is chance",
    "average_precision": "ranking of the rare rows",
    "recall": "share of that class found",
    "nll": "log loss; lower is better",
    "ece": "confidence's error; 0 is best",
    "set_coverage": "share inside their sets",
    "set_size": "classes in a set",
    "cost": "per row, of `decision`",
    "cost_of_prediction": "per row, of `prediction`",
    "rmse": "typical error",
    "mae": "mean size of the error",
    "crps": "error of the distribution",
    "coverage": "share inside their intervals",
    "interval_width": "mean width of an interval",
    "unfamiliar": "share unlike the training rows",
    "ood_auroc": "doubt tells --ood rows",
    "ood_auroc_novelty": "novelty tells --ood rows",
    "mean_iou": "overlap with the true masks",
    "pavpu": "sure when right, else unsure",
    "bound": "lower bound on the log density",
    "active_units": "latent units in use",
    "ndcg_at_100": "ranking; 1 is best",
    "recall_at_20": "share found in the top 20",
    "recall_at_50": "share found in the top 50",
}


def in_words(metric: str) -> str:
    """Describes a metric, whose name may end in that of a class or a target."""
    stems = (
        stem for stem in _WORDS if metric == stem or metric.startswith((f"{stem}_", f"{stem}/"))
    )
    return _WORDS.get(max(stems, key=len, default=""), "")
