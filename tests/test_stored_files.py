"""Files that earlier releases wrote must open, and give the numbers that they gave then."""

import json
import shutil
import tarfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import keras_lbd
from keras_lbd.training.errors import UserError
from keras_lbd.training.recipes import make_config

RELEASES = sorted(Path(__file__).with_name("fixtures").glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request):
    return request.param


def test_a_model_predicts_as_it_did_and_keeps_its_optimizer(stored):
    expected = json.loads((stored / "classifier.json").read_text())
    model, x = keras.saving.load_model(stored / "classifier.keras"), np.float32(expected["x"])
    result = model.predict_distribution(x)
    np.testing.assert_allclose(model(x), expected["unmasked"], atol=1e-5)
    np.testing.assert_allclose(result.mean, expected["mean"], atol=1e-5)
    np.testing.assert_allclose(result.mutual_information, expected["mutual_information"], atol=1e-5)
    assert int(model.optimizer.iterations) == 70


def test_an_export_predicts_as_it_did(stored, tmp_path):
    with tarfile.open(stored / "export.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = pd.read_csv(stored / "export_predictions.csv")
    predicted = keras_lbd.load(tmp_path / "export").predict(expected[["Area (m²)", "town"]])
    pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, rtol=1e-4)
    saved = tf.saved_model.load(tmp_path / "export")
    served = saved.signatures["serving_default"](
        area_m2=tf.constant(expected["Area (m²)"]), town=tf.constant(list(expected["town"]))
    )
    np.testing.assert_allclose(served["upper"], expected["upper"], rtol=1e-4)


def test_a_config_keeps_its_settings(stored):
    settings = json.loads((stored / "config.json").read_text())
    now = make_config({}, stored / "config.json").to_json()
    changed = {name for name, value in settings.items() if now[name] != value}
    assert changed <= {"format_version", "likelihood", "input_rate"}  # the last two follow others


def test_a_model_that_was_cut_short_is_called_damaged(tmp_path):
    path = Path(shutil.copy(RELEASES[-1] / "classifier.keras", tmp_path))
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(UserError, match=r"classifier\.keras is damaged: it is cut short"):
        keras_lbd.load(path)
