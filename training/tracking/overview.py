"""The few curves that a user should see first, under names that put them there.

MLflow's UI sorts charts into sections by what precedes the last slash, and titles each with what
follows it. A step is a count of epochs done, so the rates begin at their start value.
"""

from collections.abc import Mapping

_RATES = "1 Dropout rates"
_CURVES = {
    "2 Loss": {
        "nll": "training log loss",
        "val_nll": "validation log loss",
        "loss": "training loss",
        "val_loss": "validation loss",
    },
    "3 Uncertainty on validation rows": {
        "val_entropy": "total entropy",
        "val_mutual_information": "mutual information",
        "val_ece": "calibration error",
        "val_std": "total std",
        "val_epistemic_std": "epistemic std",
        "val_coverage": "coverage of 90 percent intervals",
    },
}


def overview(metrics: Mapping[str, float]) -> dict[str, float]:
    """Picks and renames them from an epoch's metrics."""
    if "nll" in metrics:  # the whole loss also moves with the entropy weight, which would mislead
        metrics = {name: x for name, x in metrics.items() if name not in ("loss", "val_loss")}
    chosen = {}
    for name, value in metrics.items():
        if name.startswith("rate/") and name.endswith("/mean"):
            chosen[f"{_RATES}/rate of {name.split('/')[1]}"] = value
        for section, titles in _CURVES.items():
            for stem, title in titles.items():
                if name == stem or name.startswith(f"{stem}_"):  # of one of several targets
                    chosen[f"{section}/{title}{name.removeprefix(stem).replace('_', ' ')}"] = value
    return chosen
