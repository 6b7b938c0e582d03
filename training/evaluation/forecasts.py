"""Backtests a forecaster beside seasonal naive, and draws its fan charts."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri

from keras_lbd.models.posthoc.adaptive import Forecasts, independent_errors, independent_windows
from keras_lbd.training.data.panel import Network, Panel
from keras_lbd.training.evaluation.diagnostics import OVERALL_SIGNIFICANCE
from keras_lbd.training.evaluation.plots import Figure, blank_figure, new_figure, plain

_DECILES = np.arange(1, 10) / 10
_MIN_SHORTFALL = 0.02
_FAN_LEVELS, _FANS = (0.95, 0.8, 0.5), 4


def time_ranks(series: np.ndarray) -> np.ndarray:
    """Counts each series' windows from its last. Those with the same count are of one time."""
    return np.searchsorted(series, series, "right") - 1 - np.arange(len(series))


@dataclass(frozen=True)
class Backtest:
    """Forecasts from origins one horizon apart, whose intervals adapt as they would in use.

    Attributes:
        series, origins: Of each window.
        scores: As in `Forecasts.scores`.
    """

    panel: Panel
    series: np.ndarray
    origins: np.ndarray
    forecasts: Forecasts
    scores: np.ndarray

    @classmethod
    def of(cls, network: Network, panel: Panel, since: np.ndarray, ahead: bool) -> "Backtest":
        """Forecasts the values from `since` on, if `ahead` with the columns' values ahead."""
        series, origins = panel.origins(since)
        return cls(panel, series, origins, *panel.forecast(network, series, origins, ahead))

    @cached_property
    def actuals(self) -> np.ndarray:
        """The values that were forecast, with NaN for a gap; `(windows, steps)`."""
        return self.panel.actuals(self.series, self.origins)

    @cached_property
    def naive(self) -> np.ndarray:
        """The last value at the same point of the season, or else the last value of all."""
        panel, season = self.panel, self.panel.spec.season
        places = np.maximum.accumulate(
            np.where(np.isnan(panel.values), 0, np.arange(len(panel.values)))
        )
        naive = panel.values[places[panel.starts[self.series] + self.origins - 1]][:, None]
        steps = self.origins[:, None] + np.arange(panel.spec.horizon) % season
        for back in (3, 2, 1):
            earlier = panel.take(panel.values, self.series, steps - back * season, self.origins)
            naive = np.where(np.isnan(earlier), naive, earlier)
        return naive

    def metrics(self, level: float) -> dict[str, float]:
        """Returns the errors, and the intervals' coverage in all and at each step."""
        lower, upper = self.forecasts.interval(level)
        by_step = enumerate(self.coverage_by_step(level), start=1)
        return {
            **self.errors(self.forecasts.median, [self.forecasts.quantile(x) for x in _DECILES]),
            "coverage": self._mean((lower <= self.actuals) & (self.actuals <= upper)),
            "interval_width": self._mean(upper - lower),
            **{f"coverage/step_{step}": float(x) for step, x in by_step if not np.isnan(x)},
        }

    def errors(self, points: np.ndarray, deciles: Any = None) -> dict[str, float]:
        """Returns the metrics that a point forecast has too, as if it were every quantile."""
        misses = self.actuals - (points[None] if deciles is None else np.array(deciles))
        probabilities = _DECILES[:, None, None]
        pinball = np.maximum(probabilities * misses, (probabilities - 1) * misses).mean(axis=0)
        scaled = self.scaled_errors(points)
        return {
            **({"mase": float(np.nanmean(scaled))} if not np.isnan(scaled).all() else {}),
            "wql": 2 * self._mean(pinball) / (self._mean(np.abs(self.actuals)) or 1.0),
            "mae": self._mean(np.abs(self.actuals - points)),
        }

    def scaled_errors(self, points: np.ndarray) -> np.ndarray:
        """Returns each series' MASE. It is NaN if it was not scored, or had never changed."""
        errors = np.abs(self.actuals - points)
        total, count = (
            np.bincount(self.series, each.sum(axis=1), len(self.panel))
            for each in (np.nan_to_num(errors), ~np.isnan(errors))
        )
        return total / np.where(count > 0, count, np.nan) / self._naive_scales

    def scaled_errors_by_unit(self, points: np.ndarray) -> np.ndarray:
        """Returns the MASE of each series, or of each window if the series are few."""
        errors = self.scaled_errors(points)
        if np.isfinite(errors).sum() < 2 * _FANS:
            errors = self._scaled_errors_by_window(points)
        return errors[np.isfinite(errors)]

    def coverage_by_step(self, level: float) -> np.ndarray:
        """Returns the share inside the intervals at each step, or NaN where none was scored."""
        lower, upper = self.forecasts.interval(level)
        counts = np.isfinite(self.actuals).sum(axis=0)
        inside = ((lower <= self.actuals) & (self.actuals <= upper)).sum(axis=0)
        return inside / np.where(counts > 0, counts, np.nan)

    @cached_property
    def independent_windows(self) -> float:
        """How many independent windows these are worth."""
        return independent_windows(self.scores, time_ranks(self.series))

    @property
    def independent_errors(self) -> float:
        """How many independent errors all their steps are worth."""
        return independent_errors(self.independent_windows, self.panel.spec.horizon)

    def coverage_warnings(self, level: float, coverage: float) -> list[str]:
        """Warns of coverage that is below the level by more than chance explains."""
        errors = self.independent_errors
        # The calibration is as uncertain as this test, which doubles the variance.
        chance = ndtri(1 - OVERALL_SIGNIFICANCE) * math.sqrt(2 * level * (1 - level) / errors)
        if coverage >= level - max(chance, _MIN_SHORTFALL):
            return []
        return [
            f"The {level * 100:g}% intervals cover only {coverage:.0%} of these values, so the "
            "series have changed. Intervals widen as such values arrive. `lbd update` learns them."
        ]

    def figures(self, level: float) -> dict[str, Figure]:
        """Draws typical series, the worst, and the coverage at each step."""
        scored, errors = np.unique(self.series), self.scaled_errors(self.forecasts.median)
        last = np.searchsorted(self.series, scored, "right") - 1
        if len(scored) >= 2 * _FANS:
            ranked = last[np.argsort(np.nan_to_num(errors[scored]), kind="stable")]
        else:  # a few series are shown at several origins
            ranked = np.argsort(np.nan_to_num(self._scaled_errors_by_window(self.forecasts.median)))
        count = int(np.clip(len(ranked) // 2, 1, _FANS))
        typical = ranked[(len(ranked) - count) // 2 :][:count]
        return {
            "forecasts_typical": self._fans(typical, "Typical forecasts"),
            "forecasts_worst": self._fans(ranked[::-1][:count], "The worst forecasts"),
            "coverage_by_step": self._coverage_figure(level),
        }

    def _scaled_errors_by_window(self, points: np.ndarray) -> np.ndarray:
        errors = np.ma.masked_invalid(np.abs(self.actuals - points)).mean(axis=1).filled(np.nan)
        return errors / self._naive_scales[self.series]

    def _mean(self, values: np.ndarray) -> float:
        return float(values[~np.isnan(self.actuals)].mean())

    @cached_property
    def _naive_scales(self) -> np.ndarray:
        """Each series' mean change over a season, before its first origin."""
        scales, season = np.full(len(self.panel), np.nan), self.panel.spec.season
        for number, first in zip(*np.unique(self.series, return_index=True), strict=True):
            past = self.panel.series(number)[: self.origins[first]]
            lag = season if len(past) > season else 1
            changes = np.abs(past[lag:] - past[:-lag])
            if np.nansum(changes) > 0:
                scales[number] = np.nanmean(changes)
        return scales

    def _fans(self, windows: np.ndarray, title: str) -> Figure:
        panel, spec = self.panel, self.panel.spec
        figure = blank_figure(figsize=(6, 1.6 * len(windows) + 0.9), dpi=110, layout="constrained")
        steps = np.arange(-max(2 * spec.horizon, 2 * spec.season, 12), spec.horizon)
        bands, medians = list(map(self.forecasts.interval, _FAN_LEVELS)), self.forecasts.median
        for axes, window in zip(
            figure.subplots(len(windows), squeeze=False)[:, 0], windows, strict=True
        ):
            series, places = self.series[[window]], self.origins[window] + steps[None]
            values = panel.take(panel.values, series, places, panel.lengths[series])[0]
            times = panel.times(series, places)[0]
            if spec.grid.unit != "number":
                times = times.astype("M8[s]")
                _label_dates(axes)
            ahead = times[-spec.horizon :]
            if spec.horizon == 1:  # a band needs two ends
                ahead = np.array([ahead[0] - (ahead[0] - times[-2]) / 2, ahead[0]])
            for level, (lower, upper) in zip(_FAN_LEVELS, bands, strict=True):
                style = {"color": "C0", "alpha": 1.08 - level, "linewidth": 0}
                axes.fill_between(
                    ahead, lower[window], upper[window], label=f"{level:.0%}", **style
                )
            axes.plot(ahead, np.resize(medians[window], len(ahead)), color="navy", label="forecast")
            axes.plot(times, values, ".-", color="black", linewidth=0.8, ms=3, label="actual")
            axes.set_title(plain(panel.names[series[0]][:60]), loc="left", fontsize="medium")
            axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(plain(f"{title} of {spec.target[:40]}"))
        labels = axes.get_legend_handles_labels()
        figure.legend(*labels, loc="outside lower center", ncols=5, frameon=False)
        return figure

    def _coverage_figure(self, level: float) -> Figure:
        title = f"Coverage of the {level * 100:g}% intervals"
        figure, axes = new_figure(title, "steps ahead", "share inside their intervals")
        coverage = self.coverage_by_step(level)
        chance = 1.96 * math.sqrt(level * (1 - level) / self.independent_windows)
        axes.axhspan(
            level - chance, level + chance, color="grey", alpha=0.15, label="within chance"
        )
        axes.axhline(level, color="grey", linestyle=":", label="the level")
        axes.plot(np.arange(len(coverage)) + 1, coverage, ".-", label="in the backtest")
        axes.set_ylim(-0.02, 1.02)
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.legend(frameon=False, loc="lower left")
        return figure


def _label_dates(axes: Any) -> None:
    from matplotlib import dates

    axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=8))
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
