import itertools

import keras
import numpy as np
import pytest
from keras import layers
from scipy import integrate, special, stats

from keras_lbd.layers import make_dropout
from keras_lbd.layers.graph import dropout_layers
from keras_lbd.layers.noise import Pass
from keras_lbd.models import BayesianModel, vae
from keras_lbd.models.backend import arithmetic
from keras_lbd.models.backend.tensorflow import asinh
from keras_lbd.models.engine.one_pass import relu_moments

CHANNELS = (None, 1, 1, None)


class Given(Pass):
    """One choice of masks for each row."""

    def __init__(self, masks):
        self.masks = masks

    def noise(self, layer, inputs):
        return 1 - self.masks[layer]


def enumerated(network, row):
    """Gives the outputs' mean and covariance over all masks."""
    masks = dropout_layers(network)
    keep = np.concatenate([np.broadcast_to(1 - x.rate, x.units_shape).ravel() for x in masks])
    choices = np.array(list(itertools.product([0, 1], repeat=len(keep))), "float32")
    weights = np.where(choices, keep, 1 - keep).prod(axis=1)
    parts = np.split(choices, np.cumsum([np.prod(x.units_shape) for x in masks])[:-1], axis=1)
    with Given({x: z.reshape(-1, *x.units_shape) for x, z in zip(masks, parts, strict=True)}):
        outputs = np.array(network(np.repeat(row[None], len(choices), axis=0)), "float64")
    return weights @ outputs, np.cov(outputs.T, aweights=weights, bias=True)


def randomised_network(*stack):
    keras.utils.set_random_seed(0)
    network, random = keras.Sequential(stack), np.random.default_rng(0)
    for weight in network.weights:
        if weight.name not in ("kernel", "shared"):
            weight.assign(random.uniform(0.1, 0.5, weight.shape))
    return network


EXACT = {
    "after a ReLU": lambda: [
        keras.Input((3,)), layers.Dense(6, "relu"), make_dropout("lbd", 0.3), layers.Dense(3),
    ],
    "two masks": lambda: [
        keras.Input((4,)), make_dropout("lbd", 0.3), layers.BatchNormalization(),
        make_dropout("mc", 0.2), layers.Dense(3),
    ],
    "a convolution": lambda: [
        keras.Input((2, 2, 2)), make_dropout("lbd", 0.3), layers.Conv2D(1, 2), layers.Flatten(),
    ],
    "pooled units": lambda: [
        keras.Input((4, 2)), make_dropout("mc", 0.4), layers.AveragePooling1D(2),
        layers.GlobalAveragePooling1D(), layers.Dense(2),
    ],
    "pooled channels": lambda: [
        keras.Input((4, 4, 1)), layers.Conv2D(5, 3, activation="relu"),
        make_dropout("lbd", 0.3, noise_shape=CHANNELS), layers.MaxPooling2D(1),
        layers.BatchNormalization(), layers.GlobalAveragePooling2D(), layers.Dense(3),
    ],
    "flattened channels": lambda: [
        keras.Input((4, 4, 3)), make_dropout("lbd", 0.3, noise_shape=CHANNELS),
        layers.AveragePooling2D(2), layers.Flatten(), layers.Dense(1),
    ],
}  # fmt: skip


@pytest.mark.parametrize("name", EXACT)
def test_moments_match_enumeration_where_they_are_exact(name):
    network = randomised_network(*EXACT[name]())
    x = np.random.default_rng(1).normal(size=(1, *network.input_shape[1:])).astype("float32")
    mean, covariance = enumerated(network, x[0])
    answer = BayesianModel(network, "gaussian").predict_distribution(x, one_pass=True)
    np.testing.assert_allclose(answer.mean.ravel(), mean, atol=1e-5)
    drawn = answer.locations.reshape(len(mean), -1)
    np.testing.assert_allclose(np.cov(drawn, bias=True), covariance, rtol=1e-3, atol=1e-6)
    assert answer.epistemic_std.min() > 0.01


@pytest.mark.parametrize("mean", [-9, -1.5, 0, 0.7, 40])
def test_a_rectified_normal_matches_integration(mean):
    def moment(power):
        density = stats.norm(mean, 1.3).pdf
        return integrate.quad(lambda x: x**power * density(x), 0, 60, points=[abs(mean)])[0]

    ours = relu_moments(np.float32(mean), np.float32(1.3**2))
    np.testing.assert_allclose(ours[:2], [moment(1), moment(2) - moment(1) ** 2], atol=2e-5)


@pytest.mark.parametrize(
    ("function", "exact"),
    [(arithmetic.erf, special.erf), (arithmetic.expm1, np.expm1), (asinh, np.arcsinh)],
)
def test_plain_arithmetic(function, exact):
    x = np.linspace(-5, 5, 1001, dtype="float32")
    with arithmetic.plain_arithmetic():
        np.testing.assert_allclose(function(x), exact(x), 1e-6, 1e-6)


def test_a_deep_network_comes_close_to_its_samples():
    hidden = [layers.Dense(64), layers.LayerNormalization(), layers.ReLU()]
    last_layers = [make_dropout("lbd", 0.3), layers.Dense(4, "softmax")]
    model = BayesianModel(
        randomised_network(keras.Input((40,)), make_dropout("lbd"), *hidden, *last_layers)
    )
    x = np.random.default_rng(0).normal(size=(100, 40))
    sampled, quick = (
        model.predict_distribution(x, 2000),
        model.predict_distribution(x, one_pass=True),
    )
    assert np.abs(sampled.mean - quick.mean).max() < 0.03
    np.testing.assert_allclose(quick.mutual_information, sampled.mutual_information, rtol=0.3)


def test_calibration_holds_and_is_stored(tmp_path):
    """Few inputs make the hidden units vary together, which one pass cannot see."""
    hidden = [make_dropout("mc", 0.3), layers.Dense(64, "relu"), layers.Dense(64, "relu")]
    model = BayesianModel(
        randomised_network(keras.Input((3,)), *hidden, layers.Dense(1)), "gaussian"
    )
    random = np.random.default_rng(0)
    x = random.normal(size=(6000, 3))
    truth = model.predict_distribution(x)
    y = truth.mean + truth.epistemic_std * random.normal(size=6000)
    model.calibrate(x[:3000], y[:3000], level=0.8)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    lower, upper = loaded.predict_distribution(x[3000:], one_pass=True).interval(0.8)
    assert np.mean((lower <= y[3000:]) & (y[3000:] <= upper)) == pytest.approx(0.8, abs=0.03)
    assert loaded.calibration.one_pass.widening == model.calibration.one_pass.widening != 1


@pytest.mark.parametrize(
    ("layer", "named"),
    [
        (lambda: layers.GRU(2, name="memory"), r"'memory' \(GRU\)"),
        (lambda: layers.Dense(2, "tanh", name="bent"), "the tanh activation of 'bent'"),
        (lambda: layers.ReLU(6, name="capped"), "'capped'"),
    ],
)
def test_another_layer_is_named_only_behind_a_mask(layer, named):
    def answer(*stack):
        network = keras.Sequential([keras.Input((3, 2)), *stack, layers.Flatten(), layers.Dense(2)])
        return BayesianModel(network).predict_distribution(np.ones((1, 3, 2)), one_pass=True)

    with pytest.raises(ValueError, match=named):
        answer(make_dropout("mc"), layer())
    assert answer(layer(), make_dropout("mc")).mean.sum() == pytest.approx(1)


def test_an_autoencoder_is_refused():
    with pytest.raises(ValueError, match="latent units"):
        vae(4, 2).predict_distribution(np.zeros((1, 4)), one_pass=True)


@pytest.mark.parametrize("between", [[], [layers.BatchNormalization, layers.ReLU]])
def test_the_pass_without_dropout_takes_the_first_product_from_one_pass(between, monkeypatch):
    first = layers.Dense(5, None if between else "relu")
    network = randomised_network(
        keras.Input((4,)), make_dropout("lbd", 0.3), first, *(kind() for kind in between),
        make_dropout("lbd", 0.3), layers.Dense(6, "relu"), layers.Dense(3),
    )  # fmt: skip
    x = np.random.default_rng(0).normal(size=(7, 4)).astype("float32")
    prefix = BayesianModel(network).predictor.prepare(x).samplers.first.prefix
    expected = keras.tree.flatten(prefix.unmasked())
    prefix.moments()
    monkeypatch.setattr(first, "call", None)
    for found, wanted in zip(keras.tree.flatten(prefix.unmasked()), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)
