"""The forecaster on three published sets, beside seasonal naive and statsforecast's AutoETS.

Every method is given the file without its test rows, and is scored here on what it then forecasts.
"""

import resource
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
from harness import data_folder, print_table, results_of

SETS = {  # the horizon and the season
    "tourism_monthly": (24, 12),
    "carparts_monthly": (12, 12),
    "vic_elec_hourly": (24, 24),
}
DROPOUT = ("lbd", "mc", "none")
PROBABILITIES = np.arange(1, 10) / 10
TEST_DAYS, DAYS_BETWEEN_ORIGINS, HISTORY_DAYS, ETS_DAYS = 364, 4, 84, 28


def split(name):
    """The training rows, the history behind each forecast, and the rows that it is scored on."""
    rows = pd.read_csv(data_folder() / "series" / f"{name}.csv.gz", parse_dates=["time"])
    horizon = SETS[name][0]
    if name != "vic_elec_hourly":
        is_test = rows.groupby("series").cumcount(ascending=False) < horizon
        if name == "carparts_monthly":  # a series that ends early has no test rows
            is_test &= rows.groupby("series")["time"].transform("max") == rows["time"].max()
        train, test = rows[~is_test], rows[is_test]
        return train, train[train["series"].isin(test["series"])], test
    # One model forecasts a day from each origin of the last year. Each origin goes as a series.
    first = len(rows) - 24 * TEST_DAYS
    origins = range(first, len(rows), 24 * DAYS_BETWEEN_ORIGINS)
    history = [rows[at - 24 * HISTORY_DAYS : at].assign(series=at) for at in origins]
    test = [rows[at : at + horizon].assign(series=at) for at in origins]
    return rows[:first], pd.concat(history), pd.concat(test)


def by_series(rows):
    return [part["value"].to_numpy() for _, part in rows.groupby("series", sort=False)]


def scores(name, history, test, quantiles):
    """`quantiles` has the shape (series, steps, 9), in the order of the test rows."""
    y, season = np.stack(by_series(test)), SETS[name][1]
    errors = y[..., None] - quantiles
    pinball = np.maximum(PROBABILITIES * errors, (PROBABILITIES - 1) * errors)
    scales = np.array([np.abs(x[season:] - x[:-season]).mean() for x in by_series(history)])
    absolute = np.abs(errors[..., 4]).mean(axis=1)
    covered = (quantiles[..., 0] <= y) & (y <= quantiles[..., -1])
    return {
        "mase": np.mean(absolute[scales > 0] / scales[scales > 0]),
        "mae": absolute.mean(),
        "wql": 2 * pinball.mean() / np.abs(y).mean(),
        "coverage": covered.mean(),
        "least": covered.mean(axis=0).min(),
        "most": covered.mean(axis=0).max(),
    }


def naive(name, season):
    _, history, test = split(name)
    points = np.stack([np.resize(x[-season:], SETS[name][0]) for x in by_series(history)])
    found = scores(name, history, test, np.repeat(points[..., None], 9, axis=-1))
    return {key: found[key] for key in ("mase", "mae", "wql")}


def auto_ets(name):
    from statsforecast.models import AutoETS

    (horizon, season), (_, history, test) = SETS[name], split(name)
    levels, quantiles, started = [20, 40, 60, 80], [], time.process_time()
    names = [*(f"lo-{x}" for x in levels[::-1]), "mean", *(f"hi-{x}" for x in levels)]
    for values in by_series(history):
        found = AutoETS(season).forecast(values[-24 * ETS_DAYS :] * 1.0, horizon, level=levels)
        quantiles.append(np.column_stack([found[each] for each in names]).clip(0))
    seconds = time.process_time() - started
    return scores(name, history, test, np.stack(quantiles)) | {"seconds": seconds}


def trained(rows, horizon, **flags):
    import mlflow

    import keras_lbd

    mlflow.set_tracking_uri(f"sqlite:///{Path.cwd()}/mlflow.db")  # each job has its own folder
    columns = {"time": "time", "series": "series"}
    return keras_lbd.train(rows, "value", horizon=horizon, verbose=False, **columns, **flags)


def quantiles_of(run, rows, horizon):
    found = run.predict(rows, quantile=PROBABILITIES).filter(like="quantile_")
    return found.to_numpy().reshape(-1, horizon, 9)


def ours(name, dropout):
    horizon, (train, history, test) = SETS[name][0], split(name)
    started = time.process_time()
    run = trained(train, horizon, dropout=dropout)
    found = scores(name, history, test, quantiles_of(run, history, horizon))
    found["seconds"] = time.process_time() - started
    if name == "vic_elec_hourly":
        ahead = pd.concat([history, test.assign(value=np.nan)])
        found["ahead"] = scores(name, history, test, quantiles_of(run, ahead, horizon))
    return found


def scaling(count):
    """CPU seconds and peak memory to train on made-up monthly series, and to forecast them."""
    random, months = np.random.default_rng(0), pd.date_range("2015-01-01", periods=96, freq="MS")
    wave = np.sin(np.arange(96) * np.pi / 6 + random.uniform(0, 6, (count, 1)))
    values = random.lognormal(4, 1, (count, 1)) * np.exp(random.normal(wave / 4, 0.1))
    columns = {"series": np.repeat(np.arange(count), 96), "time": np.tile(months, count)}
    rows = pd.DataFrame(columns | {"value": values.ravel()})
    started = time.process_time()
    trained(rows, 12).predict(rows)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"seconds": time.process_time() - started, "megabytes": peak}


def measure(name, method):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        if name == "scaling":
            return scaling(method)
        return auto_ets(name) if method == "ets" else ours(name, method)


def row_of(label, found):
    cells = [f"{found['mase']:.3f}", f"{found['mae']:.4g}", f"{found['wql']:.3f}"]
    covered = "{coverage:.3f} ({least:.2f} to {most:.2f})" if "coverage" in found else ""
    return [label, *cells, covered.format(**found), round(found.get("seconds", 0)) or ""]


if __name__ == "__main__":
    jobs = [(name, method) for method in (*DROPOUT, "ets") for name in SETS]
    sizes = [("scaling", 1_000), ("scaling", 10_000)]
    results = results_of("forecasting", measure, sizes + jobs)  # first, for their peak memory
    for name, (_, season) in SETS.items():
        rows = []
        for (of, method), found in results.items():
            rows += [row_of(method, found)] if of == name else []
            if of == name and "ahead" in found:
                rows.append(row_of(f"{method}, with future rows", found["ahead"]))
        seasons = [season, 168] if season == 24 else [season]
        rows += [row_of(f"seasonal naive, {each}", naive(name, each)) for each in seasons]
        print_table([name, "MASE", "MAE", "WQL", "80% coverage (by step)", "CPU seconds"], rows)
    scaled = [[job[1], *map(round, results[job].values())] for job in sizes if job in results]
    print_table(["Series", "CPU seconds", "Peak MB"], scaled)
