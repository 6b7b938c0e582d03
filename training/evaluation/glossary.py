"""Plain titles and explanations of the metrics, methods and terms that a page uses."""

import re
from collections.abc import Iterable

from keras_lbd.training.evaluation.metrics import format_number, in_words

# A metric's name may end in that of a class or a target. These are shares, shown as percentages.
_SHARES = {
    "accuracy": "Answers that are right",
    "recall": "Share found",
    "set_coverage": "Truth in its shortlist",
    "coverage": "Truth covered",
    "unfamiliar": "Flagged as unfamiliar",
    "accepted": "Answered by itself",
    "accepted_error": "Wrong among those",
    "caught": "Caught by its decision",
    "false_alarms": "False alarms",
    "ece": "Error of its confidence (ECE)",
    "pavpu": "Sure only when right",
    "mean_iou": "Overlap with the true regions",
    "recall_at_20": "Found in the top 20",
    "recall_at_50": "Found in the top 50",
}
_TITLES = _SHARES | {
    "roc_auc": "Ranking (ROC AUC)",
    "nll": "Log loss (NLL)",
    "brier": "Squared error (Brier)",
    "aurc": "Error on surer rows (AURC)",
    "set_size": "Length of its shortlist",
    "cost": "Cost of its decisions",
    "cost_of_prediction": "Cost of its likeliest answers",
    "mae": "Average error (MAE)",
    "rmse": "Error, stressing large ones (RMSE)",
    "crps": "Error, counting its doubt (CRPS)",
    "mase": "Error, beside repeating the past (MASE)",
    "wql": "Error, counting its doubt (WQL)",
    "interval_width": "Width of its range",
    "ood_auroc": "Other data told by doubt",
    "ood_auroc_novelty": "Other data told by novelty",
    "bound": "Fit to the data",
    "active_units": "Summary numbers in use",
    "ndcg_at_100": "Ranking (NDCG@100)",
    "nll_with_distance": "With both corrections",
    "nll_without_distance": "With calibration alone",
    "nll_uncalibrated": "With neither",
    "networks": "Networks",
    "train_seconds": "Seconds to train",
    "predict_ms": "Milliseconds to predict",
}

_METHODS = {
    "lbd": "Learned Bernoulli dropout: the network learns how often to switch off each unit.",
    "mc": "Monte Carlo dropout: units are switched off at a fixed rate, also when it predicts.",
    "concrete": "Concrete dropout: the rates are learned, by dimming units rather than switching.",
    "gaussian": "Gaussian dropout: each unit gets random noise, of a size that is learned.",
    "standard": "Ordinary dropout: units are switched off at a fixed rate, in training only.",
    "none": "No dropout: the plain network.",
    "ensemble": "A deep ensemble: several networks are trained apart, and their answers averaged.",
    "laplace": "The Laplace approximation: doubt about the last layer is added after training.",
    "temperature": "Temperature scaling: the plain network, with its confidence rescaled.",
}

# What a warning or a note may say, by the pattern that finds it.
_TERMS = {
    r"\bnll\b": (
        "NLL",
        "Negative log-likelihood, or log loss: a penalty that is small for being right and sure, "
        "and large for being wrong and sure.",
    ),
    r"\brmse\b": ("RMSE", "Root mean squared error: the typical error, stressing large ones."),
    r"\bndcg": ("NDCG", "How near the top of a list the right items are, from 0 to 1."),
    r"\bprediction sets?\b|\bor sets\b": (
        "Prediction set",
        "The model's shortlist of answers for a row. It covers the row if it holds the truth.",
    ),
    r"\bintervals?\b": (
        "Interval",
        "The range around a predicted number. It covers the row if it holds the truth.",
    ),
    r"\bbaseline\b": ("Baseline", "A standard method that was given the same rows."),
    r"\bboosting\b": ("Boosting", "Boosted decision trees, the usual method for tables."),
    r"\bdropout\b": ("Dropout", "Switching off parts of a network at random, to gauge its doubt."),
    r"\bepistemic\b": ("Epistemic uncertainty", "The doubt that more data would remove."),
    r"\bfolds'": ("Folds", "The model's networks, each trained on a different part of the rows."),
    r"\bleak\b": ("Leak", "A column that gives the answer away, and would not be known in time."),
    r"\bheld-out\b": ("Held-out rows", "Rows kept from training, to check and tune the model."),
    r"\bholm\b": ("Holm correction", "Demands more evidence the more pairs are compared."),
    r"\bdistance term\b": ("Distance term", "Doubt that grows away from the training rows."),
    r"(?<![\w-])--[a-z]": ("--option", "A word after two dashes is a setting of the training."),
}


def metric_title(metric: str) -> str:
    """Returns a metric's heading, with the class or target that its name ends in."""
    if not (stem := _stem(metric)):
        words = in_words(metric).partition(";")[0] or metric.replace("_", " ")
        return words[:1].upper() + words[1:]
    ending = metric[len(stem) + 1 :]
    return f"{_TITLES[stem]}: {ending}" if ending else _TITLES[stem]


def metric_value(value: float, metric: str) -> str:
    """Formats a metric's value, as a percentage if it is a share."""
    return f"{value:.1%}" if _stem(metric) in _SHARES else format_number(value)


def method_meaning(name: str) -> str:
    """Explains an entry of a comparison, such as `mc:0.1`, or a dropout strategy."""
    method, *options = name.split()[0].split(":")
    text = _METHODS.get(method, "A method that was registered under this name.")
    for option in options:
        what = "The rate is" if option[0] in "0." else "Its gradients are estimated by"
        text += f" It has {option}." if method == "ensemble" else f" {what} {option}."
    return text


def terms_in(texts: Iterable[str]) -> dict[str, str]:
    """Explains the technical terms that the texts use."""
    text = " ".join(texts).lower()
    return dict(entry for pattern, entry in _TERMS.items() if re.search(pattern, text))


def without_exponents(text: str) -> str:
    """Writes out the large numbers in a warning or a note: 5.389e+04 becomes 53,890."""
    return re.sub(r"(?<![\w.'])\d(\.\d+)?e\+0\d\b", lambda x: f"{float(x[0]):,.0f}", text)


def _stem(metric: str) -> str:
    stems = (x for x in _TITLES if metric == x or metric.startswith((f"{x}_", f"{x}/")))
    return max(stems, key=len, default="")
