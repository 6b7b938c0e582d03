"""Student's t, counts and a user's own likelihood, against SciPy."""

import keras
import numpy as np
import pytest
from keras import ops
from scipy import stats

from keras_lbd.models import BayesianModel, Likelihood, mlp_regressor, vae
from keras_lbd.models.likelihoods import LIKELIHOODS
from keras_lbd.models.likelihoods.distributions import Counts, Normal, Student
from keras_lbd.models.likelihoods.target_scale import TargetScale
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.models.predictions import Mixture

RANDOM = np.random.default_rng(0)
Y = np.array([0.0, 3.0, 40.0, 1e6])
LOCATIONS, SCALES = np.log([0.4, 2.0, 55.0, 1.01e6]), np.array([1.5, 0.5, 0.3, 0.02])
COUNTS = stats.nbinom(SCALES**-2, 1 / (1 + np.exp(LOCATIONS) * SCALES**2))
EXPECTED = {
    Normal(): stats.norm(LOCATIONS, SCALES),
    Student(): stats.t(4, LOCATIONS, SCALES),
    Counts(): COUNTS,
}


@keras.saving.register_keras_serializable("tests")
class Laplace(Likelihood):
    def mean(self, outputs):
        return outputs[:, :1]

    def std(self, outputs):
        return ops.softplus(outputs[:, 1:]) + 1e-3

    def log_prob(self, y, outputs):
        scale = self.std(outputs) / 2**0.5
        return -ops.abs(y - self.mean(outputs)) / scale - ops.log(2 * scale)


@pytest.mark.parametrize("family", EXPECTED, ids=repr)
def test_densities_and_moments(family):
    expected = EXPECTED[family]
    log_density = expected.logpmf(Y) if family.step else expected.logpdf(Y)
    np.testing.assert_allclose(family.log_density(Y, LOCATIONS, SCALES), log_density, rtol=1e-6)
    for_training = family.nll(*map(np.float32, (Y, LOCATIONS, SCALES)))
    np.testing.assert_allclose(for_training, -log_density, rtol=1e-4)
    np.testing.assert_allclose(family.cdf(Y, LOCATIONS, SCALES), expected.cdf(Y), rtol=1e-6)
    np.testing.assert_allclose(
        family.moments(LOCATIONS, SCALES), [expected.mean(), expected.std()], 1e-5
    )
    points = family.points(LOCATIONS[:, None], SCALES[:, None], 20_000)[..., 0]
    np.testing.assert_allclose(points.mean(axis=1), expected.mean(), rtol=0.04)


@pytest.mark.parametrize("probability", [0.05, 0.5, 0.95])
def test_quantiles(probability):
    locations, scales = np.float32([[0.0], [3.0]]), np.float32([[1.0], [0.5]])
    of_mixture = Student().quantile(probability, locations, scales)
    assert stats.t.cdf(of_mixture, 4, locations, scales).mean() == pytest.approx(probability, 1e-4)
    of_counts = Counts().quantile(probability, *(np.float32(x[None]) for x in (LOCATIONS, SCALES)))
    np.testing.assert_allclose(of_counts, COUNTS.ppf(probability), rtol=0.02, atol=0.5)


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_a_counts_conformal_bounds_are_counts_and_cover(level):
    def rows(count):
        locations = RANDOM.normal(2.5, 1, (count, 1))
        y = RANDOM.poisson(RANDOM.gamma(2, np.exp(locations[:, 0]) / 2)).astype(float)
        return HeldOut(np.arange(count), y, locations, np.full((count, 1), 0.2), family=Counts())

    found, new = Calibration.fit(rows(4000), rows(4000), level), rows(20_000)
    assert 0.2 * found.noise_scale == pytest.approx(2**-0.5, rel=0.05)
    components = (np.float32(x.T) for x in (new.outputs, new.noise * found.noise_scale))
    mixture = Mixture(*components, TargetScale(), Counts())
    lower, upper = map(np.asarray, mixture.interval(level, found))
    assert lower.min() == 0
    assert not (upper % 1).any()
    assert np.mean((lower <= new.y) & (new.y <= upper)) == pytest.approx(level, abs=0.02)
    assert np.mean(new.y <= mixture.quantile(level, found)) == pytest.approx(level, abs=0.02)


def test_log1p_takes_zeros_and_gives_nothing_negative():
    y = np.array([0, 0, 0.5, 9.0])
    target = TargetScale.of(y, "log1p", non_negative=True)
    np.testing.assert_allclose(
        target.standardise(target.deviation(y)), stats.zscore(np.log1p(y)), 1e-5
    )
    mixture = Mixture(np.float32([[-1.0, 1.0]]), np.float32([[0.5, 0.5]]), target)
    lifted = stats.lognorm(
        0.5 * target.scale, -1, np.exp(target.shift + np.array([-1, 1]) * target.scale)
    )
    np.testing.assert_allclose(mixture.moments()["mean"], np.maximum(lifted.mean(), 0), 1e-5)
    np.testing.assert_allclose(
        mixture.interval(0.9, Calibration()), np.maximum(lifted.interval(0.9), 0), 1e-4
    )


@pytest.mark.slow
def test_outliers_move_a_gaussian_fit_and_not_students():
    x = RANDOM.normal(size=(1000, 1)).astype("float32")
    y = 2 * x[:, 0] + RANDOM.normal(0, 0.1, 1000) + 30 * (RANDOM.random(1000) < 0.05)
    errors = {}
    for likelihood in ("gaussian", "student_t"):
        model = mlp_regressor(1, hidden=(), likelihood=likelihood)
        model.compile(keras.optimizers.Adam(0.02), jit_compile=False)
        model.fit(x, y, epochs=20, verbose=0)
        errors[likelihood] = np.abs(model(x) - 2 * x).mean()
    assert errors["student_t"] < 0.1 < 0.8 < errors["gaussian"]


def test_a_custom_likelihood_trains_calibrates_and_is_saved(tmp_path):
    x, y = RANDOM.normal(size=(1200, 2)).astype("float32"), RANDOM.laplace(0, 3, 1200)
    model = BayesianModel(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]), Laplace())
    model.compile("adam", run_eagerly=True)
    model.fit(x, y, batch_size=600, verbose=0)
    mean, spread = np.asarray(model.network(x)).T
    scale = (np.logaddexp(0, spread) + 1e-3) / 2**0.5
    # Half an exponential on each side, since SciPy's own Laplace underflows far from its mean.
    expected = stats.expon.logpdf(np.abs(y - mean), scale=scale) - np.log(2)
    nll = model.evaluate(x, y, batch_size=600, verbose=0, return_dict=True)["nll"]
    assert nll == pytest.approx(-expected.mean(), rel=1e-4)
    model.calibrate(x[:700], y[:700])
    model.save(tmp_path / "model.keras")
    lower, upper = (
        keras.saving.load_model(tmp_path / "model.keras").predict_distribution(x).interval()
    )
    assert np.mean(((lower <= y) & (y <= upper))[700:]) == pytest.approx(0.9, abs=0.05)


def test_a_mean_that_loses_its_axis_is_refused():
    class Flat(Laplace):
        def mean(self, outputs):
            return outputs[:, 0]

    with pytest.raises(ValueError, match="must keep a last axis"):
        BayesianModel(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]), Flat())


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("kind", [*LIKELIHOODS, "a vae's"])
def test_every_likelihood_trains_under_mixed_precision(kind, policy):
    x, y = RANDOM.normal(size=(8, 2)).astype("float32"), np.eye(2)[np.arange(8) % 2]
    keras.config.set_dtype_policy(policy)
    try:
        if kind in LIKELIHOODS:
            outputs = 2 * getattr(LIKELIHOODS[kind], "outputs_per_target", 1)
            network = mlp_regressor(2, outputs, hidden=(3,)).network
            model = BayesianModel(network, kind, entropy_weight="auto")
        else:
            model = vae(2, 1, hidden=(3,), likelihood="gaussian")
        model.compile("adam", run_eagerly=True, auto_scale_loss=False)
        before = model.get_weights()
        loss = model.fit(x, y, validation_split=0.25, verbose=0).history["loss"]
    finally:
        keras.config.set_dtype_policy("float32")
    assert np.isfinite(loss).all()
    assert any((old != new).any() for old, new in zip(before, model.get_weights(), strict=True))
