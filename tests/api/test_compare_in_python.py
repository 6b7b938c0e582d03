"""`keras_lbd.compare` on the user's own network, first on clean rows and then under shift."""

import keras
import mlflow
import numpy as np
import pytest

import keras_lbd
from keras_lbd.training.errors import UserError

SETTINGS = {
    "method": ["lbd", "laplace", "temperature"],
    "seeds": 1,
    "epochs": 4,
    "learning_rate": 0.05,
    "verbose": False,
}
X = np.random.default_rng(0).normal(size=(300, 4))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_shift_is_added_to_finished_runs_without_training_them_again(store, tmp_path):
    body = [keras.layers.Dense(8, "relu"), keras.layers.Dense(3)]
    data, model = (X, X[:, :3].argmax(axis=1)), keras.Sequential([keras.Input((4,)), *body])
    with mlflow.start_run():  # the children must not be nested under the caller's run
        clean = keras_lbd.compare(data, model=model, **SETTINGS)
    assert clean.failed == []
    assert set(clean.table.index) == set(SETTINGS["method"])
    assert (clean.table[["ece", "aurc", "train_seconds", "predict_ms"]] > 0).all(axis=None)
    assert "shifted_nll" not in clean.table
    assert not list(tmp_path.glob("comparison"))

    result = keras_lbd.compare(data, model=model, shift=True, output="out", **SETTINGS)
    assert (result.run_id, result.run_ids, result.failed) == (clean.run_id, clean.run_ids, [])
    table, at_zero = result.table, result.shift.xs(("noise", 0), level=["kind", "strength"])
    for name in ("nll", "ece", "nll_with_distance", "nll_without_distance"):
        np.testing.assert_allclose(at_zero[name], table[name], rtol=1e-5)
    assert table.shifted_nll["lbd"] == table.shifted_nll_with_distance["lbd"]
    assert table.shifted_nll["laplace"] == table.shifted_nll_without_distance["laplace"]
    assert (table.shifted_accuracy < table.accuracy).all()

    points = store.get_metric_history(result.run_ids["laplace"][0], "shift/gaps/nll")
    logged = [point.value for point in sorted(points, key=lambda point: point.step)]
    assert logged == pytest.approx(list(result.shift.nll.xs(("laplace", "gaps"))))
    assert "shift.png" in {file.path for file in store.list_artifacts(result.run_id)}
    assert (tmp_path / "out/table.tex").read_text() == result.to_latex()
    predicted = keras_lbd.load(result.run_ids["laplace"][0]).predict(X[:3])
    assert (predicted["mutual_information"] > 0).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "lbd,laplce"}, "Did you mean 'laplace'"),
        ({"method": "lbd,mc", "dropout": "lbd,mc"}, "Give only --method"),
        ({"seeds": 0}, "`seeds` must be a whole number"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(UserError, match=message):
        keras_lbd.compare("digits", **settings)


def test_ids_take_no_shift_and_a_convolution_no_laplace(store):
    layers, ids = keras.layers, (np.random.default_rng(0).integers(0, 9, (300, 4)), X[:, 0])
    body = [layers.Embedding(9, 2), layers.Conv1D(1, 1), layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *body])
    with pytest.raises(UserError, match="embeds its inputs as ids"):
        keras_lbd.compare(ids, model=model, method="lbd,mc", shift=True, verbose=False)
    with pytest.raises(UserError, match=r"Conv1D.*leave out laplace"):
        keras_lbd.compare(ids, model=model, method="lbd,laplace", verbose=False)
    assert not store.search_runs(["0"])
