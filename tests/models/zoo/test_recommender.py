import keras
import numpy as np
import pytest
from scipy import stats
from scipy.sparse import csr_array
from scipy.special import softmax

from keras_lbd.layers import kl_divergence
from keras_lbd.models import recommender
from keras_lbd.models.likelihoods.categorical import Multinomial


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
