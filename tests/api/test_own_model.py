"""A user's own model in MLflow, from `fit` to `lbd predict` and serving."""

import keras
import mlflow
import numpy as np
import pandas as pd
import pytest
from keras import layers
from PIL import Image

import keras_lbd
from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.models import BayesianModel, mlp_classifier
from keras_lbd.training import MlflowLogger

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(0)


def served_model(store, run_id):
    return mlflow.pyfunc.load_model(store.get_run(run_id).data.tags["keras_lbd.model_uri"])


def test_a_calibrated_image_model_predicts_a_folder_and_is_served(store, tmp_path):
    pixels = RANDOM.integers(0, 128, (60, 8, 8, 3), "uint8")
    pixels[::2, ..., 0] += 100
    for row, image in enumerate(pixels):
        (folder := tmp_path / "pets" / ("dog" if row % 2 else "cat")).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image).save(folder / f"{row:02}.png")
    y, x = np.arange(60) % 2, pixels / np.float32(255)
    model, logger = mlp_classifier((8, 8, 3), 2, hidden=(4,)), MlflowLogger(max_rows=0)
    model.metadata["class_names"] = ["cat", "dog"]
    model.compile("adam", run_eagerly=True)
    model.fit(x, y, verbose=0, callbacks=[logger])
    model.calibrate(x, y, level=0.5)
    model.calibrate(x, y)

    trained = keras_lbd.load("latest")
    predicted = trained.predict(tmp_path / "pets")
    order = predicted["file"].str[4:6].astype(int)
    expected = model.predict_distribution(x[order])
    np.testing.assert_allclose(predicted["probability_dog"], expected.mean[:, 1], atol=1e-5)
    assert trained.evaluate(tmp_path / "pets")["accuracy"] == np.mean(
        expected.mean.argmax(1) == y[order]
    )
    served = served_model(store, logger.run_id).predict(x[order])
    pd.testing.assert_frame_equal(
        served[predicted.columns[1:]], predicted.iloc[:, 1:], check_dtype=False, atol=1e-4
    )
    assert store.get_run(logger.run_id).info.status == "FINISHED"


def test_several_inputs_and_outputs_are_logged_and_served(store):
    inputs = [keras.Input((2,), name=name) for name in ("left", "right")]
    hidden = LearnableBernoulliDropout()(layers.Dense(4)(layers.Concatenate()(inputs)))
    outputs = [layers.Dense(width, name=name)(hidden) for name, width in (("size", 2), ("tags", 3))]
    model = BayesianModel(keras.Model(inputs, outputs), ["gaussian", "bernoulli"])
    x = list(RANDOM.normal(size=(2, 60, 2)).astype("float32"))
    y = [RANDOM.normal(size=(60, 2)), RANDOM.integers(2, size=(60, 3))]
    model.compile("adam", run_eagerly=True)
    model.fit(x, y, validation_split=0.2, verbose=0, callbacks=[logger := MlflowLogger()])
    model.calibrate(x, y)
    logged = store.get_run(logger.run_id).data.metrics
    assert logged["val_nll"] == pytest.approx(logged["val_size_nll"] + logged["val_tags_nll"])
    assert {"val_coverage_size", "val_ece_tags", "calibration/temperature_tags"} <= set(logged)

    size, tags = model.predict_distribution(x)
    served = served_model(store, logger.run_id).predict(
        {"left": x[0], "right": x[1]}, {"level": 0.7}
    )
    np.testing.assert_allclose(served["upper_size_1"], size.interval(0.7)[1][:, 1], atol=1e-5)
    np.testing.assert_array_equal(served["prediction_tags_2"], tags.mean[:, 2] > 0.5)


def test_a_multi_label_model_gets_columns_for_each_label(tmp_path):
    model = BayesianModel(keras.Sequential([keras.Input((2,)), layers.Dense(2)]), "bernoulli")
    model.metadata["class_names"] = ["happy", "calm"]
    model.save(tmp_path / "model.keras")
    x = RANDOM.normal(size=(20, 2))
    predicted = keras_lbd.load(tmp_path / "model.keras").predict(x)
    np.testing.assert_allclose(
        predicted[["probability_happy", "probability_calm"]], model(x), atol=1e-6
    )
    np.testing.assert_array_equal(predicted["prediction_calm"], model(x)[:, 1] > 0.5)


def test_autologging_logs_once_beside_our_logger(store):
    x, y = RANDOM.normal(size=(32, 4)), np.arange(32) % 2
    model, logger = mlp_classifier(4, 2, hidden=(3,)), MlflowLogger(log_artifacts=False)
    model.compile("adam", run_eagerly=True)
    mlflow.keras.autolog(log_models=False)
    try:
        model.fit(x, y, epochs=2, validation_split=0.25, verbose=0, callbacks=[logger])
    finally:
        mlflow.keras.autolog(disable=True)
    mlflow.flush_async_logging()
    (run,) = store.search_runs(["0"])
    assert "optimizer_beta_1" in run.data.params  # which only autologging gives
    for name in ("loss", "val_nll", "rate/dropout_1/mean"):
        assert sorted(x.step for x in store.get_metric_history(run.info.run_id, name)) == [0, 1]
