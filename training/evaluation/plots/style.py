"""What all figures share. Matplotlib loads only to draw one, since predicting must start fast."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
else:
    Axes = Figure = Any

MOST_NAMED_CLASSES = 20


def colours() -> list[Any]:
    """Gives twenty colours, the ten strong ones first."""
    from matplotlib import colormaps

    return [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]


def plain(text: str) -> str:
    """Text that Matplotlib will neither read as mathematics nor hide from a legend."""
    return text.replace("$", r"\$").lstrip("_")


def blank_figure(**options: Any) -> Figure:
    """Makes a figure with no axes. The options are Matplotlib's."""
    import matplotlib.figure

    return matplotlib.figure.Figure(**options)


def new_figure(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """An empty figure in the project's style."""
    figure = blank_figure(figsize=(6, 4), dpi=110)
    figure.subplots_adjust(left=0.14, right=0.97, bottom=0.12, top=0.91)
    axes = figure.add_subplot(title=title, xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    if x_label == "epoch":
        axes.locator_params("x", integer=True)
    return figure, axes


def show_image(axes: Axes, image: np.ndarray, span: tuple[float, float]) -> None:
    """In colour if it has three or four channels, and else their mean in grey."""
    low, high = map(float, span)
    scaled = np.clip((image - low) / (high - low or 1), 0, 1)
    shown = scaled[..., :3] if image.shape[-1] in (3, 4) else scaled.mean(axis=-1)
    axes.imshow(shown, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
