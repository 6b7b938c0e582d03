"""The figure of how much each column matters."""

from collections.abc import Mapping
from typing import Any

from keras_lbd.training.evaluation.plots.style import Figure, new_figure, plain

_MOST_COLUMNS = 25


def importance_figure(explanation: Mapping[str, Any]) -> Figure:
    """Draws the most important columns, each with two standard errors either way."""
    importance, errors = explanation["importance"], explanation["standard_error"]
    names = list(importance)[:_MOST_COLUMNS]
    part = (
        f": the first {len(names)} of {len(importance):,}" if len(names) < len(importance) else ""
    )
    label = f"rise in {explanation['measure']} when shuffled (± 2 standard errors)"
    figure, axes = new_figure(f"Columns that matter{part}", label, "")
    figure.set_size_inches(7, 1.4 + 0.24 * len(names))
    figure.set_layout_engine("constrained")
    widths, bars = [importance[name] for name in names], [2 * errors[name] for name in names]
    axes.barh(range(len(names)), widths, xerr=bars, error_kw={"elinewidth": 1})
    axes.set_yticks(range(len(names)), [plain(name[:30]) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    return figure
