"""Draws the columns that have changed most."""

import math
from collections.abc import Sequence

import numpy as np

from keras_lbd.training.drift.findings import Finding
from keras_lbd.training.evaluation.plots.style import Axes, Figure, blank_figure, plain

_MOST_PANELS, _PANELS_ACROSS = 6, 3
_MOST_BARS = 9


def worst_columns(findings: Sequence[Finding]) -> Figure:
    """Sets the batch beside the training rows, for the first few findings."""
    shown = sorted(findings, key=lambda each: (not each.drifted, not each.is_column))[:_MOST_PANELS]
    down, across = math.ceil(len(shown) / _PANELS_ACROSS), min(len(shown), _PANELS_ACROSS)
    figure = blank_figure(figsize=(4.2 * across, 3.2 * down + 0.5), dpi=110, layout="constrained")
    for number, finding in enumerate(shown, start=1):
        _draw(figure.add_subplot(down, across, number), finding)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=2, frameon=False)
    return figure


def _draw(axes: Axes, finding: Finding) -> None:
    from matplotlib.ticker import PercentFormatter

    labels, old, new = _bars(finding)
    places = np.arange(len(labels))
    axes.barh(places - 0.2, old, 0.4, color="darkgrey", label="training rows")
    axes.barh(places + 0.2, new, 0.4, color="tab:blue", label="this batch")
    axes.set_yticks(places, [plain(label[:24]) for label in labels], fontsize="small")
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    verdict, colour = ("drifted", "tab:red") if finding.drifted else ("within chance", "black")
    axes.set_title(f"{plain(finding.name[:28])}: {verdict}", color=colour, fontsize="medium")
    axes.set_xlabel("share of rows")
    axes.spines[["top", "right"]].set_visible(False)


def _bars(finding: Finding) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Picks the categories that changed most, or merges a number's cells into fewer."""
    training, batch = finding.training, finding.batch
    if training.edges:
        kept = np.unique(
            np.linspace(0, len(training.edges) - 1, _MOST_BARS - 3).round().astype(int)
        )
        training, batch = training.merged(kept), batch.merged(kept)
    old, new = training.shares, batch.shares
    cells = np.sort(np.argsort(-np.abs(new - old), kind="stable")[:_MOST_BARS])
    cells = cells[(old + new)[cells] > 0]
    return [training.labels[cell] for cell in cells], old[cells], new[cells]
