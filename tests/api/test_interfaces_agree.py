"""Python, the SavedModel and the MLflow model give one answer for a row, or one refusal."""

import random
import unicodedata
from functools import partial

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException

import keras_lbd
from keras_lbd.training.errors import UserError

pytestmark = pytest.mark.slow

QUICK = {"epochs": 2, "folds": 1, "baselines": False, "verbose": False}


def logged_model(run):
    return mlflow.pyfunc.load_model(mlflow.get_run(run.run_id).data.tags["keras_lbd.model_uri"])


@pytest.mark.exhaustive
def test_an_untidy_table(store, capsys, caplog):
    generator, rows = np.random.default_rng(0), 200
    pick = partial(generator.choice, size=rows)
    days = pd.to_datetime(generator.integers(18_000, 19_000, rows), unit="D")
    table = pd.DataFrame(
        {
            "size": pick(["1,5", "2,5", "XL", "Zürich"]),
            " zip": pick(["01234", "02345"]),
            "flag": pick(["yes", "no"]),
            "day": days.strftime("%d %b %Y"),
            "weight": pick(["1,200.5 kg", "3 kg", "?", "7.25 kg"]),
            "rooms": generator.integers(1, 9, rows),
            "wait": pd.to_timedelta(generator.integers(0, 10**6, rows), "s"),
        }
    )
    table.assign(y=np.where(table["size"] > "2", 7, 3)).to_csv("t.csv", index=False)
    states = random.getstate(), np.random.get_state()[1].tolist()
    run = keras_lbd.train("t.csv", "y", type="zip=category", **QUICK)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states
    assert "mlflow" not in (capsys.readouterr().err + caplog.text).lower()

    served, expected = logged_model(run), run.predict("t.csv")
    frame = pd.read_csv("t.csv")
    decomposed = frame["size"].map(partial(unicodedata.normalize, "NFD")) + "\xa0"
    for same in (
        frame,
        frame.assign(size=decomposed, day=days, wait=table.wait, flag=frame.flag == "yes"),
    ):
        answers = served.predict(same)
        pd.testing.assert_frame_equal(answers, expected[answers.columns], atol=1e-5)
        pd.testing.assert_frame_equal(answers, run.predict(same)[answers.columns], atol=1e-5)
    assert answers["prediction"].tolist() == frame["y"].tolist()

    for name in table:
        empty = frame.assign(**{name: np.nan})
        np.testing.assert_allclose(
            served.predict(empty).entropy, run.predict(empty).entropy, atol=1e-5
        )
    for name, cell in {"flag": "maybe", "day": "2023-02-31", "weight": "3 lb"}.items():
        with pytest.raises(UserError, match=f"'{name}': '{cell}'"):
            run.predict(frame.assign(**{name: cell}))
        with pytest.raises(MlflowException, match=f"'{name}' must hold.*{cell}"):
            served.predict(frame.assign(**{name: cell}))

    for row in (frame.iloc[3], frame.iloc[3].to_dict()):
        assert run.predict(row)["entropy"].tolist() == pytest.approx(
            [expected["entropy"][3]], abs=1e-5
        )
    with pytest.raises(TypeError, match="unexpected keyword argument 'decimals'"):
        run.predict(frame, decimals=",")


@pytest.mark.parametrize("transform", ["none", "log"])
def test_large_offsets_in_the_target_and_in_a_feature(store, transform):
    generator = np.random.default_rng(0)
    signal, other, noise = generator.normal(size=(3, 1000))
    x, y = np.column_stack([1.7e9 + signal, other]), 1e9 + 10 * signal + noise
    run = keras_lbd.train((x, y), target_transform=transform, **QUICK | {"epochs": 4})
    assert run.metrics["rmse"] < 1.3
    assert run.metrics["nll"] < 1.7
    assert 0.83 < run.metrics["coverage"] < 0.97
    assert store.get_run(run.run_id).data.metrics["val_rmse"] < 1.5

    ours, served = keras_lbd.load(run.run_id).predict(x[:1]), logged_model(run).predict(x[:5])
    np.testing.assert_allclose(served["prediction"], 1e9 + 10 * signal[:5], rtol=0, atol=2)
    pd.testing.assert_frame_equal(
        served[:1], ours[served.columns], check_dtype=False, rtol=0, atol=1e-3
    )
