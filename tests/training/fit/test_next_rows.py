"""Models for later rows and for new groups."""

from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import keras_lbd
from keras_lbd.sklearn import LBDRegressor
from keras_lbd.training.analysis.explain import Columns
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.data.sources import TABLE_IN_MEMORY, load_dataset
from keras_lbd.training.data.tables.loading import new_inputs
from keras_lbd.training.fit.folds import backtest_folds
from keras_lbd.training.fit.members import fit_members, fit_model, make_checkpoints
from keras_lbd.training.fit.next_rows import ModelFitter
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.reports.result import evaluate

TINY = {"folds": 1, "epochs": 3, "hidden": (16,), "baselines": False, "explain": False}


def planned(table, target, **settings):
    config = RunConfig(TABLE_IN_MEMORY, target=target, **TINY | settings)
    return make_plan(config, load_dataset(config, table))


def days(demand):
    noise = np.random.default_rng(0).normal(0, 5, len(demand))
    dates = pd.date_range("2023-01-01", periods=len(demand)).strftime("%Y-%m-%d")
    return pd.DataFrame({"date": dates, "demand": demand + noise})


def visits(seed, first_id, people=60):
    """Each person has a level of their own, and an age that gives them away but tells nothing."""
    random, own = np.random.default_rng(seed), np.random.default_rng(first_id)
    person = np.repeat(np.arange(people), 20)
    items = random.normal(size=len(person))
    spend = own.normal(0, 10, people)[person] + 3 * items + random.normal(size=len(person))
    age = own.uniform(18, 80, people).round(1)[person]
    table = {"customer_id": first_id + 7 * person, "age": age, "items": items, "spend": spend}
    return pd.DataFrame(table).assign(large=np.where(spend > 0, "yes", "no"))


def inputs(plan, table):
    schema = plan.dataset.spec.schema
    return new_inputs(table[[column.name for column in schema.columns]], schema)


def covered(prediction, y):
    lower, upper = prediction.interval(0.9)
    return np.mean((lower <= y) & (y <= upper)), np.mean(upper - lower)


def test_backtests_look_ahead_and_members_learn_the_newest_rows():
    plan = planned(days(np.arange(300.0)), "demand", folds=5)
    times = plan.rows.raw.groups
    backtests = backtest_folds(plan.rows.raw, plan.config)
    assert len(backtests) == 3
    for fold in backtests:
        assert max(times[fold.fit].max(), times[fold.gating].max()) < times[fold.conformal].min()
        assert len(fold.conformal) == len(plan.dataset.test)
    assert all(times.argmax() in fold.fit for fold in plan.rows.folds)


def test_a_later_date_is_encoded_as_the_last_one_but_for_its_cycles():
    encoder = planned(days(np.arange(100.0)), "demand").rows.encoder
    dates = np.array(["2023-03-21", "2033-03-22", "2033-03-23"])  # two Tuesdays and a Wednesday
    last, far, next_day = encoder.encode({"date": dates}).numpy()
    np.testing.assert_allclose(far, last, atol=1e-5)
    assert next_day[0] == last[0]
    assert not np.allclose(next_day, last)


def test_an_older_config_keeps_its_blocks_of_time():
    table = days(np.arange(300.0))
    plan = planned(table, "demand", split_by="date", folds=5, time_and_groups=False)
    assert not plan.refits
    assert plan.rows.encoder.columns[0].latest is None
    assert all(np.ptp(fold.conformal) < len(table) / 5 for fold in plan.rows.folds)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_estimator_allows_for_the_error_of_looking_ahead():
    table = days(np.arange(340.0))
    model = LBDRegressor(folds=1, epochs=3, hidden=(16,)).fit(
        table[["date"]][:300], table.demand[:300]
    )
    assert covered(model.predict_distribution(table[["date"]][300:]), table.demand[300:])[0] > 0.85


@pytest.mark.exhaustive
def test_the_delivered_model_has_learned_the_test_rows_and_the_scored_one_has_not(store):
    table = days(np.where(np.arange(310) < 250, 500.0, 700.0))
    run = keras_lbd.train(table[:300], "demand", verbose=False, **TINY)
    assert run.metrics["rmse"] > 150
    assert abs(keras_lbd.load(run.run_id).predict(table[300:]).prediction.mean() - 700) < 30
    assert store.get_run(run.run_id).data.params["split"] == "time"


@pytest.mark.exhaustive
def test_a_refit_that_is_stopped_resumes_to_the_same_model(tmp_path):
    plan = planned(days(np.arange(200.0)), "demand", epochs=2, unfamiliar_share=0)
    plan = replace(plan, config=replace(plan.config, keep_best=False, patience=0))
    epochs = []

    def fitted(folder, stops=False):
        def train(stage):
            def begin(epoch, logs):
                if stops and stage.stage == "refit" and epoch == 1:
                    raise KeyboardInterrupt
                epochs.append((stage.stage, epoch))

            watch, own = keras.callbacks.LambdaCallback(begin), make_checkpoints(stage, folder)
            return *fit_members(stage, lambda _: [watch], own), own

        fitter = ModelFitter(plan, train)
        fitter.fit(will_refit=True)
        return fitter.refit()[0].predict_distribution(plan.dataset.test.x).interval()

    whole = fitted(None)
    with pytest.raises(KeyboardInterrupt):
        fitted(tmp_path, stops=True)
    epochs.clear()
    np.testing.assert_allclose(fitted(tmp_path), whole, rtol=1e-4)
    assert epochs == [("refit", 1)]


@pytest.fixture(scope="module")
def customers():
    plan = planned(visits(0, 1000), ("spend", "large"), epochs=4, folds=2)
    return plan, fit_model(plan)[0]


@pytest.mark.slow
def test_known_groups_are_sharp_and_new_ones_honest(customers):
    plan, model = customers
    known, new = visits(1, 1000), visits(2, 5000, people=200)
    of_known, of_new = (model.predict_distribution(inputs(plan, x)) for x in (known, new))
    assert not of_known["spend"].new_group.any()
    assert of_new["spend"].new_group.all()
    assert of_new["spend"].unfamiliar.mean() < 0.05
    coverage, widths = zip(
        covered(of_known["spend"], known.spend), covered(of_new["spend"], new.spend), strict=True
    )
    assert min(coverage) > 0.85
    assert widths[0] < widths[1] / 4
    for table, predictions in ((known, of_known), (new, of_new)):
        classes = (table.large == "yes").to_numpy(int)
        assert predictions["large"].sets()[np.arange(len(table)), classes].mean() > 0.85


@pytest.mark.slow
def test_a_column_that_only_gives_a_group_away_is_hidden_for_new_ones(customers):
    plan, model = customers
    new = visits(2, 5000, people=5)
    first, second = (model(inputs(plan, x))["spend"] for x in (new, new.assign(age=50.0)))
    np.testing.assert_array_equal(first, second)


@pytest.mark.slow
def test_both_kinds_of_group_are_scored(customers):
    plan, model = customers
    evaluation = evaluate(model, plan, None)
    new, known = (evaluation.others[name] for name in ("new_groups", "known_groups"))
    assert evaluation.scores.metrics == new
    assert known["rmse_spend"] < new["rmse_spend"] / 3


@pytest.mark.exhaustive
def test_files_and_exports_choose_the_networks_for_each_row(customers, tmp_path):
    plan, model = customers
    x = inputs(plan, pd.concat([visits(1, 1000)[::200], visits(2, 5000)[::200]]))
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "export")
    loaded, exported = (
        keras.saving.load_model(tmp_path / "model.keras"),
        tf.saved_model.load(tmp_path / "export"),
    )
    tensors = {name: tf.constant(cells) for name, cells in x.items()}
    for signature, one_pass in (("serve", False), ("one_pass", True)):
        ours = model.predict_distribution(x, one_pass=one_pass)
        stored = loaded.predict_distribution(x, one_pass=one_pass)
        served = exported.signatures[signature](**tensors)
        np.testing.assert_allclose(stored["spend"].interval(), ours["spend"].interval(), atol=1e-3)
        bounds = served["lower_spend"], served["upper_spend"]
        np.testing.assert_allclose(bounds, ours["spend"].interval(), atol=1e-3)
        np.testing.assert_array_equal(served["prediction_set_large"], ours["large"].sets())
        assert served["new_group"].numpy().tolist() == [False] * 6 + [True] * 6


@pytest.mark.slow
def test_scores_and_explanations_of_new_groups_are_of_their_own_networks(customers):
    plan, model = customers
    new = visits(2, 5000)
    x, classes = inputs(plan, new), (new.large == "yes").to_numpy(int)
    metrics = plan.task.score(model, Rows(x, np.column_stack([new.spend, classes]))).metrics
    sizes = model.predict_distribution(x)["large"].sets().sum(axis=1)
    assert metrics["set_size_large"] == pytest.approx(sizes.mean())
    columns = Columns(model)
    features = columns.features(x)
    answers = [each.answers(each.terms(features).sum(axis=1))[0] for each in columns.networks()]
    np.testing.assert_allclose(np.mean(answers, axis=0), model(x)["spend"], atol=1e-3)
