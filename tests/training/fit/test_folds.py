import numpy as np
import pandas as pd
import pytest

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.fit.plan import make_plan


def plan_for(rows, **settings):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 3)), columns=list("aby"))
    config = RunConfig.from_settings({"data": "table", "target": "y", **settings})
    return make_plan(config, load_dataset(config, table))


@pytest.mark.parametrize("rows", [15, 50, 200])
def test_a_small_tables_rows_are_each_scored_by_a_member_that_never_used_them(rows):
    plan = plan_for(rows)
    for fold in plan.rows.folds:
        assert len(fold.validation)
        assert not set(fold.conformal) & {*fold.fit, *fold.validation}
        assert not set(fold.validation) & set(fold.fit)
    scored = np.concatenate([fold.conformal for fold in plan.rows.folds])
    assert sorted(scored) == list(range(len(plan.dataset.train)))


def test_an_older_config_keeps_its_folds():
    folds = plan_for(50, format_version=2).rows.folds
    assert all(set(fold.conformal) <= set(fold.validation) for fold in folds)


def test_a_level_that_the_rows_cannot_support_is_met_with_the_one_that_they_can():
    (note,) = plan_for(50, level=0.99).notes
    assert "The 40 held-out rows support levels up to 0.975, and --level 0.99 needs 99." in note
    assert not plan_for(50, level=0.975).notes
