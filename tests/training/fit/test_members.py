from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from threadpoolctl import threadpool_info, threadpool_limits

from keras_lbd.training.config.run_config import RunConfig, merge_settings
from keras_lbd.training.data.sources import data_lacks, load_dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation.baselines import predict_baselines
from keras_lbd.training.fit import members
from keras_lbd.training.fit.folds import backtest_folds
from keras_lbd.training.fit.members import FoldTrainer, fit_model, make_checkpoints
from keras_lbd.training.fit.plan import make_plan


def plan_for(table, **settings):
    config = RunConfig("houses", target="price", **settings)
    return make_plan(config, load_dataset(config, table))


@pytest.mark.parametrize("folds", [1, 5])
def test_copies_of_a_row_are_never_on_both_sides_of_a_fold(make_houses, folds):
    houses = make_houses(100).drop(columns="id")
    plan = plan_for(houses.loc[houses.index.repeat(3)], folds=folds)
    groups = plan.dataset.train.groups
    assert len(plan.rows.folds) == folds
    for fold in plan.rows.folds:
        assert not set(groups[fold.fit]) & set(groups[np.r_[fold.validation, fold.conformal]])
        assert folds > 1 or not set(groups[fold.validation]) & set(groups[fold.conformal])


def test_a_time_column_governs_the_test_rows_and_the_calibration_rows(make_houses):
    plan = plan_for(make_houses(200), split_by="sold", folds=1)
    sold = plan.dataset.train.x["sold"]
    assert plan.looks_ahead
    for fold in backtest_folds(plan.rows.raw, plan.config):
        assert sold[fold.fit].max() < sold[np.r_[fold.validation, fold.conformal]].min()
    assert sold.max() < plan.dataset.test.x["sold"].min()


@pytest.mark.slow
def test_a_seed_gives_one_model_whatever_the_test_rows(make_houses):
    plan = plan_for(make_houses(100), epochs=1, folds=2, hidden=8, dropout="none")
    other = make_plan(plan.config, replace(plan.dataset, test=plan.dataset.test[:1]))
    first, second = (fit_model(each)[0] for each in (plan, other))
    assert first.calibration == second.calibration
    for ours, theirs in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    # With no dropout, this is a deep ensemble: its members' disagreement is all the spread.
    assert np.median(first.predict_distribution(plan.dataset.test.x).epistemic_std) > 100


def test_all_members_share_one_trace_of_the_training_step(make_houses):
    config = RunConfig("houses", target="town", epochs=1, folds=2, hidden=8, dropout="none")
    plan = make_plan(config, load_dataset(config, make_houses(100)))
    worker, traces = FoldTrainer(plan, plan.build()), []
    step = worker.network.train_step
    worker.network.train_step = lambda batch: traces.append(batch) or step(batch)
    for number, checkpoint in enumerate(make_checkpoints(plan)):
        worker.train(plan.build(), number, [], checkpoint)
    assert len(traces) == 1


def test_divergence_stops_the_fit(make_houses):
    plan = plan_for(make_houses(50), folds=1, optimizer="sgd", learning_rate=1e20)
    with pytest.raises(UserError, match="diverged: the loss became nan in epoch 1"):
        fit_model(plan)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"activation": "rellu"}, "Did you mean 'relu'"), ({"target_transform": "log"}, "one is -5")],
)
def test_mistakes_show_before_training(make_houses, settings, message):
    houses = make_houses(50)
    houses.loc[0, "price"] = -5
    with pytest.raises(UserError, match=message):
        plan_for(houses, **settings)


def test_the_boosting_baseline_is_scikit_learns_default(make_houses):
    from sklearn.ensemble import HistGradientBoostingRegressor

    plan = plan_for(make_houses(300)[["Area (m²)", "seed", "price"]])
    train, test = plan.dataset.train, plan.dataset.test
    model = HistGradientBoostingRegressor().fit(np.column_stack(list(train.x.values())), train.y)
    found = predict_baselines(train, test.x, 0, plan.rows.encoder)["boosting"]
    np.testing.assert_allclose(found, model.predict(np.column_stack(list(test.x.values()))))


def test_the_boosting_baseline_runs_on_one_thread(make_houses):
    from sklearn.ensemble import HistGradientBoostingRegressor as Boosting

    def openmp_threads():
        return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "openmp"}

    plan, seen, fit = plan_for(make_houses(60)), [], Boosting.fit
    with pytest.MonkeyPatch.context() as patch, threadpool_limits(4, "openmp"):
        patch.setattr(
            Boosting, "fit", lambda *a, **k: seen.append(openmp_threads()) or fit(*a, **k)
        )
        predict_baselines(plan.dataset.train, plan.dataset.test.x, 0, plan.rows.encoder)
        assert [*seen, openmp_threads()] == [{1}, {4}]


@pytest.mark.parametrize(
    ("settings", "min_rate"),
    [({"folds": 1}, 0.1), ({"folds": 5}, 0), ({"folds": 1, "format_version": 2}, 0)],
)
def test_only_a_single_classifier_of_a_new_run_has_a_floor(make_houses, settings, min_rate):
    houses = make_houses(300)
    houses["price"] = np.where(houses["price"] > houses["price"].median(), "dear", "cheap")
    given = {"data": "houses", "target": "price", "random_split": True, "hidden": 4}
    config = RunConfig.from_settings(given | settings)
    plan = make_plan(config, load_dataset(config, houses))
    assert plan.build().get_config()["min_rate"] == min_rate


@pytest.mark.parametrize("unit", [1e-3, 1e5])
def test_a_regressor_is_precise_by_its_share_explained_whatever_the_unit(unit):
    x = np.random.default_rng(0).normal(size=(400, 2))
    table = pd.DataFrame({"a": x[:, 0], "y": unit * x[:, 1]})
    config = RunConfig("table", target="y")
    plan = make_plan(config, load_dataset(config, table))
    spread = plan.rows.raw.y.std()
    explained = [norm(scale=spread * (1 - share) ** 0.5).entropy() for share in (0.92, 0.9)]
    assert explained[0] < members._precise_nll(plan) < explained[1]


def test_only_the_default_patience_adapts(make_houses):
    assert plan_for(make_houses(100)).config.adaptive_patience
    assert not plan_for(make_houses(100), patience=3).config.adaptive_patience


def plan_of_numbers(rows, columns, config=None):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, columns + 1))).add_prefix("x")
    config = config or RunConfig("table", target="x0")
    return make_plan(config, load_dataset(config, table))


def test_a_larger_regressor_must_be_more_precise_to_run_on():
    plan = plan_of_numbers(3000, 2)
    spread = plan.rows.raw.y.std()
    explained = [norm(scale=spread * (1 - share) ** 0.5).entropy() for share in (0.99, 0.98)]
    assert explained[0] < members._precise_nll(plan) < explained[1]


@pytest.mark.parametrize(
    ("rows", "columns", "rate"), [(2000, 4, 0.05), (3000, 4, 0), (3000, 20, 0.05)]
)
def test_a_table_has_input_dropout_unless_its_rows_are_ample(rows, columns, rate):
    assert plan_of_numbers(rows, columns).config.input_rate == rate


def test_a_repeated_run_keeps_its_input_dropout_on_ample_rows():
    stored = {"data": "table", "target": "x0", "model": "mlp", "rate": 0.1, "input_rate": 0.05}
    config = merge_settings(stored, {"seed": 1}, data_lacks)
    assert plan_of_numbers(3000, 4, config).config.input_rate == 0.05


@pytest.mark.slow
def test_joined_batches_train_the_network_that_single_ones_do(make_houses, monkeypatch):
    monkeypatch.setattr(members, "_MIN_XLA_STEPS", 0)
    plan = plan_for(make_houses(300), folds=1, epochs=2)
    (joined,), network = members.fit_members(plan)
    assert network.jit_compile
    in_blocks = members.training_batches
    monkeypatch.setattr(members, "training_batches", lambda *given: in_blocks(*given).batches)
    (single,), _ = members.fit_members(plan)
    for ours, theirs in zip(joined.get_weights(), single.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("rows", "columns", "bins"), [(3000, 32, 16), (3000, 33, 8), (7000, 33, 16)]
)
def test_many_columns_get_fewer_bins_unless_the_rows_are_ample(rows, columns, bins):
    assert plan_of_numbers(rows, columns).config.bins == bins
