"""Predictive distributions, from Python and from the SavedModel."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize, stats
from scipy.stats import entropy

from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.models import BayesianModel, mlp_classifier, mlp_regressor, recommender, vae
from keras_lbd.models.ensemble import Ensemble
from keras_lbd.models.export.files import signature_names
from keras_lbd.models.likelihoods.regression import Gaussian
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.zoo.mlp import mlp_for_targets

X = np.random.default_rng(0).normal(size=(50, 4)).astype("float32")


@pytest.fixture(scope="module")
def models():
    return {
        "classes": mlp_classifier(4, 3, hidden=[16]),
        "values": mlp_regressor(4, hidden=[16, 8]),
    }


@pytest.mark.parametrize("name", ["classes", "values"])
def test_a_row_depends_on_the_seed_and_not_on_its_batch(models, name):
    predict = models[name].predict_distribution
    whole = predict(X, seed=1).mean
    np.testing.assert_allclose(predict(X[::-1], seed=1, batch_size=7).mean[::-1], whole, atol=1e-6)
    np.testing.assert_allclose(predict(X[3:4], seed=1).mean, whole[3:4], atol=1e-6)
    assert np.abs(predict(X, seed=2).mean - whole).max() > 1e-3
    assert predict(X[:0]).mean.shape == (0, *whole.shape[1:])


def test_new_sizes_and_sample_counts_trace_nothing(models, monkeypatch):
    model = models["classes"]
    model.predict_distribution(X)
    monkeypatch.setattr(model.network.layers[0], "call", lambda *_, **__: pytest.fail("traced"))
    for size in range(1, 12):
        assert model.predict_distribution(X[:size], samples=size, seed=size).mean.shape == (size, 3)


def test_a_regressors_distribution_is_the_mixture():
    head = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(2))
    network = keras.Sequential([keras.Input((1,)), LearnableBernoulliDropout(0.2), head])
    result = BayesianModel(network, "gaussian").predict_distribution([[2.0]], samples=2000)
    kept = result.mean[0] / 5  # the share of samples that predict 5 rather than 0

    def quantile(level):
        cdf = lambda y: kept * stats.norm.cdf(y, 5) + (1 - kept) * stats.norm.cdf(y)  # noqa: E731
        return optimize.brentq(lambda y: cdf(y) - level, -10, 15)

    assert kept == pytest.approx(0.8, abs=0.03)
    assert result.epistemic_std[0] == pytest.approx(5 * np.sqrt(kept * (1 - kept)), rel=1e-3)
    assert result.std[0] == pytest.approx(np.hypot(result.epistemic_std[0], 1), rel=1e-3)
    np.testing.assert_allclose(
        np.ravel(result.interval(0.9)), [quantile(0.05), quantile(0.95)], atol=2e-3
    )
    with pytest.raises(ValueError, match="between 0 and 1"):
        result.interval(90)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"samples": 0}, "samples"), ({"seed": 0.5}, "seed"), ({"x": X[:, :3]}, "shape")],
)
def test_bad_arguments_are_named(models, arguments, message):
    with pytest.raises(ValueError, match=message):
        models["classes"].predict_distribution(**{"x": X} | arguments)


SERVED = {
    "classes": ("mean", "entropy", "mutual_information"),
    "values": ("mean", "std", "epistemic_std"),
}


@pytest.mark.slow
def test_exports_need_only_tensorflow(models, tmp_path, shell):
    for name, model in models.items():
        model.export(tmp_path / name)
        for case, (samples, seed) in {"default": (50, 0), "other": (7, 2**40)}.items():
            result = model.predict_distribution(X, samples, seed)
            outputs = {key: getattr(result, key) for key in SERVED[name]}
            if name == "values":
                outputs["lower"], outputs["upper"] = result.interval(0.9)
            np.savez(tmp_path / f"{name}-{case}.npz", **outputs)
    np.save(tmp_path / "x.npy", X)
    script = """
import sys, numpy as np, tensorflow as tf
x = tf.constant(np.load("x.npy"))
for name in ("classes", "values"):
    signatures = tf.saved_model.load(name).signatures
    sample = lambda seed: signatures["sample"](inputs=x, samples=7, seed=tf.constant(seed, "int64"))
    cases = [("default", signatures["serving_default"](inputs=x))]
    for case, outputs in cases + [("other", sample(2**40)) for _ in range(2)]:
        expected = np.load(f"{name}-{case}.npz")
        assert set(outputs) == set(expected)
        for key in expected:
            np.testing.assert_allclose(outputs[key], expected[key], atol=1e-5)
    assert np.abs(sample(1)["mean"] - sample(2)["mean"]).max() > 1e-3
assert "keras_lbd" not in sys.modules
"""
    shell(tmp_path, sys.executable, "-c", script)


def test_export_replaces_only_an_earlier_export(models, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError):
        models["classes"].export(tmp_path)
    folder = tmp_path / "export"
    models["classes"].export(folder)
    (folder / "assets.extra/notes.txt").write_text("mine")
    models["values"].export(folder)
    assert (folder / "assets.extra/notes.txt").read_text() == "mine"
    assert "std" in tf.saved_model.load(folder).serve(X)


def test_signature_names_are_valid_and_unique():
    columns = ["C6H6(GT)", "c6h6 gt", "seed", "2x", "größe", "价格", "class"]
    expected = ["c6h6_gt", "c6h6_gt_2", "seed_2", "column_2x", "groe", "column", "column_class"]
    assert list(signature_names(columns).values()) == expected


def _two_outputs():
    return mlp_for_targets(
        (4,), {"a": 3, "b": Gaussian()}, hidden=(8,), activation="relu", dropout="lbd"
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: mlp_classifier(4, 2, hidden=(8,)),
        lambda: mlp_regressor(4, 2, hidden=(8,)),
        lambda: mlp_regressor(4, likelihood=Gaussian({"shift": 1.0, "log": True}), hidden=(8,)),
        lambda: Ensemble([mlp_classifier(4, 3, hidden=(8,)) for _ in range(2)]),
        lambda: recommender(4, hidden=(8,), latent=2),
        _two_outputs,
    ],
)
def test_the_sampled_predictions_are_those_that_the_distribution_summarises(make):
    keras.utils.set_random_seed(0)
    model, x = make(), np.float32(np.random.default_rng(0).random((7, 4)))
    model.calibration = Calibration(temperature=2.0, spread_scale=1.5)
    sampled, summary = model.predict_samples(x, 6, 3), model.predict_distribution(x, 6, 3)
    again, other = model.predict_samples(x, 6, 3, batch_size=2), model.predict_samples(x, 6, 4)
    split = model.likelihood.split
    for each, result, same, different in zip(
        *map(split, (sampled, summary, again, other)), strict=True
    ):
        assert each.shape == (6 * len(model.predictor.members), *result.mean.shape)
        np.testing.assert_allclose(each.mean(axis=0), result.mean, rtol=1e-4, atol=1e-6)
        np.testing.assert_allclose(each, same, rtol=1e-4, atol=1e-6)
        assert not np.allclose(each, different)
        if hasattr(result, "epistemic_std"):
            np.testing.assert_allclose(each.std(axis=0), result.epistemic_std, rtol=1e-3)
        else:
            information = entropy(each.mean(axis=0), axis=-1) - entropy(each, axis=-1).mean(axis=0)
            np.testing.assert_allclose(information, result.mutual_information, atol=1e-5)


def test_a_vae_gives_a_reconstruction_for_each_mask():
    model, x = vae((2, 3), latent=2, hidden=(8,), rate=0.3), np.full((5, 2, 3), 0.7)
    sampled = model.predict_samples(x, samples=4)
    assert sampled.shape == (4, 5, 2, 3)
    assert sampled.std(axis=0).max() > 0
