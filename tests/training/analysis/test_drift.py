import numpy as np
import pytest
from scipy import stats

from keras_lbd.training.analysis import drift
from keras_lbd.training.analysis.drift import GAP, OTHER, Comparison, Histogram, Levels, Reference


def findings(training, batch, flagged=0):
    reference = Reference.from_text(Reference.of(training, {}, 500, []).to_text())
    comparison, rows = Comparison(reference), len(next(iter(batch.values())))
    for part in np.array_split(np.arange(rows), 2):
        comparison.add({name: cells[part] for name, cells in batch.items()}, {})
    return {each.name: each for each in comparison.findings(rows, flagged, 0.01)}


def test_the_tests_are_scipys():
    old, new = np.array([30, 50, 20]), np.array([15, 40, 45])
    ranks = (np.cumsum(old + new) - (old + new) / 2) / 200
    samples = (np.repeat(range(3), counts) for counts in (old, new))
    expected = stats.mannwhitneyu(*samples, use_continuity=False).pvalue
    assert drift._rank_p_value(old, new, ranks) == pytest.approx(expected)
    fisher = stats.fisher_exact([[3, 97], [12, 68]], "less").pvalue
    assert drift.more_often_p_value(3, 100, 12, 80) == pytest.approx(fisher)
    assert drift.exact_p_value(np.array([3]), 100, np.array([12]), 80) == pytest.approx(2 * fisher)
    np.testing.assert_allclose(drift.holm([0.03, 0.001, 0.02]), [0.04, 0.003, 0.04])


@pytest.mark.parametrize(("training_rows", "rows"), [(60, 20_000), (1000, 10), (1000, 1000)])
def test_p_values_are_honest_for_awkward_columns(training_rows, rows):
    random = np.random.default_rng(0)
    kinds = {
        "skewed": lambda n: random.lognormal(0, 2, n),
        "rare": lambda n: 1.0 * (random.random(n) < 0.01),
        "gappy": lambda n: np.where(random.random(n) < 0.3, np.nan, random.poisson(1, n)),
        "long tail": lambda n: random.zipf(1.2, n).astype(str),
    }
    for name, draw in kinds.items():
        pairs = ((Histogram.of(draw(training_rows)), draw(rows)) for _ in range(60))
        p_values = [drift.p_value(old, old.emptied().plus(new)) for old, new in pairs]
        assert np.mean(np.less(p_values, 0.05)) <= 0.1, name


def test_it_names_what_changed_and_nothing_else():
    random = np.random.default_rng(0)
    old, new = ({f"x{i}": random.normal(size=1000) for i in range(20)} for _ in range(2))
    new["x0"] += 0.3
    new["x1"] *= 1.5
    new["x2"][:30] = np.nan
    old["kind"], new["kind"] = np.tile(["a", "b"], 500), np.tile(["a", "b", "b", "new"], 250)
    old["flag"], new["flag"] = np.zeros(1000), np.repeat([0.0, 1.0], [970, 30])
    found = findings(old, new, flagged=100)
    drifted = {name for name, each in found.items() if each.drifted}
    assert drifted == {"x0", "x1", "x2", "kind", "flag", "unfamiliar"}
    shift = (new["x0"].mean() - old["x0"].mean()) / old["x0"].std()
    assert found["x0"].shift == pytest.approx(shift)
    assert found["x0"].effect == pytest.approx(stats.ks_2samp(old["x0"], new["x0"])[0], abs=0.02)
    assert found["x2"].change == "(missing): 0.0% -> 3.0%"
    assert found["kind"].change == "(other): 0.0% -> 25.0%"


def test_rounding_to_float32_moves_no_row():
    values = np.tile([0.1, 0.2, 0.7], 50)
    histogram = Histogram.of(values)
    assert histogram.emptied().plus(values.astype("float32")).counts == histogram.counts


def test_a_category_may_be_named_like_a_cell():
    cells = Levels(np.repeat([0, 2, 3], [2, 5, 7]), [GAP, OTHER, GAP, OTHER])
    histogram = Histogram.of(cells)
    assert histogram.emptied().plus(cells).counts == histogram.counts == [2, 0, 5, 7]
