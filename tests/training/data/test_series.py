"""Series as people keep them."""

import numpy as np
import pandas as pd
import pytest

from keras_lbd.models.posthoc.adaptive import NORMAL_HALF_WIDTHS, Forecasts
from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.seasons import find_seasons
from keras_lbd.training.data.series import read_history
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.data.windows import WindowStream
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation.forecasts import Backtest

HOURS = pd.date_range("2023-03-01", "2023-11-15", freq="h", tz="Europe/Berlin")
MONTHS = pd.date_range("2015-01-01", periods=60, freq="MS")
OPEN = pd.date_range("2024-01-01", periods=1000, freq="h")
WEEKS = pd.date_range(end="2024-01-08", periods=160, freq="W-MON")


def table(times, **columns):
    values = np.random.default_rng(0).normal(10, 1, len(times))
    return pd.DataFrame({"t": times, "y": values} | columns)


def load(rows, horizon=3, **flags):
    flags = {"target": "y", "time": "t", "horizon": horizon} | flags
    return load_dataset(RunConfig("DataFrame", **flags), rows)


def last_value(windows):
    quantiles = windows["history"][:, -1:, None] + np.linspace(-1, 1, 15)
    quantiles, none = quantiles.repeat(windows["times"].shape[1], 1), np.zeros((len(quantiles), 1))
    return Forecasts(
        quantiles, np.ones(quantiles.shape[:2]), none, none - np.inf, NORMAL_HALF_WIDTHS
    )


def next_rows(dataset, network=last_value):
    panel = dataset.test.panel
    panel.spec.ends.update(dataset.spec.series["ends"])
    cells, outputs = panel.next_rows(network, 0.8)
    return cells.assign(**outputs)


@pytest.mark.parametrize(
    ("times", "words"),
    [
        (MONTHS, "monthly."),
        (MONTHS.strftime("%Y-%m"), "monthly."),
        (MONTHS.strftime("%Y%m").astype(int), "monthly."),
        (MONTHS + pd.Timedelta(days=14), "monthly."),
        (pd.date_range("2015-01-01", periods=60, freq="ME"), "monthly, on the last day"),
        (pd.date_range("2015-01-01", periods=60, freq="BME"), "on the last working day"),
        (pd.period_range("2010Q1", periods=40, freq="Q"), "quarterly"),
        (pd.period_range("2010Q1", periods=40, freq="Q").astype(str), "quarterly"),
        (pd.date_range("1980-01-01", periods=40, freq="YE"), "yearly"),
        (pd.date_range("2019-06-03", periods=120, freq="W-WED"), "weekly"),
        (pd.date_range("2019-06-03", periods=120, freq="W-MON").strftime("%G-W%V"), "weekly"),
        (pd.date_range("2020-01-01", periods=50, freq="28D"), "every 4 weeks"),
        (pd.date_range("2024-01-01", periods=62).date, "daily."),
        (pd.bdate_range("2024-01-01", periods=62), "daily, on working days"),
        (pd.date_range("2024-01-01", periods=300, freq="15min"), "every 15 minutes"),
        (OPEN[(OPEN.hour >= 9) & (OPEN.hour < 17)][:-5], "hourly, at 56 times in a week"),
        (HOURS, "hourly"),
        (HOURS.astype(str), "hourly"),
        (OPEN.strftime("%Y-%m-%dT%H:%M:%SZ"), "hourly"),
        (OPEN[:-15].strftime("%Y%m%d%H").astype(int), "hourly"),
        (WEEKS.strftime("%G%V").astype(int), "weekly"),
        ((WEEKS + pd.Timedelta(weeks=2)).strftime("%G%V"), "weekly"),
        (
            [10 * year + each for year in range(2010, 2020) for each in (1, 2, 3, 4)][:-2],
            "quarterly",
        ),
        (MONTHS[:-10].strftime("%Y%m").astype(float), "monthly."),
        (pd.date_range("2020-01-01", periods=50, freq="30D"), "every 30 days"),
        (np.arange(199_990, 200_060), "steps of 1"),
        (np.arange(1980, 2024), "steps of 1"),
        (np.arange(-15, 300, 5), "steps of 5"),
    ],
)
def test_the_frequency_is_found_and_the_next_times_are_written_alike(times, words):
    rows = table(times)
    dataset = load(rows[:-3].drop(index=[5, 6]).sample(frac=1, random_state=0))
    assert words in " ".join(dataset.notes)
    forecast = next_rows(dataset)
    assert forecast["t"].tolist() == rows["t"][-3:].tolist()
    assert forecast["prediction"].tolist() == pytest.approx([rows["y"].iloc[-4]] * 3)


def test_a_file_in_another_spelling_and_the_hour_that_daylight_saving_repeats(tmp_path):
    rows = table(HOURS.strftime("%d.%m.%Y %H:%M"))
    rows.to_csv(path := tmp_path / "load.csv", sep=";", decimal=",", index=False)
    dataset = load_dataset(RunConfig(str(path), target="y", horizon=3))
    assert "daylight saving repeats: 1." in " ".join(dataset.notes)
    assert np.isnan(dataset.test.panel.series(0)).sum() == 1  # the hour that spring skips
    assert next_rows(dataset)["t"][0] == "2023-11-15 01:00:00"


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (table([*MONTHS, MONTHS[7]]), {}, r"same time: .*row 8 .*row 61 .*--series"),
        (table([*OPEN, OPEN[30]]), {}, "Two rows have the same time"),
        (table([*MONTHS, pd.Timestamp("2016-03-17")]), {}, r"not evenly .*row 61 \(2016-03-17"),
        (table([*OPEN, pd.Timestamp("2024-01-03 04:20")]), {}, "not evenly .*row 1001"),
        (table(np.random.default_rng(0).integers(1, 20, 80).cumsum()), {}, "not evenly spaced"),
        (table([*pd.bdate_range("2024", periods=200), OPEN[120]]), {}, "working days.*row 201"),
        (table([*range(50), 10**7]), {}, "Nearly all times have no row"),
        (table(np.arange(50) / 2), {}, "is no whole number"),
        (table([*MONTHS.astype(str), "soon"]), {}, "'soon' is not a date"),
        (table([*MONTHS, None]), {}, "row 61.* is no time"),
        (table(MONTHS[:6]), {}, "too short"),
        (table(MONTHS, y="high"), {}, "'high'"),
        (table(MONTHS, s=["a"] * 59 + [None]), {"series": "s"}, "names no series"),
        (table(MONTHS), {"series": "t"}, "must each name another column"),
        (table(range(50)), {"time": None}, "Name the column of times"),
        (table(MONTHS), {"horizon": None}, "--time is for a forecaster"),
        (table(MONTHS), {"model": "mlp"}, "Leave out --model"),
        (table(MONTHS), {"split_by": "t"}, "does not apply to a forecaster"),
    ],
)
def test_a_mistake_is_named(rows, flags, message):
    with pytest.raises(UserError, match=message):
        load(rows, **flags)


@pytest.mark.parametrize(
    ("end", "steps"),
    [("2023-03-26 05:00", [0, 1, 3, 4, 4]), ("2023-10-29 04:00", [0, 1, 1, 2, 3])],
)
def test_hours_with_a_time_zone_are_forecast_once_each_over_a_clock_change(end, steps):
    def step_number(windows):
        forecasts = last_value(windows)
        forecasts.quantiles[:] = np.arange(5)[:, None] + np.linspace(-1, 1, 15)
        return forecasts

    rows = table(pd.date_range(end=end, periods=300, freq="h", tz="Europe/Berlin"))
    forecast = next_rows(load(rows[:-5], horizon=5), step_number)
    assert forecast["t"].tolist() == rows["t"][-5:].tolist()
    assert forecast["prediction"].tolist() == pytest.approx(steps, abs=1e-9)


def test_a_history_of_another_frequency_gets_a_warning():
    spec = load(table(pd.date_range("2020", periods=300))).test.panel.spec
    _, warnings = read_history(table(WEEKS), spec, TableOptions())
    assert "forecasts are daily" in warnings[0]


def test_no_series_is_dropped_in_silence():
    parts = [table(MONTHS, s="long"), table(MONTHS[9:50], s="NA"), table(MONTHS[-2:], s="short")]
    dataset = load(pd.concat([*parts, table(MONTHS, s="empty", y=np.nan)]), series="s")
    assert "still forecast: 1 series ('short')" in dataset.notes[-1]
    assert "'empty'" in dataset.warnings[0]
    first = next_rows(dataset).groupby("s")["t"].min().astype(str)
    assert first.to_dict() == {"long": "2020-01-01", "NA": "2019-03-01", "short": "2020-01-01"}


@pytest.mark.parametrize("seasons", [[], [5], [12], [52], [24, 168]])
def test_seasons_are_found_under_a_trend_without_a_calendar(seasons):
    random, steps = np.random.default_rng(0), np.arange(1500)
    values = steps / 20 + random.normal(0, 0.1, 1500).cumsum() + random.normal(0, 0.5, 1500)
    values += sum(np.sin(2 * np.pi * steps / each) * 2 for each in seasons)
    assert find_seasons([values], []) == seasons


def test_a_column_counts_as_known_ahead_only_if_the_future_rows_have_it():
    rows = table(MONTHS, price=np.arange(60) % 7.0, revenue=np.arange(60) % 5.0)
    assert not load(rows).test.panel.spec.has_future_rows
    rows.loc[57:, ["y", "revenue"]] = np.nan
    spec = load(rows).test.panel.spec
    assert spec.has_future_rows
    assert [each[-1] for each in spec.encoder["known"]] == [1, 0]


def test_late_values_of_one_series_do_not_make_a_column_known_ahead():
    rows = pd.concat([table(MONTHS, s=name, revenue=np.arange(60) % 5.0) for name in "abc"])
    rows.iloc[-3:, 1] = np.nan
    assert not load(rows, series="s").test.panel.spec.has_future_rows


def test_a_value_that_appears_late_is_not_fixed_for_its_series():
    parts = (
        table(MONTHS, s=str(x), total=[np.nan] * 57 + [x] * 3, area=[x, np.nan] * 30)
        for x in (1.5, 2.5, 7.5)
    )
    spec = load(pd.concat(parts), series="s").test.panel.spec
    assert (list(spec.known), list(spec.fixed)) == (["total"], ["area"])


@pytest.mark.parametrize("last", [None, "strike"])
def test_blanks_alone_do_not_make_a_category_known_ahead(last):
    rows = table(MONTHS, price=np.arange(60) % 7.0, event=["strike", None, None, None] * 15)
    rows.loc[57:, "y"], rows.loc[59, "event"] = np.nan, last
    known = load(rows).test.panel.spec.encoder["known"]
    assert [each[-1] for each in known] == [1, bool(last), bool(last)]


def test_a_blank_among_holidays_is_an_ordinary_day():
    panel = load(table(MONTHS, holiday=["Easter", None, None, None] * 15)).test.panel
    assert panel.known[:2].tolist() == [[1, 0], [0, 1]]


def test_no_window_sees_the_test_values_or_its_own_future():
    rows = table(MONTHS, x=np.arange(60) % 7.0)
    test = load(rows).test
    rows.loc[test.since[0] :, "y"] = 1e9
    changed = load(rows).test
    assert changed.panel.spec == test.panel.spec
    inputs, actuals = next(WindowStream(changed.panel, test.since, lambda *x: x).chunks(0))
    assert np.nanmax(np.hstack([inputs["history"], actuals])) < 1e3
    window = test.panel.windows(np.array([0]), np.array([40]), ahead=False)
    assert window["history"][0, -1] == rows["y"][39]
    assert np.isnan(window["known"][0, -3:]).all()


def test_the_metrics_match_their_definitions():
    y = np.tile([0.0, 5, 1, 9], 10) + np.arange(40) / 4
    test = load(table(pd.period_range("2010Q1", periods=40, freq="Q"), y=y), horizon=4).test
    backtest = Backtest.of(last_value, test.panel, test.since, ahead=False)
    errors = np.abs(y[36:] - y[35])
    assert backtest.errors(backtest.forecasts.median) == pytest.approx(
        {"mase": errors.mean(), "wql": errors.sum() / y[36:].sum(), "mae": errors.mean()}
    )
    assert backtest.errors(backtest.naive)["mase"] == pytest.approx(1)
