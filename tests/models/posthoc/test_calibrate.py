"""`BayesianModel.calibrate`, checked on fresh rows after saving and loading."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_lbd
from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.models import BayesianModel, convert, mlp_classifier, mlp_regressor
from keras_lbd.models.engine.dropout_warnings import CollapsedRatesWarning


@pytest.fixture
def rng():
    """A fresh generator for each test, so that no test's data depends on the tests before it."""
    return np.random.default_rng(0)


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def covered(result, y, level):
    if hasattr(result, "interval"):
        lower, upper = result.interval(level)
        return (lower <= y) & (y <= upper)
    return np.take_along_axis(result.sets(level), y[..., None], axis=-1)[..., 0]


def series(rng, rows):
    x = rng.normal(size=(rows, 6, 1)).astype("float32")
    return x, x[:, -2:, 0].sum(axis=1) + rng.laplace(0, 0.3, rows)


def images(rng, rows):
    y = rng.integers(4, size=rows)
    x = rng.normal(0, 1, (rows, 6, 6, 1)) + 0.6 * (
        np.arange(6)[:, None, None] == y[:, None, None, None]
    )
    return x.astype("float32"), y


@pytest.mark.slow
def test_a_recurrent_regressor_covers_at_every_level_and_in_its_export(tmp_path, rng):
    stack = [keras.Input((6, 1)), layers.LSTM(8), LearnableBernoulliDropout(), layers.Dense(1)]
    model = BayesianModel(keras.Sequential(stack), "gaussian")
    model.compile(keras.optimizers.Adam(0.02))
    model.fit(*series(rng, 500), epochs=3, verbose=0)
    model.calibrate(tf.data.Dataset.from_tensor_slices(series(rng, 3000)).batch(1000), level=0.8)
    model, (x, y) = reloaded(model, tmp_path), series(rng, 5000)
    result = model.predict_distribution(x)
    for level in (0.5, 0.8, 0.95):
        assert covered(result, y, level).mean() == pytest.approx(level, abs=0.03)
        assert np.mean(y <= result.quantile(level)) == pytest.approx(level, abs=0.03)
    assert result.unfamiliar.mean() < 0.025

    model.export(tmp_path / "saved")
    saved = tf.saved_model.load(tmp_path / "saved").signatures
    sampling = {"inputs": x[:9], "samples": 50, "seed": np.int64(0)}
    np.testing.assert_allclose(
        saved["sample"](**sampling)["upper"], result.interval(0.8)[1][:9], atol=1e-5
    )
    at_level = saved["at_level"](**sampling, level=0.95)
    np.testing.assert_allclose(at_level["lower"], result.interval(0.95)[0][:9], atol=1e-5)
    np.testing.assert_allclose(at_level["novelty"], result.novelty[:9], atol=1e-4)


@pytest.mark.slow
def test_a_converted_convolutional_classifier_covers(tmp_path, rng):
    stack = [keras.Input((6, 6, 1)), layers.Conv2D(4, 3, activation="relu"), layers.Flatten()]
    model = BayesianModel(convert(keras.Sequential([*stack, layers.Dense(4, "softmax")])))
    model.compile(keras.optimizers.Adam(0.02))
    model.fit(*images(rng, 200), epochs=50, verbose=0)
    model.calibrate(*images(rng, 3000))
    x, y = images(rng, 5000)
    result = reloaded(model, tmp_path).predict_distribution(x)
    assert model.calibration.temperature > 1.2  # it has overfitted its 200 rows
    assert covered(result, y, None).mean() == pytest.approx(0.9, abs=0.03)
    assert covered(result, y, 0.8).mean() == pytest.approx(0.8, abs=0.03)
    assert covered(result, result.mean.argmax(axis=1), 0.01).all()


@pytest.mark.slow
def test_each_of_two_outputs_is_calibrated_where_there_is_no_padding(tmp_path, rng):
    def rows(count):
        tokens = rng.integers(1, 9, (count, 4)) * (np.arange(4) <= rng.integers(4, size=(count, 1)))
        tags = np.where(tokens > 0, (tokens + rng.integers(3, size=tokens.shape)) % 5, -1)
        return tokens, {"tag": tags, "Size (m)": 100 + 10 * rng.normal(size=count)}

    tokens = keras.Input((4,), dtype="int32")
    hidden = LearnableBernoulliDropout()(layers.Embedding(9, 4, mask_zero=True)(tokens))
    size = layers.Dense(1, bias_initializer=keras.initializers.Constant(100))
    outputs = {
        "tag": layers.Dense(5)(hidden),
        "Size (m)": size(layers.GlobalAveragePooling1D()(hidden)),
    }
    likelihood = {"tag": "categorical", "Size (m)": "gaussian"}
    model = BayesianModel(keras.Model(tokens, outputs), likelihood, entropy_weight="auto")
    model.compile(keras.optimizers.Adam(0.02))
    history = model.fit(*rows(800), batch_size=8, validation_split=0.1, verbose=0).history
    assert history["entropy_weight"] != [pytest.approx(4)]
    model.calibrate(*rows(3000), level=0.8)
    model, (x, y) = reloaded(model, tmp_path), rows(4000)
    result = model.predict_distribution(x)
    assert list(result) == list(likelihood)
    assert covered(result["tag"], y["tag"], 0.8)[x > 0].mean() == pytest.approx(0.8, abs=0.03)
    assert covered(result["Size (m)"], y["Size (m)"], 0.8).mean() == pytest.approx(0.8, abs=0.03)
    model.export(tmp_path / "saved")
    saved = tf.saved_model.load(tmp_path / "saved")
    served = saved.serve(x[:9].astype("int32"))
    np.testing.assert_allclose(
        served["upper_size_m"], result["Size (m)"].interval(0.8)[1][:9], 1e-5
    )
    np.testing.assert_array_equal(served["prediction_set_tag"], result["tag"].sets()[:9])


@pytest.mark.slow
def test_collapsed_rates_get_a_warning_and_calibration_then_flags_far_rows(rng):
    x = rng.normal(size=(3000, 6)).astype("float32")
    y = 1000 + x[:, 0] + 0.1 * rng.normal(size=3000)
    model = mlp_regressor(6, hidden=(32,), rate=0.001, entropy_weight=0)
    model.network.layers[-1].bias.assign([1000.0])
    model.compile(keras.optimizers.Adam(0.01))
    with pytest.warns(CollapsedRatesWarning, match="calibrate"):
        model.fit(x[:1000], y[:1000], epochs=5, verbose=0)
    model.calibrate(x[1000:2000], y[1000:2000])
    near, far = model.predict_distribution(x[2000:]), model.predict_distribution(8 * x[2000:])
    assert near.unfamiliar.mean() < 0.03
    assert far.unfamiliar.mean() > 0.9
    # Far rows' intervals widen by the targets' spread, and not by their distance from 0.
    assert 3 * np.median(near.std) < np.median(far.std) < 30


def test_yes_or_no_labels_get_a_set_each(rng):
    x = rng.normal(size=(1500, 3)).astype("float32")
    y = (x + rng.normal(size=x.shape) > 0).astype(int)
    network = keras.Sequential(
        [keras.Input((3,)), layers.Dense(3, "sigmoid", kernel_initializer="identity")]
    )
    model = BayesianModel(network, "bernoulli")
    model.calibrate(x[:750], y[:750])
    assert model.calibration.temperature == pytest.approx(1 / 1.7, rel=0.25)  # a probit's slope
    assert covered(model.predict_distribution(x[750:]), y[750:], 0.9).mean() == pytest.approx(
        0.9, abs=0.03
    )


def test_a_far_input_is_flagged_even_if_the_network_ignores_it(tmp_path, rng):
    x = rng.normal(size=(3000, 3)).astype("float32")
    model = mlp_regressor(3, hidden=(8,))
    first = next(layer for layer in model.network.layers if isinstance(layer, layers.Dense))
    first.kernel.assign(first.kernel * np.float32([[1], [1], [0]]))
    model.calibrate(x[:1000], x[:1000, 0])
    model = reloaded(model, tmp_path)
    assert model.predict_distribution(x[1000:]).unfamiliar.mean() < 0.025
    assert model.predict_distribution(x[1000:] + np.float32([0, 0, 50])).unfamiliar.all()


def test_sets_by_class_cover_a_rare_class_too(rng):
    y = (rng.random(8000) < 0.05).astype(int)
    x = np.float32(y + rng.normal(size=8000))[:, None]
    logit = layers.Dense(
        1, kernel_initializer="ones", bias_initializer=keras.initializers.Constant(-3.4)
    )
    model, coverage = BayesianModel(keras.Sequential([keras.Input((1,)), logit])), {}
    for per_class in (False, True):
        model.calibrate(x[:4000], y[:4000], per_class=per_class)
        is_covered = covered(model.predict_distribution(x[4000:]), y[4000:], None)
        coverage[per_class] = is_covered[y[4000:] == 1].mean()
    assert coverage[False] < 0.3
    assert coverage[True] > 0.82


@pytest.mark.parametrize("shape", [(3,), (8, 8)])
def test_a_calibrated_model_tests_batches_for_drift(shape, tmp_path, rng):
    x = rng.random((1500, *shape)).astype("float32")
    model = mlp_classifier(shape, 3, hidden=(8,))
    model.calibrate(x[:1000], rng.integers(3, size=1000))
    model.metadata["class_names"] = ["a", "b", "c"]  # naming them later is no drift
    model.save(tmp_path / "model.keras")
    trained = keras_lbd.load(tmp_path / "model.keras")
    assert not trained.drift(x[1000:], log=False)["drifted"]
    x[:, 1] /= 3
    assert trained.drift(x[1000:], log=False)["columns"][0] in ("feature 1", "brightness")


X, Y = np.zeros((40, 2), "float32"), np.arange(40) % 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, Y, 90), "between 0 and 1"),
        ((X,), "targets are missing"),
        ((X, Y[:30]), "as many rows"),
        ((X, Y + 1), "whole numbers from 0 to 1"),
        ((X * np.nan, Y), "NaN"),
        ((X[:5], Y[:5]), "needs 20 rows"),
        ((X, Y, 0.99), "needs at least 143"),
        ((tf.data.Dataset.from_tensors((X, Y)).repeat(),), "and end"),
    ],
)
def test_bad_rows_leave_the_model_as_it_was(arguments, message):
    model = mlp_classifier(2, 2, hidden=())
    with pytest.raises(ValueError, match=message):
        model.calibrate(*arguments)
    assert model.novelty is None
    assert not model.calibration.set_thresholds


def test_an_interval_has_the_calibrated_level_unless_another_is_asked_for(rng):
    x, y = rng.normal(size=(100, 2)), rng.normal(size=100)
    model = mlp_regressor(2, hidden=(4,))
    model.calibrate(x, y, level=0.5)
    result = model.predict_distribution(x[:5])
    np.testing.assert_array_equal(result.interval(), result.interval(0.5))
    assert (result.interval()[1] < result.interval(0.9)[1]).all()
