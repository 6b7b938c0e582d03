"""What all figures share."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

MOST_NAMED_CLASSES = 20
COLOURS = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]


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


def show_image(axes: Axes, image: np.ndarray, span: tuple[float, float]) -> None:
    """In colour if it has three or four channels, and else their mean in grey."""
    low, high = map(float, span)
    scaled = np.clip((image - low) / (high - low or 1), 0, 1)
    colours = scaled[..., :3] if image.shape[-1] in (3, 4) else scaled.mean(axis=-1)
    axes.imshow(colours, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
