"""Finds the seasons of series, and the other facts about them that shape a forecaster's windows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_lbd.training.data.panel import Panel
from keras_lbd.training.data.time_grid import DAY, MONTH, WEEK, YEAR, TimeGrid

_MAX_SERIES, _MAX_VALUES, _MAX_SEARCHED_VALUES = 300, 100_000, 20_000
_MAX_SEASON, _MAX_SEARCHED_SEASON = 2100, 400  # the first is a week of five minutes
# Bounds on the autocorrelation that a season needs, if it is the calendar's and if it is not.
_USUAL_BOUNDS, _SEARCHED_BOUNDS = (0.04, 0.3), (0.15, 0.65)
_MIN_CONTEXT = 24


def describe_windows(panel: Panel, until: np.ndarray, ahead: np.ndarray) -> dict[str, Any]:
    """Returns the arguments of a `WindowEncoder`, from each series' values before `until`.

    `ahead` says which features of the known columns may be read at the steps ahead.
    """
    grid, horizon = panel.spec.grid, panel.spec.horizon
    series = np.repeat(np.arange(len(panel)), np.diff(panel.starts))
    is_seen = np.arange(len(series)) - panel.starts[series] < until[series]
    values = panel.values[is_seen & ~np.isnan(panel.values)]
    longest = np.argsort(-until, kind="stable")[: max(np.count_nonzero(until > 0) // 2, 1)]
    chosen = longest[:: len(longest) // _MAX_SERIES + 1]
    seasons = find_seasons([panel.series(x)[: until[x]] for x in chosen], grid.calendar_seasons)
    cycles = (8 if x <= 7 else 5 if x <= 24 else 3 if x <= 200 else 1.1 for x in seasons)
    wanted = max(
        _MIN_CONTEXT, 2 * horizon, *(round(x * y) for x, y in zip(seasons, cycles, strict=True))
    )
    known = zip(panel.known[is_seen].T, ahead, strict=True)
    return {
        "context": max(min(wanted, int(panel.lengths.max()) + horizon), *seasons, 1),
        "horizon": horizon,
        "seasons": seasons,
        "cycles": _cycles(grid, seasons, int(until.max())),
        "known": [[*_moments(x), _spread_within(x, series[is_seen]), float(y)] for x, y in known],
        "fixed": list(map(_moments, panel.fixed.T)),
        "is_whole": not (values % 1).any(),
        "usual_size": _scale_of_zeros(values),
    }


def find_seasons(series: Sequence[np.ndarray], usual: Sequence[int]) -> list[int]:
    """Returns those of the calendar's `usual` seasons that show, or else any others that do."""
    found: list[int] = []
    longest = max(map(len, series))
    for season in (x for x in usual if 1 < x <= _MAX_SEASON and x not in found):
        values = _joined(_without(series, found), season, _MAX_VALUES)
        strength, chance, pairs = _strength(values, season)
        is_untested = not found and pairs < 2 * season and longest > season
        if is_untested or (pairs > season / 2 and strength > np.clip(2 * chance, *_USUAL_BOUNDS)):
            found.append(season)
    if found:
        return found
    most = min(longest // 3, _MAX_SEARCHED_SEASON)
    if not (found := _search(series, range(2, most + 1))):
        return []
    return found + _search(_without(series, found), range(3 * found[0], most + 1, found[0]))


def _without(series: Sequence[np.ndarray], seasons: Sequence[int]) -> Sequence[np.ndarray]:
    """Averages out the last season. A week shows in hourly values as soon as a day does."""
    return [_moving_mean(x, seasons[-1]) for x in series] if seasons else series


def _search(series: Sequence[np.ndarray], candidates: range) -> list[int]:
    """Returns the shortest of the candidates that shows clearly, if one does."""
    joined, strengths = _joined(series, candidates.stop, _MAX_SEARCHED_VALUES), {}
    for season in candidates:
        strength, chance, _ = _strength(joined, season)
        if strength > np.clip(4 * chance, *_SEARCHED_BOUNDS):
            strengths[season] = strength
    if not strengths:
        return []
    # Its multiples show too, and so do its neighbours.
    first = next(x for x, strength in strengths.items() if strength >= max(strengths.values()) / 2)
    return [max((x for x in strengths if first <= x <= first * 1.4), key=strengths.__getitem__)]


def _joined(series: Sequence[np.ndarray], gap: int, most: int) -> np.ndarray:
    """Standardises the series' latest values, and lays them end to end with NaN between them."""
    parts, total = [np.full(gap + 1, np.nan)], 0
    for values in (x[-most:] for x in series):
        mean, std = _moments(values)
        parts += [(values - mean) / std, parts[0]]
        if (total := total + len(values)) > most:
            break
    return np.concatenate(parts)


def _strength(values: np.ndarray, season: int) -> tuple[float, float, int]:
    """Returns the autocorrelation at a season, its standard error, and the pairs behind it."""
    # The mean over one season takes out a trend or a random walk, and leaves the season in.
    rest = values - _moving_mean(values, season)
    strength, pairs = _autocorrelation(rest, season)
    smoothness, _ = _autocorrelation(rest, 1)  # smooth values are worth fewer pairs
    return strength, ((1 + season * max(smoothness, 0) ** 2 / 3) / max(pairs, 1)) ** 0.5, pairs


def _autocorrelation(values: np.ndarray, lag: int) -> tuple[float, int]:
    is_paired = ~np.isnan(values[lag:] + values[:-lag])
    later, earlier = values[lag:][is_paired], values[:-lag][is_paired]
    if len(later) < 3 or min(later.std(), earlier.std()) < 1e-9:
        return 0.0, len(later)
    return float(np.corrcoef(later, earlier)[0, 1]), len(later)


def _moving_mean(values: np.ndarray, width: int) -> np.ndarray:
    """Returns the centred moving mean, with NaN where a fifth of its values are missing."""
    padded = np.pad(values, (width // 2 + 1, (width - 1) // 2), constant_values=np.nan)
    sums = (np.cumsum(x) for x in (np.nan_to_num(padded), ~np.isnan(padded)))
    total, count = (x[width:] - x[:-width] for x in sums)
    return np.where(count > 0.8 * width, total / np.maximum(count, 1), np.nan)


def _cycles(grid: TimeGrid, seasons: Sequence[int], steps: int) -> list[list[int]]:
    """Returns the calendar's cycles that the series have gone through more than once."""
    if grid.unit == "number":
        return [[season * grid.step, 1, min(season // 2, 3)] for season in seasons]
    step = grid.step * (MONTH if grid.unit == "month" else 1)
    span = steps * (WEEK / len(grid.slots) if grid.slots else step)
    cycles = [[DAY, 1, 3], [WEEK, DAY, 3], [MONTH, DAY, 2], [YEAR, DAY, 6 if step >= WEEK else 2]]
    return [x for x in cycles if 2 * step <= x[0] <= span / (12 if x[0] == MONTH else 1.8)]


def _scale_of_zeros(values: np.ndarray) -> float:
    """Returns a usual value, times the share of zeros: the rarer they are, the less is learned."""
    usual = np.median(np.abs(values[values != 0])) if values.any() else 1.0
    return float(usual * (np.mean(values == 0) + 1e-9))


def _moments(values: np.ndarray) -> list[float]:
    present = values[~np.isnan(values)]
    return [float(present.mean()), float(present.std()) or 1.0] if len(present) else [0.0, 1.0]


def _spread_within(values: np.ndarray, series: np.ndarray) -> float:
    values, series = values[~np.isnan(values)], series[~np.isnan(values)]
    means = np.bincount(series, values) / np.maximum(np.bincount(series), 1)
    return _moments(values - means[series])[1]
