"""A run's figures, drawn without pyplot so that a notebook's own plots are left alone.

Matplotlib loads only to draw one, since predicting must start fast.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from keras_lbd.training.evaluation.classification import PixelMaps, merged_bins
from keras_lbd.training.evaluation.metrics import Curve
from keras_lbd.training.evaluation.sampling_error import wilson

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
else:
    Axes = Figure = Any


MAX_NAMED_CLASSES = 20

KEPT_AXIS = "share that it answers, surest first"

Columns = Mapping[str, np.ndarray]

_MAX_COLUMNS = 6

_MAX_BARS = 25

_MAX_LAYERS, _MAX_GATES = 12, 40

_MIN_BIN_ROWS = 30


def colours() -> list[Any]:
    """Returns twenty colours, the ten strong ones first."""
    from matplotlib import colormaps

    return [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]


def plain(text: str) -> str:
    """Returns text that Matplotlib will neither read as mathematics nor hide from a legend."""
    return text.replace("$", r"\$").lstrip("_")


def blank_figure(**options: Any) -> Figure:
    """Makes a figure with no axes. The options are Matplotlib's."""
    import matplotlib.figure

    return matplotlib.figure.Figure(**options)


def new_figure(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Returns an empty figure in the project's style."""
    figure = blank_figure(figsize=(5, 3.5), dpi=132)  # small, so that a phone shows its text
    figure.subplots_adjust(left=0.18, right=0.97, bottom=0.14, top=0.9)
    axes = figure.add_subplot(title=title, xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    if x_label == "epoch":
        axes.locator_params("x", integer=True)
    return figure, axes


def show_image(axes: Axes, image: np.ndarray, span: tuple[float, float]) -> None:
    """Shows an image in colour if it has three or four channels, or else their mean in grey."""
    low, high = map(float, span)
    scaled = np.clip((image - low) / (high - low or 1), 0, 1)
    shown = scaled[..., :3] if image.shape[-1] in (3, 4) else scaled.mean(axis=-1)
    axes.imshow(shown, cmap="gray", vmin=0, vmax=1, interpolation="nearest")


class CurveAxes(NamedTuple):
    """The labels of a reliability diagram's axes, and of the quality that deferring improves."""

    claimed: str
    observed: str
    quality: str


CLASS_AXES = CurveAxes("how sure it was", "how often it was right", "share that is right")


def reliability_diagram(curves: Mapping[str, Curve], labels: CurveAxes, rows: str) -> Figure:
    """Draws reliability curves. On the diagonal is calibrated, and below it overconfident.

    The first is the model's own, and has 95% error bars.
    """
    figure, axes = new_figure(f"Reliability on {rows}", labels.claimed, labels.observed)
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":", label="ideal")
    (name, own), *others = ((name, _with_full_bins(x)) for name, x in curves.items())
    x, y, counts = own
    low, high = wilson(y, counts)
    style: Any = {"marker": "o", "markersize": 4, "linewidth": 1, "capsize": 2, "zorder": 3}
    axes.errorbar(x, y, [y - low, high - y], label=name, **style)
    for name, (x, y, _) in others:
        axes.plot(x, y, ".-", color="darkgrey", linewidth=0.8, label=name)
    axes.legend(frameon=False, loc="upper left")
    return figure


def _with_full_bins(curve: Curve) -> tuple[np.ndarray, ...]:
    """Returns a curve's points and their rows, with bins joined that would show only noise."""
    x, y = np.asarray(curve["x"]), np.asarray(curve["y"])
    if "rows" not in curve:
        return x, y, np.asarray(curve["out_of"])
    rows = np.asarray(curve["rows"])
    bins = merged_bins(rows, _MIN_BIN_ROWS)
    counts = np.bincount(bins, rows)
    return np.bincount(bins, x * rows) / counts, np.bincount(bins, y * rows) / counts, counts


def risk_coverage(curve: Curve, labels: CurveAxes) -> Figure:
    """Draws how much better the model does when it may defer its least certain rows."""
    figure, axes = new_figure("Leaving the least certain to a person", KEPT_AXIS, labels.quality)
    axes.plot(curve["x"], curve["y"])
    return figure


def calibration_figures(curves: Mapping[str, Any], labels: CurveAxes) -> dict[str, Figure]:
    """Draws the two figures of a run's curves on test rows."""
    return {
        "reliability": reliability_diagram(curves["reliability"], labels, "test rows"),
        "risk_coverage": risk_coverage(curves["deferral"], labels),
    }


def confusion_figure(matrix: Mapping[str, Mapping[str, int]]) -> Figure:
    """Shades each true class's row by its shares. Of many classes, it shows the commonest."""
    commonest = sorted(matrix, key=lambda name: -sum(matrix[name].values()))[:MAX_NAMED_CLASSES]
    names = [name for name in matrix if name in commonest]
    counts = np.array([[matrix[truth].get(guess, 0) for guess in names] for truth in names])
    shares = counts / np.maximum([[sum(matrix[name].values())] for name in names], 1)
    part = f" of the {len(names)} commonest classes" if len(names) < len(matrix) else ""
    figure, axes = new_figure(f"Test rows{part}", "predicted class", "true class")
    figure.set_size_inches(*np.add((3.6, 3), 0.25 * len(names)))
    figure.set_layout_engine("constrained")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for row, column in np.argwhere((counts > 0) | (len(names) < 6)):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=8)
    labels = [plain(name[:20]) for name in names]
    is_crowded = max(map(len, labels)) * len(labels) > 40
    axes.set_xticks(range(len(names)), labels, rotation=90 if is_crowded else 0)
    axes.set_yticks(range(len(names)), labels)
    return figure


def image_grid(title: str, images: np.ndarray, span: tuple[float, float]) -> Figure:
    """Draws `images`, `(rows, columns, height, width, channels)`.

    `span` is black's and white's value.
    """
    rows, columns, height, width, _ = images.shape
    figure = blank_figure(figsize=(8, 0.5 + 8 * rows * height / (columns * width)))
    figure.suptitle(title)
    top = 1 - 0.45 / figure.get_figheight()
    gaps = {"left": 0.01, "right": 0.99, "bottom": 0.01, "top": top, "wspace": 0.12, "hspace": 0.12}
    tiles = figure.subplots(rows, columns, squeeze=False, gridspec_kw=gaps)
    for axes, image in zip(tiles.flat, images.reshape(-1, *images.shape[2:]), strict=True):
        show_image(axes, image, span)
        axes.set_axis_off()
    return figure


def latent_space(z: np.ndarray, labels: np.ndarray | None) -> Figure:
    """Draws posterior means, in the plane in which they vary most."""
    centred = z - z.mean(axis=0)
    plane = np.linalg.svd(centred, full_matrices=False)[2][:2]
    points = np.pad(centred @ plane.T, ((0, 0), (0, 2 - len(plane))))
    figure, axes = new_figure("The latent space", "first principal axis", "second principal axis")
    if labels is None or len(kinds := np.unique(labels)) not in range(2, MAX_NAMED_CLASSES + 1):
        axes.scatter(points[:, 0], points[:, 1], s=8, alpha=0.6, linewidths=0)
        return figure
    for kind, colour in zip(kinds, colours(), strict=False):
        name = plain(str(kind))[:14]
        first, second = points[labels == kind].T
        axes.scatter(first, second, s=8, color=colour, linewidths=0, label=name)
    figure.subplots_adjust(right=0.78)
    axes.legend(frameon=False, fontsize="small", markerscale=2, bbox_to_anchor=(1, 1), loc=2)
    return figure


def anomalies(scores: Columns, threshold: float | None) -> Figure:
    """Draws a histogram for each set of rows.

    The legend counts the scores that are off the scale.
    """
    figure, axes = new_figure("Anomaly scores", "anomaly score, nats", "share of rows")
    every = np.concatenate(list(scores.values()), dtype="float64")
    low, high = np.quantile(every[np.isfinite(every)], [0, 0.99])
    high = max(high, low + 1e-3, low + 1.1 * ((threshold or low) - low))
    edges = np.linspace(low, high, 41)
    for name, values in scores.items():
        beyond = np.mean(~(values <= high))
        label = f"{name} ({beyond:.1%} further right)" if beyond else name
        axes.stairs(np.histogram(values, edges)[0] / len(values), edges, linewidth=1.5, label=label)
    if threshold is not None:
        axes.axvline(threshold, color="black", linestyle=":", label="threshold")
    axes.legend(edgecolor="none", framealpha=1)
    return figure


def reconstructed_columns(real: Columns, rebuilt: Columns) -> Figure:
    """Draws the first few columns' reconstructions against their true values."""
    figure = blank_figure(figsize=(9, 5.5), layout="constrained")
    for name, axes in _panels(figure, "Reconstructed values (up) against true ones", real):
        axes.scatter(real[name], rebuilt[name], s=6, alpha=0.5, linewidths=0)
        centre = float(np.mean(rebuilt[name]))
        axes.axline((centre, centre), slope=1, color="grey", linestyle=":")
    return figure


def generated_columns(real: Columns, generated: Columns) -> Figure:
    """Draws the first few columns' histograms."""
    figure = blank_figure(figsize=(9, 5.5), layout="constrained")
    for name, axes in _panels(figure, "Real rows, and rows decoded from the prior", real):
        both = [real[name][np.isfinite(real[name])], generated[name]]
        edges = np.histogram_bin_edges(np.concatenate(both), 25)
        for values, label in zip(both, ("real", "generated"), strict=True):
            shares = np.histogram(values, edges)[0] / max(len(values), 1)
            axes.stairs(shares, edges, linewidth=1.5, label=label)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _panels(figure: Figure, title: str, columns: Columns) -> Iterator[tuple[str, Axes]]:
    names = list(columns)[:_MAX_COLUMNS]
    figure.suptitle(title)
    for number, name in enumerate(names, start=1):
        axes = figure.add_subplot(math.ceil(len(names) / 3), min(len(names), 3), number)
        axes.set_xlabel(plain(name)[:30])
        axes.spines[["top", "right"]].set_visible(False)
        yield name, axes


def importance_figure(explanation: Mapping[str, Any]) -> Figure:
    """Draws the most important columns, each with two standard errors either way."""
    importance, errors = explanation["importance"], explanation["standard_error"]
    names = list(importance)[:_MAX_BARS]
    part = (
        f": the first {len(names)} of {len(importance):,}" if len(names) < len(importance) else ""
    )
    measure = {"nll": "log loss", "rmse": "error"}.get(name := explanation["measure"], name)
    label = f"rise in {measure} when shuffled (± 2 standard errors)"
    figure, axes = new_figure(f"Columns that matter{part}", label, "")
    figure.set_size_inches(5.8, 1.4 + 0.24 * len(names))
    figure.set_layout_engine("constrained")
    widths, bars = [importance[name] for name in names], [2 * errors[name] for name in names]
    axes.barh(range(len(names)), widths, xerr=bars, error_kw={"elinewidth": 1})
    axes.set_yticks(range(len(names)), [plain(name[:30]) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    return figure


def rates_over_time(history: Mapping[str, Sequence[tuple[float, float, float]]]) -> Figure:
    """Draws each layer's rates. `history` has rows of (epochs done, mean rate, std of rates)."""
    figure, axes = new_figure("Dropout rates (mean and spread over units)", "epoch", "rate")
    for layer, rows in list(history.items())[:_MAX_LAYERS]:
        epochs, mean, spread = np.transpose(rows)
        axes.plot(epochs, mean, label=plain(layer))
        axes.fill_between(epochs, mean - spread, mean + spread, alpha=0.2)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return figure


def rate_histograms(rates: Mapping[str, np.ndarray]) -> Figure:
    """Draws each layer's final rates, each on its own scale so that no spike dwarfs the rest."""
    figure, axes = new_figure("Dropout rates after training", "rate", "units with that rate")
    shown = list(rates.items())[:_MAX_LAYERS]
    edges = np.linspace(0, 1.1 * max(rate.max() for _, rate in shown) + 1e-3, 61)
    for row, (layer, rate) in enumerate(shown):
        counts = np.histogram(rate, edges)[0]
        axes.stairs(0.7 * counts / counts.max() - row, edges, baseline=-row, fill=True)
        axes.text(edges[-1], 0.72 - row, plain(layer), ha="right", size="small")
    axes.set(yticks=[], ylim=(0.95 - len(shown), 1))
    return figure


def units_over_time(history: Mapping[str, Mapping[int, float]]) -> Figure:
    """Draws the units that each layer has left. `history` maps epochs done to units."""
    figure, axes = new_figure("Units left during the search", "epoch", "share of the layer's units")
    for layer, units in list(history.items())[:_MAX_LAYERS]:
        epochs, counts = np.transpose(sorted(units.items()))
        label = f"{plain(layer)}: {counts[0]:,.0f} to {counts[-1]:,.0f}"
        axes.plot(epochs, counts / counts[0], marker=".", label=label)
    axes.set_ylim(0, 1.05)
    axes.legend(frameon=False)
    return figure


def item_rates(users: np.ndarray, rates: np.ndarray) -> Figure:
    """Draws each item's dropout rate against its number of users."""
    figure, axes = new_figure("Dropout rates by popularity", "users of the item", "rate")
    axes.scatter(np.maximum(users, 1), rates, s=6, alpha=0.4, linewidths=0)
    axes.set(xscale="log", ylim=(0, 1))
    return figure


def column_gates(gates: Mapping[str, float]) -> Figure:
    """Draws the keep probabilities of the first few dozen columns."""
    shown = list(gates.items())[:_MAX_GATES]
    part = f": the highest {len(shown)} of {len(gates):,}" if len(gates) > len(shown) else ""
    figure, axes = new_figure(f"Column gates{part}", "share of the column let in", "")
    figure.set_figheight(1.4 + 0.22 * len(shown))
    figure.set_layout_engine("constrained")
    axes.barh(range(len(shown)), [keep for _, keep in shown])
    axes.set_yticks(range(len(shown)), [plain(name[:30]) for name, _ in shown])
    axes.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5))
    return figure


def segmentations(x: np.ndarray, y: np.ndarray, maps: PixelMaps, names: Sequence[str]) -> Figure:
    """Draws each image with its mask, prediction and uncertainty. Unlabelled pixels are black."""
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    titles = "image", "truth", "prediction", "entropy", "mutual information"
    height = 2.2 * np.clip(x.shape[1] / x.shape[2], 0.3, 2)
    figure = blank_figure(figsize=(11.5, height * len(x) + 1.1), dpi=100, layout="constrained")
    grid = figure.subplots(len(x), len(titles), squeeze=False)
    palette = list(islice(cycle(colours()), len(names)))
    classes = {"cmap": ListedColormap(["black", *palette]), "vmin": -1.5, "vmax": len(names) - 0.5}
    for row, axes in enumerate(grid):
        show_image(axes[0], x[row].reshape(*x.shape[1:3], -1), (x.min(), x.max()))
        for labels, panel in zip((y, maps.prediction), axes[1:3], strict=True):
            panel.imshow(labels[row], interpolation="nearest", **classes)
    for column, values in enumerate((maps.entropy, maps.mutual_information), start=3):
        for panel, image in zip(grid[:, column], values, strict=True):
            shown = panel.imshow(image, cmap="magma", vmin=0, vmax=max(values.max(), 1e-3))
        bar = grid[-1, column].inset_axes((0, -0.15, 1, 0.07))
        figure.colorbar(shown, cax=bar, orientation="horizontal", label="nats")
    for panel in grid.flat:
        panel.set_axis_off()
    for panel, title in zip(grid[0], titles, strict=True):
        panel.set_title(title)
    if len(names) <= MAX_NAMED_CLASSES:
        keys = zip((*palette, "black"), (*map(plain, names), "unlabelled"), strict=True)
        handles = [Patch(color=colour, label=name) for colour, name in keys]
        figure.legend(handles=handles, loc="lower left", ncols=7, frameon=False, fontsize="small")
    return figure
