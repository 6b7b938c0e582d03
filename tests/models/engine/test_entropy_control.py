import keras
import numpy as np
import pytest
from scipy import stats
from scipy.special import logit, softmax

from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.layers.graph import dropout_layers
from keras_lbd.models import BayesianModel, mlp_classifier, mlp_regressor, vae
from keras_lbd.models.engine.entropy_control import (
    EntropyControlConfig,
    log_weight_change,
    nlls_at_temperatures,
    overconfidence,
)
from keras_lbd.models.likelihoods.categorical import Categorical
from keras_lbd.models.likelihoods.regression import Gaussian

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("temperature", [0.8, 1.4])
def test_it_finds_the_temperature_that_made_the_targets(temperature):
    logits = np.float32(2 * RANDOM.normal(size=(20_000, 3)))
    y = (softmax(logits / temperature, axis=1).cumsum(1) < RANDOM.random((20_000, 1))).sum(1)
    means = np.zeros((20_000, 1), "float32")
    values = np.float32(stats.norm(0, temperature).rvs(20_000, RANDOM))
    for likelihood, outputs, targets in ((Categorical(), logits, y), (Gaussian(), means, values)):
        likelihood.build(outputs.shape)
        nlls = np.asarray(nlls_at_temperatures(outputs[None], likelihood, targets, 1.1))
        assert overconfidence(nlls) == pytest.approx(np.log(temperature / 1.1), abs=0.06)


def test_a_calibrated_model_keeps_its_dropout_only_if_little_is_left():
    assert log_weight_change(-0.1, highest_rate=0.2) < 0
    assert log_weight_change(-0.1, highest_rate=0.01) > 0
    assert log_weight_change(-0.3, highest_rate=0.01) < 0
    assert log_weight_change(0.5, highest_rate=0.49) == 0


@pytest.mark.slow
def test_memorising_noise_raises_the_weight_which_is_saved(tmp_path):
    x, y = RANDOM.normal(size=(400, 20)), RANDOM.integers(3, size=400)
    model = mlp_classifier(20, 3, hidden=(64,), rate=0.05, entropy_weight="auto")
    model.compile(optimizer=keras.optimizers.Adam(0.01))
    with pytest.raises(ValueError, match="steered by held-out rows"):
        model.fit(x, y, verbose=0)
    history = model.fit(x, y, batch_size=5, epochs=4, validation_split=0.2, verbose=0).history
    assert history["entropy_weight"][-1] > 8
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.entropy_weight == "auto"
    assert float(loaded._kl()) == pytest.approx(float(model._kl()))


def test_an_autoencoder_needs_a_number():
    with pytest.raises(ValueError, match="a number for an autoencoder"):
        vae(4, entropy_weight="auto")


@pytest.mark.parametrize(("weight", "floor"), [(1, 0), (2, 0.05), (4, 0.1), (500, 0.1)])
def test_the_floor_follows_the_weight_and_costs_only_rates_below_it(weight, floor):
    model = mlp_classifier(3, 2, hidden=(4,), rate=0.3, input_rate=0.02, entropy_weight="auto")
    steered = model.configure_entropy_control(EntropyControlConfig(start=weight))._steered
    expected = (logit(floor) - logit(0.02)) ** 2 if floor else 0
    assert float(steered.floor_penalty(dropout_layers(model))) == pytest.approx(expected, rel=1e-3)


def test_the_floor_keeps_dropout_on_the_inputs_that_matter():
    x = RANDOM.normal(size=(2048, 2))
    lowest = []
    for min_rate in (0.0, 0.1):
        keras.utils.set_random_seed(0)
        model = mlp_classifier(2, 2, hidden=(8,), input_rate=0.1, entropy_weight="auto")
        model.configure_entropy_control(EntropyControlConfig(min_weight=4, min_rate=min_rate))
        model.compile(optimizer=keras.optimizers.Adam(0.02), jit_compile=False)
        model.fit(x, np.int32(x[:, 0] > 0), epochs=1, validation_split=0.05, verbose=0)
        lowest.append(dropout_layers(model)[0].rate.min())
    assert lowest[0] < 0.02
    assert lowest[1] == pytest.approx(0.1, abs=0.02)


def test_a_regressor_and_a_model_stored_without_a_floor_have_none():
    assert mlp_regressor(3, hidden=(4,), entropy_weight="auto").get_config()["min_rate"] == 0
    config = mlp_classifier(3, 2, hidden=(4,), entropy_weight="auto").get_config()
    assert BayesianModel.from_config(config).get_config()["min_rate"] == 0.1
    del config["min_rate"]
    assert BayesianModel.from_config(config).get_config()["min_rate"] == 0


def test_a_layer_that_is_off_gets_no_floor():
    off, x = LearnableBernoulliDropout(0.0), np.random.default_rng(0).normal(size=(40, 3))
    network = keras.Sequential([keras.Input((3,)), off, keras.layers.Dense(3)])
    model = BayesianModel(network, entropy_weight="auto")
    model.compile("adam", jit_compile=False)
    history = model.fit(x, x.argmax(axis=1), validation_split=0.2, verbose=0)
    assert np.isfinite(history.history["loss"]).all()
    assert not off.rate.any()
