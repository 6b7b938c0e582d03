"""The three baselines on plain Keras models, against answers that share no code with them."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import optimize, special, stats

from keras_lbd.models import (
    BayesianModel,
    deep_ensemble,
    laplace,
    mlp_regressor,
    temperature_scaling,
)
from keras_lbd.models.posthoc import laplace as last_layer

random = np.random.default_rng(0)
X, FAR = random.normal(size=(300, 3)).astype("float32"), 3 * random.normal(size=(5, 3))


def predicted(model, x):
    return keras.ops.convert_to_numpy(model(x))


def network(*last):
    return keras.Sequential([keras.Input((3,)), layers.Dense(5, "tanh"), *last])


def features(model, x):
    kernel, bias = model.layers[0].get_weights()
    return np.column_stack([np.tanh(x @ kernel + bias), np.ones(len(x))])


def last_weights(model):
    return np.vstack(model.layers[1].get_weights()).astype("float64")


def covariance(model):
    """Of the last layer's weights, row by row of the kernel and then the bias."""
    noise = next(x for x in model.network.layers if hasattr(x, "weight_noise")).weight_noise
    left, right = (
        np.eye(size) if side is None else side.numpy()
        for side, size in zip((noise.left, noise.right), noise.std.shape, strict=True)
    )
    root = np.kron(left, right) * noise.std.numpy().ravel()
    return root @ root.T


def hessian(loss, at, step=1e-3):
    def second(a, b):
        return (loss(at + a + b) - loss(at + a - b) - loss(at - a + b) + loss(at - a - b)) / 4

    steps = step * np.eye(len(at))
    return np.array([[second(a, b) for a in steps] for b in steps]) / step**2


def softmax_hessian(model, slope=1.0):
    """For a last layer the GGN is the loss's Hessian, whatever the labels are."""
    design = features(model, X)

    def loss(weights):
        logits = slope * design @ weights.reshape(6, -1)
        logits = logits if logits.shape[1] > 1 else np.column_stack([0 * logits, logits])
        return -special.log_softmax(logits, axis=1)[:, 0].sum()

    return hessian(loss, last_weights(model).ravel())


@pytest.mark.parametrize(
    ("last", "slope"),
    [
        (lambda: [layers.Dense(3, "softmax")], 1),
        (lambda: [layers.Dense(1, "sigmoid")], 1),
        (lambda: [layers.Dense(3), layers.Rescaling(2.0), layers.Softmax()], 2),
    ],
)
def test_the_posterior_of_a_classifier_inverts_the_hessian(last, slope):
    model = network(*last())
    exact = softmax_hessian(model, slope)
    expected = np.linalg.inv(exact + 2 * np.eye(len(exact)))
    found = covariance(laplace(model, X, prior_precision=2))
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_sampled_logits_have_the_posteriors_moments_and_survive_saving(tmp_path):
    model, inputs = network(layers.Dense(3, "softmax")), keras.Input((3,))
    posterior = laplace(keras.Model(inputs, model(inputs)), X, prior_precision=2)
    jacobian = np.kron(features(model, FAR[:1]), np.eye(3))
    expected = jacobian @ np.linalg.inv(softmax_hessian(model) + 2 * np.eye(18)) @ jacobian.T
    logits = posterior.predictor.sample_outputs(FAR[:1], samples=3000)[0][0]
    np.testing.assert_allclose(np.cov(logits.T), expected, atol=0.08 * expected.max())
    np.testing.assert_allclose(predicted(posterior, FAR), predicted(model, FAR), atol=1e-6)

    posterior.save(tmp_path / "laplace.keras")
    again = keras.saving.load_model(tmp_path / "laplace.keras").predict_distribution(FAR[2:])
    result = posterior.predict_distribution(FAR)
    np.testing.assert_allclose(again.mean, result.mean[2:], atol=1e-6)
    assert result.mutual_information.min() > 0


def test_a_regressor_is_bayesian_linear_regression_at_the_best_evidence():
    model = network(layers.Dense(1), layers.Rescaling(10.0))
    design = 10 * features(model, X)
    y = design @ random.normal(size=6) + random.normal(0, 0.5, len(X))
    noise = np.linalg.lstsq(design, y)[1][0] / len(y)

    def evidence(log_precision):
        prior = design @ design.T * np.exp(-log_precision)
        return stats.multivariate_normal(cov=prior + noise * np.eye(len(X))).logpdf(y)

    precision = np.exp(optimize.minimize_scalar(lambda x: -evidence(x), bounds=(-3, 3)).x)
    exact = np.linalg.inv(design.T @ design / noise + precision * np.eye(6))
    mode = exact @ design.T @ y / noise
    model.layers[1].set_weights([mode[:5, None], mode[5:]])
    posterior = laplace(model, X, y, likelihood="gaussian")
    assert posterior.metadata["prior_precision"] == pytest.approx(precision, rel=0.02)
    variance = np.diag(100 * features(model, FAR) @ exact @ features(model, FAR).T)
    result = posterior.predict_distribution(FAR, samples=2000)
    np.testing.assert_allclose(result.epistemic_std, np.sqrt(variance), rtol=0.06)
    np.testing.assert_allclose(result.std, np.sqrt(variance + noise), rtol=0.02)


def test_a_noise_that_varies_has_its_own_curvature():
    model = network(layers.Dense(2))
    design = features(model, X)
    raw = (design @ last_weights(model))[:, 1]
    std = np.logaddexp(0, raw)
    information = [std**-2, 2 * np.square(special.expit(raw) / std)]
    found = covariance(laplace(BayesianModel(model, "heteroscedastic"), X, prior_precision=1))
    for unit, each in enumerate(information):
        expected = np.linalg.inv((design.T * each) @ design + np.eye(6))
        np.testing.assert_allclose(found[unit::2, unit::2], expected, atol=2e-3 * expected.max())


@pytest.mark.parametrize("side", [6, 3, 2])
def test_a_large_layer_keeps_kronecker_factors_or_their_diagonals(side, monkeypatch):
    monkeypatch.setattr(last_layer, "MAX_MATRIX_SIDE", side)
    model = network(layers.Dense(3))
    design, p = features(model, X), special.softmax(predicted(model, X), axis=1)
    factors = design.T @ design, np.diag(p.mean(axis=0)) - p.T @ p / len(X)
    kept = [each if len(each) <= side else np.diag(np.diag(each)) for each in factors]
    posterior = laplace(model, X, prior_precision=2)
    expected = np.linalg.inv(np.kron(*kept) + 2 * np.eye(18))
    np.testing.assert_allclose(covariance(posterior), expected, atol=1e-5)
    assert max(max(weight.shape) for weight in posterior.weights) == 6


def test_held_out_rows_widen_the_posterior_of_an_overconfident_network():
    model = network(layers.Dense(3, kernel_initializer=keras.initializers.RandomNormal(0, 3)))
    sure, wrong = np.argmax(predicted(model, X), axis=1), np.arange(len(X)) % 3
    narrow, wide = (laplace(model, X, validation_data=(X, y)).metadata for y in (sure, wrong))
    assert narrow["prior_precision"] > 100 * wide["prior_precision"]


def test_laplace_refuses_a_network_that_does_not_end_in_a_dense_layer():
    body = [keras.Input((4, 3)), layers.Conv1D(2, 1), layers.GlobalAveragePooling1D()]
    with pytest.raises(ValueError, match=r"`Dense` layer.*Conv1D"):
        laplace(keras.Sequential(body), np.ones((5, 4, 3)))


def test_temperature_scaling_is_guos_and_nothing_else():
    model = network(layers.Dropout(0.5), layers.Dense(3, "softmax"))
    x = 2 * random.normal(size=(3000, 3))
    logits = np.log(predicted(model, x))
    y = np.argmax(logits / 2.5 + random.gumbel(size=logits.shape), axis=1)
    best = optimize.minimize_scalar(
        lambda t: -special.log_softmax(logits / t, axis=1)[np.arange(len(y)), y].mean(),
        bounds=(0.1, 10),
    )
    scaled = temperature_scaling(model, x, y)
    assert scaled.calibration.temperature == pytest.approx(best.x, rel=0.03)
    result = scaled.predict_distribution(100 * FAR)
    expected = special.softmax(
        np.log(predicted(model, 100 * FAR)) / scaled.calibration.temperature, axis=1
    )
    np.testing.assert_allclose(result.mean, expected, atol=1e-5)
    assert result.mutual_information.max() < 1e-5


def test_a_regressors_temperature_is_the_size_of_its_errors():
    plain, ours = network(layers.Dense(2)), mlp_regressor(3, hidden=(4,), dropout="none")
    errors = random.normal(size=(len(X), 2)) * [0.1, 30]
    scaled = temperature_scaling(plain, X, predicted(plain, X) + errors, likelihood="gaussian")
    expected = np.sqrt(np.mean(errors**2, axis=0))
    np.testing.assert_allclose(scaled.predict_distribution(FAR).std[0], expected, rtol=1e-2)
    scaled = temperature_scaling(ours, X, predicted(ours, X) + errors[:, 1:])
    np.testing.assert_allclose(scaled.predict_distribution(FAR).std, expected[1], rtol=1e-2)
    assert ours.calibration.noise_scale == 1


def test_a_deep_ensemble_averages_networks_from_different_starts():
    seeded = keras.initializers.GlorotUniform(seed=1)
    model = network(layers.Dense(3, "softmax", kernel_initializer=seeded))
    model.layers[0].trainable = False

    def own_loss(y, probabilities):
        return -keras.ops.log(probabilities[:, 0])

    model.compile(keras.optimizers.SGD(0.01), own_loss)
    before = model.get_weights()
    ensemble = deep_ensemble(model, X, X.argmax(axis=1), members=2, batch_size=300, verbose=0)
    networks = [member.network for member in ensemble.members]
    assert [int(each.optimizer.iterations) for each in networks] == [1, 1]
    assert np.abs(last_weights(networks[0]) - last_weights(networks[1])).max() > 0.3
    np.testing.assert_equal(model.get_weights(), before)
    np.testing.assert_equal(networks[1].get_weights()[0], before[0])
    each, result = (
        np.array([predicted(x, FAR) for x in networks]),
        ensemble.predict_distribution(FAR),
    )
    np.testing.assert_allclose(result.mean, each.mean(axis=0), atol=1e-6)
    information = stats.entropy(each.mean(axis=0), axis=1) - stats.entropy(each, axis=2).mean(0)
    np.testing.assert_allclose(result.mutual_information, information, atol=1e-5)


def test_each_member_of_an_ensemble_of_regressors_learns_its_own_noise():
    model = mlp_regressor(3, hidden=(4,), dropout="none")
    model.compile("adam", jit_compile=False)
    ensemble = deep_ensemble(model, X, X[:, 0], members=2, verbose=0)
    noises = [x.likelihood.log_noise.numpy().item() for x in (model, *ensemble.members)]
    assert noises[0] == 0
    assert len(set(noises)) == 3


def test_an_ensemble_trains_although_keras_cannot_look_up_a_metric():
    def unregistered(y, predicted):
        return keras.ops.max(predicted, axis=-1)

    x = np.float32(np.random.default_rng(0).normal(size=(32, 3)))
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax")])
    network.compile("adam", "sparse_categorical_crossentropy", metrics=[unregistered])
    ensemble = deep_ensemble(network, x, x.argmax(axis=1), members=2, epochs=1, verbose=0)
    assert ensemble.predict_distribution(x).mutual_information.max() > 0
