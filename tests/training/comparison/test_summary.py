import numpy as np
import pytest
from scipy import stats

from keras_lbd.training.comparison.methods import parse_variants
from keras_lbd.training.comparison.summary import holm, judge
from keras_lbd.training.errors import UserError


def verdict_on(losses):
    return judge({f"s{index}": dict(enumerate(row)) for index, row in enumerate(losses)})


@pytest.mark.parametrize(
    ("strategies", "seeds"),
    [(3, 2), (3, 5), *(pytest.param(6, n, marks=pytest.mark.exhaustive) for n in (3, 5))],
)
def test_equal_strategies_rarely_have_a_winner(strategies, seeds):
    trials = np.random.default_rng(0).normal(size=(1000, strategies, seeds))
    assert np.mean([verdict_on(losses).winner is not None for losses in trials]) <= 0.05


def test_two_equal_strategies_have_a_winner_in_five_percent_of_cases():
    """The worst case, where the bound is met exactly, so t is swept through its quantiles."""
    noise = np.array([-1.0, 0.0, 1.0])
    gaps = stats.t(2).ppf((np.arange(1000) + 0.5) / 1000) / np.sqrt(3)
    assert sum(verdict_on([np.zeros(3), gap + noise]).winner is not None for gap in gaps) == 50


def test_a_broken_strategy_loses_and_a_clear_leader_wins():
    random = np.random.default_rng(0)
    noise = random.normal(0, 0.01, (3, 5)) + random.normal(size=5)  # pairing removes the second
    verdict = verdict_on(noise + np.array([[0], [0], [1]]))
    assert (verdict.winner, verdict.ranking[-1], verdict.tied) == (None, "s2", verdict.ranking[1:2])
    assert "It beats s2." in verdict.sentence()
    assert verdict_on(noise + np.array([[1], [0], [1]])).winner == "s1"


def test_a_difference_is_scipys_paired_test():
    best, rival = [0.1, 0.3, 0.2, 0.25], [0.2, 0.35, 0.4, 0.3]
    found, expected = verdict_on([best, rival]).differences["s1"], stats.ttest_rel(rival, best)
    assert (found.low, found.high) == pytest.approx(expected.confidence_interval())
    assert found.p_value == pytest.approx(expected.pvalue)


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


@pytest.mark.parametrize("losses", [[[1.0], [2.0]], [[1.0, 2.0], [1.0, 2.0]], [[1.0, 2.0]]])
def test_one_seed_identical_runs_or_no_rival_give_no_winner(losses):
    assert verdict_on(losses).winner is None


def test_variants():
    variants = parse_variants("LBD:arm, mc:tuned,mc:0.10,none")
    assert [x.name for x in variants] == [
        "lbd:arm",
        "mc:0.05",
        "mc:0.1",
        "mc:0.2",
        "mc:0.5",
        "none",
    ]
    assert (variants[0].method.strategy, variants[0].options) == ("lbd", {"estimator": "arm"})


@pytest.mark.parametrize(
    "text",
    [
        "lbd",
        "lbd,lbd",
        "lbd,cm",
        "lbd,mc:arm",
        "lbd,mc:2",
        "lbd,none:0.1",
        "lbd,ensemble:1",
        "lbd,laplace:0.1",
    ],
)
def test_unreadable_variants(text):
    with pytest.raises(UserError):
        parse_variants(text)


@pytest.mark.parametrize(("strategies", "seeds"), [(3, 5), (6, 5)])
def test_equal_strategies_rarely_beat_any_other(strategies, seeds):
    trials = np.random.default_rng(1).normal(size=(500, strategies, seeds))
    claims = [len(verdict_on(losses).tied) < strategies - 1 for losses in trials]
    assert np.mean(claims) <= 0.05 + 0.01  # which is the simulation's own standard error
