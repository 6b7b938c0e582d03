"""The regular times of a series: finds their spacing, numbers them, and writes those that follow.

A time is a whole number, or the seconds since 1970 on the local clock. Each logged MLflow model of
a forecaster gets a copy of this file, so it must not import keras-lbd.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

HOUR, DAY, WEEK, MONTH, YEAR = 3600, 86_400, 604_800, 2_629_746, 31_556_952  # in seconds

_MAX_DAYS_OFF = 3  # a monthly figure may be dated on the nearest working day
_MIN_WEEKS = 3  # to tell days that are always closed from gaps
_MIN_OPEN_SHARE = 0.05  # of the weeks; a row on a weekday that is open less often is a stray one
_MIN_STEP_SHARE = 0.1  # of the gaps, for a shorter one than the commonest to be the step
_NAMED_STEPS = {
    ("month", 1): "monthly",
    ("month", 3): "quarterly",
    ("month", 12): "yearly",
    ("second", HOUR): "hourly",
    ("second", DAY): "daily",
    ("second", WEEK): "weekly",
}
# The times of a forecast are written in the first of these that gives the history's own text.
_FORMATS = (
    *("%Y-%m-%d", "%Y-%m", "%Y%m", "%Y%m%d", "%YQ{}", "%Y-Q{}", "%Y Q{}", "%G-W%V"),
    *("%Y-%m-%d %H:%M:%S", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M"),
    *("%Y/%m/%d", "%GW%V", "%G%V", "%Y{}", "%Y%m%d%H"),
)
_UTC_OFFSET = r"(:\d\d(?:\.\d+)?)(Z|[-+]\d\d:?\d\d)$"


@dataclass(frozen=True)
class TimeGrid:
    """Equally spaced times. Each series may have an offset of its own, such as its weekday.

    Attributes:
        unit: `number`, `second` or `month`.
        step: How many units lie between two times.
        day: For months, the day's number, or `last`, `last working` or `first working`.
        slots: If some times of the week never occur, the others, in steps since Thursday began.
    """

    unit: str
    step: int
    day: str = "1"
    slots: Any = ()

    @classmethod
    def find(cls, times: np.ndarray, series: np.ndarray, are_dates: bool) -> Self:
        """Returns the grid that most rows lie on. They must be sorted by series and time."""
        gaps = np.diff(times)[(np.diff(series) == 0) & (np.diff(times) > 0)]
        if not are_dates:
            return cls("number", _usual_gap(gaps))
        is_in_days = any(
            _usual_gap(gaps) % x == 0 and np.mean(gaps % x == 0) > 0.9 for x in (WEEK, 30 * DAY)
        )
        if len(gaps) and np.median(gaps) >= 27 * DAY and not is_in_days:
            months, dates = _months(times), pd.DatetimeIndex(times.astype("M8[s]"))
            days = (str(np.bincount(dates.day).argmax()), "last", "last working", "first working")
            step = _usual_gap(np.round(gaps / MONTH).astype(int).clip(1))
            grids = [cls("month", step, day) for day in (days[1], days[0], *days[2:])]
            return max(grids, key=lambda x: np.sum(x.days_of(months) == times // DAY))
        grid = cls("second", _usual_gap(gaps) if len(gaps) else DAY)
        steps = times // grid.step
        if WEEK % grid.step or len(np.unique(times // WEEK)) <= _MIN_WEEKS:
            return grid
        slots, weeks = np.unique(np.unique(steps) % (WEEK // grid.step), return_counts=True)
        if grid.step == DAY:
            slots = slots[weeks >= _MIN_OPEN_SHARE * weeks.max()]
        # A slot of a long week may be empty by chance, unless the others are well filled.
        is_closed = len(slots) < WEEK // grid.step and len(times) >= _MIN_WEEKS * len(slots)
        return replace(grid, slots=slots.tolist()) if is_closed else grid

    @property
    def words(self) -> str:
        """The frequency, such as `monthly`."""
        if self.unit == "number":
            return f"numbered in steps of {self.step}"
        lengths = {"weeks": WEEK, "days": DAY, "hours": HOUR, "minutes": 60, "seconds": 1}
        unit, length = next(x for x in lengths.items() if self.step % x[1] == 0)
        every = f"{self.step} months" if self.unit == "month" else f"{self.step // length} {unit}"
        words = _NAMED_STEPS.get((self.unit, self.step), f"every {every}")
        if self.unit == "month" and not self.day.isdigit():
            return f"{words}, on the {self.day} day"
        if self.step == DAY and list(self.slots) == [0, 1, 4, 5, 6]:
            return "daily, on working days"
        return f"{words}, at {len(self.slots)} times in a week" if self.slots else words

    @property
    def step_word(self) -> str:
        """What one step is called, such as `month`."""
        named = _NAMED_STEPS.get((self.unit, self.step), "step")
        return "day" if named == "daily" else named.removesuffix("ly")

    @property
    def calendar_seasons(self) -> list[int]:
        """The lengths of a day, a week and a year in steps, where a season may well be one."""
        if self.unit != "second":
            return (
                [12 // self.step] if self.unit == "month" and self.step in (1, 2, 3, 4, 6) else []
            )
        if WEEK % self.step or self.step == WEEK:
            return [round(YEAR / self.step)] if DAY < self.step < YEAR / 2 else []
        slots = np.array(self.slots or range(WEEK // self.step))
        in_a_day = np.unique(slots * self.step // DAY, return_counts=True)[1]
        if self.step == DAY:
            return [len(slots), 52 * len(slots)]
        return [int(in_a_day[0]), len(slots)] if np.ptp(in_a_day) == 0 else [len(slots)]

    def locate(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each time's number on the grid, its offset, and whether it is on the grid."""
        index, offset = np.divmod(_months(times) if self.unit == "month" else times, self.step)
        fits = np.ones(len(times), bool)
        if self.unit == "month":
            fits = np.abs(self.days_of(_months(times)) - times // DAY) <= _MAX_DAYS_OFF
        if self.slots:
            week, slot = np.divmod(index, WEEK // self.step)
            index = week * len(self.slots) + np.searchsorted(self.slots, slot)
            fits = np.isin(slot, self.slots)
        return index, offset, fits

    def times_at(self, index: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """Undoes `locate`."""
        if self.slots:
            week, rank = np.divmod(index, len(self.slots))
            index = week * (WEEK // self.step) + np.array(self.slots)[rank]
        units = index * self.step + offset
        return self.days_of(units) * DAY if self.unit == "month" else units

    def days_of(self, months: np.ndarray) -> np.ndarray:
        """Returns the grid's day in each month. Both are counted from 1970."""
        first, following = (x.astype("M8[M]").astype("M8[D]") for x in (months, months + 1))
        last = following - np.timedelta64(1, "D")
        if self.day == "first working":
            days = np.busday_offset(first, 0, "forward")
        elif self.day == "last working":
            days = np.busday_offset(last, 0, "backward")
        else:
            day = 31 if self.day == "last" else int(self.day)
            days = np.minimum(first + np.timedelta64(day - 1, "D"), last)
        return days.astype("int64")

    def written(self, times: np.ndarray, like: pd.Series, time_of_first: int) -> Any:
        """Returns the times in the type and spelling of the column `like`."""
        if self.unit == "number":
            return times
        dates, first = pd.DatetimeIndex(times.astype("M8[s]")), like.iloc[0]
        if isinstance(like.dtype, pd.PeriodDtype):
            return dates.to_period(like.dt.freq)
        if isinstance(first, pd.Timestamp):
            summer = np.ones(len(dates), bool)
            return dates.as_unit(first.unit).tz_localize(first.tz, summer, "shift_forward")
        if hasattr(first, "toordinal"):
            return dates if hasattr(first, "hour") else dates.date
        example = pd.DatetimeIndex(np.array([time_of_first], "M8[s]"))
        codes, distinct = like.astype("str").factorize()
        given = pd.Series(distinct).str.strip().str.removesuffix(".0")
        zones = given.str.extract(_UTC_OFFSET)[1].fillna("").to_numpy(object)
        spelling = given[0].removesuffix(zones[0])
        has_clock = bool((times % DAY).any() or zones[0])
        forms = (x for x in _FORMATS if x != "%Y%m" or self.unit == "month")  # else, it is a week
        for form in (x for x in forms if "%H" in x or not has_clock):
            if _formatted(example, form)[0] == spelling:
                break
        else:
            form = "%Y-%m-%d %H:%M:%S" if has_clock else "%Y-%m-%d"
        texts = _formatted(dates, form)
        if not isinstance(first, str) and texts[0].isdigit():
            return texts.astype("int64")
        return texts + zones[codes] if zones[0] else texts

    def following(self, last: pd.Series, steps: int) -> pd.Series | None:
        """Returns the instants after each of `last`, if their time zone can skip or repeat one."""
        has_zone = last.dtype != object and getattr(last.iloc[0], "tz", None)
        if not has_zone or self.unit != "second" or self.step > HOUR or self.slots:
            return None
        elapsed = np.tile(np.arange(1, steps + 1) * self.step, len(last)).astype("m8[s]")
        instants = pd.Series(pd.DatetimeIndex(last.tolist()).repeat(steps))
        return instants + elapsed


def as_date_texts(texts: pd.Series, unit: str) -> pd.Series:
    """Rewrites periods as the dates on which they begin.

    They are the month 202401, the quarters 2024-Q1 and 20241, the weeks 2024-W05 and 202405, and
    the hour 2024013118. `unit` is the grid's, which tells a week from a month, or "" if not known.
    """
    year = r"^((?:19|20)\d\d)"
    texts = texts.str.replace(r"^(\d+)\.0$", r"\1", regex=True)
    are_weeks = unit == "second" if unit else texts.str.match(rf"{year}(3[2-9]|[45]\d)$").any()
    rules = (
        (r"(0[1-9]|[1-4]\d|5[0-3])$", r"\1-W\2")
        if are_weeks
        else (r"(0[1-9]|1[0-2])$", r"\1-\2-01"),
        (r"([1-4])$", r"\1Q\2"),
        (r"(0[1-9]|1[0-2])([0-3]\d)([01]\d|2[0-3])$", r"\1-\2-\3 \4:00:00"),
    )
    for pattern, period in rules:
        texts = texts.str.replace(year + pattern, period, regex=True)
    for quarter in range(4):
        pattern, start = rf"(?i)^(\d{{4}})[ -]?q{quarter + 1}$", rf"\1-{3 * quarter + 1:02}-01"
        texts = texts.str.replace(pattern, start, regex=True)
    if (is_week := texts.str.fullmatch(r"\d{4}-?W\d\d")).any():
        weeks = texts[is_week].str.replace("-", "") + "1"
        mondays = pd.to_datetime(weeks, format="%GW%V%u", errors="coerce").dt.strftime("%Y-%m-%d")
        texts = texts.mask(is_week, mondays.fillna(texts[is_week]))
    return texts


def may_be_clock_change(times: np.ndarray) -> np.ndarray:
    """Returns whether each time is in a weekend night of a month in which clocks are put back."""
    dates = pd.DatetimeIndex((times + HOUR).astype("M8[s]"))  # some repeat the hour before midnight
    return (dates.day_of_week == 6) & (dates.hour <= 4) & dates.month.isin([3, 4, 9, 10, 11])


def _months(times: np.ndarray) -> np.ndarray:
    return times.astype("M8[s]").astype("M8[M]").astype("int64")


def _usual_gap(gaps: np.ndarray) -> int:
    """Returns the commonest gap, or a shorter one that divides it and is common too."""
    if not len(gaps):
        return 1
    sizes, counts = np.unique(gaps, return_counts=True)
    is_step = (sizes[counts.argmax()] % sizes == 0) & (counts >= _MIN_STEP_SHARE * len(gaps))
    return int(sizes[is_step.argmax() if is_step.any() else counts.argmax()])


def _formatted(dates: pd.DatetimeIndex, form: str) -> np.ndarray:
    codes, distinct = dates.factorize()
    return np.array([x.strftime(form.format(x.quarter)) for x in distinct], object)[codes]
