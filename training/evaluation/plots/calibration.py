"""Figures of how well a model knows when it is wrong."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_lbd.training.evaluation.plots.style import Figure, new_figure
from keras_lbd.training.evaluation.scores import Curve


class CurveAxes(NamedTuple):
    """The labels of a reliability diagram's axes, and of the quality that deferring improves."""

    claimed: str
    observed: str
    quality: str


KEPT_AXIS = "share of rows kept"
CLASS_AXES = CurveAxes("confidence", "accuracy", "accuracy")


def reliability_diagram(curves: Mapping[str, Curve], labels: CurveAxes, rows: str) -> Figure:
    """Curves on the diagonal are calibrated; below it, overconfident."""
    figure, axes = new_figure(f"Reliability on {rows}", labels.claimed, labels.observed)
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":", label="ideal")
    for name, curve in curves.items():
        axes.plot(curve["x"], curve["y"], label=name, linewidth=1)
        # A bin with three rows says little, so each dot's area shows how many it has.
        counts = np.asarray(curve.get("rows", [1.0]))
        axes.scatter(curve["x"], curve["y"], s=6 + 40 * np.sqrt(counts / counts.max()))
    axes.legend(frameon=False)
    return figure


def risk_coverage(curve: Curve, labels: CurveAxes) -> Figure:
    """How much better the model does when it may defer its least certain rows."""
    figure, axes = new_figure("Deferring the least certain test rows", KEPT_AXIS, labels.quality)
    axes.plot(curve["x"], curve["y"])
    return figure


def calibration_figures(curves: Mapping[str, Any], labels: CurveAxes) -> dict[str, Figure]:
    """The two figures of a run's curves on test rows."""
    return {
        "reliability": reliability_diagram(curves["reliability"], labels, "test rows"),
        "risk_coverage": risk_coverage(curves["deferral"], labels),
    }
