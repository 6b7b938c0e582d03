"""Writes a comparison as one self-contained page with figures, beside its tables."""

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
from keras_lbd.training.comparison import tables
from keras_lbd.training.comparison.records import LEARNING_CURVE, Record
from keras_lbd.training.comparison.summary import SHIFT_METRICS, Summary, Verdict
from keras_lbd.training.config.run_config import logged_path, with_logged_paths
from keras_lbd.training.data.tables.writing import write_table
from keras_lbd.training.evaluation.classification import confidence_bins, merged_bins
from keras_lbd.training.evaluation.glossary import method_meaning, metric_title
from keras_lbd.training.evaluation.metrics import explained
from keras_lbd.training.evaluation.plots import KEPT_AXIS, blank_figure, colours, new_figure, plain
from keras_lbd.training.files import (
    REPORT,
    REPORT_PAGE,
    RUNS_FILE,
    SHIFT_PLOT,
    TABLE_FILES,
    check_report_folder,
    checksum_file,
    replacing_output,
    writing_to,
)
from keras_lbd.training.tasks.wording import amount, counted, joined, listed

Line = tuple[Any, Any]  # x and y
Captioned = tuple[Figure, str]

_MIN_BIN_ROWS, _LONGEST_LABEL = 30, 36
_MAX_LINEAR_NATS, _MAX_SPREADS = 30, 10
_SHIFT_LABELS = {"nll": "log loss", "rmse": "RMSE", "ece": "ECE", "aurc": "AURC"}
# For the summary's tables and their columns, a plain heading and what it means.
_TABLES = {
    "Test rows": ("Results", "These are from test rows, which no method learned from."),
    "Shifted rows": (
        "Results on damaged data",
        "The same rows were damaged on purpose, in several ways and at five strengths, to mimic "
        "data that has changed (a shift). These are the means over all of that.",
    ),
    "NLL with and without corrections": (
        "What each correction adds",
        "This is the log loss with and without two steps that follow training: calibration, which "
        "rescales the confidence, and more doubt far from the training rows.",
    ),
    "Cost": ("Cost", "The times are those of the machine that ran the comparison."),
}
_COLUMNS = {
    "Method": ("Method", ""),
    "seeds": ("Repeats", "How often it was trained, each time from another random start (seed)."),
    "gap to best [95% CI]": (
        "Gap to the best",
        "How much worse it is than the first, with the 95% confidence interval in brackets.",
    ),
    "Holm p": ("p-value", "Below 0.05, the gap is more than chance explains."),
}
# What a reader can picture: a metric, a sentence about it, and how to write its values.
_PLAIN_METRICS: dict[str, tuple[str, Callable[[float], str]]] = {
    "accuracy": ("The share of right answers", "{:.1%}".format),
    "mae": ("The average error, in the target's units,", amount),
    "recall_at_20": ("The share of hidden items found in the top 20", "{:.1%}".format),
}


def report_figures(summary: Summary) -> Iterator[Captioned]:
    """Yields each figure with its caption."""
    first = next(iter(summary.ranked.values()))[0]
    if all("reliability" in run.curves for runs in summary.ranked.values() for run in runs):
        yield from _calibration_figures(summary)

    histories = [run.history for runs in summary.ranked.values() for run in runs]
    if any(len(each.get(LEARNING_CURVE, ())) for each in histories):  # a forecaster logs none
        figure, axes = _lines(
            summary,
            "Learning curves",
            ("epoch", "log loss on held-out rows"),
            _over_epochs(LEARNING_CURVE),
        )
        _leave_out_the_start(axes)
        caption = "Lower is better. It is of the first network, after each round of training "
        caption += "(epoch)."
        caption += " A line that is far worse than the others runs off the top."
        yield figure, caption + " Methods that share a fit have one line." * summary.has_baselines

    names = {
        name.split("/")[1]
        for each in histories
        for name, values in each.items()
        if name != LEARNING_CURVE and any(values)
    }
    layers = sorted(names, key=_network_order)
    if layers:
        rates = {layer: f"final_rate/{layer}" for layer in layers}
        figure = _bars(summary, "Dropout rates by layer", "mean rate", rates)
        yield (
            figure,
            "How often the trained models switch off a layer's units. It is no error rate.",
        )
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


def shift_figure(summary: Summary) -> Figure:
    """Draws each metric against the strength of the shift, and below that the NLL of each kind."""
    panels = _shift_panels(summary)
    columns = max(
        sum(kind is None for _, kind in panels), sum(bool(kind) for _, kind in panels) + 1
    )
    figure = blank_figure(figsize=(2.9 * columns, 5.6), dpi=120, layout="constrained")
    rows = [list(row) for row in figure.subplots(2, columns)]
    for metric, kind in panels:
        axes = rows[bool(kind)].pop(0)
        axes.spines[["top", "right"]].set_visible(False)
        _draw_shift(axes, summary, metric, kind)
        axes.set_ylabel("")  # the title has it
    for unused in (*rows[0], *rows[1]):
        unused.set_axis_off()
    rows[1][0].legend(*figure.axes[0].get_legend_handles_labels(), frameon=False, loc="center")
    return figure


def _shift_figures(summary: Summary) -> Iterator[Captioned]:
    for metric, kind in _shift_panels(summary):
        figure, axes = new_figure("", "", "")
        _draw_shift(axes, summary, metric, kind)
        axes.legend(frameon=False, fontsize="small")
        yield (
            figure,
            f"For one kind of damage, {kind}. Lower is better." if kind else explained(metric),
        )


def _shift_panels(summary: Summary) -> list[tuple[str, str | None]]:
    curves = next(iter(summary.ranked.values()))[0].shift
    measured = next(iter(curves.values()))
    return [(x, None) for x in SHIFT_METRICS if x in measured] + [("nll", x) for x in curves]


def _draw_shift(axes: Axes, summary: Summary, metric: str, kind: str | None) -> None:
    """Draws each method's mean over seeds, in a band of one standard error."""
    label = _SHIFT_LABELS.get(metric, metric)
    styles = cycle(("o-", "s-", "^--", "D-", "v:"))  # so that a line shows through an equal one
    for colour, style, name in zip(cycle(colours()), styles, summary.ranked):
        values = summary.by_strength(name, metric, kind)
        x, mean = range(values.shape[1]), values.mean(axis=0)
        axes.plot(x, mean, style, label=_short(name), color=colour, markersize=4)
        if len(values) > 1:
            error = values.std(axis=0, ddof=1) / np.sqrt(len(values))
            axes.fill_between(x, mean - error, mean + error, color=colour, alpha=0.15, linewidth=0)
    if metric == "coverage":
        level = next(iter(summary.ranked.values()))[0].run.data.params["level"]
        axes.axhline(float(level), color="grey", linestyle=":")
    # A confident regressor's NLL can run to thousands, which would flatten all the others.
    low, high = axes.dataLim.intervaly
    if metric == "nll" and high - low > _MAX_LINEAR_NATS:
        axes.set_yscale("log" if low > 0 else "symlog")
    title = f"{label}: {kind}" if kind else f"{label}: all kinds"
    axes.set(title=title[0].upper() + title[1:], xlabel="strength", ylabel=label, xticks=x)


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
    yield (
        figure,
        (
            "On the dotted line a method is right as often as it claims, and below it less often. "
            f"A point rests on {_MIN_BIN_ROWS} test rows or more, so a gap of 0.1 may be chance."
        ),
    )

    figure, _ = _lines(
        summary, "Leaving the least certain to a person", (KEPT_AXIS, quality), _risk_coverage
    )
    yield figure, "How good the answers are if the least certain rows are left to a person."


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
    bars = []
    for colour, (name, runs) in zip(cycle(colours()), summary.ranked.items()):
        values = [[x.run.data.metrics.get(each, np.nan) for each in metrics.values()] for x in runs]
        if np.nansum(values):  # a method without dropout would only take up room
            bars.append((np.mean(values, axis=0), {"label": _short(name), "color": colour}))
    width, places = 0.8 / max(len(bars), 1), np.arange(len(metrics))
    for index, (heights, style) in enumerate(bars):
        axes.bar(places + (index + 0.5) * width - 0.4, heights, width, **style)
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
        # A run that took another's networks has no history, and a rate of 0 needs no line.
        histories = [values for run in runs if any(values := run.history.get(metric, []))]
        means = [float(np.mean(values)) for values in zip(*histories, strict=False)]
        return range(1, len(means) + 1), means

    return line


def _leave_out_the_start(axes: Axes) -> None:
    """Limits the y axis, so that the large losses of the first epochs do not flatten the rest."""
    values = np.concatenate([np.asarray(line.get_ydata()) for line in axes.lines])
    if len(values) > 20 and np.isfinite(values).all():
        # By each line's own values, so that one far worse method does not flatten the others.
        tops = [np.quantile(np.asarray(line.get_ydata()), 0.9) for line in axes.lines]
        low, usual = values.min(), np.sort(tops)[(len(tops) - 1) // 2]
        high = min(np.quantile(values, 0.9), low + max(_MAX_SPREADS * (usual - low), 1))
        axes.set_ylim(low - (high - low) / 10, high + (high - low) / 2)


def write_report(summary: Summary, folder: Path) -> list[Path]:
    """Writes the page and the tables. If one cannot be written, an earlier page is kept."""
    page, texts = report_page(summary), [tables.markdown(summary), tables.latex(summary)]
    check_report_folder(folder)  # again, since hours of training may have passed
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    csv, *others = (folder / name for name in TABLE_FILES)
    with replacing_output(folder / REPORT_PAGE, REPORT) as draft:
        draft.write_text(page, encoding="utf-8")
        write_table([_all_runs(summary)], folder / RUNS_FILE, REPORT)
        write_table([tables.with_errors(summary).reset_index()], csv, REPORT)
        for path, text in zip(others, texts, strict=True):
            with replacing_output(path, REPORT) as file:
                file.write_text(text, encoding="utf-8")
        plot = folder / SHIFT_PLOT
        if summary.shifted:
            with replacing_output(plot, REPORT) as file:
                shift_figure(summary).savefig(file, format="png")
        else:  # an earlier comparison's plot would pass for this one's
            plot.unlink(missing_ok=True)
            checksum_file(plot).unlink(missing_ok=True)
    return [folder / REPORT_PAGE, folder / RUNS_FILE, csv, *others, *[plot] * bool(summary.shifted)]


def report_page(summary: Summary) -> str:
    """Returns the page's HTML."""
    # Runs of 0.3.0 and earlier hold their paths in full.
    params = [with_logged_paths(record.run.data.params) for record in summary.records]
    metrics = (name for each in summary.metrics().values() for name in each)
    data = ", ".join(sorted({Path(each["data"]).name for each in params}))

    def shown(figures: Iterator[Captioned]) -> list[tuple[str, str, str]]:
        return [(x.axes[0].get_title(), data_uri(x), caption) for x, caption in figures]

    return pages.render(
        "comparison",
        answers=_in_plain_words(summary, data),
        titles=_TABLES,
        columns=_COLUMNS | {name: _column(name) for name in metrics},
        summary=summary,
        data=data,
        shift_figures=shown(_shift_figures(summary)) if summary.shifted else [],
        figures=shown(report_figures(summary)),
        settings={
            name: value
            for name, value in sorted(params[0].items())
            if all(each.get(name) == value for each in params)
        },
    )


def _column(metric: str) -> tuple[str, str]:
    plain_name = metric.removeprefix("shifted_")
    damaged = ", on damaged data" if metric.startswith("shifted_nll_") else ""
    return metric_title(plain_name) + damaged, explained(plain_name)


def _in_plain_words(summary: Summary, data: str) -> dict[str, str]:
    """Returns the questions and answers with which the page opens."""
    repeats = sorted({len(runs) for runs in summary.ranked.values()})
    times = f"{listed(list(map(str, repeats)), last='or')} times"
    times = {"1 times": "once", "2 times": "twice"}.get(times, times)
    basis = "being right, and knowing when it may be wrong"
    if summary.task.headline.sign < 0:
        basis = "putting the right items first"
    return {
        "What was compared": (
            f"{counted(len(summary.ranked), 'way')} for a neural network to judge how sure it is, "
            f"on {data}. Each was trained {times}, and scored on rows that it had not learned "
            f"from. The score rewards {basis}."
        ),
        "Which is best": _plain_verdict(summary.verdict, _named),
        "On data damaged on purpose": _plain_verdict(summary.shifted) if summary.shifted else "",
        "How much it matters": joined(_plain_range(summary), _plain_costs(summary)),
        "What it does not show": (
            "The repeats vary the training, and not the test rows. So the verdict holds for these "
            "rows, and on other data the order may differ."
        ),
    }


def _plain_verdict(verdict: Verdict, named: Callable[[str], str] = str) -> str:
    best = named(verdict.ranking[0])
    if not verdict.differences:
        return f"Only {best} was run."
    if verdict.winner:
        return f"The best is {best}, by more than the luck of training explains."
    if all(np.isnan(gap.low) for gap in verdict.differences.values()):
        return f"The best score is that of {best}, but it takes two repeats to tell that from luck."
    beaten = [named(name) for name in verdict.differences if name not in verdict.tied]
    return joined(
        f"There is no clear winner. The best score is that of {best}, but its lead over "
        f"{listed(list(map(named, verdict.tied)), 6)} may be luck.",
        f"It clearly beats {listed(beaten, 6)}." if beaten else "",
    )


def _named(name: str) -> str:
    """Adds a built-in method's full name."""
    title, colon, _ = method_meaning(name).partition(":")
    title = title[0].lower() + title[1:] if not title.startswith(("Monte", "Gauss")) else title
    return f"{name} ({title})" if colon else name


def _plain_range(summary: Summary) -> str:
    """Gives the lowest and highest of a metric that needs no explaining, and its sampling error."""
    means = {name: summary.statistics(name) for name in summary.ranked}
    metric = next((x for x in _PLAIN_METRICS if all(x in each for each in means.values())), None)
    if metric is None or len(means) < 2:
        return ""
    (words, form), order = _PLAIN_METRICS[metric], sorted(means, key=lambda x: means[x][metric][0])
    low, high = (f"{form(means[name][metric][0])} ({name})" for name in (order[0], order[-1]))
    text = f"{words} runs from {low} to {high}."
    known = (run.curves.get("intervals", {}).get(metric) for run in summary.records)
    if halves := [(interval[1] - interval[0]) / 2 for interval in known if interval]:
        half = float(np.mean(halves))
        size = f"{100 * half:.1f} percentage points" if form is not amount else form(half)
        text += f" Other test rows could move each of these by about {size} either way."
    return text


def _plain_costs(summary: Summary) -> str:
    seconds = {name: summary.statistics(name)["train_seconds"][0] for name in summary.ranked}
    fast, slow = (pick(seconds, key=seconds.__getitem__) for pick in (min, max))
    if seconds[slow] < 1.5 * seconds[fast]:
        return "All take about as long to train." if len(seconds) > 1 else ""
    least, most = (f"{seconds[name]:,.0f} seconds ({name})" for name in (fast, slow))
    return f"Training takes from {least} to {most}."


def _all_runs(summary: Summary) -> pd.DataFrame:
    held_out = "held_out_wql" if summary.task.headline.name == "wql" else "held_out_nll"
    return pd.DataFrame(
        {
            "run_id": record.run.info.run_id,
            "variant": record.name,
            "dropout": record.run.data.params["dropout"],
            "seed": record.seed,
            "data": logged_path(record.run.data.params["data"]),
            held_out: record.run.data.metrics[held_out],
            **dict(sorted(record.metrics.items())),
        }
        for record in summary.records
    )


def data_uri(figure: Figure) -> str:
    """Returns the figure as the source of an image in a page."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=180)
    return pages.data_uri(image.getvalue())
