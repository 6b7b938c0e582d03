"""The figures of the segmenter, the VAE and the recommender."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from keras_lbd.training.evaluation.plots import new_figure, plain
from keras_lbd.training.evaluation.segmentation import PixelMaps

Columns = Mapping[str, np.ndarray]

_MOST_NAMED_CLASSES = 20
_MOST_COLUMNS = 6
_COLOURS = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]


def segmentations(x: np.ndarray, y: np.ndarray, maps: PixelMaps, names: Sequence[str]) -> Figure:
    """A row for each image. Unlabelled pixels are black."""
    titles = "image", "truth", "prediction", "entropy", "mutual information"
    height = 2.2 * np.clip(x.shape[1] / x.shape[2], 0.3, 2)
    figure = Figure(figsize=(11.5, height * len(x) + 1.1), dpi=100, layout="constrained")
    grid = figure.subplots(len(x), len(titles), squeeze=False)
    palette = [_COLOURS[index % len(_COLOURS)] for index in range(len(names))]
    classes = {"cmap": ListedColormap(["black", *palette]), "vmin": -1.5, "vmax": len(names) - 0.5}
    for row, axes in enumerate(grid):
        _show(axes[0], x[row].reshape(*x.shape[1:3], -1), (x.min(), x.max()))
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
    if len(names) <= _MOST_NAMED_CLASSES:
        keys = zip((*palette, "black"), (*map(plain, names), "unlabelled"), strict=True)
        handles = [Patch(color=colour, label=name) for colour, name in keys]
        figure.legend(handles=handles, loc="lower left", ncols=7, frameon=False, fontsize="small")
    return figure


def image_grid(title: str, images: np.ndarray, span: tuple[float, float]) -> Figure:
    """`images` is `(rows, columns, height, width, channels)`, `span` from black to white."""
    rows, columns, height, width, channels = images.shape
    figure = Figure(figsize=(8, 0.5 + 8 * rows * height / (columns * width)), layout="constrained")
    axes = figure.add_subplot(title=title)
    _show(axes, images.swapaxes(1, 2).reshape(rows * height, columns * width, channels), span)
    axes.set_axis_off()
    return figure


def latent_space(z: np.ndarray, labels: np.ndarray | None) -> Figure:
    """Posterior means, in the plane in which they vary most."""
    centred = z - z.mean(axis=0)
    plane = np.linalg.svd(centred, full_matrices=False)[2][:2]
    points = np.pad(centred @ plane.T, ((0, 0), (0, 2 - len(plane))))
    figure, axes = new_figure("The latent space", "first principal axis", "second principal axis")
    if labels is None or len(kinds := np.unique(labels)) not in range(2, _MOST_NAMED_CLASSES + 1):
        axes.scatter(points[:, 0], points[:, 1], s=8, alpha=0.6, linewidths=0)
        return figure
    for kind, colour in zip(kinds, _COLOURS, strict=False):
        name = plain(str(kind))[:14]
        first, second = points[labels == kind].T
        axes.scatter(first, second, s=8, color=colour, linewidths=0, label=name)
    figure.subplots_adjust(right=0.78)
    axes.legend(frameon=False, fontsize="small", markerscale=2, bbox_to_anchor=(1, 1), loc=2)
    return figure


def anomalies(scores: Columns) -> Figure:
    """A histogram for each set of rows. The highest 1% of scores are in the last bin."""
    figure, axes = new_figure("Anomaly scores", "-log p(x), nats", "share of rows")
    every = np.concatenate(list(scores.values()), dtype="float64")
    low, high = np.quantile(every[np.isfinite(every)], [0, 0.99])
    edges = np.linspace(low, max(high, low + 1e-3), 41)
    for name, values in scores.items():
        counts = np.histogram(np.fmin(values, high), edges)[0]
        axes.stairs(counts / len(values), edges, fill=True, alpha=0.6, label=name)
    axes.legend(frameon=False)
    return figure


def reconstructed_columns(real: Columns, rebuilt: Columns) -> Figure:
    """The first few columns' reconstructions against their true values."""
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    for name, axes in _panels(figure, "Reconstructed values (up) against true ones", real):
        axes.scatter(real[name], rebuilt[name], s=6, alpha=0.5, linewidths=0)
        centre = float(np.mean(rebuilt[name]))
        axes.axline((centre, centre), slope=1, color="grey", linestyle=":")
    return figure


def generated_columns(real: Columns, generated: Columns) -> Figure:
    """The first few columns' histograms."""
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    for name, axes in _panels(figure, "Real rows, and rows decoded from the prior", real):
        both = [real[name][np.isfinite(real[name])], generated[name]]
        edges = np.histogram_bin_edges(np.concatenate(both), 25)
        for values, label in zip(both, ("real", "generated"), strict=True):
            shares = np.histogram(values, edges)[0] / max(len(values), 1)
            axes.stairs(shares, edges, fill=True, alpha=0.6, label=label)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def item_rates(users: np.ndarray, rates: np.ndarray) -> Figure:
    """Each item's dropout rate against its number of users."""
    figure, axes = new_figure("Dropout rates by popularity", "users of the item", "rate")
    axes.scatter(np.maximum(users, 1), rates, s=6, alpha=0.4, linewidths=0)
    axes.set(xscale="log", ylim=(0, 1))
    return figure


def _panels(figure: Figure, title: str, columns: Columns) -> Iterator[tuple[str, Axes]]:
    names = list(columns)[:_MOST_COLUMNS]
    figure.suptitle(title)
    for number, name in enumerate(names, start=1):
        axes = figure.add_subplot(math.ceil(len(names) / 3), min(len(names), 3), number)
        axes.set_xlabel(plain(name)[:30])
        axes.spines[["top", "right"]].set_visible(False)
        yield name, axes


def _show(axes: Axes, image: np.ndarray, span: tuple[float, float]) -> None:
    """In colour if it has three or four channels, and else their mean in grey."""
    low, high = map(float, span)
    scaled = np.clip((image - low) / (high - low or 1), 0, 1)
    colours = scaled[..., :3] if image.shape[-1] in (3, 4) else scaled.mean(axis=-1)
    axes.imshow(colours, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
