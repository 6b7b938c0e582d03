"""`--max-error` and `--min-recall`, from the command line to the served model and the exports."""

import json
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from mlflow.exceptions import MlflowException
from scipy.special import expit
from typer.testing import CliRunner

import keras_lbd
from keras_lbd.cli.app import app
from keras_lbd.models.export.files import format_of
from keras_lbd.models.export.portable import RUNTIMES
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.members import fit_model
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.trained import TrainedModel

pytestmark = pytest.mark.slow

QUICK = {"epochs": 2, "hidden": 8, "gates": False, "baselines": False, "explain": False}


def claims(rows, seed=0):
    random = np.random.default_rng(seed)
    amount, age = random.normal(size=rows), random.uniform(0, 1, rows)
    kind = np.where(random.random(rows) < expit(3 * amount - 2), "Fraud", "ok")
    days = 10 + amount + random.normal(0, 0.2 + 2 * age)
    return pd.DataFrame({"amount": amount, "age": age, "kind": kind, "days": days}).round(3)


def fitted(table, **settings):
    config = RunConfig("table", **QUICK | settings)
    return TrainedModel(fit_model(make_plan(config, load_dataset(config, table)))[0])


def lbd(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


NEW = claims(3000, seed=1)


@pytest.fixture(scope="module")
def run(module_store):
    bounds = {"max_error": "5%", "min_recall": {"fraud": 0.9}, "bound_confidence": 0.99}
    return keras_lbd.train(claims(4000), "kind", drop="days", folds=2, **bounds, **QUICK)


def test_both_bounds_hold_on_new_rows_and_evaluate_says_so(run, tmp_path):
    out = run.predict(NEW)
    accepted = out[out["accept"]]
    assert out["accept"].dtype == bool
    assert len(accepted) > 0.5 * len(out)
    assert not accepted["unfamiliar"].any()
    assert (error := np.mean(accepted["prediction"] != accepted["kind"])) <= 0.05
    assert 0.9 <= (caught := np.mean(out["decision"][out["kind"] == "Fraud"] == "Fraud")) < 0.96
    NEW.to_csv(file := tmp_path / "new.csv", index=False)
    report = json.loads(lbd("evaluate", run.run_id, file, "--json").stdout)
    metrics = report["metrics"]
    assert (metrics["accepted_error"], metrics["caught"]) == pytest.approx((error, caught))
    assert [each[:14] for each in report["bounds"]] == ["The bound held"] * 2
    flipped = NEW.assign(kind=NEW["kind"].to_numpy()[::-1])
    metrics = run.evaluate(flipped)
    assert (metrics["max_error_held"], metrics["min_recall_held"]) == (0, 0)
    assert not run.predict(NEW[:50].assign(amount=-40.0), max_error=0.4)["accept"].any()


def test_a_bound_that_cannot_be_shown_accepts_nothing_and_says_what_can(run, monkeypatch):
    monkeypatch.setattr("logging.Logger.warning", lambda _, text: said.append(text))
    said = []
    out = run.predict(NEW[:200], max_error=0.0005, min_recall="Fraud=99.9%")
    assert not out["accept"].any()
    assert set(out["decision"]) == {"Fraud"}
    assert "would accept about" in said[0]
    assert "can show a recall of 99% at most. This bound would take at least" in said[1]
    assert run.predict(NEW[:200])["accept"].any()  # the run's own bounds are back
    with pytest.raises(UserError, match="Raise --samples to 25"):
        run.predict(NEW[:2], samples=5)


def test_the_served_model_and_the_export_agree_with_python_at_any_bound(run):
    rows, shown = NEW[["amount", "age"]][:300], ["accept", "decision"]
    served = mlflow.pyfunc.load_model(mlflow.get_run(run.run_id).data.tags["keras_lbd.model_uri"])
    other = {"max_error": 0.1, "min_recall": "OK=0.95"}
    own, changed = run.predict(rows)[shown], run.predict(rows, **other)[shown]
    assert (own != changed).any().all()
    pd.testing.assert_frame_equal(served.predict(rows)[shown], own)
    pd.testing.assert_frame_equal(served.predict(rows, params=other)[shown], changed)
    with pytest.raises(MlflowException, match="`max_error` takes a share"):
        served.predict(rows, params={"max_error": 2.0})
    lbd("export", run.run_id, "other", "--max-error", "10%", "--min-recall", "OK=0.95")
    signature = tf.saved_model.load("other").signatures["serving_default"]
    outputs = signature(**{name: tf.constant(rows[name]) for name in rows})
    assert outputs["accept"].numpy().tolist() == changed["accept"].tolist()
    assert np.array(["Fraud", "ok"])[outputs["decision"]].tolist() == changed["decision"].tolist()


@pytest.mark.exhaustive
def test_an_update_keeps_the_bounds_and_tests_them_on_the_new_rows(run):
    updated = run.update(claims(1500, seed=2), calibrate_only=True)
    assert updated.model.calibration.bounds == run.model.calibration.bounds
    assert updated.model.calibration.risk.labelled_rows == 1500
    assert updated.evaluate(NEW)["max_error_held"]


def test_each_of_several_targets_takes_a_bound_that_it_was_not_trained_with():
    model = fitted(claims(4000), target=["kind", "days"], folds=2, likelihood="heteroscedastic")
    assert "accept_days" not in model.predict(NEW[:2])
    for one_pass in (False, True):
        out = model.predict(NEW, max_error=0.1, tolerance={"days": "15%"}, one_pass=one_pass)
        is_wrong = (out["prediction_days"] - out["days"]).abs() > 0.15 * out["days"]
        assert 0.3 < out["accept_days"].mean() < out["accept_kind"].mean()
        assert is_wrong[out["accept_days"]].mean() < 0.11 < is_wrong.mean()


def test_an_older_model_says_how_to_get_a_bound():
    folder = Path(__file__).parents[1] / "fixtures/0.4.0/spellings"
    with pytest.raises(UserError, match="--calibrate-only"):
        keras_lbd.load(folder / "model.keras").predict(folder / "data.csv", max_error=0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("file", ["model.onnx", "model.tflite"])
def test_a_portable_export_accepts_and_decides_as_python_does(file, tmp_path):
    stored = Path(__file__).parents[1] / "fixtures/0.4.0/bounds"
    model, x = keras_lbd.load(stored / "bounded_model.keras"), np.load(stored / "data.npz")["x"]
    model.export(tmp_path / file, one_pass=True, max_error=0.12)
    runtime = RUNTIMES[format_of(Path(file), "tf_saved_model")]
    outputs = runtime.run((tmp_path / file).read_bytes(), {"inputs": x})
    expected = model.predict(x, one_pass=True, max_error=0.12)
    assert 0 < expected["accept"].mean() < 1
    for name in ("accept", "decision"):
        assert outputs[name].tolist() == expected[name].tolist()
