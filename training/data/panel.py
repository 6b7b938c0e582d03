"""Series on their grid, the windows that are cut from them, and forecasts from rolling origins.

An origin is a place in a series: a window's history ends before it, and its first step is at it.
Each logged MLflow model of a forecaster gets a copy of this file, `time_grid.py` and `adaptive.py`,
so it must import nothing else of keras-lbd.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_lbd.models.posthoc.adaptive import Forecasts
from keras_lbd.training.data.time_grid import HOUR, YEAR, TimeGrid, may_be_clock_change

Network = Callable[[dict[str, np.ndarray]], Forecasts]
Levels = Mapping[str, Sequence[str] | None]  # by column, its categories, or None for a number

_CHUNK_WINDOWS, _CHUNK_STEPS = 512, 8192
_MAX_ADAPTING_WINDOWS = 50
_MIN_HISTORY = 4
_MAX_GAP_RATIO, _MAX_EMPTY_STEPS = 20, 100_000  # to the rows; and for a small file
_MAX_NAMED_ROWS = 3


@dataclass(frozen=True)
class SeriesSpec:
    """What a forecaster's table is. A model keeps it as JSON, in `model.metadata`.

    Attributes:
        target, time, series: The names of those columns.
        encoder: The arguments of the `WindowEncoder`.
        known, fixed: The columns that change in time, and those that do not.
        has_future_rows: Whether the training table had values of `known` for the times ahead.
        ends: By a hash of its name, the grid's number of the time after each training series.
        schema, date_order: How the table's cells were read.
    """

    target: str
    time: str
    series: Sequence[str]
    grid: TimeGrid
    encoder: dict[str, Any]
    known: Levels = field(default_factory=dict)
    fixed: Levels = field(default_factory=dict)
    has_future_rows: bool = False
    ends: Mapping[str, int] = field(default_factory=dict)
    schema: dict[str, Any] = field(default_factory=dict)
    date_order: str | None = None

    @property
    def horizon(self) -> int:
        """How many steps are forecast."""
        return self.encoder["horizon"]

    @property
    def season(self) -> int:
        """The shortest season in steps, or 1 if there is none."""
        return next(iter(self.encoder.get("seasons", ())), 1)

    def to_json(self) -> dict[str, Any]:
        """Returns JSON values. The columns are pairs, since their order counts."""
        return asdict(self) | {x: list(getattr(self, x).items()) for x in ("known", "fixed")}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Undoes `to_json`."""
        columns = {name: dict(stored[name]) for name in ("known", "fixed")}
        return cls(**{**stored, **columns, "grid": TimeGrid(**stored["grid"])})


@dataclass(frozen=True)
class SeriesTable:
    """A table's parsed rows, in any order.

    Attributes:
        cells: The series and time columns as they were given, in that order.
        names: Each row's series, as text.
        columns: Numbers with NaN for a gap, or text with "" for one.
        place: Says where a row is, for a message.
        skipped: How many of the file's rows were no data, by what they were.
    """

    cells: pd.DataFrame
    names: np.ndarray
    times: np.ndarray
    values: np.ndarray
    columns: Mapping[str, np.ndarray]
    place: Callable[[int], str]
    skipped: Mapping[str, int] = field(default_factory=dict)

    def described(self, rows: Sequence[int] | np.ndarray) -> str:
        """Names the first few of the rows, with their series and times."""
        cells = ((x, ", ".join(map(str, self.cells.iloc[x]))) for x in rows[:_MAX_NAMED_ROWS])
        more = f"; and {len(rows) - _MAX_NAMED_ROWS:,} more" if len(rows) > _MAX_NAMED_ROWS else ""
        return "; ".join(f"{self.place(row)} ({text[:80]})" for row, text in cells) + more


@dataclass(frozen=True)
class Panel:
    """All series, each from its first value on, and laid end to end with NaN for a gap.

    Attributes:
        rows: Each series' last row with a value in the `table`.
        first, offsets: The grid's number of each series' first time, and its offset.
        lengths: The steps up to each series' last value. Its future rows come after those.
        starts: Where each series begins in `values` and `known`, and where the last ends.
        empty: The names of the series that have no value, and so cannot be forecast.
        repeated: How many rows repeat a time because the clocks were put back.
    """

    spec: SeriesSpec
    table: SeriesTable
    rows: np.ndarray
    first: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    starts: np.ndarray
    values: np.ndarray
    known: np.ndarray
    fixed: np.ndarray
    empty: Sequence[str] = ()
    repeated: int = 0

    @classmethod
    def of(cls, table: SeriesTable, spec: SeriesSpec) -> Self:
        """Puts the rows on the grid. Raises a ValueError that names any which do not fit it."""
        has_value = ~np.isnan(table.values)
        if not has_value.any():
            raise ValueError(f"No row has a {spec.target!r}. Give each series' history.")
        codes, names = pd.factorize(table.names)
        index, offsets = _on_grid(table, spec, codes)
        order = np.lexsort((index, codes))
        repeated = _check_repeats(table, spec, codes[order], index[order], order)

        observed = order[has_value[order]]
        kept, at, counts = np.unique(codes[observed], return_index=True, return_counts=True)
        rows, number = observed[at], np.full(len(names), -1)
        number[kept] = np.arange(len(kept))
        last = observed[at + counts - 1]
        lengths = index[last] - index[rows] + 1
        if lengths.sum() > _MAX_GAP_RATIO * len(index) + _MAX_EMPTY_STEPS:
            widest = np.argmax(np.diff(index[observed]) * (np.diff(codes[observed]) == 0))
            raise ValueError(
                f"Nearly all times have no row. The widest gap is between "
                f"{table.described(observed[widest : widest + 2])}. Correct those times."
            )

        series, starts = number[codes], np.r_[0, np.cumsum(lengths + spec.horizon)]
        steps = index - index[rows][series]
        is_used = (series >= 0) & (steps >= 0) & (steps < lengths[series] + spec.horizon)
        places = (starts[series] + steps)[is_used]
        values = _averaged(table.values[is_used, None], places, starts[-1])[:, 0]
        known = _averaged(_encoded(table, spec.known)[is_used], places, starts[-1])
        fixed = _averaged(_encoded(table, spec.fixed)[is_used], series[is_used], len(rows))
        layout = last, index[rows], offsets[rows], lengths, starts
        return cls(spec, table, *layout, values, known, fixed, list(names[number < 0]), repeated)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def names(self) -> np.ndarray:
        """Each series' name."""
        return self.table.names[self.rows]

    @cached_property
    def keys(self) -> list[str]:
        """A hash of each series' name, by which a model knows it without storing the name."""
        texts = (name.removesuffix(".0").encode(errors="replace") for name in self.names)
        return [hashlib.sha256(text).hexdigest()[:12] for text in texts]

    @cached_property
    def min_history(self) -> int:
        """How many steps must precede an origin for its forecast to be scored."""
        wanted = max(self.spec.season, self.spec.horizon)
        return max(min(wanted, int(np.median(self.lengths)) // 4), _MIN_HISTORY)

    def series(self, number: int) -> np.ndarray:
        """Returns one series' values."""
        return self.values[self.starts[number] :][: self.lengths[number]]

    def learned_steps(self) -> np.ndarray:
        """Returns where each series' training values ended. A new one's is the latest of those."""
        latest = max(self.spec.ends.values())
        return np.array([self.spec.ends.get(key, latest) for key in self.keys]) - self.first

    def take(self, flat: np.ndarray, series: Any, steps: np.ndarray, until: Any) -> np.ndarray:
        """Returns the entries at `(windows, steps)`, with NaN before a series and from `until`."""
        is_inside = (steps >= 0) & (steps < until[:, None])
        taken = flat[np.where(is_inside, self.starts[series, None] + steps, 0)]
        taken[~is_inside] = np.nan
        return taken

    def actuals(self, series: np.ndarray, origins: np.ndarray, until: Any = None) -> np.ndarray:
        """Returns the windows' values ahead, up to each series' place in `until` or its end."""
        steps = origins[:, None] + np.arange(self.spec.horizon)
        return self.take(
            self.values, series, steps, (self.lengths if until is None else until)[series]
        )

    def times(self, series: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Returns the times at `(windows, steps)`."""
        return self.spec.grid.times_at(self.first[series, None] + steps, self.offsets[series, None])

    def windows(self, series: np.ndarray, origins: np.ndarray, ahead: Any) -> dict[str, np.ndarray]:
        """Returns the network's inputs. `ahead` says which columns' values ahead each may see."""
        context, horizon = self.spec.encoder["context"], self.spec.horizon
        steps = origins[:, None] + np.arange(-context, horizon)
        inputs = {
            "history": self.take(self.values, series, steps[:, :context], origins),
            "times": self.times(series, steps[:, context:]).astype(float),
            "non_negative": origins <= self._first_negative[series],
        }
        if self.known.size:
            known = inputs["known"] = self.take(self.known, series, steps, origins + horizon)
            is_seen = np.broadcast_to(ahead, (len(series), known.shape[-1]))[:, None]
            known[:, context:] = np.where(is_seen, known[:, context:], np.nan)
        return inputs | ({"fixed": self.fixed[series]} if self.fixed.size else {})

    def origins(self, since: np.ndarray, until: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the series and origins of windows that follow one another from `since` on."""
        horizon, until = self.spec.horizon, self.lengths if until is None else until
        since = since + np.maximum(-((since - self.min_history) // horizon), 0) * horizon
        counts = np.maximum(-((since - until) // horizon), 0)
        series = np.repeat(np.arange(len(self)), counts)
        ranks = np.arange(len(series)) - np.searchsorted(series, series)
        return series, since[series] + ranks * horizon

    def forecast(
        self, network: Network, series: np.ndarray, origins: np.ndarray, ahead: Any
    ) -> tuple[Forecasts, np.ndarray]:
        """Returns the windows' forecasts, adapted to earlier ones' misses, and their scores."""
        ahead = np.broadcast_to(ahead, (len(self), self.known.shape[1]))
        size, parts = min(_CHUNK_STEPS // self.spec.horizon, _CHUNK_WINDOWS), []
        for start in range(0, len(series), size):
            own = series[start : start + size]
            parts.append(network(self.windows(own, origins[start : start + size], ahead[own])))
        arrays = (name for name, x in vars(parts[0]).items() if isinstance(x, np.ndarray))
        joined: Any = {name: np.concatenate([getattr(x, name) for x in parts]) for name in arrays}
        forecasts = replace(parts[0], **joined)
        # Evenly spread draws that depend on no other series: multiples of the golden ratio.
        seeds = np.array([int(key, 16) / 16**12 for key in self.keys])[series, None]
        steps = (self.first[series] + origins)[:, None] + np.arange(self.spec.horizon)
        scores = forecasts.scores(self.actuals(series, origins), (seeds + steps * 0.6180339887) % 1)
        return forecasts.adapted(scores, series), scores

    def columns_ahead(self) -> np.ndarray:
        """Returns the share of the steps ahead that each series has of each feature of `known`."""
        steps = self.lengths[:, None] + np.arange(self.spec.horizon)
        ahead = self.take(self.known, np.arange(len(self)), steps, np.diff(self.starts))
        return np.isfinite(ahead).mean(axis=1)

    def next_rows(
        self, network: Network, level: float, quantiles: Sequence[float] = ()
    ) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
        """Returns the series and times that follow the history, and the forecasts' columns.

        The values that have arrived since training are forecast too, to adapt the intervals.
        """
        horizon, since = self.spec.horizon, self.learned_steps()
        skipped = np.maximum((self.lengths - since) // horizon - _MAX_ADAPTING_WINDOWS, 0)
        past, every = self.origins(since + skipped * horizon), np.arange(len(self))
        series, origins = np.r_[past[0], every], np.r_[past[1], self.lengths]
        order = np.argsort(series, kind="stable")
        forecasts, _ = self.forecast(
            network, series[order], origins[order], self.columns_ahead() > 0
        )

        lower, upper = forecasts.interval(level)
        outputs = {"prediction": forecasts.median, "lower": lower, "upper": upper}
        outputs |= {f"quantile_{each:g}": forecasts.quantile(each) for each in quantiles}
        cells, steps = self._next_cells()
        latest = np.flatnonzero(order >= len(past[0]))[:, None]
        return cells, {name: x[latest, steps].ravel() for name, x in outputs.items()}

    def _next_cells(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Returns the series and times that follow the history, and the step ahead of each."""
        grid, horizon = self.spec.grid, self.spec.horizon
        cells = self.table.cells.iloc[np.repeat(self.rows, horizon)].reset_index(drop=True)
        like = cells.iloc[:, -1]
        steps: np.ndarray = np.arange(horizon)
        written = grid.following(like[::horizon], horizon)
        if written is None:
            times = self.times(np.arange(len(self)), self.lengths[:, None] + steps).ravel()
            written = grid.written(times, like, self.table.times[self.rows[0]])
        else:  # each instant gets the forecast for its time on the local clock
            clocks = written.dt.tz_localize(None).to_numpy("M8[s]").astype("int64")
            steps = grid.locate(clocks)[0].reshape(-1, horizon)
            steps = (steps - (self.first + self.lengths)[:, None]).clip(0, horizon - 1)
        cells[cells.columns[-1]] = written
        return cells, steps

    @cached_property
    def _first_negative(self) -> np.ndarray:
        places = np.where(self.values < 0, np.arange(len(self.values)), 2**62)
        return np.minimum.reduceat(places, self.starts[:-1]) - self.starts[:-1]


def _on_grid(table: SeriesTable, spec: SeriesSpec, codes: np.ndarray) -> tuple[Any, Any]:
    """Returns each row's number on the grid, and its offset, which a series' rows must share."""
    index, offsets, fits = spec.grid.locate(table.times)
    if np.ptp(offsets):
        counts = pd.DataFrame({"series": codes, "offset": offsets}).value_counts().reset_index()
        usual = counts.drop_duplicates("series").sort_values("series")["offset"].to_numpy()
        fits &= offsets == usual[codes]
    if not fits.all():
        raise ValueError(
            f"The times in {spec.time!r} are not evenly spaced. They should be {spec.grid.words}, "
            f"but these are not: {table.described(np.flatnonzero(~fits))}. Correct or remove "
            "them, or add up the rows of each period first."
        )
    return index, offsets


def _check_repeats(
    table: SeriesTable, spec: SeriesSpec, codes: np.ndarray, index: np.ndarray, rows: np.ndarray
) -> int:
    """Refuses two rows for one time, but for the hour that a clock change repeats."""
    again = np.flatnonzero((np.diff(codes) == 0) & (np.diff(index) == 0))
    times, is_wrong = table.times[rows[again]], np.ones(len(again), bool)
    if len(again) and spec.grid.unit == "second" and spec.grid.step <= HOUR:
        # A series repeats one hour in a year, and each time in it once.
        years = pd.Series(times).groupby([codes[again], times // YEAR])
        spans = (years.transform("max") - years.transform("min")).to_numpy()
        is_wrong = ~may_be_clock_change(times) | (spans >= HOUR) | np.isin(again + 1, again)
    if is_wrong.any():
        first, count = again[is_wrong][0], np.count_nonzero(is_wrong)
        fix = "another --series column" if spec.series else "--series"
        raise ValueError(
            f"Two rows have the same time: {table.described(rows[first : first + 2])}. "
            f"{f'That happens {count:,} times. ' if count > 1 else ''}Keep one row for each time, "
            f"or add them up. If they belong to different series, train with {fix}."
        )
    return len(again)


def _encoded(table: SeriesTable, columns: Levels) -> np.ndarray:
    """Returns a feature for each number and for each category; NaN for a gap or no such column."""
    features = [np.empty((len(table.times), 0))]
    for name, levels in columns.items():
        cells = table.columns.get(name)
        if cells is None:
            features.append(np.full((len(table.times), len(levels or [0])), np.nan))
        elif levels is None:
            features.append(cells[:, None])
        else:
            codes = pd.Index(levels).get_indexer(pd.Series(cells, dtype="str").str.lower())
            is_level = codes[:, None] == np.arange(len(levels))
            features.append(np.where(((cells == "") & (codes < 0))[:, None], np.nan, is_level))
    return np.hstack(features)


def _averaged(values: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
    """Returns `size` rows, each the mean of the values that have its place, or NaN if none has."""
    means = np.full((size, values.shape[1]), np.nan)
    for column, cells in enumerate(values.T):
        is_given = np.isfinite(cells)
        totals, counts = (np.bincount(places[is_given], x, size) for x in (cells[is_given], None))
        np.divide(totals, counts, out=means[:, column], where=counts > 0)
    return means
