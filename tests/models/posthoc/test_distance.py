import keras
import numpy as np
import pytest
from keras import ops
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, WhiteKernel

from keras_lbd.models import BayesianModel, mlp_classifier, mlp_regressor
from keras_lbd.models.likelihoods.categorical import Categorical
from keras_lbd.models.likelihoods.regression import Gaussian
from keras_lbd.models.likelihoods.target_scale import TargetScale
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.distance import Distance, GaussianProcess, soften
from keras_lbd.models.posthoc.limits import ArrayLimits, row_extremes
from keras_lbd.models.predictions import Mixture

SCALES = Calibration().scales()
EXCESS = np.float32([0, 0.1, 1, 10, 1e6])


def sine_with_a_gap(rows, random):
    x = random.uniform(1, 3, (rows, 1)) * random.choice([-1, 1], (rows, 1))
    return np.float32(x), np.sin(2 * x[:, 0]) + random.normal(0, 0.1, rows)


def variance(process, x):
    return ops.convert_to_numpy(process.variance(np.float32(x)))


def test_the_variance_is_scikit_learns_for_the_random_features_kernel():
    x, y = sine_with_a_gap(300, np.random.default_rng(0))
    process = GaussianProcess.fit(x[:200], y[:200, None], x[200:], np.ones(1, bool))

    def features(rows):
        angles = np.float64(rows @ process.frequencies)
        return np.hstack([np.cos(angles), np.sin(angles)]) / np.sqrt(angles.shape[1])

    kernel = ConstantKernel() * DotProduct(0, "fixed") + WhiteKernel()
    exact = GaussianProcessRegressor(kernel).fit(features(x[:200]), stats.zscore(y[:200]))
    at = np.float32([[-2], [-0.7], [0], [1.5], [3.3], [4]])
    total = exact.predict(features(at), return_std=True)[1]
    expected = np.sqrt(total**2 - exact.kernel_.k2.noise_level)
    # Ours chooses the noise's share from a grid, and scikit-learn optimises it.
    np.testing.assert_allclose(np.sqrt(variance(process, at)), expected, rtol=0.2)
    assert expected.max() > 10 * expected.min()


def test_a_gap_counts_in_a_column_that_matters_and_not_in_one_that_does_not():
    random = np.random.default_rng(0)
    x = random.uniform(1, 3, (700, 6)) * random.choice([-1, 1], (700, 6))
    y = np.sin(2 * x[:, :1]) + 0.3 * x[:, 1:2]
    x[:, 0] *= 1000  # units must not matter
    process = GaussianProcess.fit(np.float32(x[:600]), y[:600], x[600:], np.ones(6, bool))
    in_first, in_last = (x[600:] * (np.arange(6) != column) for column in (0, 5))
    assert np.mean(variance(process, in_first) > process.usual) > 0.9
    assert np.mean(variance(process, in_last) > process.usual) < 0.1


def test_constant_inputs_or_predictions_get_no_process():
    x, counts = np.float32(np.random.default_rng(0).normal(size=(40, 2))), np.ones(2, bool)
    assert GaussianProcess.fit(x, np.ones((40, 1)), x, counts) is None
    assert GaussianProcess.fit(0 * x + 3, x, x, counts) is None
    assert GaussianProcess.fit(x, x, x, ~counts) is None


@pytest.mark.parametrize("spread", [1e-4, 0.02, 0.5, 3])
def test_softening_averages_over_a_gamma_factor_on_the_logits(spread):
    probabilities = np.float32([0.9, 0.0999, 1e-4])
    factor = stats.gamma(1 / spread, scale=spread)
    ends = dict(zip(("lb", "ub"), factor.ppf([1e-12, 1 - 1e-12]), strict=True))
    weights = np.array(
        [factor.expect(lambda t, p=p: (p / 0.9) ** t, **ends) for p in probabilities]
    )
    found = soften(ops.array(probabilities), ops.array(spread, "float32"))
    np.testing.assert_allclose(ops.convert_to_numpy(found), weights / weights.sum(), rtol=2e-3)


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_a_deterministic_network_gains_entropy_far_away_but_no_mutual_information(likelihood):
    keras.utils.set_random_seed(0)
    x = np.float32(np.random.default_rng(0).normal(size=(600, 4)))
    y = x[:, :3].argmax(1) if likelihood == "categorical" else np.float32(x[:, :3] > 0)
    model = BayesianModel(mlp_classifier(4, 3, hidden=(16,), dropout="none").network, likelihood)
    model.calibrate(x[:300], y[:300])
    rows = np.concatenate([x[300:], 300 * x[:20]])
    result = model.predict_distribution(rows, samples=2)
    with model.predictor.without_novelty():
        plain = model.predict_distribution(rows, samples=2)
    assert result.mutual_information.max() < 1e-5
    np.testing.assert_allclose(result.entropy - result.distance_entropy, plain.entropy, atol=1e-5)
    assert np.median(result.distance_entropy[:300]) < 0.01
    assert np.median(result.distance_entropy[300:]) > 0.5
    np.testing.assert_allclose(result.mean[300:], 1 / 3 if y.ndim == 1 else 1 / 2, atol=0.05)
    is_familiar = ~result.unfamiliar
    np.testing.assert_array_equal(result.sets()[is_familiar], plain.sets()[is_familiar])
    if y.ndim == 1:
        np.testing.assert_array_equal(result.mean.argmax(1), plain.mean.argmax(1))


@pytest.mark.filterwarnings("ignore:The dropout rates collapsed")
def test_the_default_regressor_fits_a_sine_and_doubts_its_gap(tmp_path):
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    model, (x, y) = mlp_regressor(1, num_examples=200), sine_with_a_gap(200, random)
    model.compile("adam")
    model.fit(np.tile(x, (100, 1)), np.tile(y, 100), epochs=3, verbose=0)
    model.calibrate(*sine_with_a_gap(1000, random))
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")

    x, y = sine_with_a_gap(1000, random)
    near, gap, outside = (
        model.predict_distribution(np.reshape(each, (-1, 1)))
        for each in (x, np.linspace(-0.7, 0.7, 50), np.linspace(3.5, 5, 50) * [[-1], [1]])
    )
    assert np.sqrt(np.mean(np.square(near.mean - np.sin(2 * x[:, 0])))) < 0.1
    lower, upper = near.interval(0.9)
    assert 0.84 < np.mean((lower <= y) & (y <= upper)) < 0.96
    assert gap.epistemic_std.mean() > 3 * near.epistemic_std.mean()
    assert outside.unfamiliar.mean() >= 0.95
    assert near.unfamiliar.mean() < 0.04
    spread = model.predict_samples(np.linspace(-0.7, 0.7, 50)[:, None]).std(axis=0)
    np.testing.assert_allclose(np.hypot(spread, gap.distance_std), gap.epistemic_std, rtol=1e-3)


@pytest.mark.parametrize("shape", [(5,), (12, 5), (6, 6, 5)])
def test_an_arrays_feature_has_limits_at_every_position(shape):
    random = np.random.default_rng(0)
    x = np.float32(random.uniform(-1, 1, (400, *shape)) * [1, 1000, 1, 1, 1])
    limits, _ = ArrayLimits.fit(row_extremes(x[:300]), 0.01)
    x[-1].flat[0] = 30  # which is nothing beside the second feature
    distances = ops.convert_to_numpy(limits.distances(x[300:]))
    assert np.argwhere(distances > 1).tolist() == [[99, 0]]


def test_flat_pixels_share_one_limit():
    x = np.float32(np.random.default_rng(0).integers(256, size=(200, 64)))
    x[:, 0] = 0  # a corner
    limits, _ = ArrayLimits.fit(row_extremes(x), 0.01)
    distances = ops.convert_to_numpy(limits.distances(np.float32([[255] * 64, [1000] * 64])))
    assert (distances.max(axis=1) > 1).tolist() == [False, True]


def test_a_classifier_of_format_2_mixes_in_one_hot_predictions():
    likelihood, draws = Categorical(), np.float32([[0.9, 0.08, 0.02], [0.6, 0.3, 0.1]])
    likelihood.build((None, 3))
    mean, each = draws.mean(0), stats.entropy(draws, axis=1).mean()
    one = {"mean": mean, "entropy": stats.entropy(mean)}
    one["mutual_information"] = one["entropy"] - each
    summary = {name: np.float32([value] * 5) for name, value in one.items()}
    inflated = {
        name: ops.convert_to_numpy(x)
        for name, x in likelihood.add_distance_variance(
            summary, Distance(1 + EXCESS, None), SCALES
        ).items()
    }
    assert all((inflated[name][0] == summary[name][0]).all() for name in summary)
    assert (inflated["mean"].argmax(1) == 0).all()
    assert (np.diff(inflated["mean"].max(1)) < 0).all()

    weight = 0.999 / 2  # at an excess of 1
    mixed = (1 - weight) * mean + weight / 3
    np.testing.assert_allclose(inflated["mean"][2], mixed, rtol=1e-5)
    information = stats.entropy(mixed) - (1 - weight) * each
    assert inflated["mutual_information"][2] == pytest.approx(information, rel=1e-5)

    sets = Calibration(set_thresholds=(0.7,) * 3).sets.apply(inflated["mean"], EXCESS > 0)
    assert np.sum(sets, axis=1).tolist() == [1, 3, 3, 3, 3]


@pytest.mark.parametrize("log", [False, True])
def test_intervals_widen_until_they_hold_the_usual_targets(log):
    likelihood = Gaussian(TargetScale(1.0, 0.3, log))
    means, stds = np.float32([[3.9, 4.1] * 25] * 5), np.full((5, 50), 0.1, "float32")
    summary = Mixture(means.T, stds.T, likelihood.target).moments()
    summary |= {"_locations": means, "_scales": stds}
    arrays = {
        name: ops.convert_to_numpy(x)
        for name, x in likelihood.add_distance_variance(
            summary, Distance(1 + EXCESS, 0 * EXCESS), SCALES
        ).items()
    }
    lower, upper = likelihood.result(arrays, Calibration()).interval(0.9)
    assert all(
        (arrays[name][0] == ops.convert_to_numpy(summary[name])[0]).all() for name in summary
    )
    assert np.ptp(arrays["mean"]) == 0
    for spread in (upper - lower, arrays["std"], arrays["epistemic_std"]):
        assert (np.diff(spread) > 0).all()
    assert lower[3] < likelihood.target.restore(-1.6)


def test_the_components_share_out_exactly_the_distance_variance():
    likelihood, means, stds = (
        Gaussian(),
        np.zeros((1, 50), "float32"),
        np.full((1, 50), 0.1, "float32"),
    )
    summary = Mixture(ops.array(means.T), ops.array(stds.T), likelihood.target).moments()
    summary |= {"_locations": ops.array(means), "_scales": ops.array(stds)}
    distance = Distance(ops.zeros(1), ops.array([0.25]))  # a variance of 1, with the gain of 4
    found = likelihood.add_distance_variance(summary, distance, SCALES)
    added = ops.convert_to_numpy(found["_scales"]) ** 2 - 0.01
    assert added.mean() == pytest.approx(np.sqrt(np.log(2) / 2), rel=2e-3)
    assert float(found["distance_std"][0]) == pytest.approx(np.sqrt(added.mean()), rel=1e-4)
    assert added.min() < 1e-3 * added.mean() < 1e-3 * added.max() / 4
