"""What must hold on every backend. CI runs this file on JAX and PyTorch too, without TensorFlow."""

import zipfile
from dataclasses import asdict

import keras
import numpy as np
import pytest
import scipy.sparse
from keras import layers, ops
from scipy.stats import nbinom

from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.layers.noise import SEED_DTYPE, portable_uniform
from keras_lbd.models import (
    BayesianModel,
    convert,
    convnet,
    mlp_classifier,
    mlp_regressor,
    recommender,
    segmenter,
    vae,
)
from keras_lbd.models.backend import backend
from keras_lbd.models.encoders import ArrayEncoder
from keras_lbd.models.ensemble import Ensemble
from keras_lbd.models.likelihoods.distributions import Counts
from keras_lbd.models.pruning import Search, cut

BACKEND = keras.backend.backend()
X = np.random.default_rng(0).normal(size=(2400, 4)).astype("float32")
to_numpy = ops.convert_to_numpy

# On TensorFlow, each of these has fuller tests in its own file.
not_on_tensorflow = pytest.mark.skipif(BACKEND == "tensorflow", reason="Other tests cover it")
on_torch = pytest.mark.skipif(BACKEND != "torch", reason="It needs PyTorch")


class Network(keras.Model):
    def __init__(self, activation, last_op):
        super().__init__()
        self.drop, self.last_op = LearnableBernoulliDropout(), last_op
        self.head = layers.Dense(3, activation)

    def call(self, x):
        return self.last_op(self.head(self.drop(x)))

    def dropout_consumers(self):
        return [(self.drop, self.head)]


@pytest.mark.parametrize(
    ("likelihood", "activation", "last_op", "is_missing"),
    [
        ("categorical", "softmax", lambda x: x, False),
        ("categorical", None, ops.softmax, False),
        ("categorical", "softmax", lambda x: ops.reshape(ops.cast(x, "float32"), (-1, 3)), False),
        ("bernoulli", "sigmoid", lambda x: x, False),
        ("bernoulli", None, ops.sigmoid, False),
        ("categorical", None, lambda x: x, True),
        ("categorical", "softmax", ops.log, True),
        ("categorical", None, lambda x: ops.softmax(x, axis=0), True),
        ("categorical", None, lambda x: ops.exp(x) / ops.sum(ops.abs(x), -1, keepdims=True), True),
        ("bernoulli", "silu", lambda x: x, True),
    ],
)
def test_a_subclassed_networks_final_activation_is_applied_once(
    likelihood, activation, last_op, is_missing
):
    network = Network(activation, last_op)
    final = ops.softmax if likelihood == "categorical" else ops.sigmoid
    expected = final(network(X[:5])) if is_missing else network(X[:5])
    predicted = BayesianModel(network, likelihood)(X[:5])
    np.testing.assert_allclose(to_numpy(predicted), to_numpy(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("seed", "words"),
    [
        ((0, 0), [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),  # Philox's published answer
        ((3_000_000_000, 4097), [6881689, 574082, 1019065, 12137157, 15326360]),  # TensorFlow's
        ((5, -3), [6400993, 8372043, 10068498, 13510303, 2407413]),
    ],
)
def test_the_noise_of_sampled_networks_is_the_same_on_every_backend(seed, words):
    noise = portable_uniform((len(words),), np.array(seed).astype(SEED_DTYPE))
    np.testing.assert_array_equal(to_numpy(noise) * 2**24, np.array(words) % 2**24)


def test_layers_with_neighbouring_seeds_share_no_masks():
    dropouts = [LearnableBernoulliDropout(seed=seed) for seed in (1, 2)]
    draws = {to_numpy(x.draw_noise(X[:1])).tobytes() for x in dropouts for _ in range(3)}
    assert len(draws) == 6


@pytest.mark.parametrize("kind", ["classifier", "regressor"])
def test_a_calibrated_model_covers_with_and_without_sampling(kind, tmp_path):
    noisy = X[:, 0] + np.random.default_rng(1).normal(size=len(X))
    if kind == "classifier":
        model, y = mlp_classifier(4, 3, hidden=(8,)), np.digitize(noisy, [-0.5, 0.5])
    else:
        model, y = mlp_regressor(4, hidden=(8,)), noisy
    model.calibrate(X[:1200], y[:1200], level=0.8)
    model.save(tmp_path / "model.keras")
    model, x, y = keras.saving.load_model(tmp_path / "model.keras"), X[1200:], y[1200:]
    for one_pass in (False, True):
        result = model.predict_distribution(x, one_pass=one_pass)
        if kind == "classifier":
            covered = result.sets()[np.arange(len(y)), y]
        else:
            lower, upper = (np.ravel(bound) for bound in result.interval(0.8))
            covered = (lower <= y) & (y <= upper)
        assert covered.mean() == pytest.approx(0.8, abs=0.05)
        assert result.unfamiliar.mean() < 0.03
    assert model.predict_distribution(30 * x).unfamiliar.mean() > 0.9
    assert model.predict_distribution(x[:0]).novelty.shape == (0,)


def test_predictions_follow_the_weights_and_the_seed():
    model = mlp_regressor(4, hidden=(8,))
    first = model.predict_distribution(X[:5], seed=2**31 + 1).mean
    assert not np.allclose(model.predict_distribution(X[:5], seed=-1).mean, first)
    model.network.layers[-1].bias.assign([3.0])
    moved = model.predict_distribution(X[:5], seed=2**31 + 1).mean
    np.testing.assert_allclose(moved, first + 3, atol=1e-5)


def two_outputs():
    x = keras.Input((4,))
    hidden = LearnableBernoulliDropout()(layers.Dense(8, "relu")(x))
    outputs = {"labels": layers.Dense(2, "sigmoid")(hidden), "size": layers.Dense(1)(hidden)}
    return BayesianModel(keras.Model(x, outputs), {"labels": "bernoulli", "size": "student_t"})


def converted_sequence_model():
    stack = [layers.Embedding(3, 4, mask_zero=True), layers.GRU(4, return_sequences=True)]
    stock = keras.Sequential([keras.Input((4,), dtype="int32"), *stack, layers.Dense(2, "softmax")])
    copy = convert(stock, verbose=False)
    np.testing.assert_allclose(to_numpy(copy(IDS)), to_numpy(stock(IDS)), atol=1e-6)
    return BayesianModel(copy)


ROWS, IMAGES = X[:64], X[:1024].reshape(64, 8, 8, 1)
CLASSES, IDS = (ROWS[:, 0] > 0).astype(int), np.sort(np.digitize(ROWS, [-1, 0]))[:, ::-1].copy()
SUPERVISED = {
    "concrete": (lambda: mlp_classifier(4, 2, hidden=(8,), dropout="concrete"), ROWS, CLASSES),
    "heteroscedastic": (
        lambda: mlp_regressor(4, likelihood="heteroscedastic", hidden=(8,), dropout="gaussian"),
        ROWS,
        ROWS[:, 0],
    ),
    "counts": (
        lambda: mlp_regressor(4, likelihood="negative_binomial", hidden=(8,), standardise=(1, 2)),
        ROWS,
        5 * CLASSES,
    ),
    "two outputs": (two_outputs, ROWS, {"labels": ROWS[:, :2] > 0, "size": ROWS[:, 2]}),
    "padded": (converted_sequence_model, IDS, IDS // 2),
    "convnet": (lambda: convnet((8, 8, 1), 2, hidden=(4,)), IMAGES, CLASSES),
    "segmenter": (lambda: segmenter((8, 8, 1), 2, hidden=(4, 4)), IMAGES, IMAGES[..., 0] > 0),
}


def assert_learns(model, *data, **options):
    """Fits with the default compile options. The loss must fall, and every weight must move."""
    before = [weight.numpy() for weight in model.trainable_weights]
    model.compile(keras.optimizers.Adam(0.02))
    history = model.fit(*data, epochs=5, verbose=0, **options).history
    assert history["loss"][-1] < history["loss"][0]
    for weight, start in zip(model.trainable_weights, before, strict=True):
        assert not np.array_equal(weight.numpy(), start), weight.path
    if BACKEND == "torch":  # or `zero_grad` would leave a gradient to add up
        assert {id(x.value) for x in model.trainable_weights} <= set(map(id, model.parameters()))
    return history


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


@not_on_tensorflow
@pytest.mark.parametrize("name", SUPERVISED)
def test_a_supervised_model_fits_calibrates_and_is_saved(name, tmp_path):
    make, x, y = SUPERVISED[name]
    assert_learns(model := make(), x, y)
    model.calibrate(x, y, level=0.8)
    copy = reloaded(model, tmp_path)
    np.testing.assert_equal(asdict(copy.calibration), asdict(model.calibration))
    np.testing.assert_equal(*(each.predict(x, verbose=0) for each in (model, copy)))
    results = copy.predict_distribution(x, one_pass=not copy.predictor.one_pass_obstacle())
    assert all(each.shape[:2] == (2, 64) for each in keras.tree.flatten(copy.predict_samples(x, 2)))
    for result in model.likelihood.split(results):
        bounds = result.sets() if hasattr(result, "sets") else result.interval()[0]
        assert len(bounds) == len(result.novelty) == 64
        assert np.isfinite(bounds).all()


@not_on_tensorflow
@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
def test_a_vae_fits_and_scores_anomalies(likelihood, tmp_path):
    x = np.tile([0.1, 0.9, 0.1, 0.9], (64, 1)) + ROWS / 50
    model = vae(4, 2, hidden=(8,), likelihood=likelihood)
    assert_learns(model, x, validation_data=x[:32])
    model = reloaded(model, tmp_path)
    usual, unusual = model.predict_distribution(np.stack([x[0], 1 - x[0]])).anomaly_score
    assert usual < unusual
    assert model.predict_samples(x, 2).shape == (2, *x.shape)
    assert model.decode(model.encode(x)).shape == x.shape


@not_on_tensorflow
def test_a_recommender_fits_sparse_rows_and_recommends_unseen_items(tmp_path):
    x = scipy.sparse.csr_array((X[:192].reshape(64, 12) > np.linspace(0, 2, 12)).astype("float32"))
    assert_learns(model := recommender(12, 2, hidden=(8,)), x, validation_data=x[:32])
    assert model.jit_compile == (BACKEND == "jax")
    items, _ = reloaded(model, tmp_path).recommend(x, top=2)
    assert not np.take_along_axis(x.toarray(), items, axis=1).any()


@not_on_tensorflow
def test_an_ensemble_averages_its_members_and_keeps_large_offsets(tmp_path):
    members = [mlp_regressor(4, hidden=(8,), dropout="none") for _ in range(2)]
    model = reloaded(Ensemble(members, ArrayEncoder((4,), [1e9] * 4)), tmp_path)
    expected = np.mean([to_numpy(member(ROWS))[:, 0] for member in members], axis=0)
    result = model.predict_distribution(ROWS.astype("float64") + 1e9, samples=2)
    np.testing.assert_allclose(result.mean, expected, atol=1e-4)


@not_on_tensorflow
def test_a_pruned_network_is_smaller_and_is_saved(tmp_path):
    model = mlp_classifier(4, 2, hidden=(16,), num_examples=64)
    search = Search(model, share=0.3, steps=20, learning_rate=0.02)
    search.compile(keras.optimizers.Adam(0.02))
    search.fit(ROWS, CLASSES, epochs=10, verbose=0)
    assert search.chain.share(search.best_widths()) == pytest.approx(0.3, abs=0.1)
    small = cut(model, search, search.best_widths())
    np.testing.assert_array_equal(to_numpy(reloaded(small, tmp_path)(ROWS)), to_numpy(small(ROWS)))


@not_on_tensorflow
def test_held_out_rows_steer_the_entropy_weight():
    model = mlp_classifier(4, 2, hidden=(8,), entropy_weight="auto")
    history = assert_learns(model, ROWS, CLASSES, batch_size=3, validation_split=0.25)
    assert history["entropy_weight"][-1] != history["entropy_weight"][0]


@pytest.mark.skipif(backend.widest_float == "float32", reason="By default JAX has no float64")
def test_the_likelihood_of_a_large_count_is_precise():
    y, mean, size = ops.array([1e6]), 1.1e6, 100
    nll = Counts().nll(y, ops.log(ops.array([mean])), ops.array([size**-0.5]))
    assert to_numpy(nll) == pytest.approx(-nbinom.logpmf(1e6, size, size / (size + mean)), abs=1e-3)


@on_torch
def test_tensors_and_data_loaders_serve_as_arrays_do():
    import torch

    x, y = torch.tensor(ROWS, dtype=torch.float64), torch.tensor(CLASSES)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=10)
    model = mlp_classifier(4, 2, hidden=(8,), entropy_weight="auto")
    assert_learns(model, loader, validation_data=loader, shuffle=False)
    assert_learns(model, x, y, validation_split=0.25)
    means = []
    for data in [(ROWS, CLASSES), (loader,), (x.requires_grad_(), y)]:
        model.calibrate(*data)
        means.append(model.predict_distribution(data[0], samples=4).mean)
    np.testing.assert_allclose(means[1:], [means[0]] * 2, atol=1e-3)


@on_torch
def test_a_saved_model_names_no_class_that_only_pytorch_can_import(tmp_path):
    model = mlp_regressor(4, hidden=(8,))
    model.network.compile("sgd", "mse")
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()))
    model.save(tmp_path / "model.keras")
    assert b"torch" not in zipfile.ZipFile(tmp_path / "model.keras").read("config.json")


@on_torch
def test_a_data_loaders_examples_are_counted():
    from torch.utils import data

    from keras_lbd.models.engine.data import count_examples

    rows = list(zip(ROWS, CLASSES, strict=True))
    counts = {
        64: data.DataLoader(rows, 10, shuffle=True, drop_last=True),
        20: data.DataLoader(rows, 8, sampler=data.SubsetRandomSampler(range(20))),
        5: data.DataLoader(rows, batch_sampler=[[0, 1], [2, 3, 4]]),
        7: data.DataLoader([(ROWS[:4], CLASSES[:4]), (ROWS[:3], CLASSES[:3])], None),
    }
    assert [count_examples(loader, 0) for loader in counts.values()] == list(counts)
    part = data.DistributedSampler(rows, num_replicas=2, rank=0)
    assert count_examples(data.DataLoader(rows, 8, sampler=part), 0) == 64
