"""Reads dates and times of day, however they are spelled, as ISO text."""

import numpy as np
import pandas as pd

from keras_lbd.training.data.tables.parsing.cells import Cells
from keras_lbd.training.settings.table_options import DATE_ORDERS

# Fractions of a second and time zones are ignored: the clock time counts, as it is written.
_CLOCK = r"\d\d?(?::\d\d(?::\d\d(?:[.,]\d+)?)?|\.\d\d\.\d\d)(?: ?[AaPp][Mm])?"
_ZONE = r"(?: ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?))?"
_DATE_AND_CLOCK = rf"^(.{{6,}}?)(?:T|,? +)({_CLOCK}){_ZONE}$"
_CLOCK_FORMATS = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p")
_NAMED_MONTHS = ("%d-%b-%Y", "%b-%d-%Y", "%Y-%b-%d", "%d-%b-%y", "%b-%d-%y", "%b-%Y")
_CLEAR_FORMATS = ("%Y-%m-%d", "%Y-%m", "%m-%Y", *_NAMED_MONTHS)
_FORMATS_BY_ORDER = {
    "dmy": ("%d-%m-%Y", "%d-%m-%y"),
    "mdy": ("%m-%d-%Y", "%m-%d-%y"),
    "ymd": ("%y-%m-%d",),
}


def read_dates(cells: Cells, usual_order: str | None = None) -> pd.Series:
    """Each distinct value as `YYYY-MM-DD`, with ` HH:MM:SS` unless at midnight; "" if missing.

    `usual_order` settles what the cells themselves leave open.
    """
    readings = _readings(cells.texts)
    order = cells.options.date_order or _date_order(cells, readings, usual_order)
    dates = readings[order]
    cells.refuse(
        (cells.texts != "") & readings.isna().all(axis=1),
        "is not a date. Write it like 2024-01-31 or empty the cell. When training, you can also "
        f"pass it to --missing, or use --type '{cells.name}=category' or --drop '{cells.name}'.",
    )
    cells.refuse(
        (cells.texts != "") & dates.isna(),
        f"is not a date in the order {order}. Write the whole column in one order, and name it "
        "with --date-order.",
    )
    if not readings.eq(dates, axis=0)[dates.notna()].all(axis=None):
        cells.table.origin.spellings[cells.name] = order
    return _iso(dates).str.removesuffix(" 00:00:00")


def read_times(cells: Cells) -> pd.Series:
    """Each distinct value as `HH:MM:SS`; "" if it is missing."""
    times = _parse_clock(cells.texts)
    cells.refuse(
        (cells.texts != "") & times.isna(), "is not a time of day. Write it like 18:30:00."
    )
    return _iso(times).str[-8:]


def looks_like_date(cells: Cells) -> np.ndarray:
    """Whether each distinct value is a date in some order."""
    return _readings(cells.texts).notna().any(axis=1).to_numpy()


def looks_like_time(cells: Cells) -> np.ndarray:
    """Whether each distinct value is a time of day."""
    return _parse_clock(cells.texts).notna().to_numpy()


def _date_order(cells: Cells, readings: pd.DataFrame, usual_order: str | None) -> str:
    """The order in which most values are dates. A tie that changes a date is refused."""
    if settled := cells.table.origin.spellings.get(cells.name):
        return settled
    dates_read = readings.count()
    best = list(dates_read.index[dates_read == dates_read.max()])
    if usual_order in best:
        return str(usual_order)
    cells.refuse(
        readings[best].min(axis=1) < readings[best].max(axis=1),
        f"could be more than one date. Pass --date-order {' or '.join(best)}.",
    )
    return best[0]


def _readings(texts: pd.Series) -> pd.DataFrame:
    """The values as dates, or NaT, with a column for each order of day, month and year."""
    has_clock = texts.str.match(_DATE_AND_CLOCK)
    clocks = texts.str.replace(_DATE_AND_CLOCK, r"\2", regex=True).where(has_clock, "0:00")
    since_midnight = _parse_clock(clocks) - pd.Timestamp("1900-01-01")
    days = _with_hyphens(texts.str.replace(_DATE_AND_CLOCK, r"\1", regex=True))
    clear = _parse(days, _CLEAR_FORMATS)
    unclear = days.where(clear.isna())
    readings = {order: _parse(unclear, _FORMATS_BY_ORDER[order]) for order in DATE_ORDERS}
    return pd.DataFrame({o: clear.fillna(dates) + since_midnight for o, dates in readings.items()})


def _with_hyphens(days: pd.Series) -> pd.Series:
    """Turns `Monday, January 1st, 2024` into `jan-1-2024`, and `20240101` into `2024-01-01`."""
    replacements = {
        r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]? +": "",
        r"(\d)(st|nd|rd|th)\b": r"\1",
        r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*": r"\1",
        r"^(\d{4})(\d\d)(\d\d)(\.0)?$": r"\1-\2-\3",
        r"^\d+[.,]\d+$": "",  # a number, which would pass for a year and a month
        r"[ ,./-]+": "-",
    }
    days = days.str.lower()
    for pattern, replacement in replacements.items():
        days = days.str.replace(pattern, replacement, regex=True)
    return days


def _parse_clock(texts: pd.Series) -> pd.Series:
    clocks = texts.where(texts.str.fullmatch(_CLOCK))
    clocks = clocks.str.replace(r"(:\d\d:\d\d)[.,]\d+", r"\1", regex=True)
    return _parse(clocks.str.replace(".", ":").str.replace(" ", ""), _CLOCK_FORMATS)


def _parse(texts: pd.Series, formats: tuple[str, ...]) -> pd.Series:
    """Each text in the first format that it fits."""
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
