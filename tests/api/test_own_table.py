"""From a CSV to predictions, by the command line, Python, the SavedModel and MLflow's server."""

import json
import time
from contextlib import suppress

import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
import tensorflow as tf

import keras_lbd
from keras_lbd.training.errors import UserError

pytestmark = pytest.mark.slow

OUTPUTS = ["prediction", "std", "lower", "upper"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, shell, make_houses):
    folder = tmp_path_factory.mktemp("houses")
    make_houses(600).to_csv(folder / "houses.csv", index=False, sep=";", decimal=",")
    flags = ["--target", "Price", "--target-transform", "log", "--missing", "-200", "--folds", "3"]
    done = shell(folder, "lbd", "train", "houses.csv", *flags, "--epochs", "8", "--json")
    result = json.loads(done.stdout)
    export = folder / "mlruns/0" / result["run_id"] / "artifacts/saved_model"
    return folder, result, done.stderr, export


@pytest.fixture(scope="module")
def new_rows(make_houses):
    """With a marker, an unseen town, empty cells, a formula and a column named as an output."""
    rows = make_houses(12, seed=1).drop(columns="price").assign(std="=1+1")
    rows.loc[0, "Area (m²)"], rows.loc[1, "town"] = -200, "Atlantis"
    rows.loc[2, ["town", "garden", "sold", "seed"]] = np.nan
    return rows[rows.columns[::-1]]


@pytest.fixture(scope="module")
def written(trained, new_rows, shell):
    folder, result, *_ = trained
    new_rows.to_csv(folder / "new.csv", index=False)
    command = ["lbd", "predict", result["run_id"][:6], "new.csv", "--output", "out.csv"]
    # The training file has decimal commas, so that 1.072 could also be a thousand and 72.
    assert "Pass --decimal" in shell(folder, *command, expect=2).stderr
    shell(folder, *command, "--decimal", ".")
    return pd.read_csv(folder / "out.csv")


def numbers(written):
    return written[["prediction", "lbd_std", "lower", "upper"]].to_numpy()


def test_training_says_what_it_decided_and_beats_a_linear_model(trained):
    _, result, messages, _ = trained
    assert "an id" in messages
    assert "Training on the " in messages
    assert "Task: regression" in messages
    assert result["metrics"]["rmse"] < result["compared_with"]["linear"]["rmse"]
    assert set(result["compared_with"]) == {"uncalibrated", "constant", "linear", "boosting"}


def test_intervals_cover_new_rows(trained, shell, make_houses):
    folder = trained[0]
    make_houses(3000, seed=2).to_csv(folder / "more.csv", index=False, sep=";", decimal=",")
    done = shell(folder, "lbd", "evaluate", "latest", "more.csv", "--json")
    assert 0.86 < json.loads(done.stdout)["metrics"]["coverage"] < 0.95


def test_every_row_comes_out_with_its_own_cells(written, new_rows):
    assert list(written.columns[: new_rows.shape[1]]) == list(new_rows.columns)
    pd.testing.assert_frame_equal(
        written[["id", "town", "Area (m²)"]], new_rows[["id", "town", "Area (m²)"]]
    )
    assert set(written["std"]) == {"'=1+1"}
    assert (
        (written.lower > 0)
        & (written.lower < written.prediction)
        & (written.prediction < written.upper)
    ).all()


def test_python_and_the_saved_model_give_the_same_numbers(trained, written, new_rows):
    export = trained[3]
    model = keras_lbd.load(export)
    np.testing.assert_allclose(numbers(model.predict(new_rows)), numbers(written), rtol=1e-5)
    with pytest.raises(UserError, match="town"):
        model.predict(new_rows.drop(columns="town"))

    names = json.loads((export / "assets.extra/keras_lbd.json").read_text())["inputs"]
    assert (names["Area (m²)"], names["seed"]) == ("area_m2", "seed_2")
    raw = new_rows.fillna({"town": "", "garden": "", "sold": ""})
    saved = tf.saved_model.load(export)
    served = saved.signatures["serving_default"](
        **{name: tf.constant(raw[column].to_numpy()) for column, name in names.items()}
    )
    served = np.transpose([served[name] for name in ("mean", "std", "lower", "upper")])
    np.testing.assert_allclose(served, numbers(written), rtol=1e-5)


def test_mlflow_serves_it_without_this_project(
    trained, written, new_rows, background, port, shell, tmp_path
):
    folder, result, *_ = trained
    (tmp_path / "keras_lbd.py").write_text("raise ImportError('the server must not need it')")
    environment = shell.environment() | {"PYTHONPATH": str(tmp_path)}
    command = ["mlflow", "models", "serve", "-m", result["model_uri"], "--env-manager", "local"]
    body = {"dataframe_split": json.loads(new_rows.to_json(orient="split", index=False))}
    with background(
        folder, *command, "--host", "127.0.0.1", "--port", port, env=environment
    ) as server:
        deadline, response = time.monotonic() + 300, None
        while response is None and server.poll() is None and time.monotonic() < deadline:
            with suppress(requests.ConnectionError):
                response = requests.post(
                    f"http://127.0.0.1:{port}/invocations", json=body, timeout=120
                )
            time.sleep(0.5)
    assert response.ok, response.text
    served = pd.DataFrame(response.json()["predictions"])
    np.testing.assert_allclose(served[OUTPUTS], numbers(written), rtol=1e-5)


@pytest.mark.exhaustive
def test_a_recipe_trains_a_classifier_from_a_data_frame(store, make_houses, tmp_path):
    houses = make_houses(400).set_index(np.arange(400)[::-1])
    houses["kind"] = np.where(houses.pop("price") > 250_000, 7, 3)
    houses = houses.assign(garden=houses.garden == "yes", rooms=np.arange(400) % 5 + 2)
    (tmp_path / "recipe.json").write_text(
        '{"epochs": 4, "folds": 1, "per_class": true, "level": 0.8}'
    )
    far = houses.assign(seed=50.0)
    far.to_csv("far.csv", index=False)
    run = keras_lbd.train(houses, "kind", config="recipe.json", ood="far.csv", verbose=False)

    params = store.get_run(run.run_id).data.params
    assert (params["epochs"], params["level"]) == ("4", "0.8")
    assert run.metrics["accuracy"] > 0.85
    assert run.metrics["ood_auroc_novelty"] > 0.99
    assert len(run.model.calibration.set_scores) == 2  # each class has its own
    predictions = keras_lbd.load("latest").predict(houses)
    pd.testing.assert_frame_equal(predictions[houses.columns], houses)
    assert (predictions.prediction == houses.kind).mean() == run.evaluate(houses)["accuracy"]

    logged = mlflow.pyfunc.load_model(store.get_run(run.run_id).data.tags["keras_lbd.model_uri"])
    assert len(logged.input_example) == 1
    served = logged.predict(houses[list(logged.input_example)])
    expected = predictions.drop(columns=houses.columns).reset_index(drop=True)
    pd.testing.assert_frame_equal(served, expected, check_dtype=False, atol=1e-5)
