"""From a prediction to a decision: real targets, weights, levels, costs and reasons."""

import json

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from typer.testing import CliRunner

import keras_lbd
from keras_lbd.cli.app import app
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.members import fit_model
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.trained import TrainedModel

QUICK = {"epochs": 3, "folds": 1, "hidden": 32, "gates": False, "entropy_weight": 1}


def trips(rows, seed=0):
    """Only `miles` and `paid by` matter. Cash tips are 0, and the others vary."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(rows, 4)).round(2)).add_prefix("noise ")
    miles, is_card = random.uniform(0, 10, rows).round(1), random.random(rows) < 0.5
    return table.assign(
        miles=miles,
        **{"paid by": np.where(is_card, "Card", "Cash")},
        tip=(is_card * miles * random.gamma(8, 0.05, rows)).round(2),
        stops=random.poisson(np.exp(miles / 3 - 1)),
        late=np.where(random.random(rows) < 1 / (1 + np.exp(4 - miles / 2)), "Yes", "No"),
    )


def planned(table, target, **settings):
    others = [name for name in ("tip", "stops", "late") if name in table and name not in target]
    config = RunConfig("table", target=target, drop=others, **QUICK | settings)
    return make_plan(config, load_dataset(config, table))


def lbd(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(scope="module")
def tips():
    plan = planned(trips(5000), "tip", baselines=False)
    return plan, TrainedModel(fit_model(plan)[0])


@pytest.mark.slow
def test_an_amount_that_crowds_zero_gets_nothing_negative_at_any_level(tips):
    (plan, model), new = tips, trips(4000, seed=1)
    assert "never negative, so no prediction" in plan.notes[0]
    assert "--target-transform log1p" in plan.notes[0]
    for level in (0.5, 0.8, 0.95):
        answers = model.predict(new, level=level, quantile=[0.01, 0.9], samples=20)
        assert answers[["prediction", "lower", "quantile_0.01"]].min().min() == 0
        inside = new["tip"].between(answers["lower"], answers["upper"]).mean()
        assert inside == pytest.approx(level, abs=0.05)
    assert np.mean(new["tip"] <= answers["quantile_0.9"]) == pytest.approx(0.9, abs=0.03)
    with pytest.raises(UserError, match="too few rows to vouch"):
        model.predict(new, level=0.999)


@pytest.mark.slow
def test_real_columns_matter_most_and_a_short_slice_is_named(tips, tmp_path):
    found = tips[1].explain(trips(2000, seed=1), plot=tmp_path / "importance.png")
    assert set(list(found["importance"])[:2]) == {"miles", "paid by"}
    coverage = {each["value"]: each["metrics"]["coverage"] for each in found["slices"]}
    assert coverage["Cash"] > 0.97
    assert "where paid by is Card" in found["warnings"][0]
    assert (tmp_path / "importance.png").stat().st_size
    far = trips(1).assign(miles=9.5, **{"paid by": "Card"})
    reasons = tips[1].predict(far, reasons=2)[["reason_1", "reason_2"]].iloc[0]
    assert {text.split(" the ")[0] for text in reasons} == {
        "miles = 9.5 raises",
        "paid by = Card raises",
    }


@pytest.mark.slow
def test_counts_have_whole_bounds_and_a_better_crps():
    table, scores = trips(1500), {}
    for likelihood in ("gaussian", "negative_binomial"):
        plan = planned(table, "stops", likelihood=likelihood, unfamiliar_share=0)
        model = TrainedModel(fit_model(plan)[0])
        scores[likelihood] = model.evaluate(trips(2000, seed=1))
    assert scores["negative_binomial"]["crps"] < scores["gaussian"]["crps"]
    assert scores["negative_binomial"]["coverage"] > 0.86
    assert not (model.predict(table)[["lower", "upper"]] % 1).any(axis=None)


@pytest.mark.slow
def test_costs_and_weights_through_the_command_line(store):
    """Half of the rows have a wrong label, and next to no weight."""
    table = trips(2000).drop(columns=["tip", "stops"]).assign(trust=[1, 1e-4] * 1000)
    table.loc[1::2, "late"] = "Yes"
    table.to_csv("trips.csv", index=False)
    flags = "--target late --weight trust --cost yes=4 --epochs 3 --folds 1 --hidden 32 --json"
    run = json.loads(lbd("train", "trips.csv", *flags.split()).stdout)
    assert run["metrics"]["cost"] < run["metrics"]["cost_of_prediction"]

    lbd("predict", "latest", "trips.csv", "-o", "out.csv", "--level", 0.3, "--reasons", 1)
    out = pd.read_csv("out.csv")
    chance, is_late = out["probability_Yes"], table["late"] == "Yes"
    assert chance.mean() == pytest.approx(is_late[::2].mean(), abs=0.05)
    assert (out["decision"] == np.where(chance > 0.2, "Yes", "No")).all()
    assert (out["prediction_set"] == out["prediction"])[~out["unfamiliar"]].all()
    assert out["reason_1"].str.startswith("miles = ").mean() > 0.6
    served = mlflow.pyfunc.load_model(run["model_uri"]).predict(table.iloc[:50, :6])
    assert list(served["decision"]) == list(out["decision"][:50])

    scored, weights = (
        json.loads(lbd("evaluate", "latest", "trips.csv", "--json").stdout),
        table["trust"],
    )
    said_late = out["prediction"] == "Yes"
    for name, scorer, answers in (
        ("roc_auc", metrics.roc_auc_score, chance),
        ("average_precision", metrics.average_precision_score, chance),
        ("nll", metrics.log_loss, chance),
        ("recall/Yes", metrics.recall_score, said_late),
        ("precision/Yes", metrics.precision_score, said_late),
    ):
        assert scored["metrics"][name] == pytest.approx(
            scorer(is_late, answers, sample_weight=weights), 1e-4
        )
    matrix = pd.DataFrame(scored["confusion_matrix"]).T
    np.testing.assert_array_equal(matrix, metrics.confusion_matrix(is_late, said_late))
    assert (
        next(iter(json.loads(lbd("explain", "latest", "--json").stdout)["importance"])) == "miles"
    )


@pytest.mark.exhaustive
@pytest.mark.slow
def test_several_targets_each_get_their_own_answers(store):
    table = trips(1500).rename(columns={"tip": "Tip ($)"})
    table.loc[0, "stops"] = np.nan
    settings = QUICK | {"gates": True, "folds": 3, "entropy_weight": 8, "baselines": False}
    run = keras_lbd.train(table, ["Tip ($)", "stops", "late"], verbose=False, **settings)
    new = trips(1500, seed=1).rename(columns={"tip": "Tip ($)"})
    answers, scores = keras_lbd.load("latest").predict(new, reasons=1), run.evaluate(new)
    for name in ("Tip ($)", "stops"):
        error = metrics.root_mean_squared_error(new[name], answers[f"prediction_{name}"])
        assert scores[f"rmse_{name}"] == pytest.approx(error, 1e-5)
        assert error < 0.7 * new[name].std()
        inside = new[name].between(answers[f"lower_{name}"], answers[f"upper_{name}"])
        assert inside.mean() == pytest.approx(0.9, abs=0.04)
    assert metrics.roc_auc_score(new["late"], answers["probability_late"]) > 0.75
    assert answers["reason_1_stops"].str.startswith("miles").mean() > 0.7
    assert not run.drift(new)["columns"]
    uri = store.get_run(run.run_id).data.tags["keras_lbd.model_uri"]
    served = mlflow.pyfunc.load_model(uri).predict(new.iloc[:20, :6])
    pd.testing.assert_frame_equal(
        served, answers[served.columns][:20], check_dtype=False, atol=1e-4
    )


@pytest.mark.slow
def test_a_linear_model_that_carries_a_trend_on_is_pointed_out():
    day = np.arange(400.0)
    table = pd.DataFrame(
        {"day": day, "sales": 50 + day + np.random.default_rng(0).normal(size=400)}
    )
    plan = planned(table, "sales", split_by="day", unfamiliar_share=0, explain=False)
    found = plan.task.evaluate(fit_model(plan)[0], plan.dataset.test, None, plan.rows, plan.config)
    assert any(
        "linear baseline clearly beats" in each and "trend" in each for each in found.warnings
    )


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("late", {"cost": "Late=3"}, "no class 'late' for --cost"),
        ("late", {"cost": "Yes=-1"}, "CLASS=N with N above 0"),
        ("tip", {"cost": "Yes=3"}, "--cost is for a classifier"),
        ("tip", {"target_transform": "log"}, "Use log1p"),
        ("tip", {"likelihood": "negative_binomial"}, "whole numbers from 0"),
        (("stops", "tip"), {"likelihood": "negative_binomial"}, "one 'tip' is"),
        ("stops", {"likelihood": "student_t", "target_transform": "log1p"}, "as it is"),
        (("tip", "TIP"), {}, "twice"),
        ("tip", {"weight": "noise 0"}, "is no weight"),
        ("tip", {"weight": "tip"}, "is the target"),
    ],
)
def test_a_mistake_shows_before_training(target, settings, message):
    with pytest.raises(UserError, match=message):
        planned(trips(60), target, **settings)


def test_arrays_may_have_several_targets_and_one_hot_is_still_one():
    x, config = np.random.default_rng(0).normal(size=(40, 3)), RunConfig("arrays")
    assert load_dataset(config, (x, x[:, :2])).spec.targets == {"0": (), "1": ()}
    assert load_dataset(config, (x, (x > 0).astype(int))).spec.targets["2"] == ("0", "1")
    assert load_dataset(config, (x, np.eye(3)[x.argmax(axis=1)])).task == "classification"


def test_a_config_of_version_1_keeps_its_empty_sets_and_negative_bounds():
    config = RunConfig.from_settings({"format_version": 1, "target": "y"})
    assert (config.likeliest_in_set, config.floor_at_zero) == (False, False)
    assert config.to_json()["target"] == "y"
