"""A churn table whose tenure arrives in days instead of months."""

import json
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from typer.testing import CliRunner

import keras_lbd
from keras_lbd.cli.app import app
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.members import fit_model
from keras_lbd.training.fit.plan import make_plan

pytestmark = pytest.mark.slow


def lbd(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def customers(rows, seed, since):
    random = np.random.default_rng(seed)
    tenure, plan = random.integers(1, 73, rows), random.choice(["Monthly", "Yearly"], rows)
    leaves = random.logistic(size=rows) + 2 * (plan == "Monthly") > tenure / 20
    return pd.DataFrame(
        {
            "tenure": tenure,
            "fee": random.uniform(20, 120, rows).round(2),
            "plan": plan,
            "town": [f"t{number}" for number in random.zipf(1.3, rows)],
            "joined": (np.datetime64(since) + random.integers(0, 500, rows)).astype(str),
            "churn": np.where(leaves, "yes", "no"),
        }
    )


@pytest.mark.exhaustive
def test_about_one_ordinary_row_in_a_hundred_is_flagged_on_average():
    # A dozen held-out rows set one model's threshold, so its own share varies widely.
    rows, later, shares = customers(1500, 0, "2020-01-01"), customers(2000, 1, "2024-01-01"), []
    for seed in range(4):
        config = RunConfig("customers", target="churn", epochs=3, folds=2, seed=seed)
        plan = make_plan(config, load_dataset(config, rows, later))
        model, _ = fit_model(plan)
        shares.append(model.predict_distribution(plan.dataset.test.x).unfamiliar.mean())
    assert 0.003 < np.mean(shares) < 0.025


@pytest.mark.exhaustive
def test_from_training_to_drift(store):
    later = customers(2000, 1, "2024-01-01")
    days = later.assign(tenure=later["tenure"] * 30)
    later.to_csv("later.csv", index=False)
    days.to_csv("days.csv", index=False)
    quick = {"epochs": 3, "folds": 2, "baselines": False, "verbose": False}
    run = keras_lbd.train(customers(1500, 0, "2020-01-01"), "churn", ood="days.csv", **quick)
    assert run.metrics["ood_auroc_novelty"] > 0.97 > 0.5 > run.metrics["ood_auroc"]

    usual = run.predict(later)
    assert usual["unfamiliar"].mean() < 0.025
    assert ((usual["unfamiliar_because"] != "") == usual["unfamiliar"]).all()
    x = {
        name: later[name].to_numpy(float if name in ("tenure", "fee") else object) for name in later
    }
    final, before, _ = run.model.predictor.predict_in_stages(x)
    np.testing.assert_array_equal(final.sets()[~final.unfamiliar], before.sets()[~final.unfamiliar])
    np.testing.assert_array_equal(final.mutual_information, before.mutual_information)
    assert np.abs(final.mean - before.mean).mean() < 0.002

    said = lbd("predict", "latest", "days.csv", "-o", "out.csv").stderr.splitlines()[-1]
    wrong = pd.read_csv("out.csv")
    assert f"{wrong['unfamiliar'].sum():,} of 2,000 rows are unfamiliar" in said
    assert "By column: tenure (1,9" in said
    far = wrong[wrong["tenure"] > 200]
    assert far["unfamiliar_because"].str.fullmatch(r"tenure = \d+ \(training had 1 to 72\)").all()
    assert far["confidence"].max() < 0.8
    assert wrong.loc[wrong["tenure"] > 1000, "confidence"].max() < 0.53
    assert set(far["prediction_set"]) == {"no|yes"}
    scored = json.loads(lbd("evaluate", "latest", "days.csv", "--json").stdout)
    assert scored["unfamiliar_rows"] == wrong["unfamiliar"].sum()

    odd = later.head(3).astype(object)
    odd.loc[0], odd.loc[1, "plan"], odd.loc[2, "fee"] = None, "Wöchentlich", None
    ours = run.predict(odd)
    assert ours["unfamiliar_because"].tolist()[1:] == [
        "plan = Wöchentlich (never seen)",
        "fee is missing",
    ]
    assert ours["confidence"][0] < 0.65
    served = mlflow.pyfunc.load_model(store.get_run(run.run_id).data.tags["keras_lbd.model_uri"])
    answers = served.predict(odd)
    pd.testing.assert_frame_equal(answers, ours[answers.columns], atol=1e-5)
    assert list(answers)[-3:] == ["novelty", "unfamiliar", "unfamiliar_because"]
    saved = tf.saved_model.load(store.download_artifacts(run.run_id, "saved_model", "."))
    assert {"novelty", "unfamiliar"} < set(saved.signatures["sample"].structured_outputs)

    assert not run.drift(later, log=True, plot="drift.png")["drifted"]
    flags = "--json", "--log", "--fail-on-drift", "--plot", "drift.png"
    result = lbd("drift", "saved_model", "days.csv", *flags)
    assert (result.exit_code, json.loads(result.stdout)["columns"]) == (3, ["tenure"])
    (log,) = store.search_runs([store.get_experiment_by_name("drift").experiment_id])
    history = store.get_metric_history(log.info.run_id, "drifted")
    assert [(point.step, point.value) for point in history] == [(1, 0), (2, 1)]
    assert len(store.list_artifacts(log.info.run_id, "batch_0002")) == 2
    assert "The batch has drifted" in lbd("drift", "latest", "days.csv").stdout

    Path("holiday.png").write_bytes(b"mine")
    with pytest.raises(UserError, match="holds something else"):
        run.drift(later, plot="holiday.png")


def test_an_earlier_releases_model_has_no_new_columns_and_must_be_retrained():
    stored = next(Path(__file__).parents[1].glob("fixtures/0.2.0/vae"))
    trained, data = keras_lbd.load(stored / "model.keras"), next(stored.glob("data.*"))
    assert "novelty" not in trained.predict(data)
    with pytest.raises(UserError, match="retrain"):
        trained.drift(data)
