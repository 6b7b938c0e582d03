"""Reads dates and times of day, however they are spelled, as ISO text."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from keras_lbd.training.data.tables.cells import SPELLINGS, Cells, apply_rules, choose_reading

_DATE, _TIME, _DURATION = SPELLINGS["date"], SPELLINGS["time"], SPELLINGS["duration"]
_OTHER_ORDER = (
    "is not a date in the order {}. Write the whole column in one order, and name it with "
    "--date-order."
)


def read_dates(cells: Cells, usual_order: str | None = None) -> pd.Series:
    """Returns each distinct value as `YYYY-MM-DD[ HH:MM:SS]`, or "" if it is missing.

    `usual_order` is the training file's, and settles a date such as 01/02/2024.
    """
    readings = _readings(cells.texts)
    cells.refuse(
        (cells.texts != "") & readings.isna().all(axis=1),
        "is not a date. Write it like 2024-01-31 or empty the cell. When training, you can also "
        f"pass it to --missing, or use --type '{cells.name}=category' or --drop '{cells.name}'.",
    )
    if order := cells.options.date_order or cells.table.origin.spellings.get(cells.name):
        dates = readings[order]
        cells.refuse((cells.texts != "") & dates.isna(), _OTHER_ORDER.format(order))
    else:
        fix = "Pass --date-order dmy or mdy or ymd, or write the dates like 2024-01-31."
        dates = choose_reading(cells, readings, usual_order, _OTHER_ORDER, fix)
    return _iso(dates).str.removesuffix(" 00:00:00")


def find_date_order(cells: Cells) -> str | None:
    """Returns the order in which most of a training column's values are dates, if they need one.

    A tie that changes a date is refused.
    """
    _refuse_days_without_a_year(cells)
    if cells.options.date_order:
        return cells.options.date_order
    readings = _readings(cells.texts)
    dates_read = readings.count()
    best = list(dates_read.index[dates_read == dates_read.max()])
    cells.refuse(
        readings[best].min(axis=1) < readings[best].max(axis=1),
        f"could be more than one date. Pass --date-order {' or '.join(best)}.",
    )
    # A column that holds only 05/05/2024 fits two orders, and so shows neither.
    if len(best) > 1:
        return None
    return cells.table.origin.spellings.setdefault(cells.name, best[0])


def read_times(cells: Cells) -> pd.Series:
    """Returns each distinct value as `HH:MM:SS`; "" if it is missing."""
    times = _parse_clock(cells.texts)
    cells.refuse(
        (cells.texts != "") & times.isna(), "is not a time of day. Write it like 18:30:00."
    )
    return _iso(times).str[-8:]


def durations(cells: Cells) -> np.ndarray:
    """Returns each distinct value in seconds, or NaN if it is no duration."""
    texts = apply_rules(cells.texts.str.lower(), _DURATION["rewrites"])
    parts = texts.str.extract(_DURATION["pattern"])
    seconds = parts.iloc[:, 1:].astype(float).to_numpy() @ _DURATION["seconds"]
    return np.where(parts[0] == "-", -seconds, seconds)


def looks_like_date(cells: Cells) -> np.ndarray:
    """Returns whether each distinct value is a date in some order."""
    return _readings(cells.texts).notna().any(axis=1).to_numpy()


def looks_like_time(cells: Cells) -> np.ndarray:
    """Returns whether each distinct value is a time of day."""
    return _parse_clock(cells.texts).notna().to_numpy()


def _refuse_days_without_a_year(cells: Cells) -> None:
    """Refuses values like Jan-24 if their numbers end where a month's days do, not as years."""
    numbers = cells.texts.str.extract(r"^[A-Za-z]+[-./ ]+(\d\d?)$", expand=False).astype(float)
    if numbers.min() >= 1 and 28 <= numbers.max() <= 31 and numbers.nunique() > 12:
        cells.refuse(
            numbers.notna(),
            "could be a month and a year, or a month and a day. Write the column like 2024-01 or "
            f"2024-01-31, or use --type '{cells.name}=category'.",
        )


def _readings(texts: pd.Series) -> pd.DataFrame:
    """Returns the values as dates, or NaT, with a column for each order of day, month and year."""
    texts, with_time = texts.str.lower(), _DATE["with_time"]
    clocks = apply_rules(texts, [(with_time, r"\2")]).where(texts.str.match(with_time), "0:00")
    since_midnight = _parse_clock(clocks) - pd.Timestamp("1900-01-01")
    days = apply_rules(texts, [(with_time, r"\1"), *_DATE["rewrites"]])
    clear = _parse(days, _DATE["formats"])
    unclear = days.where(clear.isna())
    readings = {order: _parse(unclear, each) for order, each in _DATE["formats_by_order"].items()}
    return pd.DataFrame({o: clear.fillna(dates) + since_midnight for o, dates in readings.items()})


def _parse_clock(texts: pd.Series) -> pd.Series:
    clocks = apply_rules(texts.str.lower(), _TIME["rewrites"])
    clocks = clocks.where(clocks.str.match(_TIME["pattern"]))
    return _parse(clocks, ("%H:%M:%S", "%I:%M:%S%p"))


def _parse(texts: pd.Series, formats: Sequence[str]) -> pd.Series:
    """Parses each text in the first format that it fits."""
    # pandas reads "now" and "today" whatever the format.
    codes, distinct = texts.where(texts.str.contains(r"\d")).factorize(use_na_sentinel=False)
    parsed = np.full(len(distinct), "NaT", "datetime64[s]")
    for format_ in formats:
        unread = np.isnat(parsed) & distinct.notna()
        if unread.any():
            parsed[unread] = pd.to_datetime(distinct[unread], format=format_, errors="coerce")
    return pd.Series(parsed[codes])


def _iso(moments: pd.Series) -> pd.Series:
    texts = pd.Series(np.datetime_as_string(moments.to_numpy(), unit="s"), dtype="str")
    return texts.str.replace("T", " ").where(moments.notna(), "")
