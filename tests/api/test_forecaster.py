"""A forecaster, from a file to forecasts, scores, updates, the export and serving."""

import json
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from typer.testing import CliRunner

import keras_lbd
from keras_lbd.cli.app import app
from keras_lbd.training.errors import UserError
from keras_lbd.training.observer import Observer
from keras_lbd.training.request import Request
from keras_lbd.training.run import train
from keras_lbd.training.tracking.store import CARD_FILE

pytestmark = pytest.mark.slow

OUTPUTS = ["prediction", "lower", "upper"]
SMALL = {"horizon": 6, "time": "month", "series": "shop", "hidden": 16, "batch_size": 32}


def make_sales(months=84, shops=30):
    random, parts = np.random.default_rng(0), []
    for shop in range(shops):
        promo = random.random(120) < 0.3
        wave = np.sin(np.arange(120) * np.pi / 6 + shop)
        units = (20 + 10 * shop) * np.exp(0.3 * wave + 0.4 * promo + random.normal(0, 0.05, 120))
        month = pd.period_range("2015-01", periods=120, freq="M").astype(str)
        columns = {"month": month, "promo": promo * 1, "units": units.round(2)}
        parts.append(pd.DataFrame({"shop": f"s{shop}", "size": shop % 3, **columns})[:months])
    return pd.concat(parts, ignore_index=True)


def lbd(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def latest(rows, months=6):
    return rows.groupby("shop").cumcount(ascending=False) < months


@pytest.fixture(scope="module")
def trained(module_store):
    make_sales().sample(frac=1, random_state=0).to_csv("sales.csv", index=False, sep=";")
    flags = [each for name, x in SMALL.items() for each in (f"--{name.replace('_', '-')}", x)]
    done = lbd("train", "sales.csv", "--target", "units", *flags, "--epochs", 4, "--json")
    return json.loads(done.stdout), keras_lbd.load("latest")


def test_the_run_is_scored_beside_seasonal_naive_and_has_fan_charts(trained, module_store):
    result, _ = trained
    metrics, others = result["metrics"], result["compared_with"]
    assert others["with_future_rows"]["mase"] < metrics["mase"] < others["seasonal_naive"]["mase"]
    assert metrics["coverage"] == pytest.approx(0.9, abs=0.06)
    assert "coverage/step_6" in metrics
    plots = {Path(x.path).stem for x in module_store.list_artifacts(result["run_id"], "plots")}
    assert {"forecasts_typical", "forecasts_worst", "coverage_by_step"} <= plots
    card = mlflow.artifacts.load_text(f"runs:/{result['run_id']}/{CARD_FILE}")
    assert "up to 6 months ahead, for each of 30 series" in card


def test_the_next_rows_are_covered_and_future_rows_sharpen_them(trained):
    rows, (_, model) = make_sales(90), trained
    actual = rows[latest(rows)].reset_index(drop=True)
    blind = model.predict(make_sales(), level=0.8)
    ahead = model.predict(rows.assign(units=rows["units"].mask(latest(rows))), level=0.8)
    assert list(blind) == ["shop", "month", *OUTPUTS]
    for forecast in (blind, ahead):
        assert forecast[["shop", "month"]].equals(actual[["shop", "month"]])
        assert 0.68 < actual["units"].between(forecast["lower"], forecast["upper"]).mean() < 0.93
    errors = [(x["prediction"] - actual["units"]).abs().mean() for x in (blind, ahead)]
    assert errors[1] < 0.7 * errors[0]


def test_quantiles_are_ordered_and_no_series_depends_on_another(trained):
    rows, (_, model) = make_sales(100), trained
    every = model.predict(rows, quantile=[0.01, 0.3, 0.5, 0.999])
    assert (np.diff(every.filter(like="quantile_")) >= 0).all()
    alone = model.predict(rows[rows["shop"] == "s7"])
    np.testing.assert_allclose(alone[OUTPUTS], every[every["shop"] == "s7"][OUTPUTS], rtol=1e-4)


def test_new_short_constant_and_empty_series(trained, caplog):
    months, (_, model) = ["2021-10", "2021-11", "2021-12"], trained
    values = {"one": [None, None, 5], "flat": [7.5] * 3, "zeros": [0] * 3, "empty": [None] * 3}
    rows = pd.DataFrame(values, months).rename_axis("month").reset_index()
    forecast = model.predict(rows.melt("month", var_name="shop", value_name="units"))
    by_shop = forecast.groupby("shop")[OUTPUTS].mean()
    assert list(by_shop.index) == ["flat", "one", "zeros"]
    assert by_shop["prediction"].tolist() == pytest.approx([7.5, 5, 0], abs=1.5)
    assert forecast["lower"].min() == 0


def test_intervals_widen_after_misses_that_came_since_training(trained):
    rows, (_, model) = make_sales(120, shops=4), trained
    rows["units"] *= np.where(rows["month"] > "2021-12", np.tile([0.3, 2, 1, 3, 0.5], 96), 1)
    earlier = (pd.PeriodIndex(rows["month"], freq="M") - 36).astype(
        str
    )  # as if it had been learned
    adapted, plain = model.predict(rows), model.predict(rows.assign(month=earlier))
    widths = [(each["upper"] - each["lower"]).mean() for each in (adapted, plain)]
    assert widths[0] > 1.15 * widths[1]


def test_the_served_model_and_the_saved_model_agree_with_python(trained):
    rows, (result, model) = make_sales(102, shops=3), trained
    rows["units"] = rows["units"].mask(latest(rows))
    served = mlflow.pyfunc.load_model(result["model_uri"])
    expected = model.predict(rows, level=0.5)
    found = served.predict(rows, params={"level": 0.5})
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-4)
    with pytest.raises(mlflow.MlflowException, match="Two rows have the same time"):
        served.predict(pd.concat([rows, rows[:1]]))

    folder = mlflow.artifacts.download_artifacts(f"runs:/{result['run_id']}/saved_model")
    history, context = make_sales(shops=1), model.model.encoder.context
    times = pd.date_range("2022-01", periods=6, freq="MS").to_numpy("M8[s]").astype(float)
    promo = np.r_[history["promo"][-context:], [np.nan] * 6]
    outputs = tf.saved_model.load(folder).signatures["serving_default"](
        history=tf.constant(history["units"].to_numpy()[None, -context:]),
        times=tf.constant(times[None]),
        known=tf.constant(promo[None, :, None]),
        fixed=tf.constant([[0.0]], "float64"),
        non_negative=tf.constant([True]),
    )
    expected = keras_lbd.load(folder).predict(history)
    np.testing.assert_allclose([outputs[x][0] for x in OUTPUTS], expected[OUTPUTS].T, rtol=1e-4)


def test_evaluate_scores_only_what_came_after_training(trained):
    rows, (result, model) = make_sales(90), trained
    errors = model.predict(make_sales())["prediction"] - rows["units"][latest(rows)].to_numpy()
    assert model.evaluate(rows)["mae"] == pytest.approx(errors.abs().mean(), rel=1e-4)
    again = json.loads(lbd("evaluate", result["run_id"], "sales.csv", "--json").stdout)
    assert "has learned from all these values" in again["warnings"][0]


def test_what_a_forecaster_cannot_do_is_refused(trained):
    rows, (_, model) = make_sales(shops=2), trained
    actions = [
        lambda: model.predict(rows, reasons=2),
        lambda: model.predict(rows.drop(columns="units")),
        lambda: model.update(rows),
        lambda: model.export("model.onnx"),
        lambda: model.explain(rows),
        lambda: model.drift(rows),
        lambda: model.select(rows, 3),
    ]
    for action in actions:
        with pytest.raises(UserError):
            action()


@pytest.mark.exhaustive
@pytest.mark.parametrize("calibrate_only", [False, True])
def test_an_update_goes_on_from_the_model(trained, calibrate_only):
    rows, (_, model) = make_sales(108), trained
    before = model.predict(rows)
    updated = model.update(rows, calibrate_only=calibrate_only)
    assert updated.comparison.loc["mase", "updated"] < 1.05 * updated.comparison["previous"]["mase"]
    assert np.allclose(updated.predict(rows)["prediction"], before["prediction"]) == calibrate_only
    assert model.predict(rows).equals(before)
    with pytest.raises(UserError, match="has learned from all these values"):
        updated.update(rows)


@pytest.mark.exhaustive
def test_a_resumed_run_ends_as_it_would_have(trained):
    class Stopping(Observer):
        epochs = 0

        def epoch(self, *_):
            self.epochs += 1
            if self.epochs == 3:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(Request({"data": "sales.csv", "target": "units", "epochs": 4, **SMALL}), Stopping())
    resumed = keras_lbd.train(resume="latest", verbose=False).predict("sales.csv")
    pd.testing.assert_frame_equal(resumed, trained[1].predict("sales.csv"), rtol=1e-3)


@pytest.mark.exhaustive
def test_dropout_strategies_are_compared(module_store):
    flags = {"method": "lbd,none", "seeds": 1, "epochs": 1, "verbose": False}
    result = keras_lbd.compare(make_sales(shops=3), "units", **SMALL, **flags)
    assert result.table[["wql", "mase", "coverage"]].notna().all(axis=None)
