import numpy as np
import pandas as pd
import pytest

from keras_lbd.layers.gates import gates_of
from keras_lbd.training.config.run_config import RunConfig, migrate
from keras_lbd.training.data.sources import TABLE_IN_MEMORY, load_dataset
from keras_lbd.training.fit.encoding import encode_rows
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.fit.screening import are_related


def plan_of(target, noise=20, **settings):
    random = np.random.default_rng(0)
    x = pd.DataFrame(random.normal(size=(800, 4 + noise))).add_prefix("x")
    x["town"], x["colour"] = random.choice(list("abc"), (2, len(x)))
    config = RunConfig(TABLE_IN_MEMORY, target="y", **settings)
    table = x.assign(y=target(x, random.normal(size=len(x))))
    return make_plan(config, load_dataset(config, table))


@pytest.mark.parametrize(
    ("target", "related"),
    [
        (lambda x, e: x.x0 + np.cos(2 * x.x1) + (x.town == "b") + e / 2, {"x0", "x1", "town"}),
        (lambda x, e: 30 * x.x0 + x.x1 + e, {"x0", "x1"}),
        (lambda x, e: x.x0 + e * np.exp(x.x1 / 2), {"x0", "x1"}),
        (lambda x, e: np.where(x.x0 * x.x1 + e / 4 > 0, "yes", "no"), {"x0", "x1"}),
    ],
    ids=["curves and categories", "beside a strong column", "the spread", "only together"],
)
def test_the_columns_that_matter_are_kept_and_the_noise_is_found(target, related):
    unrelated = set(plan_of(target).rows.unrelated)
    assert not unrelated & related
    assert len(unrelated) >= 26 - len(related) - 3


def test_unrelated_columns_get_no_bins_and_low_gates():
    plan = plan_of(lambda x, e: x.x0 + e)
    encoder = plan.rows.encoder
    assert {x.name for x in encoder.measured if not x.edges} == set(plan.rows.unrelated) - {
        "town",
        "colour",
    }
    np.testing.assert_array_equal(plan.rows.features, encode_rows(encoder, plan.rows.raw))
    names = np.array([x.name for x in encoder.read_order])[encoder.owners()]
    is_low = np.asarray(gates_of(plan.build()).keep()) < 0.1
    assert set(names[is_low]) == set(plan.rows.unrelated)


def test_a_few_unrelated_columns_and_an_older_config_are_left_alone():
    assert not plan_of(lambda x, e: x.x0 + e, noise=0).rows.unrelated
    older = migrate({"format_version": 2})
    assert not plan_of(lambda x, e: x.x0 + e, **older).rows.unrelated


def test_noise_is_seldom_taken_for_related():
    found = []
    for seed in range(40):
        x = np.random.default_rng(seed).normal(size=(200, 31))
        columns = [(np.digitize(each, [-1, 0, 1]), each) for each in x.T[1:]]
        found.append(are_related(columns, x[:, :1]).sum())
    assert np.mean(found) < 0.5


def test_many_weak_columns_are_not_taken_for_noise():
    plan = plan_of(lambda x, e: x.filter(like="x").sum(axis=1) + e, noise=96)
    assert not plan.rows.unrelated
