import json
import shutil
import tarfile
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest

import keras_lbd
from keras_lbd.training.errors import UserError

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"hidden": (16,), "epochs": 6, "baselines": False, "explain": False, "verbose": False}
LEVELS = {"north": 0.0, "south": 4.0, "east": -6.0}


def sales(rows, seed, towns=("north", "south"), low=-2.0, high=2.0, rise=1.0):
    random = np.random.default_rng(seed)
    size, town = random.uniform(low, high, rows), random.choice(towns, rows)
    usual = 20 + 2 * size + size**2 + np.array([LEVELS[each] for each in town])
    y = rise * (usual + random.normal(0, 0.5, rows))
    return pd.DataFrame({"size": size, "town": town, "other": random.normal(size=rows), "y": y})


def everything_of(client, run_id):
    run = client.get_run(run_id)
    folder = Path(mlflow.artifacts.download_artifacts(run_id=run_id))
    files = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
    return run.data.to_dictionary(), run.info.end_time, files


@pytest.fixture(scope="module")
def old(module_store):
    return keras_lbd.train(sales(800, 0), "y", folds=2, **SMALL)


def test_calibration_follows_a_rise_and_changes_neither_the_weights_nor_the_old_run(
    old, module_store
):
    before, answers = everything_of(module_store, old.run_id), old.predict(sales(20, 9))
    new = old.update(sales(400, 1, rise=1.4), calibrate_only=True)
    usual, risen = old.evaluate(sales(1000, 2)), new.evaluate(sales(1000, 2, rise=1.4))
    assert risen["coverage"] > 0.85
    assert risen["interval_width"] < 1.25 * 1.4 * usual["interval_width"]
    for ours, theirs in zip(new.model.members, old.model.members, strict=True):
        for each in zip(ours.network.get_weights(), theirs.network.get_weights(), strict=True):
            np.testing.assert_array_equal(*each)

    logged = module_store.get_run(new.run_id).data
    assert (logged.tags["updated_from"], logged.tags["update"]) == (old.run_id, "calibrate")
    assert logged.metrics["previous/test_rmse"] == new.comparison.loc["rmse", "previous"] > 5
    assert everything_of(module_store, old.run_id) == before
    pd.testing.assert_frame_equal(old.predict(sales(20, 9)), answers)
    assert not new.drift(sales(300, 3))["drifted"]


@pytest.mark.exhaustive
def test_month_after_month_it_learns_new_ground_and_keeps_the_old(old, tmp_path):
    usual = old.evaluate(sales(1000, 2))
    first = old.update(sales(300, 4, towns=["east"]))
    second = keras_lbd.load(first.run_id).update(sales(300, 5, high=-1.0))
    second.export(tmp_path / "export")
    served = keras_lbd.load(tmp_path / "export")
    kept, east = served.evaluate(sales(1000, 2)), sales(300, 6, towns=["east"])
    assert kept["rmse"] < 1.25 * usual["rmse"]
    assert kept["coverage"] > 0.85
    assert kept["unfamiliar"] < 0.04
    assert served.evaluate(east)["rmse"] < 1.2 < 5 < old.evaluate(east)["rmse"]


@pytest.mark.exhaustive
def test_the_command_compares_the_models_and_an_alias_moves_on(old, module_store, shell):
    version = mlflow.register_model(f"runs:/{old.run_id}/model", "sales").version
    module_store.set_registered_model_alias("sales", "champion", version)
    sales(300, 7, rise=1.4).to_csv("april.csv", index=False)
    done = shell(".", "lbd", "update", "models:/sales@champion", "april.csv", "--json")
    found = json.loads(done.stdout)
    assert found["updated_from"] == old.run_id
    assert found["metrics"]["rmse"] < found["compared_with"]["previous"]["rmse"] / 4
    assert done.stderr.index("the previous model has rmse") < done.stderr.index("Started run")

    version = mlflow.register_model(found["model_uri"], "sales").version
    module_store.set_registered_model_alias("sales", "champion", version)
    rows = sales(50, 8, rise=1.4)
    served = mlflow.pyfunc.load_model("models:/sales@champion").predict(rows.drop(columns="y"))
    assert np.abs(served["prediction"] - rows["y"]).mean() < 1.2


def test_mistakes_are_refused_before_a_run_starts(old, module_store):
    runs = len(module_store.search_runs(["0"]))
    with pytest.raises(UserError, match="at least 30 labelled rows"):
        old.update(sales(29, 1))
    with pytest.raises(UserError, match="'y'"):
        old.update(sales(50, 1).drop(columns="y"))
    for name in ("vae", "segmenter"):
        with pytest.raises(UserError, match="Train it anew"):
            keras_lbd.load(FIXTURES / "0.3.0" / name / "model.keras").update(sales(50, 1))
    assert len(module_store.search_runs(["0"])) == runs


@pytest.mark.exhaustive
@pytest.mark.parametrize("as_table", [True, False])
def test_a_new_class_is_learned_beside_the_old_ones(module_store, as_table):
    def rows(classes, seed):
        random = np.random.default_rng(seed)
        y = random.choice(classes, 400)
        x = np.array([[0, 0], [4, 0], [2, 4]])[y] + random.normal(0, 0.6, (400, 2))
        table = pd.DataFrame(x, columns=["a", "b"]).assign(y=np.array(["no", "yes", "fraud"])[y])
        return table if as_table else (x, y)

    settings = SMALL | {"folds": 1, "per_class": True}
    old = keras_lbd.train(rows([0, 1], 0), "y" if as_table else None, **settings)
    with pytest.raises(UserError, match="Leave out --calibrate-only"):
        old.update(rows([1, 2], 1), calibrate_only=True)
    new = old.update(rows([1, 2], 1))
    assert new.comparison.loc["accuracy", "previous"] < 0.6
    assert keras_lbd.load(new.run_id).evaluate(rows([0, 1, 2], 2))["accuracy"] > 0.95


@pytest.mark.exhaustive
def test_a_run_in_time_is_tested_on_the_latest_rows_and_then_learns_from_them(module_store):
    def dated(rows, start):
        days = np.datetime64(start) + np.arange(len(rows)) // 5
        return rows.assign(date=days.astype(str))

    old = keras_lbd.train(dated(sales(600, 0), "2024-01-01"), "y", folds=2, **SMALL)
    month = pd.concat([sales(240, 1), sales(60, 2, towns=["east"])])
    new = old.update(dated(month, "2024-05-01"))
    assert module_store.get_run(new.run_id).data.params["split"] == "time"
    assert new.metrics["rmse"] > 4  # only the test rows are from the east
    assert new.evaluate(dated(sales(100, 3, towns=["east"]), "2024-07-01"))["rmse"] < 2


@pytest.mark.exhaustive
def test_new_ids_become_known_and_others_stay_new(module_store):
    def visits(patients, seed):
        random, ids = np.random.default_rng(seed), np.repeat(patients, 20)
        own = np.random.default_rng(0).normal(0, 3, 200)[ids]
        x = random.normal(size=len(ids))
        y = 20 + own + x + random.normal(0, 0.3, len(ids))
        return pd.DataFrame({"patient_id": [f"p{each}" for each in ids], "x": x, "y": y})

    old = keras_lbd.train(visits(np.arange(40), 0), "y", folds=2, **SMALL)
    new = keras_lbd.load(old.update(visits(np.arange(30, 55), 1)).run_id)
    spans = [(0, 30), (40, 55), (100, 200)]
    kept, learned, unseen = (new.evaluate(visits(np.arange(*each), 2)) for each in spans)
    assert max(kept["rmse"], learned["rmse"]) < 1
    assert unseen["coverage"] > 0.8
    assert unseen["interval_width"] > 3 * learned["interval_width"]


@pytest.mark.exhaustive
def test_models_of_earlier_releases_are_updated(module_store, tmp_path):
    several = FIXTURES / "0.3.0" / "several"
    new = keras_lbd.load(several / "model.keras").update(several / "data.csv")
    assert "updated_from" not in module_store.get_run(new.run_id).data.tags
    assert len(keras_lbd.load(new.run_id).predict(several / "data.csv")) > 30

    own = keras_lbd.load(shutil.copy(FIXTURES / "0.1.0" / "classifier.keras", tmp_path))
    x = np.random.default_rng(0).normal(size=(300, *own.model.predictor.row_shape))
    new = own.update((x, (x[:, 0] > 0).astype(int)))
    assert new.metrics["accuracy"] > 0.8

    with tarfile.open(FIXTURES / "0.1.0" / "export.tar.xz") as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    export = keras_lbd.load(next((tmp_path / "stored").rglob("model.keras")))
    area = np.linspace(50, 120, 200)
    rows = pd.DataFrame({"Area (m²)": area, "town": "North"})
    rows["price"] = 1.4 * export.predict(rows)["prediction"] + np.random.default_rng(0).normal(
        0, 5, 200
    )
    assert export.update(rows, calibrate_only=True).metrics["rmse"] < 7
