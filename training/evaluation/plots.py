"""A run's figures. They are drawn without pyplot, so they leave a notebook's own plots alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Curve = Mapping[str, Sequence[float]]  # "x" and "y"

_MOST_LAYERS = 12


def rates_over_time(history: Mapping[str, Sequence[tuple[float, float, float]]]) -> Figure:
    """`history` has, for each layer, rows of (epochs done, mean rate, spread of rates)."""
    figure, axes = new_figure("Dropout rates (mean and spread over units)", "epoch", "rate")
    for layer, rows in list(history.items())[:_MOST_LAYERS]:
        epochs, mean, spread = np.transpose(rows)
        axes.plot(epochs, mean, label=plain(layer))
        axes.fill_between(epochs, mean - spread, mean + spread, alpha=0.2)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return figure


def rate_histograms(rates: Mapping[str, np.ndarray]) -> Figure:
    """Each layer's final rates."""
    figure, axes = new_figure("Dropout rates after training", "rate", "share of the layer's units")
    shown = list(rates.items())[:_MOST_LAYERS]
    edges = np.linspace(0, 1.1 * max(rate.max() for _, rate in shown) + 1e-3, 61)
    for layer, rate in shown:
        axes.stairs(
            np.histogram(rate, edges)[0] / rate.size,
            edges,
            fill=True,
            alpha=0.6,
            label=plain(layer),
        )
    axes.legend(frameon=False)
    return figure


def reliability_diagram(curves: Mapping[str, Curve], classification: bool, rows: str) -> Figure:
    """Curves on the diagonal are calibrated; below it, overconfident."""
    figure, axes = new_figure(f"Reliability on {rows}", *reliability_labels(classification))
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":", label="ideal")
    for name, curve in curves.items():
        axes.plot(curve["x"], curve["y"], label=name, linewidth=1)
        # A bin with three rows says little, so each dot's area shows how many it has.
        counts = np.asarray(curve.get("rows", [1.0]))
        axes.scatter(curve["x"], curve["y"], s=6 + 40 * np.sqrt(counts / counts.max()))
    axes.legend(frameon=False)
    return figure


def risk_coverage(curve: Curve, classification: bool) -> Figure:
    """How much better the model does when it may defer its least certain rows."""
    figure, axes = new_figure(
        "Deferring the least certain test rows", *deferral_labels(classification)
    )
    axes.plot(curve["x"], curve["y"])
    return figure


def calibration_figures(curves: Mapping[str, Any], classification: bool) -> dict[str, Figure]:
    """The two figures of a run's curves on test rows."""
    return {
        "reliability": reliability_diagram(curves["reliability"], classification, "test rows"),
        "risk_coverage": risk_coverage(curves["deferral"], classification),
    }


def reliability_labels(classification: bool) -> tuple[str, str]:
    """The axes of a reliability diagram."""
    return ("confidence", "accuracy") if classification else ("interval level", "coverage")


def deferral_labels(classification: bool) -> tuple[str, str]:
    """The axes of a risk-coverage curve."""
    return "share of rows kept", "accuracy" if classification else "RMSE"


def plain(text: str) -> str:
    """Text that Matplotlib will neither read as mathematics nor hide from a legend."""
    return text.replace("$", r"\$").lstrip("_")


def new_figure(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """An empty figure in the project's style."""
    figure = Figure(figsize=(6, 4), dpi=110)
    figure.subplots_adjust(left=0.14, right=0.97, bottom=0.12, top=0.91)
    axes = figure.add_subplot(title=title, xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    if x_label == "epoch":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure, axes
