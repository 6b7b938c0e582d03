"""Figures of the dropout rates."""

from collections.abc import Mapping, Sequence

import numpy as np

from keras_lbd.training.evaluation.plots.style import Figure, new_figure, plain

_MOST_LAYERS, _MOST_GATES = 12, 40


def rates_over_time(history: Mapping[str, Sequence[tuple[float, float, float]]]) -> Figure:
    """`history` has, for each layer, rows of (epochs done, mean rate, spread of rates)."""
    figure, axes = new_figure("Dropout rates (mean and spread over units)", "epoch", "rate")
    for layer, rows in list(history.items())[:_MOST_LAYERS]:
        epochs, mean, spread = np.transpose(rows)
        axes.plot(epochs, mean, label=plain(layer))
        axes.fill_between(epochs, mean - spread, mean + spread, alpha=0.2)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return figure


def rate_histograms(rates: Mapping[str, np.ndarray]) -> Figure:
    """Each layer's final rates."""
    figure, axes = new_figure("Dropout rates after training", "rate", "share of the layer's units")
    shown = list(rates.items())[:_MOST_LAYERS]
    edges = np.linspace(0, 1.1 * max(rate.max() for _, rate in shown) + 1e-3, 61)
    for layer, rate in shown:
        shares = np.histogram(rate, edges)[0] / rate.size
        axes.stairs(shares, edges, linewidth=1.5, label=plain(layer))
    axes.legend(frameon=False)
    return figure


def units_over_time(history: Mapping[str, Mapping[int, float]]) -> Figure:
    """`history` has, for each layer, its units left after each count of epochs."""
    figure, axes = new_figure("Units left during the search", "epoch", "share of the layer's units")
    for layer, units in list(history.items())[:_MOST_LAYERS]:
        epochs, counts = np.transpose(sorted(units.items()))
        label = f"{plain(layer)}: {counts[0]:,.0f} to {counts[-1]:,.0f}"
        axes.plot(epochs, counts / counts[0], marker=".", label=label)
    axes.set_ylim(0, 1.05)
    axes.legend(frameon=False)
    return figure


def item_rates(users: np.ndarray, rates: np.ndarray) -> Figure:
    """Each item's dropout rate against its number of users."""
    figure, axes = new_figure("Dropout rates by popularity", "users of the item", "rate")
    axes.scatter(np.maximum(users, 1), rates, s=6, alpha=0.4, linewidths=0)
    axes.set(xscale="log", ylim=(0, 1))
    return figure


def column_gates(gates: Mapping[str, float]) -> Figure:
    """Draws the keep probabilities of the first few dozen columns."""
    shown = list(gates.items())[:_MOST_GATES]
    part = f": the highest {len(shown)} of {len(gates):,}" if len(gates) > len(shown) else ""
    figure, axes = new_figure(f"Column gates{part}", "keep probability", "")
    figure.set_figheight(1.4 + 0.22 * len(shown))
    figure.set_layout_engine("constrained")
    axes.barh(range(len(shown)), [keep for _, keep in shown])
    axes.set_yticks(range(len(shown)), [plain(name[:30]) for name, _ in shown])
    axes.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5))
    return figure
