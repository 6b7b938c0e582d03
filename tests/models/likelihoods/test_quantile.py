import keras
import numpy as np
import pytest
from keras import ops
from scipy import stats

from keras_lbd.models import mlp_regressor
from keras_lbd.models.likelihoods.distributions import Kernels
from keras_lbd.models.likelihoods.quantile import PROBABILITIES, Quantile


def skewed(rows, seed):
    random = np.random.default_rng(seed)
    x = random.uniform(-1, 1, (rows, 1))
    return x, x[:, 0] + (1.5 + x[:, 0]) * random.exponential(0.5, rows)


def test_quantiles_never_cross_and_the_loss_is_the_pinball_loss():
    likelihood, random = Quantile(), np.random.default_rng(0)
    likelihood.attach((None, 30))
    outputs, y = ops.array(random.normal(0, 10, (50, 30)), "float32"), random.normal(size=(50, 2))
    quantiles = ops.convert_to_numpy(likelihood.quantiles(outputs))
    assert (np.diff(quantiles) > 0).all()
    y[0, 1] = np.nan
    errors = y[..., None] - quantiles
    crps = 2 * np.where(errors > 0, PROBABILITIES, PROBABILITIES - 1) * errors
    expected = np.nansum(crps.mean(axis=-1) / 0.5 + np.log(0.5) + 1, axis=1)
    loss = ops.convert_to_numpy(likelihood.nll(y.astype("float32"), outputs))
    np.testing.assert_allclose(loss, expected, rtol=1e-3)


@pytest.mark.parametrize("score", [-7.0, -1.0, 0.0, 2.5, 9.0])
def test_a_score_and_its_value_are_inverses(score):
    locations, scales = np.array([[0.0, 0.2, 3.0]]), np.array([[0.1, 0.3, 1.0]])
    components = (ops.array(each.T, "float32") for each in (locations, scales))
    value = ops.convert_to_numpy(Kernels().mixture_value_at(score, *components))
    assert Kernels().mixture_score_of(value, locations, scales) == pytest.approx(score, abs=0.01)


@pytest.mark.filterwarnings("ignore:The dropout rates collapsed")
def test_it_learns_skewed_noise_and_keeps_the_skew_when_calibrated_and_saved(tmp_path):
    keras.utils.set_random_seed(0)
    model = mlp_regressor(1, likelihood="quantile", hidden=(16,), rate=0.02)
    model.compile(keras.optimizers.Adam(0.02), jit_compile=False)
    model.fit(*skewed(3000, 0), batch_size=200, epochs=20, verbose=0)
    model.calibrate(*skewed(1000, 1))
    model.save(tmp_path / "model.keras")
    x, y = skewed(1000, 2)
    result = keras.saving.load_model(tmp_path / "model.keras").predict_distribution(x)
    for probability in (0.1, 0.5, 0.9):
        true = x[:, 0] + (1.5 + x[:, 0]) * stats.expon.ppf(probability, scale=0.5)
        assert np.abs(result.quantile(probability) - true).mean() < 0.2
    lower, upper = result.interval(0.8)
    assert np.mean(y < lower) == pytest.approx(0.1, abs=0.04)
    assert np.mean(y > upper) == pytest.approx(0.1, abs=0.04)
    assert result.epistemic_std.mean() < result.std.mean() / 3
    quick = model.predict_distribution(x, one_pass=True)
    assert np.abs(quick.mean - result.mean).mean() < 0.05
    sampled = model.predict_samples(x[:5])
    np.testing.assert_allclose(sampled.mean(axis=0), result.mean[:5], atol=1e-4)
