"""Writes a comparison as one self-contained page with figures, and a CSV of all runs."""

import io
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path
from string import digits
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from keras_lbd.training import pages
from keras_lbd.training.comparison.records import LEARNING_CURVE, Record
from keras_lbd.training.comparison.summary import Summary
from keras_lbd.training.config.run_config import logged_path, with_logged_paths
from keras_lbd.training.data.tables.writing import write_table
from keras_lbd.training.evaluation.classification import confidence_bins, merged_bins
from keras_lbd.training.evaluation.plots import KEPT_AXIS, colours, new_figure, plain
from keras_lbd.training.files import (
    REPORT,
    REPORT_PAGE,
    RUNS_FILE,
    check_report_folder,
    replacing_output,
    writing_to,
)

Line = tuple[Any, Any]  # x and y
Captioned = tuple[Figure, str]

_MIN_BIN_ROWS, _LONGEST_LABEL = 5, 36


def report_figures(summary: Summary) -> Iterator[Captioned]:
    """Yields each figure with its caption."""
    first = next(iter(summary.ranked.values()))[0]
    if all("reliability" in run.curves for runs in summary.ranked.values() for run in runs):
        yield from _calibration_figures(summary)

    figure, axes = _lines(
        summary, "Learning curves", ("epoch", "validation NLL"), _over_epochs(LEARNING_CURVE)
    )
    _leave_out_the_start(axes)
    yield figure, "Lower is better. With sampled masks, before calibration; of the first member."

    histories = [run.history for runs in summary.ranked.values() for run in runs]
    names = {name.split("/")[1] for each in histories for name in each if name != LEARNING_CURVE}
    layers = sorted(names, key=_network_order)
    if layers:
        rates = {layer: f"final_rate/{layer}" for layer in layers}
        yield _bars(summary, "Dropout rates by layer", "mean rate", rates), "Of the trained models."
    for layer in layers:
        line = _over_epochs(f"rate/{layer}/mean")
        figure, _ = _lines(summary, f"Rate of {plain(layer)}", ("epoch", "mean rate"), line)
        yield figure, "Over the layer's units. A flat line is a fixed rate."

    if "ood_auroc" in first.metrics:
        scores = {label: f"test_{name}" for label, name in summary.task.detectors.items()}
        figure = _bars(summary, "Out-of-distribution detection", "AUROC", scores)
        figure.axes[0].axhline(0.5, color="grey", linestyle=":")
        yield (
            figure,
            "How well uncertainty tells the other data from test rows; 1 is best, 0.5 is chance.",
        )


def _short(name: str) -> str:
    """Truncates a legend's label, which may list many settings."""
    return plain(name if len(name) <= _LONGEST_LABEL else f"{name[:_LONGEST_LABEL]}...")


def _network_order(layer: str) -> tuple[bool, str, int]:
    stem = layer.rstrip(digits)
    return not layer.startswith("input"), stem, int(layer.removeprefix(stem) or 0)


def _calibration_figures(summary: Summary) -> Iterator[Captioned]:
    claimed, observed, quality = summary.task.curve_axes
    figure, axes = _lines(summary, "Reliability", (claimed, observed), _reliability)
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    yield figure, "On test rows, after calibration. Below the diagonal is overconfident."

    figure, _ = _lines(summary, "Risk and coverage", (KEPT_AXIS, quality), _risk_coverage)
    yield figure, "Quality on the test rows that are kept when the least certain are deferred."


def _lines(
    summary: Summary, title: str, labels: tuple[str, str], line: Callable[[list[Record]], Line]
) -> tuple[Figure, Axes]:
    figure, axes = new_figure(title, *labels)
    for colour, (name, runs) in zip(cycle(colours()), summary.ranked.items()):
        x, y = line(runs)
        if len(x):  # another model may lack this layer
            marker = "o" if len(x) < 16 else None
            axes.plot(x, y, label=_short(name), color=colour, marker=marker, markersize=3)
    axes.legend(frameon=False, fontsize="small")
    return figure, axes


def _bars(summary: Summary, title: str, label: str, metrics: dict[str, str]) -> Figure:
    figure, axes = new_figure(title, "", label)
    width, places = 0.8 / len(summary.ranked), np.arange(len(metrics))
    palette = cycle(colours())
    for index, (name, runs) in enumerate(summary.ranked.items()):
        values = [
            [x.run.data.metrics.get(metric, np.nan) for metric in metrics.values()] for x in runs
        ]
        axes.bar(
            places + (index + 0.5) * width - 0.4,
            np.mean(values, axis=0),
            width,
            label=_short(name),
            color=next(palette),
        )
    axes.set_xticks(places, list(map(plain, metrics)))
    axes.margins(y=0.25)  # room for the legend
    axes.legend(frameon=False, fontsize="small", ncols=3, loc="upper center")
    return figure


def _reliability(runs: list[Record]) -> Line:
    """Pools all seeds' rows in each bin, and merges bins with few rows into their neighbours."""
    curves = [run.curves["reliability"]["model"] for run in runs]
    x, y = (np.concatenate([curve[axis] for curve in curves]) for axis in "xy")
    if "rows" not in curves[0]:
        return curves[0]["x"], y.reshape(len(runs), -1).mean(axis=0)
    rows, bins = np.concatenate([curve["rows"] for curve in curves]), confidence_bins(x)
    counts = np.bincount(bins, rows)
    bins = merged_bins(counts, _MIN_BIN_ROWS * len(runs))[bins]
    x, y = (np.bincount(bins, values * rows) / np.bincount(bins, rows) for values in (x, y))
    return x, y


def _risk_coverage(runs: list[Record]) -> Line:
    curves = [run.curves["deferral"] for run in runs]
    x = curves[0]["x"]
    return x, np.mean([np.interp(x, curve["x"], curve["y"]) for curve in curves], axis=0)


def _over_epochs(metric: str) -> Callable[[list[Record]], Line]:
    def line(runs: list[Record]) -> Line:
        histories = [run.history.get(metric, []) for run in runs]
        means = [float(np.mean(values)) for values in zip(*histories, strict=False)]
        return range(1, len(means) + 1), means

    return line


def _leave_out_the_start(axes: Axes) -> None:
    """Limits the y axis, so that the large losses of the first epochs do not flatten the rest."""
    values = np.concatenate([np.asarray(line.get_ydata()) for line in axes.lines])
    if len(values) > 20 and np.isfinite(values).all():
        low, high = np.quantile(values, [0, 0.9])
        axes.set_ylim(low - (high - low) / 10, high + (high - low) / 2)


def write_report(summary: Summary, folder: Path) -> list[Path]:
    """Writes the page and the CSV. If either cannot be written, an earlier report is kept."""
    headers, rows = summary.table()
    # Runs of 0.3.0 and earlier hold their paths in full.
    params = [with_logged_paths(record.run.data.params) for record in summary.records]
    page = pages.render(
        "comparison",
        glossary=pages.glossary(headers),
        summary=summary,
        data=", ".join(sorted({Path(each["data"]).name for each in params})),
        headers=headers,
        rows=rows,
        figures=[
            (figure.axes[0].get_title(), _data_uri(figure), caption)
            for figure, caption in report_figures(summary)
        ],
        settings={
            name: value
            for name, value in sorted(params[0].items())
            if all(each.get(name) == value for each in params)
        },
    )
    check_report_folder(folder)  # again, since hours of training may have passed
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with replacing_output(folder / REPORT_PAGE, REPORT) as draft:
        draft.write_text(page, encoding="utf-8")
        write_table([_all_runs(summary)], folder / RUNS_FILE, REPORT)
    return [folder / REPORT_PAGE, folder / RUNS_FILE]


def _all_runs(summary: Summary) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "run_id": record.run.info.run_id,
            "variant": record.name,
            "dropout": record.run.data.params["dropout"],
            "seed": record.seed,
            "data": logged_path(record.run.data.params["data"]),
            "held_out_nll": record.run.data.metrics["held_out_nll"],
            **dict(sorted(record.metrics.items())),
        }
        for record in summary.records
    )


def _data_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=150)
    return pages.data_uri(image.getvalue())
