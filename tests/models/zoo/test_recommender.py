import tracemalloc

import keras
import numpy as np
import pytest
from keras import ops
from scipy import stats
from scipy.sparse import csr_array
from scipy.special import softmax
from sklearn.linear_model import Ridge

from keras_lbd.layers import kl_divergence
from keras_lbd.models import recommender
from keras_lbd.models.likelihoods.categorical import Multinomial
from keras_lbd.models.zoo import linear_term


def test_the_likelihood_is_multinomial_but_for_the_count_of_orders():
    logits, seen = np.float32([[0.3, -1, 2, 0]]), np.float32([[1, 0, 1, 1]])
    expected = stats.multinomial.logpmf(seen[0], 3, softmax(logits[0].astype(float))) - np.log(6)
    assert float(Multinomial().nll(seen, logits)[0]) == pytest.approx(-expected, rel=1e-5)


def test_the_only_prior_is_a_bernoulli_kl_towards_a_half():
    def kl(rate):
        return float(kl_divergence(recommender(7, 2, hidden=(3,), rate=rate).network, np.inf, 2.0))

    assert kl(0.1) - kl(0.5) == pytest.approx(2 * 7 * stats.entropy([0.1, 0.9], [0.5, 0.5]), 1e-5)


@pytest.mark.slow
def test_it_learns_tastes_from_sparse_rows_and_recommends_only_unseen_items():
    random = np.random.default_rng(0)
    tastes = random.integers(0, 3, 300)
    x = (np.arange(24) // 8 == tastes[:, None]) & (random.random((300, 24)) < 0.6)
    model = recommender(24, 4, hidden=(16,))
    model.compile(keras.optimizers.Adam(0.02))
    model.fit(csr_array(x, dtype="float32"), epochs=10, verbose=0)
    assert model.network.get_layer("item_dropout").rate.shape == (24,)

    items, scores = model.recommend(csr_array(x), top=24)
    has_more = x.sum(axis=1) < 8
    assert np.mean((items[:, 0] // 8 == tastes)[has_more]) > 0.95
    assert (np.diff(scores) <= 0).all()
    for seen, row in zip(x, items, strict=True):
        assert sorted(row) == [-1] * seen.sum() + np.flatnonzero(~seen).tolist()


def users_with_tastes(users, seed=0):
    """Each user has some of the four items of one taste, out of six tastes."""
    random = np.random.default_rng(seed)
    likes = np.arange(24) // 4 == random.integers(0, 6, (users, 1))
    return (random.random((users, 24)) < np.where(likes, 0.7, 0.02)).astype("float32")


def small(**options):
    keras.utils.set_random_seed(0)
    return recommender(24, 2, hidden=(4,), **options)


def linear_weights(model):
    return [ops.convert_to_numpy(weight) for weight in model.linear_term.weights]


def test_each_item_is_a_ridge_regression_on_its_nearest_neighbours(monkeypatch):
    monkeypatch.setattr(linear_term, "_MAX_COUNTED_PAIRS", 5 * 24)  # several blocks
    x, new = users_with_tastes(200), users_with_tastes(7, seed=1)
    x[:, 5] = x[3] = 0
    term = linear_term.LinearTerm(24, neighbours=4)
    term.fit(csr_array(x))
    scores = ops.convert_to_numpy(term.scores(ops.convert_to_tensor(3 * new)))  # counts are as 1

    x = x[x.any(axis=1)]
    shared, sizes = x.T @ x, x.sum(axis=1)
    for item in range(24):
        others = [other for other in range(24) if other != item and shared[item, other] >= 2]
        others.sort(key=lambda other: -shared[item, other] / np.sqrt(shared[other, other]))
        expected = np.zeros(len(new))
        if others := others[:4]:
            scale = np.sqrt(30 + shared[others, others])
            ridge = Ridge(1.0, fit_intercept=False)
            ridge.fit(x[:, others] / scale, x[:, item], np.sqrt(sizes.mean() / sizes))
            expected = ridge.predict(new[:, others] / scale)
        np.testing.assert_allclose(scores[:, item], expected, atol=1e-5)


def test_no_pair_of_items_that_one_user_alone_has_is_stored():
    x = np.zeros((3, 9), "float32")
    x[0, [1, 2, 3, 4]] = x[1, [3, 4, 5]] = x[2, [6, 7, 8]] = 1
    indices, weights = linear_term.neighbour_weights(csr_array(x), 8)
    assert np.argwhere(indices).tolist() == np.argwhere(weights).tolist() == [[0, 3], [0, 4]]


def test_a_large_catalogue_needs_no_matrix_of_all_pairs():
    items = 100_000
    x = csr_array((np.ones(6), ([0, 0, 1, 1, 2, 2], [7, items - 1] * 3)), (50_000, items))
    tracemalloc.start()
    indices, _ = linear_term.neighbour_weights(x, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert indices[0, 7] == items - 1
    assert peak < 50e6


def test_the_blend_that_made_the_hidden_items_is_found():
    random = np.random.default_rng(0)
    parts, shown = random.normal(size=(3, 600, 30)), random.random((600, 30)) < 0.2
    blended = np.where(shown, -np.inf, np.tensordot([1.2, 0.7, 0.1], parts, 1))
    hidden = random.multinomial(200, softmax(blended, axis=1))
    found = linear_term.best_blend(parts, csr_array(shown), csr_array(hidden))
    np.testing.assert_allclose(found, [1.2, 0.7, 0.1], atol=0.02)


def test_the_term_enters_every_sampled_network_and_is_saved(tmp_path):
    x, model = users_with_tastes(200), small()
    x[0] = 0  # this user keeps the VAE's order
    alone = ops.convert_to_numpy(model(x[:5]))
    np.testing.assert_allclose(alone, ops.convert_to_numpy(small(neighbours=0)(x[:5])), rtol=1e-5)
    model.fit_linear_term(x, users_with_tastes(50, seed=1))
    network, linear, popular = linear_weights(model)[-1]
    scores = ops.convert_to_numpy(model.linear_term.scores(ops.convert_to_tensor(x[:5])))
    scores, popularity = scores.clip(0), np.log1p(x.sum(axis=0))
    offsets = linear * np.log1p(20 * scores) - popular * np.outer(
        scores.sum(1).clip(0, 1), popularity
    )
    expected = softmax(network * np.log(alone) + offsets, axis=1)
    np.testing.assert_allclose(ops.convert_to_numpy(model(x[:5])), expected, rtol=1e-4)

    result = model.predict_distribution(x[:5])
    np.testing.assert_allclose(result.mean, expected, rtol=0.5)  # the VAE's alone are all near 1/24
    assert (result.mutual_information[x[:5].any(axis=1)] > 0).all()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded.predict_distribution(x[:5]).mean, result.mean)


class Batches(keras.utils.PyDataset):
    def __init__(self, x):
        super().__init__()
        self.x = x

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return (np.array_split(self.x, 2)[index],)


@pytest.mark.slow
def test_fit_ends_by_fitting_the_term_to_the_training_users_alone():
    x, model, seen = users_with_tastes(120), small(), []
    model.compile(jit_compile=False)
    saving = keras.callbacks.LambdaCallback(
        on_train_end=lambda logs: seen.append(linear_weights(model)), runs_last=True
    )
    best = keras.callbacks.EarlyStopping(restore_best_weights=True)
    model.fit(x, validation_split=0.25, callbacks=[saving, best], verbose=0)
    model.fit_linear_term(csr_array(x[:90]), x[90:])
    tuned = linear_weights(model)
    np.testing.assert_equal(seen[0], tuned)

    model.fit(Batches(x[:90]), verbose=0)
    np.testing.assert_equal(linear_weights(model)[:-1], tuned[:-1])
    assert not np.allclose(linear_weights(model)[-1], tuned[-1])  # with no validation users
    model.fit(Batches(x[:90]), steps_per_epoch=1, verbose=0)
    assert not linear_weights(model)[1].any()


def test_mistakes_with_the_term_are_named():
    with pytest.raises(ValueError, match="`neighbours` must be a count"):
        small(neighbours=-1)
    with pytest.raises(ValueError, match="has no linear term"):
        small(neighbours=0).fit_linear_term(np.ones((2, 24)))
    with pytest.raises(ValueError, match=r"`validation_data` must be of the shape \(users, 24\)"):
        small().fit_linear_term(np.ones((2, 24)), np.ones((2, 23)))


def test_the_weights_of_a_vae_alone_load_into_a_default_recommender(tmp_path):
    alone, default = (recommender(6, latent=2, hidden=(8,), neighbours=n) for n in (0, 300))
    users = np.float32(np.random.default_rng(0).random((40, 6)) < 0.5)
    default.fit_linear_term(users)
    alone.save_weights(tmp_path / "alone.weights.h5")
    default.load_weights(tmp_path / "alone.weights.h5")
    np.testing.assert_allclose(default(users), alone(users), atol=1e-6)
