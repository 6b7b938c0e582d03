"""The VAE's figures."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from keras_lbd.training.evaluation.plots.style import (
    MOST_NAMED_CLASSES,
    Axes,
    Figure,
    blank_figure,
    colours,
    new_figure,
    plain,
    show_image,
)

Columns = Mapping[str, np.ndarray]

_MOST_COLUMNS = 6


def image_grid(title: str, images: np.ndarray, span: tuple[float, float]) -> Figure:
    """`images` is `(rows, columns, height, width, channels)`, `span` from black to white."""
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
    """Posterior means, in the plane in which they vary most."""
    centred = z - z.mean(axis=0)
    plane = np.linalg.svd(centred, full_matrices=False)[2][:2]
    points = np.pad(centred @ plane.T, ((0, 0), (0, 2 - len(plane))))
    figure, axes = new_figure("The latent space", "first principal axis", "second principal axis")
    if labels is None or len(kinds := np.unique(labels)) not in range(2, MOST_NAMED_CLASSES + 1):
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
    """A histogram for each set of rows. The legend counts the scores that are off the scale."""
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
    """The first few columns' reconstructions against their true values."""
    figure = blank_figure(figsize=(9, 5.5), layout="constrained")
    for name, axes in _panels(figure, "Reconstructed values (up) against true ones", real):
        axes.scatter(real[name], rebuilt[name], s=6, alpha=0.5, linewidths=0)
        centre = float(np.mean(rebuilt[name]))
        axes.axline((centre, centre), slope=1, color="grey", linestyle=":")
    return figure


def generated_columns(real: Columns, generated: Columns) -> Figure:
    """The first few columns' histograms."""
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
    names = list(columns)[:_MOST_COLUMNS]
    figure.suptitle(title)
    for number, name in enumerate(names, start=1):
        axes = figure.add_subplot(math.ceil(len(names) / 3), min(len(names), 3), number)
        axes.set_xlabel(plain(name)[:30])
        axes.spines[["top", "right"]].set_visible(False)
        yield name, axes
