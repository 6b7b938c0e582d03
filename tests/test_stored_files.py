"""Files that earlier releases wrote must open, and give the numbers that they gave then."""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import keras_lbd
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.checkpoints import Checkpoint
from keras_lbd.training.fit.members import compile_network
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.request import Request

FIXTURES = Path(__file__).with_name("fixtures")


def folders_with(name):
    """Gives a test, as `stored`, each folder that holds such a file."""
    folders = sorted(path.parent for path in FIXTURES.rglob(name))
    assert folders
    return pytest.mark.parametrize("stored", folders, ids=lambda x: str(x.relative_to(FIXTURES)))


def unpack(path, folder):
    with tarfile.open(path) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.11.4
        archive.extractall(folder)


@folders_with("classifier.keras")
def test_a_model_predicts_as_it_did_and_keeps_its_optimizer(stored):
    expected = json.loads((stored / "classifier.json").read_text())
    model, x = keras.saving.load_model(stored / "classifier.keras"), np.float32(expected["x"])
    result = model.predict_distribution(x)
    np.testing.assert_allclose(model(x), expected["unmasked"], atol=1e-5)
    np.testing.assert_allclose(result.mean, expected["mean"], atol=1e-5)
    np.testing.assert_allclose(result.mutual_information, expected["mutual_information"], atol=1e-5)
    assert int(model.optimizer.iterations) == 70


@folders_with("*model.keras")
def test_a_runs_model_predicts_as_it_did(stored):
    expected = pd.read_csv(stored / "predictions.csv", dtype={"item": str})
    predicted = keras_lbd.load(next(stored.glob("*.keras"))).predict(next(stored.glob("data.*")))
    numbers = expected.select_dtypes("number").columns
    predicted = predicted.head(len(expected))[expected.columns]
    predicted = predicted.astype(dict.fromkeys(numbers, float))
    pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, atol=1e-5, rtol=1e-4)


@folders_with("model.keras")
def test_a_checkpoint_fits_the_network_that_its_config_builds(stored, monkeypatch):
    monkeypatch.chdir(stored)
    config = Request({}, "config.json").config()
    plan = make_plan(config, load_dataset(config))
    network = plan.build()
    compile_network(network, plan.config, 1, 1, [])
    Checkpoint(stored / "member_1.npz", None).load(network)
    finished = keras.saving.load_model("model.keras")
    for ours, theirs in zip(network.get_weights(), finished.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert int(network.optimizer.iterations) == plan.config.epochs * plan.steps_per_epoch


@folders_with("both_ways.keras")
def test_a_model_predicts_as_it_did_from_samples_and_in_one_pass(stored):
    expected = json.loads((stored / "expected.json").read_text())
    model, x = keras.saving.load_model(stored / "both_ways.keras"), np.float32(expected["x"])
    for way in ("sampled", "one_pass"):
        result = model.predict_distribution(x, one_pass=way == "one_pass")
        for name, values in expected[way].items():
            np.testing.assert_allclose(getattr(result, name), values, atol=1e-5)


@folders_with("sampled.keras")
def test_a_calibrated_model_around_a_nested_one_predicts_as_it_did(stored):
    expected = json.loads((stored / "expected.json").read_text())
    model = keras.saving.load_model(stored / "sampled.keras")
    result = model.predict_distribution(np.float32(expected["x"]))
    for name, values in expected["sampled"].items():
        np.testing.assert_allclose(getattr(result, name), values, atol=1e-5)


@folders_with("export.tar.xz")
def test_an_export_predicts_as_it_did(stored, tmp_path):
    unpack(stored / "export.tar.xz", tmp_path)
    expected = pd.read_csv(stored / "export_predictions.csv").fillna({"unfamiliar_because": ""})
    predicted = keras_lbd.load(tmp_path / "export").predict(expected[["Area (m²)", "town"]])
    pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, rtol=1e-4)
    saved = tf.saved_model.load(tmp_path / "export")
    served = saved.signatures["serving_default"](
        area_m2=tf.constant(expected["Area (m²)"]), town=tf.constant(list(expected["town"]))
    )
    np.testing.assert_allclose(served["upper"], expected["upper"], rtol=1e-4)


@folders_with("config.json")
def test_a_config_keeps_its_settings(stored):
    settings = json.loads((stored / "config.json").read_text())
    now = Request({}, stored / "config.json").config().to_json()
    changed = {name for name, value in settings.items() if now[name] != value}
    assert changed <= {"format_version", "likelihood", "input_rate"}  # the last two follow others


@pytest.mark.slow
def test_every_stored_model_opens_in_a_fresh_process(tmp_path, shell):
    """Nothing but `import keras_lbd` may be needed for Keras to find the classes."""
    for export in FIXTURES.rglob("export.tar.xz"):
        unpack(export, tmp_path / export.parent.name)
    files = [*FIXTURES.rglob("*.keras"), *tmp_path.rglob("*.keras")]
    script = """
import sys, keras_lbd, keras
for file in sys.argv[1:]:
    print(type(keras.saving.load_model(file)).__name__)
"""
    kinds = shell(tmp_path, sys.executable, "-c", script, *files).stdout.split()
    assert len(kinds) == len(files)
    assert set(kinds) == {"BayesianModel", "Ensemble", "Vae", "Recommender", "Forecaster"}


@pytest.mark.exhaustive
@pytest.mark.slow
@folders_with("run.json")
def test_an_unfinished_run_resumes_and_ends_as_it_would_have(stored, store):
    logged = json.loads((stored / "run.json").read_text())
    run_id = store.create_run("0", tags=logged["tags"]).info.run_id
    for name, value in logged["params"].items():
        store.log_param(run_id, name, value)
    store.log_artifact(run_id, stored / "config.json")
    store.set_terminated(run_id, "KILLED")
    shutil.copy(stored / "data.csv", ".")
    shutil.copytree(stored / "checkpoints", f"mlruns/unfinished/{run_id}/checkpoints")

    predicted = keras_lbd.train(resume="latest", verbose=False).predict("data.csv")
    steps = {x: store.get_metric_history(run_id, x) for x in ("loss", "member_2/loss")}
    assert {name: [x.step for x in points[:1]] for name, points in steps.items()} == {
        "loss": [],
        "member_2/loss": [2],
    }
    expected = pd.read_csv(stored / "predictions.csv")
    assert list(predicted) == list(expected)
    outputs = ["prediction", "std", "lower", "upper"]
    np.testing.assert_allclose(predicted[outputs].head(6), expected[outputs], rtol=5e-3)


def test_a_model_that_was_cut_short_is_called_damaged(tmp_path):
    path = Path(shutil.copy(FIXTURES / "0.1.0/classifier.keras", tmp_path))
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(UserError, match=r"classifier\.keras is damaged: it is cut short"):
        keras_lbd.load(path)
