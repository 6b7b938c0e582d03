"""The VAE against enumeration of its masks and quadrature over its one latent unit."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from scipy.special import expit, logsumexp

from keras_lbd.layers.base import LOGIT_BOUND, OFFSET_GAIN
from keras_lbd.layers.strategies import STRATEGIES
from keras_lbd.models import vae
from keras_lbd.models.likelihoods.bernoulli import Pixels
from keras_lbd.models.likelihoods.measurements import Measurements

X = np.array([1.0, 0.0, 1.0], "float32")
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(80)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


def tiny(**options):
    options = {"rate": 0.4, "entropy_weight": 0.0, "masks": 2} | options
    model = vae(3, 1, hidden=(2,), activation="tanh", num_examples=1, **options)
    random = np.random.default_rng(3)
    for weight in model.trainable_weights:
        if weight.name in ("kernel", "bias"):
            weight.assign(random.normal(0, 0.6, weight.shape))
    # So that the masks move the posterior by more than its spread.
    model.network.get_layer("dense_1").bias.assign([2.0, -2.0])
    model.network.get_layer("posterior").set_weights(
        [np.array([[0.9, -0.3], [0.6, 0.1]]), np.zeros(2)]
    )
    return model


def parameters(model):
    """Kernels and biases of the encoder's two layers, then the decoder's."""
    layers = [*model.network.layers, *model.decoder.layers]
    dense = [layer for layer in layers if isinstance(layer, keras.layers.Dense)]
    return [[part.astype("float64") for part in layer.get_weights()] for layer in dense]


def log_likelihood(weights, z):
    (w1, b1), (w2, b2) = weights[2:]
    probabilities = expit(np.tanh(z[:, None] @ w1 + b1) @ w2 + b2)
    return stats.bernoulli.logpmf(X, probabilities).sum(axis=1)


def posterior(weights, mask):
    (w1, b1), (w2, b2) = weights[:2]
    mean, free = (np.tanh(X @ w1 + b1) * mask) @ w2 + b2
    return stats.norm(mean, np.exp(8 * np.tanh(free / 8)))


def exact_loss(weights, logits, masks, beta=1.0):
    keep, total = expit(logits), 0.0
    for flat in itertools.product((0, 1), repeat=2 * masks):
        kept = np.reshape(flat, (masks, 2))
        components = [posterior(weights, mask / keep) for mask in kept]
        for component in components:
            z = component.mean() + component.std() * NODES
            log_q = logsumexp([each.logpdf(z) for each in components], axis=0) - np.log(masks)
            losses = beta * (log_q - stats.norm.logpdf(z)) - log_likelihood(weights, z)
            total += np.prod(np.where(kept, keep, 1 - keep)) * (WEIGHTS @ losses) / masks
    return total


def exact_weighted_loss(weights, logits):
    """The importance-weighted bound for two masks, by quadrature over both draws."""
    keep, total = expit(logits), 0.0
    for flat in itertools.product((0, 1), repeat=4):
        kept = np.reshape(flat, (2, 2))
        components, log_weights = [posterior(weights, mask / keep) for mask in kept], []
        for component in components:
            z = component.mean() + component.std() * NODES
            log_q = logsumexp([each.logpdf(z) for each in components], axis=0) - np.log(2)
            log_weights.append(log_likelihood(weights, z) + stats.norm.logpdf(z) - log_q)
        losses = np.log(2) - np.logaddexp.outer(*log_weights)
        total += np.prod(np.where(kept, keep, 1 - keep)) * (WEIGHTS @ losses @ WEIGHTS)
    return total


def sampled_loss(model, rows=400_000):
    x = np.tile(X, (rows, 1))
    with tf.GradientTape() as tape:
        loss = model.compute_loss(x, None, model(x, training=True))
    return float(loss), tape, loss


def test_the_importance_weighted_bound_and_its_gradient_match_enumeration():
    model = tiny(importance_weighted=True)
    layer, weights = model.network.get_layer("dropout_1"), parameters(model)
    logits = np.asarray(layer.logits(), "float64")
    value, tape, loss = sampled_loss(model)
    exact = exact_weighted_loss(weights, logits)
    assert value == pytest.approx(exact, abs=0.01)
    assert exact < exact_loss(weights, logits, 2) - 0.05
    slopes = [(exact_weighted_loss(weights, logits + 1e-5 * e) - exact) / 1e-5 for e in np.eye(2)]
    chain = OFFSET_GAIN * (1 - (logits / LOGIT_BOUND) ** 2)
    assert np.abs(slopes).max() > 0.02
    np.testing.assert_allclose(tape.gradient(loss, layer.offsets) / chain, slopes, atol=0.004)


@pytest.mark.parametrize(("estimator", "masks"), [("disarm", 2), ("arm", 2), ("disarm", 1)])
def test_the_bound_and_its_gradient_match_enumeration(estimator, masks):
    model = tiny(estimator=estimator, masks=masks, beta=0.7)
    layer, weights = model.network.get_layer("dropout_1"), parameters(model)
    logits, kernel = (
        np.asarray(layer.logits(), "float64"),
        model.network.get_layer("dense_1").kernel,
    )
    value, tape, loss = sampled_loss(model)
    of_offsets, of_kernel = tape.gradient(loss, [layer.offsets, kernel])
    exact = exact_loss(weights, logits, masks, 0.7)
    assert value == pytest.approx(exact, abs=0.01)

    step = 1e-5
    slopes = [
        (exact_loss(weights, logits + step * e, masks, 0.7) - exact) / step for e in np.eye(2)
    ]
    chain = OFFSET_GAIN * (1 - (logits / LOGIT_BOUND) ** 2)
    assert np.abs(slopes).max() > 0.03
    np.testing.assert_allclose(of_offsets / chain, slopes, atol=0.004)
    weights[0][0][0, 1] += step
    slope = (exact_loss(weights, logits, masks, 0.7) - exact) / step
    assert float(of_kernel[0, 1]) == pytest.approx(slope, abs=0.01)


def test_without_dropout_it_is_the_plain_vae_whose_kl_warms_up():
    model = tiny(dropout="none", warm_up_steps=2)
    weights = parameters(model)
    q = posterior(weights, 1.0)
    kl = (q.mean() ** 2 + q.var() - 1 - np.log(q.var())) / 2
    reconstruction = -WEIGHTS @ log_likelihood(weights, q.mean() + q.std() * NODES)
    assert kl > 0.1
    for beta in (0.5, 1.0, 1.0):
        assert sampled_loss(model)[0] == pytest.approx(reconstruction + beta * kl, abs=0.01)


def test_the_anomaly_score_is_the_marginal_likelihood_and_the_bound_lies_below_it():
    model = tiny()
    exact = np.log(WEIGHTS @ np.exp(log_likelihood(parameters(model), NODES)))
    prediction = model.predict_distribution(np.stack([X, 1 - X]), samples=4010)
    assert prediction.anomaly_score[0] == pytest.approx(-exact, abs=0.02)
    assert prediction.bound[0] < exact - 0.05
    alone = model.predict_distribution(X[None], samples=4010)
    np.testing.assert_allclose(alone.anomaly_score, prediction.anomaly_score[:1], rtol=1e-5)


def test_training_binarises_grey_pixels_afresh():
    model, grey = tiny(max_value=255), np.full((20_000, 3), 51.0, "float32")
    first, second = (np.asarray(model._forward(grey, True).inputs) for _ in range(2))
    assert set(np.unique(first)) == {0, 255}
    assert first.mean() / 255 == pytest.approx(0.2, abs=0.01)
    assert (first != second).any()


def test_validation_binarises_too_and_always_alike():
    model, grey = tiny(dropout="none"), np.full((100_000, 3), 0.3, "float32")
    first, second = (float(model.compute_loss(grey, None, model(grey), None, False)) for _ in "12")
    assert first == second == pytest.approx(float(model.compute_loss(grey)), abs=0.02)


def test_measurements_are_gaussians_in_their_own_units_and_indicators_bernoullis():
    likelihood = Measurements([10, 0], [4, 1], [False, True])
    likelihood.build((None, 2))
    expected = stats.norm.logpdf(13, 10 + 4 * 0.5, 4 * 0.55) + np.log(expit(-1))
    nll = likelihood.nll(np.float32([[13, 1]]), np.float32([[0.5, -1]]))
    assert float(nll[0]) == pytest.approx(-expected, rel=1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_gives_every_weight_a_gradient(strategy):
    model = tiny(dropout=strategy)
    _, tape, loss = sampled_loss(model, rows=64)
    for gradient in tape.gradient(loss, model.trainable_weights):
        assert 0 < np.abs(gradient).max() < np.inf


@pytest.mark.slow
def test_it_learns_without_targets_and_survives_saving(tmp_path):
    random = np.random.default_rng(0)
    x = np.repeat(np.eye(4, dtype="float32")[random.integers(0, 4, 1024)], 4, 1).reshape(-1, 4, 4)
    model = vae((4, 4), 2, hidden=(16,), warm_up_steps=50)
    model.compile(keras.optimizers.Adam(0.02))
    history = model.fit(x, epochs=8, validation_data=x[:64], verbose=0).history
    assert history["val_negative_bound"][-1] < 3  # the entropy is log 4
    assert model.anomaly_score(x).max() + 3 < model.anomaly_score(1 - x[:8]).min()
    np.testing.assert_allclose(model.decode(model.encode(x[:8])), x[:8], atol=0.2)
    assert np.median(model.generate(100).sum(axis=(1, 2))) == pytest.approx(4, abs=0.5)

    model.save(tmp_path / "vae.keras")
    loaded = keras.saving.load_model(tmp_path / "vae.keras")
    np.testing.assert_allclose(loaded.anomaly_score(x[:8]), model.anomaly_score(x[:8]), rtol=1e-5)

    model.export(tmp_path / "saved")
    saved = tf.saved_model.load(tmp_path / "saved")
    latent = saved.signatures["serving_default"](inputs=x[:8])["latent"]
    np.testing.assert_allclose(saved.signatures["decode"](latent=latent)["mean"], x[:8], atol=0.2)


def test_pixels_out_of_range_are_refused():
    model = vae(3, 1)
    model.compile()
    with pytest.raises(ValueError, match="run from 0 to 255"):
        model.fit(255 * X[None])
    with pytest.raises(ValueError, match="Scale them as its training rows"):
        model.anomaly_score(255 * X[None])


def test_a_pixel_out_of_range_is_no_likelier_than_one_that_is_fully_on():
    likelihood = Pixels()
    likelihood.build((None, 1))
    nll = likelihood.nll(np.float32([[1], [1.9]]), np.float32([[3], [3]]))
    np.testing.assert_allclose(nll, -np.log(expit(3)), rtol=1e-5)
