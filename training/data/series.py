"""Reads a table of time series for a forecaster, and holds out the latest values of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset, DataSpec, Rows, SplitSpec
from keras_lbd.training.data.formats.opening import read_table
from keras_lbd.training.data.panel import Levels, Panel, SeriesSpec, SeriesTable
from keras_lbd.training.data.seasons import describe_windows
from keras_lbd.training.data.tables import dates
from keras_lbd.training.data.tables.cells import Cells, is_missing
from keras_lbd.training.data.tables.features import Feature, Roles, read_candidates
from keras_lbd.training.data.tables.schema import MIN_CATEGORY_ROWS, Column, Schema
from keras_lbd.training.data.tables.table import Source, Table
from keras_lbd.training.data.tables.values import infer_column, read_values, with_spelling
from keras_lbd.training.data.time_grid import TimeGrid, as_date_texts
from keras_lbd.training.errors import UserError, as_user_error, check_limit

_TEST_SHARE = 0.15  # of a usual series, unless that is less than one horizon
_WANTED_WINDOWS, _WANTED_ORIGINS = 200, 6
_MAX_KNOWN_LEVELS, _MAX_FIXED_LEVELS, _MAX_KNOWN_FEATURES = 12, 64, 64
_MIN_REGULAR_SHARE = 0.4  # of the gaps between rows, that are one step long
_MIN_SUPPLIED_SHARE = 0.5  # of the steps ahead, for a column to count as known ahead
_MIN_BLANK_SHARE = 0.5  # of a category's cells, for a blank to mean 'none' and not 'unknown'
_MAX_NAMED = 5
_PERIOD = r"(19|20)\d\d(-.*|(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01]))"  # once it has been rewritten


@dataclass(frozen=True, kw_only=True)
class SeriesRows(Rows):
    """The values of a `panel` from each series' place in `since` on. `x` only identifies them.

    Attributes:
        is_new: Whether the model that is scored on them has not learned from them.
    """

    panel: Panel
    since: np.ndarray
    is_new: bool = True

    @classmethod
    def of(cls, panel: Panel, since: np.ndarray, until: Any = None) -> "SeriesRows":
        """Returns the values from `since` up to `until`, or to the end."""
        series = np.repeat(np.arange(len(panel)), np.diff(panel.starts))
        steps = np.arange(len(series)) - panel.starts[series]
        is_inside = (steps >= since[series]) & (
            steps < (panel.lengths if until is None else until)[series]
        )
        at = np.flatnonzero(is_inside & ~np.isnan(panel.values))
        columns = panel.known[at].sum(axis=1) + panel.fixed.sum(axis=1)[series[at]]
        x = np.column_stack([series[at], steps[at], np.nan_to_num(columns)]).astype("float32")
        return cls(x, panel.values[at], panel=panel, since=since)


def backtest_steps(panel: Panel) -> int:
    """Returns how many of each series' last steps to test on, in whole horizons."""
    horizon = panel.spec.horizon
    wanted = max(math.ceil(_WANTED_WINDOWS / len(panel)), _WANTED_ORIGINS)
    return horizon * int(np.clip(_TEST_SHARE * np.median(panel.lengths) // horizon, 1, wanted))


def load_series(source: Source, config: RunConfig) -> Dataset:
    """Reads the table, finds its frequency and seasons, and decides what each column is."""
    options, horizon = config.table_options(), config.horizon or 1
    table = read_table(source, options.targets, options.encoding)
    roles = Roles.find(table, options, supervised=True)
    if len(roles.targets) > 1:
        raise UserError("A forecaster takes one --target. Train one for each.")
    given = (config.series,) if isinstance(config.series, str) else config.series or ()
    keys = [table.find(name, "for --series") for name in given]
    keys.append(
        table.find(config.time, "for --time") if config.time else _only_date(table, options)
    )
    if len({*keys, *roles.targets}) <= len(keys):
        raise UserError("--target, --time and --series must each name another column.")
    *series, time = (table.names[position] for position in keys)

    cells = Cells(table, roles.targets[0], options)
    target = with_spelling(cells, infer_column(cells, "number"))
    roles = replace(roles, dropped=roles.dropped | set(keys))
    features = read_candidates(table, np.arange(len(table)), roles, options)
    features = [_if_usable(each) for each in features if each.position not in keys]
    used = [each for each in features if each.values is not None]
    columns = (target, *(each.column for each in used))
    schema = Schema(
        "", "regression", (), options.missing, columns, separator=table.origin.separator
    )
    spec = SeriesSpec(target.name, time, series, TimeGrid("", 1), {"horizon": horizon})
    time_cells = _time_cells(table, time, options, "")
    order = dates.find_date_order(time_cells) if time_cells else None
    rows = _parsed(table, replace(spec, date_order=order), schema, options)

    grid = _find_grid(rows, are_dates=time_cells is not None)
    known, fixed = _known_and_fixed(rows, used)
    spec = replace(spec, grid=grid, known=known, fixed=fixed, date_order=order)
    with as_user_error():
        panel = Panel.of(rows, replace(spec, schema=schema.to_json()))
    if problem := _uneven_spacing(panel):
        raise UserError(problem)
    check_limit(
        panel.known.shape[1], _MAX_KNOWN_FEATURES, "features that change in time", "Use --drop."
    )
    until = panel.lengths - backtest_steps(panel)
    supplied = _supplied_ahead(panel)
    check_long_enough(panel, until)
    ahead = supplied if supplied.any() else ~supplied
    encoder = describe_windows(panel, until, ahead)
    spec = replace(panel.spec, encoder=encoder, has_future_rows=bool(supplied.any()))
    panel = replace(panel, spec=spec)
    notes = [*table.origin.notes, *_description(panel), *_column_notes(panel, features)]
    return series_dataset(panel, until, notes)


def series_dataset(panel: Panel, until: np.ndarray, notes: Sequence[str]) -> Dataset:
    """Returns the data set whose test rows are each series' values from `until` on."""
    ends = dict(zip(panel.keys, (panel.first + panel.lengths).tolist(), strict=True))
    spec = replace(panel.spec, ends={**panel.spec.ends, **ends})
    train, test = SeriesRows.of(panel, np.zeros_like(until), until), SeriesRows.of(panel, until)
    check_long_enough(panel, until)
    notes = [*notes, *reading_notes(panel), *backtest_notes(test)]
    split = SplitSpec("time", spec.time, refits=True)
    about = DataSpec("forecasting", series=spec.to_json())
    has_value, warnings = ~np.isnan(panel.table.values), tuple(reading_warnings(panel))
    left_out = {
        **panel.table.skipped,
        "No value, as in a future row": int(np.sum(~has_value)),
        "A repeated hour, averaged with its twin": int(has_value.sum()) - len(train) - len(test),
    }
    return Dataset(train, test, about, tuple(notes), warnings, split=split, left_out=left_out)


def read_history(
    source: Source, spec: SeriesSpec, options: TableOptions
) -> tuple[Panel, list[str]]:
    """Reads series as a model's training table was read. Also returns warnings about them."""
    schema = Schema.from_json(spec.schema)
    options = replace(options, missing=(*schema.missing, *options.missing))
    names = [*spec.series, spec.time, *(column.name for column in schema.columns)]
    table = read_table(source, names, options.encoding)
    table.origin.schema = schema
    rows = _parsed(table, spec, schema, options)
    with as_user_error():
        panel = Panel.of(rows, spec)
    warnings = [*table.origin.warnings, *reading_warnings(panel)]
    if problem := _uneven_spacing(panel):
        warnings.append(f"The model's forecasts are {spec.grid.words}. {problem}")
    if absent := [name for name in (*spec.known, *spec.fixed) if name not in rows.columns]:
        warnings.append(
            f"The forecasts do without {some(absent)}, which {table.origin.name} lacks."
        )
    if (usual := int(np.median(panel.lengths))) < spec.encoder["context"] / 4:
        warnings.append(
            f"A usual series has {usual:,} steps here, and the model reads up to "
            f"{spec.encoder['context']:,}. Give the earlier rows too, if there are any."
        )
    return panel, warnings


def check_long_enough(panel: Panel, since: np.ndarray) -> None:
    """Refuses series of which none has values to test on after `since`, and some before them."""
    if not np.isfinite(panel.actuals(*panel.origins(since))).any():
        horizon = panel.spec.horizon
        raise UserError(
            f"The series are too short to test a forecast of {horizon:,} steps. That takes "
            f"{horizon + panel.min_history:,} steps, and the longest has {panel.lengths.max():,}. "
            "Give each series' earlier rows too, or train with a shorter --horizon."
        )


def reading_warnings(panel: Panel) -> list[str]:
    """Names the series that get no forecast."""
    if not panel.empty:
        return []
    return [f"These series have no value at all, and so get no forecast: {some(panel.empty)}."]


def reading_notes(panel: Panel) -> list[str]:
    """Says what was done about gaps and repeated hours."""
    notes, gaps = [], panel.lengths.sum() - np.isfinite(panel.values).sum()
    if gaps:
        notes.append(
            f"Times with no row or no value: {gaps:,} ({gaps / panel.lengths.sum():.1%}). They "
            "count as unknown. If they mean 0, add rows that say so."
        )
    if panel.repeated:
        notes.append(
            f"Times that daylight saving repeats: {panel.repeated:,}. Each pair is averaged."
        )
    return notes


def backtest_notes(rows: SeriesRows) -> list[str]:
    """Says what is tested on, and names the series that are too short for that."""
    panel = rows.panel
    series, _ = panel.origins(rows.since)
    origins, horizon = np.bincount(series).max(), panel.spec.horizon
    plural = "s" if origins > 1 else ""
    notes = [f"Testing on each series' latest {origins:,} origin{plural}, {horizon:,} steps ahead."]
    is_short = (rows.since < panel.lengths) & ~np.isin(np.arange(len(panel)), series)
    if is_short.any():
        notes.append(
            f"Too short to be tested, but still forecast: {is_short.sum():,} series "
            f"({some(panel.names[is_short])})."
        )
    return notes


def some(names: Any) -> str:
    """Lists the first few names."""
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(repr(name[:60]) for name in names[:_MAX_NAMED]) + more


# Parsing.


def _parsed(table: Table, spec: SeriesSpec, schema: Schema, options: TableOptions) -> SeriesTable:
    """Reads the cells. The schema's first column is the target, and only that one is required."""
    keys = [table.find(name, "that names each row's series") for name in spec.series]
    names = pd.Series([spec.target] * len(table), dtype=object)
    for number, cells in enumerate(Cells(table, position, options) for position in keys):
        cells.refuse(cells.words == "", "names no series. Fill it in, or remove the row.")
        words = cells.by_row(cells.words)
        names = names + ", " + words if number else pd.Series(words, dtype=object)
    keys.append(table.find(spec.time, "with the times"))
    table.find(spec.target, "with the values so far")
    places = ((column, table.position(column.name)) for column in schema.columns)
    values = {
        x.name: read_values(Cells(table, at, options), x) for x, at in places if at is not None
    }

    def place(row: int) -> str:
        return table.origin.place(table.lines[row])

    times, y = _read_times(table, spec, options), values.pop(spec.target)
    given = table.cells.iloc[:, keys]
    return SeriesTable(given, names.to_numpy(), times, y, values, place, table.origin.skipped)


def _time_cells(table: Table, name: str, options: TableOptions, unit: str) -> Cells | None:
    """Returns the time column with its periods written as dates, or None for whole numbers."""
    cells = Cells(table, table.find(name, "with the times"), options)
    cells.refuse(cells.texts == "", "is no time. Fill it in, or remove the row.")
    texts = as_date_texts(cells.texts, unit)
    if unit == "number" or (not unit and cells.texts.str.fullmatch(r"-?\d+([.,]\d+)?").all()):
        are_periods = texts.str.fullmatch(_PERIOD)
        if unit or not are_periods.all():
            return None
    rewritten = pd.DataFrame({cells.name: pd.Series(cells.by_row(texts), dtype="str")})
    return Cells(replace(table, cells=rewritten), 0, options)


def _read_times(table: Table, spec: SeriesSpec, options: TableOptions) -> np.ndarray:
    if cells := _time_cells(table, spec.time, options, spec.grid.unit):
        fix = "Write it like 2024-01-31, 2024-01 or 2024-Q1, or number all the steps."
        cells.refuse(~dates.looks_like_date(cells), f"is not a date. {fix}")
        texts = dates.read_dates(cells, spec.date_order).to_numpy(object)
        return cells.by_row(texts.astype("M8[s]").astype("int64"))
    cells = Cells(table, table.find(spec.time, "with the times"), options)
    texts = cells.texts.str.replace(r"[.,]0+$", "", regex=True)
    problem = "is no whole number. Number the steps, or write dates throughout."
    cells.refuse(~texts.str.fullmatch(r"-?\d{1,18}"), problem)
    return cells.by_row(texts.astype("int64"))


def _only_date(table: Table, options: TableOptions) -> int:
    every = (Cells(table, position, options) for position in range(len(table.names)))
    found = [x.position for x in every if infer_column(x, None, may_refuse=False).kind == "date"]
    if len(found) != 1:
        names = ", ".join(map(repr, table.names[:30]))
        raise UserError(f"Name the column of times with --time. Choose from {names}.")
    return found[0]


def _find_grid(rows: SeriesTable, are_dates: bool) -> TimeGrid:
    codes = pd.factorize(rows.names)[0]
    order = np.lexsort((rows.times, codes))
    return TimeGrid.find(rows.times[order], codes[order], are_dates)


def _uneven_spacing(panel: Panel) -> str | None:
    """Describes times that fit a grid only because it is much finer than they are."""
    rows, grid = panel.table, panel.spec.grid
    codes, index = pd.factorize(rows.names)[0], grid.locate(rows.times)[0]
    order = np.lexsort((index, codes))
    is_pair, gaps = np.diff(codes[order]) == 0, np.diff(index[order])
    if is_pair.any() and np.mean(gaps[is_pair] == 1) < _MIN_REGULAR_SHARE:
        first = np.argmax(is_pair & (gaps > 1))
        return (
            f"The times in {panel.spec.time!r} are not evenly spaced. Some are {grid.words}, but "
            f"most are further apart, as these are: {rows.described(order[first : first + 2])}. "
            "Add up the rows of each week or month first. If a time with no row means 0, add it."
        )
    return None


# The other columns.


def _if_usable(feature: Feature) -> Feature:
    is_usable = feature.column.kind in ("number", "boolean", "category") or feature.values is None
    return feature if is_usable else feature.dropped(f"of the type {feature.column.kind}")


def _known_and_fixed(rows: SeriesTable, features: Sequence[Feature]) -> tuple[Levels, Levels]:
    """Divides the columns into those that change within a series, and those that never do."""
    codes = pd.factorize(rows.names)[0]
    is_first = rows.times == pd.Series(rows.times).groupby(codes).transform("min").to_numpy()
    known: dict[str, Any] = {}
    fixed: dict[str, Any] = {}
    for column in (each.column for each in features):
        cells = rows.columns[column.name]
        present = pd.DataFrame({"series": codes, "cell": cells})[~is_missing(cells)]
        pairs = present.drop_duplicates()
        # A tick with gaps around it changes, although it has one value.
        is_tick = pairs["cell"].nunique() == 1 and len(present) < len(cells)
        # A value that appears only later in its series was not known before then.
        is_late = np.sum(is_first & ~is_missing(cells)) < len(pairs) / 2
        if is_tick or is_late or pairs["series"].duplicated().any():
            levels = known[column.name] = _levels(column, present["cell"], _MAX_KNOWN_LEVELS)
            if levels and is_missing(cells).mean() > _MIN_BLANK_SHARE:  # such as a holiday's name
                levels.append("")
        else:
            fixed[column.name] = _levels(column, pairs["cell"], _MAX_FIXED_LEVELS)
    return tuple({k: x for k, x in each.items() if x != []} for each in (known, fixed))  # type: ignore[return-value]


def _supplied_ahead(panel: Panel) -> np.ndarray:
    """Returns whether the future rows have each feature of the columns that change in time."""
    # A few series whose last values are late or have stopped do not show what is known ahead.
    supplied = panel.columns_ahead().mean(axis=0) > _MIN_SUPPLIED_SHARE
    ahead = panel.known[(panel.starts[1:, None] - np.arange(panel.spec.horizon) - 1).ravel()]
    end = 0
    for levels in panel.spec.known.values():
        start, end = end, end + len(levels or [0])
        if levels and levels[-1] == "":  # where a blank is a category, blanks alone show nothing
            supplied[start:end] &= (ahead[:, end - 1] == 0).any()
    return supplied


def _levels(column: Column, cells: pd.Series, most: int) -> list[str] | None:
    """Returns the categories that get a feature each, or None for a number."""
    if column.kind != "category":
        return ["true"] if column.kind == "boolean" else None
    counts = cells.astype("str").str.lower().value_counts().sort_index()
    counts = counts[counts >= MIN_CATEGORY_ROWS].sort_values(ascending=False, kind="stable")
    return list(counts.index[:most])


def _description(panel: Panel) -> list[str]:
    spec, (shortest, longest) = panel.spec, np.sort(panel.lengths)[[0, -1]]
    sizes = f"{longest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
    seasons = " and ".join(map(str, spec.encoder["seasons"]))
    found = f"Seasons: {seasons} steps." if seasons else "No season shows."
    return [
        f"Forecasting {spec.target!r} {spec.horizon:,} steps ahead, for {len(panel):,} series of "
        f"{sizes} steps.",
        f"Frequency: {spec.grid.words}. {found} A forecast reads the last "
        f"{spec.encoder['context']:,} steps.",
    ]


def _column_notes(panel: Panel, features: Sequence[Feature]) -> list[str]:
    spec, notes = panel.spec, []
    owners = [name for name, levels in spec.known.items() for _ in levels or [""]]
    ahead = [x for x, facts in zip(owners, spec.encoder["known"], strict=True) if facts[-1]]
    ahead = list(dict.fromkeys(ahead))
    if spec.fixed:
        notes.append(f"Fixed for each series: {some(list(spec.fixed))}.")
    if ahead and spec.has_future_rows:
        notes.append(f"Known ahead, since the future rows have them: {some(ahead)}.")
    elif ahead:
        notes.append(
            f"Changing in time: {some(ahead)}. The scores use only their past. If you know one "
            f"ahead, give `lbd predict` future rows that have it, and an empty {spec.target!r}."
        )
    if past := [name for name in spec.known if name not in ahead]:
        notes.append(f"Only their past is used, since the future rows lack them: {some(past)}.")
    for column in (x.column for x in features if x.column.name not in {*spec.known, *spec.fixed}):
        reason = column.reason if column.is_dropped else "no value is common enough"
        notes.append(f"Left out {column.name!r}: {reason}.")
    return notes
