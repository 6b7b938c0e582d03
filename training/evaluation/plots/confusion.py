"""The figure of which classes are taken for which."""

from collections.abc import Mapping

import numpy as np

from keras_lbd.training.evaluation.plots.style import MOST_NAMED_CLASSES, Figure, new_figure, plain


def confusion_figure(matrix: Mapping[str, Mapping[str, int]]) -> Figure:
    """Shades each true class's row by its shares. Of many classes, it shows the commonest."""
    commonest = sorted(matrix, key=lambda name: -sum(matrix[name].values()))[:MOST_NAMED_CLASSES]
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
