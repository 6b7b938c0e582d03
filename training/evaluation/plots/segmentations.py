"""The segmenter's figure."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from keras_lbd.training.evaluation.pixel_metrics import PixelMaps
from keras_lbd.training.evaluation.plots.style import (
    MOST_NAMED_CLASSES,
    Figure,
    blank_figure,
    colours,
    plain,
    show_image,
)


def segmentations(x: np.ndarray, y: np.ndarray, maps: PixelMaps, names: Sequence[str]) -> Figure:
    """A row for each image. Unlabelled pixels are black."""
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
    if len(names) <= MOST_NAMED_CLASSES:
        keys = zip((*palette, "black"), (*map(plain, names), "unlabelled"), strict=True)
        handles = [Patch(color=colour, label=name) for colour, name in keys]
        figure.legend(handles=handles, loc="lower left", ncols=7, frameon=False, fontsize="small")
    return figure
