"""Learn then Test on scores whose true risk is known."""

import math

import numpy as np
import pytest
from keras import ops
from scipy import stats
from scipy.special import expit

from keras_lbd.models import mlp_classifier
from keras_lbd.models.posthoc.risk import Bounds, RiskControl, fewest_rows, p_values
from keras_lbd.models.posthoc.risk_counts import Design, class_counts, number_counts


def binary(p, y, **design):
    return class_counts(np.c_[1 - p, p], np.asarray(y, int), Design(len(p), **design))


def test_p_values_are_binomial():
    errors = np.arange(201)
    np.testing.assert_allclose(p_values(errors / 200, 200, 0.1), stats.binom.cdf(errors, 200, 0.1))


@pytest.mark.parametrize(("rows", "is_enough"), [(44, False), (45, True)])
def test_five_percent_takes_45_rows_without_an_error(rows, is_enough):
    stored = binary(np.linspace(0.9, 0.99, rows), np.ones(rows))
    control = RiskControl(stored, Bounds(0.05, min_recall=0.95, recall_class=1))
    assert fewest_rows(0.05, 0.9) == 45
    assert control.accept_threshold() == (-math.inf if is_enough else math.inf)
    assert control.recall_threshold() == pytest.approx(0.9 * is_enough, abs=1e-4)


def test_one_sure_mistake_does_not_end_the_sequence():
    p = np.linspace(0.999, 0.99, 2000)
    assert RiskControl(binary(p, np.arange(2000) > 0), Bounds(0.02)).accept_threshold() < 0.99


def test_both_bounds_fail_as_seldom_as_stated_and_are_not_idle():
    """With uniform probabilities, a confidence of t has the error (1 - t) / 2, and misses t^2."""
    random, found = np.random.default_rng(0), []
    for _ in range(200):
        p = random.random(1000)
        bounds = Bounds(0.1, min_recall=0.9, recall_class=1)
        control = RiskControl(binary(p, random.random(1000) < p), bounds)
        found.append(
            [(1 - min(control.accept_threshold(), 1)) / 2, control.recall_threshold() ** 2]
        )
    assert (np.mean(np.greater(found, 0.1), axis=0) <= 0.13).all()
    assert (np.median(found, axis=0) > 0.07).all()


@pytest.mark.parametrize(
    ("design", "worth"),
    [
        ({}, 1000),
        ({"groups": np.arange(1000) // 50}, 20),
        ({"weights": np.r_[np.full(10, 99.0), np.ones(990)]}, 1980**2 / (10 * 99**2 + 990)),
        ({"unfamiliar_share": 0.2}, 800),
    ],
)
def test_rows_without_an_error_count_by_their_groups_and_weights(design, worth):
    stored = binary(np.linspace(0.9, 0.99, 1000), np.ones(1000), **design)
    assert RiskControl(stored, Bounds()).error_counts().rows[-1] == pytest.approx(worth)


def test_errors_that_come_in_one_period_count_for_less():
    p, y = np.full(1200, 0.9), np.arange(1200) >= 60
    mixed = np.random.default_rng(0).permutation(1200)
    together, apart = (
        RiskControl(binary(p, y, times=times), Bounds(0.08)) for times in (np.arange(1200), mixed)
    )
    assert (together.accept_threshold(), apart.accept_threshold()) == (math.inf, -math.inf)


@pytest.mark.parametrize(("tolerance", "is_relative"), [(1.5, False), (0.12, True), (25, False)])
def test_a_regressors_counts_are_exact_at_any_round_tolerance(tolerance, is_relative):
    random = np.random.default_rng(0)
    mean, std = random.uniform(5, 20, 500), random.lognormal(0, 0.5, 500)
    y = random.normal(mean, std)
    stored = number_counts({"mean": mean, "std": std}, y, Design(500))
    counts = RiskControl(stored, Bounds(0.1, tolerance, is_relative)).error_counts()
    is_wrong = np.abs(y - mean) > tolerance * (np.abs(y) if is_relative else 1)
    scores = -std / (mean if is_relative else 1)
    np.testing.assert_allclose(counts.errors, [is_wrong[scores >= t].mean() for t in counts[0]])


def test_an_ensemble_accepts_the_share_that_its_members_did_on_its_own_scale():
    random, members = np.random.default_rng(0), np.arange(2000) % 2
    noise, fresh = random.lognormal(0, 0.5, (2, 2000))
    predicted = {"mean": np.zeros(2000), "std": noise * (1 + 9 * members)}
    together = {"mean": np.zeros(2000), "std": fresh / 100}
    stored = number_counts(
        predicted, random.normal(0, noise), Design(2000, members=members), together
    )
    is_accepted = RiskControl(stored, Bounds(0.05, 1.5)).accept(together)
    assert is_accepted.mean() > 0.35
    assert 2 * stats.norm.cdf(-1.5 / fresh[is_accepted]).mean() < 0.05


def test_a_recall_overrules_the_likeliest_class_and_adds_to_the_costs():
    p = np.linspace(0.2, 0.3, 45)
    stored = class_counts(np.c_[0.9 - p, np.full(45, 0.1), p], np.full(45, 2), Design(45))
    mean = np.float32([[0.7, 0.05, 0.25], [0.6, 0.3, 0.1], [0.85, 0.0, 0.15]])
    for costs, decisions in (((), [2, 0, 0]), ((1, 3, 1), [2, 1, 0]), ((1, 1, 9), [2, 2, 2])):
        control = RiskControl(stored, Bounds(min_recall=0.95, recall_class=2), costs)
        assert control.preferences({"mean": mean}).argmax(axis=1).tolist() == decisions
        in_a_graph = control.preferences({"mean": ops.array(mean)}, ops)
        assert ops.convert_to_numpy(in_a_graph).argmax(axis=1).tolist() == decisions


def test_a_calibrated_model_of_your_own_keeps_to_a_bound_and_accepts_no_far_row():
    random = np.random.default_rng(0)
    x = random.normal(size=(8000, 2)).astype("float32")
    y = (random.random(8000) < expit(4 * x[:, 0])).astype(int)
    model = mlp_classifier(2, num_classes=2, hidden=(8,))
    with pytest.raises(ValueError, match="keeps no counts"):
        model.predict_distribution(x[:2]).accept(0.05)
    model.compile(optimizer="adam")
    model.fit(x[:2000], y[:2000], epochs=6, verbose=0)
    model.calibrate(x[2000:4000], y[2000:4000])
    result = model.predict_distribution(x[4000:])
    is_accepted = result.accept(0.08, confidence=0.99)
    assert is_accepted.mean() > 0.4
    assert (result.mean.argmax(axis=1) != y[4000:])[is_accepted].mean() < 0.08
    assert result.decision({1: 0.95}, confidence=0.99)[y[4000:] == 1].mean() > 0.95
    assert not model.predict_distribution(x[:20] + np.float32([50, 0])).accept(0.4).any()
