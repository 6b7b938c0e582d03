"""Requests to a run's MLflow model, through the scoring server's own handler."""

import json

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc import scoring_server

import keras_lbd

pytestmark = pytest.mark.slow

EFFECTS = {"0117": 10, "117": 40, "345.1": 70, "345.10": 100, "V58": 130}
ROW = {"age": 40, "code": "V58", "veneer": "Stone", "debt": "12,5", "seen": "2024-01-31"}
ROW |= {"member": "no", "floor": "top"}


@pytest.fixture(scope="module")
def run(module_store):
    """Has a number and two classes as targets, two of which want the same output column."""
    random, count = np.random.default_rng(0), 400
    rows = pd.DataFrame(
        {
            "age": random.integers(18, 90, count),
            "code": random.choice(list(EFFECTS), count),
            "veneer": random.choice(["None", "Stone", "Brick"], count),
            "debt": random.choice(["1.500,25", "12,5", "2.300", "7"], count),
            "member": random.choice(["yes", "no"], count),
            "floor": random.choice(["low", "high", "top"], count),
            "seen": (np.datetime64("2024-01-01") + random.integers(0, 300, count)).astype(str),
        }
    )
    rows["cost"] = rows.code.map(EFFECTS) + rows.age / 2 + random.integers(0, 3, count)
    rows["risk"] = pd.cut(rows.age, [0, 40, 60, 99], labels=["low", "mid", "fire"])
    rows["risk_fire"] = np.where(rows.veneer == "Stone", "no", "yes")
    rows.to_csv("rows.csv", sep=";", index=False, decimal=",")
    quick = {"epochs": 2, "folds": 2, "baselines": False, "explain": False, "verbose": False}
    return keras_lbd.train("rows.csv", ["risk_fire", "cost", "risk"], **quick)


@pytest.fixture(scope="module")
def post(run):
    model = mlflow.pyfunc.load_model(f"runs:/{run.run_id}/model")

    def send(rows, as_csv=False, **params):
        body, kind = json.dumps({"dataframe_records": rows, "params": params}), "application/json"
        if as_csv:
            body, kind = pd.DataFrame(rows).to_csv(index=False), "text/csv"
        answer = scoring_server.invocations(body, kind, model, model.metadata.get_input_schema())
        return pd.DataFrame(json.loads(answer.response, parse_constant=pytest.fail)["predictions"])

    return send


@pytest.mark.parametrize(
    "cells", [{"code": "0117"}, {"code": "117"}, {"code": "345.10"}, {"debt": "2.300"}], ids=str
)
def test_csv_and_json_get_the_answer_of_lbd_predict(run, post, cells):
    rows = [ROW | cells]
    expected = run.predict(rows)
    for answer in (post(rows), post(rows, as_csv=True)):
        pd.testing.assert_frame_equal(
            answer, expected[answer.columns], check_dtype=False, atol=1e-4
        )


def test_the_signature_has_real_types_and_other_types_are_still_taken(run, post):
    uri = f"runs:/{run.run_id}/model"
    declared = mlflow.models.get_model_info(uri).signature.inputs.to_dict()
    assert {x["name"]: x["type"] for x in declared} == {
        **dict.fromkeys(("code", "veneer", "debt", "floor"), "string"),
        **{"age": "double", "member": "boolean", "seen": "datetime"},
    }
    rows = [ROW, ROW | {"age": "?", "member": True, "floor": None, "seen": "3 Mar 2024"}]
    np.testing.assert_allclose(post(rows).std_cost, run.predict(rows).std_cost, rtol=1e-4)
    loaded, frame = mlflow.pyfunc.load_model(uri), pd.DataFrame([ROW]).astype({"floor": "category"})
    assert loaded.metadata.get_input_schema().to_dict() == declared
    np.testing.assert_allclose(loaded.predict(frame).std_cost, post([ROW]).std_cost, rtol=1e-4)


def test_a_category_that_a_csv_request_loses_is_refused_there_and_read_in_json(run, post):
    rows = [ROW | {"veneer": "None"}, ROW | {"veneer": None}, ROW]
    for some in (rows, rows[1:2]):
        np.testing.assert_allclose(post(some).std_cost, run.predict(some).std_cost, rtol=1e-4)
    with pytest.raises(mlflow.MlflowException, match=r"'veneer'.*as JSON"):
        post(rows[:1], as_csv=True)


@pytest.mark.parametrize(
    ("cells", "params", "cause"),
    [
        ({}, {"level": 90.0}, "`level` must be from 0.001 to 0.99"),
        ({}, {"level": 0.999}, "`level` must be from 0.001 to 0.99.*calibration"),
        ({}, {"samples": 0}, "`samples` must be from 1"),
        ({}, {"samples": 10**9}, "`samples` must be from 1"),
        ({}, {"samples": "many"}, "samples"),
        ({}, {"reasons": -1}, "`reasons` must be from 0"),
        ({"age": "old"}, {}, "'age' must hold.*old"),
        ({"age": 1e300}, {}, "'age' must hold finite"),
        ({"age": [1, 2]}, {}, "'age' holds several values"),
    ],
    ids=str,
)
def test_a_mistake_gets_a_400_with_its_cause(post, cells, params, cause):
    with pytest.raises(mlflow.MlflowException) as caught:
        post([ROW | cells], **params)
    assert caught.value.get_http_status_code() == 400
    assert pd.Series([caught.value.message]).str.contains(cause).all()


def test_reasons_are_those_of_lbd_predict(run, post):
    rows = [ROW, ROW | {"age": None, "code": "0117", "seen": "3 Mar 2024", "veneer": "Wood"}]
    served, expected = post(rows, reasons=5), run.predict(rows, reasons=5)
    assert list(served.filter(like="reason_")) == list(expected.filter(like="reason_"))
    for name in served.filter(like="reason_"):
        ours, theirs = (x[name].str.rpartition(" by ") for x in (served, expected))
        assert list(ours[0]) == list(theirs[0])
        np.testing.assert_allclose(ours[2].astype(float), theirs[2].astype(float), rtol=0.1)


def test_two_targets_never_share_a_column(run, post):
    rows = [ROW | {"age": 85}]
    for answer in (run.predict(rows).iloc[0], post(rows).iloc[0]):
        of_risk = answer[[f"probability_risk_{name}" for name in ("low", "mid", "fire")]]
        assert of_risk.sum() == pytest.approx(1, abs=1e-5)
        assert answer["probability_risk_fire_yes"] < 0.5 < answer["probability_risk_fire"]
