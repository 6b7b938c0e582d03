import numpy as np
import pytest

from keras_lbd.models import mlp_classifier, mlp_regressor
from keras_lbd.models.likelihoods.regression import Gaussian, NegativeBinomial
from keras_lbd.models.posthoc.limits import ArrayLimits
from keras_lbd.models.zoo.mlp import gated
from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.warm_start import (
    Answers,
    Growth,
    Rehearsal,
    Shift,
    _joined_limits,
    grown,
    still_holds,
    within_range,
)

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(400, 3)).astype("float32")
NOISE = RANDOM.normal(size=400)


def test_a_grown_network_answers_as_before_whatever_its_new_inputs_hold():
    old = gated(mlp_classifier(3, 2, hidden=(8,), input_rate=0.1), [0, 1, 1])
    new = grown(old, Growth([2], inserted=[1, 3], like=[0, 1], handicap=50))
    probabilities = np.asarray(new(np.insert(X, [1, 3], 7, axis=1)))
    np.testing.assert_allclose(probabilities[:, :2], old(X), atol=1e-6)
    assert probabilities.shape == (400, 4)


def test_a_shift_moves_the_predictions_and_leaves_the_weights():
    likelihood = Gaussian({"shift": 10.0, "scale": 2.0})
    old = mlp_regressor(3, likelihood=likelihood, hidden=(8,))
    new = grown(old, Growth([0], shifts=[Shift(2.0, 1.4)]))  # 10 + 2 * (2 + 1.4 z) = 1.4 y
    np.testing.assert_allclose(new(X), 1.4 * np.asarray(old(X)), rtol=1e-5)
    for ours, theirs in zip(new.get_weights(), old.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(("offset", "ratio"), [(0, 1), (3, 1), (0, 1.4), (0, 1000), (-9, 1.5)])
def test_the_shift_of_a_target_is_recovered(offset, ratio):
    centres = X[:, 0].astype("float64")
    answers = Answers(centres, np.full(400, 0.2), Gaussian({"shift": 10.0, "scale": 2.0}))
    shift = answers.fit_shift(offset + ratio * (10 + 2 * (centres + 0.2 * NOISE)))
    assert (shift == Shift()) == ((offset, ratio) == (0, 1))
    assert shift.factor == pytest.approx(ratio, rel=0.03)
    assert 10 + 2 * shift.offset == pytest.approx(offset + 10 * ratio, rel=0.01)


def test_counts_shift_by_a_ratio():
    answers = Answers(X[:, 0] / 2 + 2.0, np.full(400, 0.1), NegativeBinomial())
    shift = answers.fit_shift(np.random.default_rng(0).poisson(1.4 * np.exp(answers.centres)))
    assert (np.exp(shift.offset), shift.factor) == (pytest.approx(1.4, rel=0.05), 1)


def test_a_sample_covers_its_own_distribution_and_not_what_it_leaves_out():
    others, options = np.random.default_rng(1).normal(size=(2000, 3)), (np.arange(3), np.False_)
    assert within_range(others, X, *options).all()
    covered = within_range(others, X[X[:, 0] < 0], *options)
    assert covered[others[:, 0] < -0.1].mean() > 0.98
    assert not covered[others[:, 0] > 0.1].any()


def test_old_answers_are_distrusted_only_where_they_err():
    assert (still_holds(NOISE[:, None], X, X) == 1).all()
    trust = still_holds((NOISE + 3 * (X[:, 0] > 0))[:, None], X, X)
    assert trust[X[:, 0] > 0.5].mean() < 0.01 < 0.3 < trust[X[:, 0] < -1].mean()


def test_errors_on_new_ground_change_no_old_answer():
    def answers(x):
        return [Answers(x[:, 1].astype("float64"), np.full(len(x), 0.2), Gaussian())]

    pool = np.random.default_rng(1).uniform(-1, 1, (2000, 3))
    new = np.random.default_rng(2).uniform([2, -1, -1], [3, 1, 1], (400, 3))
    rows = Rows(new, new[:, 1] + 5 + 0.2 * NOISE)
    rehearsal = Rehearsal.of(pool, answers(pool), rows, answers(new), None, [])
    assert rehearsal.trust == 1
    np.testing.assert_array_equal(rehearsal.answers[0].centres, pool[:, 1])


def test_a_change_in_one_region_leaves_the_answers_for_the_others():
    def answers(x):
        return [Answers(x[:, 1].astype("float64"), np.full(len(x), 0.2), Gaussian())]

    pool = np.random.default_rng(1).normal(size=(2000, 3))
    rows = Rows(X, X[:, 1] + 0.8 * (X[:, 0] > 0) + 0.2 * NOISE)
    rehearsal = Rehearsal.of(pool, answers(pool), rows, answers(X), None, [])
    x, labels = rehearsal.features, rehearsal.answers[0].centres
    assert (x[:, 0] > 0.3).mean() < 0.02
    assert (labels == x[:, 1])[x[:, 0] < -0.3].mean() > 0.98
    assert rehearsal.trust > 0.2


def test_a_model_without_limits_gets_none_from_the_new_rows_alone():
    limits, _ = ArrayLimits.fit(np.random.default_rng(0).random((50, 1, 2)), 0.01)
    assert _joined_limits(None, limits, None, None) is None
