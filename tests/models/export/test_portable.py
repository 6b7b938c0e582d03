import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_lbd.layers import make_dropout
from keras_lbd.models import BayesianModel, convnet, mlp_classifier, mlp_regressor, vae
from keras_lbd.models.ensemble import Ensemble
from keras_lbd.models.export import saved_model
from keras_lbd.models.export.portable import RUNTIMES
from keras_lbd.models.tabular.columns import ColumnEncoding
from keras_lbd.models.tabular.encoder import TableEncoder

# It fails if either runtime imports TensorFlow, or needs one of its operations.
ALONE = """
import sys
sys.modules["tensorflow"] = sys.modules["keras"] = None
import numpy as np, onnxruntime
from ai_edge_litert.interpreter import Interpreter
x, session = np.load("x.npy"), onnxruntime.InferenceSession("model.onnx")
run = Interpreter("model.tflite").get_signature_runner()
for rows in (1, len(x)):
    names = [each.name for each in session.get_outputs()]
    np.savez(f"onnx_{rows}", **dict(zip(names, session.run(None, {"inputs": x[:rows]}))))
    np.savez(f"litert_{rows}", **run(inputs=x[:rows]))
"""


def calibrated(model, shape, y):
    x = np.random.default_rng(0).normal(size=(len(y), *shape)).astype("float32")
    model.calibrate(x, y)
    x[3:6] *= 30
    return x[:37]


def classifier_of_images():
    shape = (8, 8, 3)
    model = convnet(shape, 3, hidden=(4, 4), standardise=(np.full(shape, 0.1), np.full(shape, 2)))
    return model, calibrated(model, shape, np.arange(150) % 3)


def ensemble_of_regressors():
    members = [mlp_regressor(4, hidden=(8, 8), input_rate=0.1) for _ in range(2)]
    x = calibrated(members[0], (4,), np.linspace(-1, 1, 150))
    model = Ensemble(members)
    model.calibration, model.novelty = members[0].calibration, members[0].novelty
    return model, x


def assert_alike(theirs, ours):
    assert set(theirs) == set(ours)
    for name, values in ours.items():
        np.testing.assert_allclose(np.float64(theirs[name]), np.float64(values), 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("make", [classifier_of_images, ensemble_of_regressors])
def test_onnx_and_litert_match_the_saved_model_without_tensorflow(make, tmp_path):
    model, x = make()
    model.metadata["class_names"] = ["a", "b", "c"]
    model.export(tmp_path / "saved")
    model.export(tmp_path / "model.onnx")
    model.export(tmp_path / "model.tflite", format="litert")
    np.save(tmp_path / "x.npy", x)
    alone = subprocess.run([sys.executable, "-c", ALONE], cwd=tmp_path, capture_output=True)
    assert alone.returncode == 0, alone.stderr
    assert b"not used" not in alone.stderr

    saved = tf.saved_model.load(tmp_path / "saved")
    expected = saved.serve(x)
    assert 0 < np.sum(expected["unfamiliar"]) < len(x)
    np.testing.assert_allclose(expected["mean"], model.predict_distribution(x).mean, atol=1e-5)
    for runtime in ("onnx", "litert"):
        for rows in (1, len(x)):
            first = {name: values[:rows] for name, values in expected.items()}
            assert_alike(np.load(tmp_path / f"{runtime}_{rows}.npz"), first)

    model.export(tmp_path / "model.tflite", one_pass=True)  # over an earlier export
    content = (tmp_path / "model.tflite").read_bytes()
    assert json.dumps(["a", "b", "c"]).encode() in content
    assert_alike(RUNTIMES["litert"].run(content, {"inputs": x}), quick := saved.one_pass(x))
    in_python = model.predict_distribution(x, one_pass=True)
    np.testing.assert_allclose(quick["mean"], in_python.mean, atol=1e-5)


def test_a_regressors_export_predicts_the_same_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_model, "_MAX_VALUES", 1)
    model = mlp_regressor(2, hidden=(4,))
    model.export(tmp_path)
    saved, x = tf.saved_model.load(tmp_path), np.random.default_rng(0).normal(size=(70, 2))
    whole, served = model.predict_distribution(x, 7, seed=3), saved.sample(x, 7, 3)
    np.testing.assert_allclose([served["lower"], served["upper"]], whole.interval(), atol=1e-5)
    assert saved.serve(x[:0])["mean"].shape == (0,)


def with_layer(layer):
    return BayesianModel(
        keras.Sequential([keras.Input((2,)), layer, make_dropout("mc"), layers.Dense(2)])
    )


def of_table(kind):
    column = ColumnEncoding("size", kind, levels=[["big"]] if kind == "category" else [])
    return Ensemble([mlp_classifier(1, 2, hidden=(2,))], TableEncoder([column]))


@pytest.mark.parametrize(
    ("make", "name", "format", "message"),
    [
        (lambda: vae(4, 2), "m.onnx", "onnx", "Only classifiers and regressors"),
        (lambda: of_table("category"), "m.onnx", "onnx", "'size'. Use the SavedModel"),
        (lambda: of_table("number"), "m.tflite", "litert", "no float64"),
        (lambda: with_layer(layers.Lambda(tf.math.digamma)), "m", "litert", "lacks Digamma"),
        (lambda: mlp_regressor(1), "m.onnx", "litert", "no name for the format"),
        (lambda: mlp_regressor(1), "m", "openvino", "The format must be"),
        (lambda: mlp_regressor(1), "notes.onnx", "onnx", "holds something else"),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(make, name, format, message, tmp_path):
    (tmp_path / "notes.onnx").write_text("mine")
    with pytest.raises((ValueError, FileExistsError), match=message):
        make().export(tmp_path / name, format)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_missing_extra_gives_its_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(ValueError, match=r"pip install 'keras-lbd\[onnx\]'"):
        mlp_regressor(1).export(tmp_path / "model.onnx")
