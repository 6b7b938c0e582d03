"""Columns that give the target away are left out, and honest ones are not."""

import numpy as np
import pandas as pd
import pytest

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.tables.loading import load_table

ROWS = 600
RANDOM = np.random.default_rng(0)
X, NOISE, OTHER = RANDOM.normal(size=(3, ROWS))
LUCK = RANDOM.random(ROWS)
CHURN = X + NOISE > 0.8
REASON = RANDOM.choice(["price", "moved", "service"], ROWS)
STATUS = np.where(CHURN, "left", np.where(OTHER > 0, "active", "paused"))
SHOP = RANDOM.integers(40, size=ROWS)


def load(v, y, test=None, **options):
    frame = pd.DataFrame({"x": X[: len(y)], "v": v, "y": y})
    return load_table(frame, test, TableOptions("y", **options), seed=0)


@pytest.mark.parametrize(
    ("v", "y"),
    [
        (np.where(CHURN, REASON, None), CHURN),
        (np.where(CHURN & (LUCK < 0.6), REASON, None), CHURN),
        (np.where(CHURN ^ (LUCK < 0.01), OTHER, np.nan), CHURN),
        (np.where(CHURN, np.nan, OTHER), CHURN),
        (np.where(CHURN, "2024-03-01", None), CHURN),
        (np.where(CHURN, REASON, None), STATUS),
        (np.where(CHURN, REASON, "stayed"), CHURN),
        (np.where(CHURN, LUCK * 90, 0), CHURN),
        (CHURN + 0.01 * OTHER, CHURN),
        (np.where(CHURN, REASON, None), np.where(CHURN, np.exp(OTHER), 0)),
        (np.where(NOISE > 1, REASON, None), NOISE),
        (np.round(1200 * NOISE), NOISE),
        (NOISE, np.exp(NOISE)),
    ],
)
def test_a_leak_is_left_out_and_can_be_kept(v, y):
    data = load(v, y)
    assert list(data.train.x) == list(data.test.x) == ["x"]
    assert data.spec.schema.columns[1].reason.startswith("a leak")
    forced = data.warnings[0].split("--type '")[1].split("'")[0]
    assert "v" in load(v, y, types=(forced,)).train.x


@pytest.mark.parametrize(
    ("v", "y", "is_suspect"),
    [
        (NOISE, 3 * NOISE + 0.1 * OTHER, True),
        (NOISE, NOISE > 0.5, True),
        ([f"type {i % 4}" for i in SHOP], SHOP % 4 == 0, True),
        ([f"s{i}" for i in SHOP], 10 * OTHER[SHOP] + 0.5 * NOISE, True),
        ([f"s{i}" for i in SHOP], OTHER[SHOP] > 0, True),
        (["a", "b"] * 6, [0, 1] * 6, True),
        (np.where(np.where(CHURN, 0.8, 0.1) > LUCK, OTHER, np.nan), CHURN, False),
        (np.where(LUCK < 0.3, OTHER, np.nan), NOISE + 2 * (LUCK < 0.3), False),
        ([1.5, None, 2.5, None] * 3, [0, 1] * 6, None),
    ],
)
def test_an_honest_column_is_kept(v, y, is_suspect):
    data = load(v, y)
    assert "v" in data.train.x
    assert is_suspect in (None, any("--drop 'v'" in each for each in data.warnings))


def test_the_only_input_is_kept():
    data = load(np.where(CHURN, REASON, None), CHURN, drop=("x",))
    assert list(data.train.x) == ["v"]
    assert "--drop 'v'" in data.warnings[0]


def test_any_of_several_targets_can_leak():
    frame = pd.DataFrame({"x": X, "v": np.where(CHURN, REASON, None), "a": OTHER, "b": CHURN})
    data = load_table(frame, None, TableOptions(("a", "b")), seed=0)
    assert list(data.train.x) == ["x"]
    assert "the target 'b'" in data.warnings[0]


def test_test_rows_have_no_say():
    test = pd.DataFrame({"x": X, "v": np.where(CHURN, REASON, None), "y": CHURN})
    assert "v" in load(np.where(LUCK < 0.3, REASON, None), CHURN, test).train.x


def test_an_older_config_keeps_the_column():
    config = RunConfig.from_settings({"format_version": 2, "data": "a.csv", "target": "y"})
    drop_leaks = config.table_options().drop_leaks
    assert "v" in load(np.where(CHURN, REASON, None), CHURN, drop_leaks=drop_leaks).train.x
