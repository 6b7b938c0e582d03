"""What is decided about a training table."""

import json

import numpy as np
import pandas as pd
import pytest

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.loading import load_table
from keras_lbd.training.data.tables.schema import Column, Schema
from keras_lbd.training.errors import UserError

ROWS = 60
SHUFFLED = np.random.default_rng(0).permutation(ROWS)


def table(**columns):
    random = np.random.default_rng(1)
    frame = {"x": random.normal(size=ROWS), "y": random.normal(size=ROWS)}
    return pd.DataFrame(frame | {name: cycle(values) for name, values in columns.items()})


def cycle(values):
    return [values[row % len(values)] for row in range(ROWS)]


def load(source, test=None, **options):
    return load_table(source, test, TableOptions(**{"target": "y"} | options), seed=0)


def column(data, name):
    return next(c for c in Schema.from_json(data.schema).columns if c.name == name)


@pytest.mark.parametrize(
    ("name", "values", "kind", "reason"),
    [
        ("v", SHUFFLED + 100, "number", " to "),
        ("year", range(1960, 2020), "number", " to "),
        ("v", ["1", "?", "3"], "number", "% missing"),
        ("v", ["$1,200.50", "$3"], "number", "3 to 1200.5 $"),
        ("v", ["12 kg", "3.5 kg"], "number", "3.5 to 12 kg"),
        ("v", ["ash", "Ash", " b", "None"], "category", "3 levels"),
        ("v", ["0", "1", "2", "3+"], "category", "4 levels"),
        ("v", ["Yes", "no"], "boolean", "% true"),
        ("v", [True, False], "boolean", "% true"),
        ("v", ["31/01/2024", "01/02/2024"], "date", "2024-01-31 to 2024-02-01"),
        ("v", ["18.00.00", "09.30.00"], "time", "09:30:00 to 18:00:00"),
        ("v", range(1, ROWS + 1), "dropped", "an id"),
        ("OrderId", SHUFFLED + 100, "dropped", "an id"),
        ("v", [f"C{n}" for n in SHUFFLED], "dropped", "an id or a name"),
        ("v", [f"The guest in room {n} was happy" for n in SHUFFLED], "dropped", "free text"),
        ("v", [7], "dropped", "constant"),
        ("v", [None], "dropped", "empty"),
    ],
)
def test_kinds(name, values, kind, reason):
    data = load(table(**{name: values}))
    assert column(data, name).kind == kind
    assert reason in column(data, name).reason
    assert (name in data.train.x) == (kind != "dropped")


def test_a_number_that_happens_to_equal_its_line_in_the_file_is_kept(tmp_path):
    table(threads=range(2, ROWS + 2)).to_csv(tmp_path / "times.csv", index=False)
    assert column(load(tmp_path / "times.csv"), "threads").kind == "number"


def test_flags_overrule():
    source = table(a=[1, 2.0], b=[3, 4], c=[-200, 5, 6], y=[-200, 1.5, 2.5, 3.5])
    data = load(source, types=("A=category",), drop=("b",), missing=("-200",))
    assert set(data.train.x) == {"x", "a", "c"}
    assert set(data.train.x["a"]) == {"1", "2"}
    assert np.nanmin(data.train.x["c"]) == 5
    assert len(data.train) + len(data.test) == 45
    assert any("Left out 15 rows" in note for note in data.notes)


def test_a_column_that_varies_only_in_test_rows_is_constant():
    data = load(table(t=range(100, 160), v=[0] * 59 + [1]), split_by="t")
    assert column(data, "v").reason == "constant"


def test_numbered_headers(tmp_path):
    frame = table(z=SHUFFLED % 3).set_axis([0, 1, 2], axis=1)
    frame.to_csv(tmp_path / "t.csv", index=False)
    for source in (frame, tmp_path / "t.csv"):
        data = load(source, target="2")
        assert list(data.train.x) == ["0", "1"]
        assert len(data.train) + len(data.test) == ROWS


def test_skipped_rows_are_noted(tmp_path):
    header, body = table(name=["a", "b"])[["name", "x", "y"]].to_csv(index=False).split("\n", 1)
    (tmp_path / "t.csv").write_text(f"Report\n{header}\n,kg,EUR\n{body}Total,1,2\n")
    data = load(tmp_path / "t.csv")
    assert len(data.train) + len(data.test) == ROWS
    for expected in ("line 2 is the header", "units: t.csv, line 3", "totals: t.csv, line 64"):
        assert any(expected in note for note in data.notes)


@pytest.mark.parametrize(
    ("values", "task", "class_names"),
    [
        (["Dog", "cat", "Dog", " dog", "None"], None, ("cat", "Dog", "None")),
        (["+", "-"], None, ("+", "-")),
        ([True, False], None, ("False", "True")),
        ([10.0, 2.0], None, ("2", "10")),
        (["0", "1", "2.0", "-"], None, ("0", "1", "2")),
        ([3, 4, 5, 6], None, ()),
        ([3, 4, 5, 6], "classification", ("3", "4", "5", "6")),
        ([0, 1, 2], "regression", ()),
    ],
)
def test_task_and_class_names(values, task, class_names):
    data = load(table(y=values), task=task)
    assert data.class_names == class_names
    assert data.task == ("classification" if class_names else "regression")
    assert data.train.y.dtype == (np.int32 if class_names else np.float64)


def test_rows_keep_their_own_target():
    data = load(table(x=SHUFFLED + 0.5, y=[["even", "odd"][n % 2] for n in SHUFFLED]))
    for rows in (data.train, data.test):
        np.testing.assert_equal(rows.y, rows.x["x"].astype(int) % 2)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (table(), {"target": None}, "--target. Choose from 'x', 'y'"),
        (table(price=[1]), {"target": "prize"}, "Did you mean 'price'"),
        (table(), {"drop": ("q",)}, "no column 'q' for --drop"),
        (table(), {"drop": ("x",)}, "No column is left"),
        (table(), {"split_by": "y"}, "is the target"),
        (table(), {"types": ("x=float",)}, "COLUMN=KIND"),
        (table(), {"decimal": ";"}, "--decimal takes"),
        (table(y=["ash", "Ash"]), {}, "only one class"),
        (table(y=["a", "b"]), {"task": "regression"}, "'a' is not a number"),
        (table(y=[f"n{n}" for n in SHUFFLED]), {}, "class of its own"),
        (table()[:5], {}, "too few rows: 5"),
        (table(x=[1, np.inf]), {}, "row 2, column 'x': 'inf' is infinite"),
        (table(y=[1, 2, -np.inf]), {}, "row 3, column 'y'.*infinite"),
        (table(x=[*map(str, range(59)), "lots"]), {}, "row 60.*'lots'.*--missing"),
        (table(x=[f"{n} {['kg', 'lb'][n % 2]}" for n in SHUFFLED]), {}, "is not a number"),
        (table(t=[1, 2, None]), {"split_by": "t"}, "row 3 has no 't'"),
    ],
)
def test_mistakes_are_named(source, options, message):
    with pytest.raises(UserError, match=message):
        load(source, **options)


@pytest.mark.parametrize("limit", ["MAX_CLASSES", "MAX_CATEGORIES"])
def test_too_many_levels_are_refused(monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(UserError, match="more than 2"):
        load(table(v=list("abc"), y=list("defg")))


def test_unseen_test_labels_show_both_spellings():
    with pytest.raises(UserError, match=r"'low\.', 'high\.'.*'high', 'low'"):
        load(table(y=["low", "high"]), table(y=["low.", "high."]))


def test_duplicates_stay_in_one_split():
    data = load(table(x=SHUFFLED[:30] + 0.5))
    assert not set(data.train.x["x"]) & set(data.test.x["x"])
    assert len(set(data.train.groups)) == 24


def test_inputs_with_few_combinations_are_shared_by_the_splits():
    data = load(table(x=["a", "b"]))
    assert set(data.train.x["x"]) == {"a", "b"}


def test_split_by_a_date_tests_on_the_latest():
    data = load(table(day=[f"{day} Jan 2024" for day in range(10, 0, -1)]), split_by="day")
    assert set(data.test.x["day"]) == {"2024-01-09", "2024-01-10"}
    assert data.train.ordered


@pytest.mark.parametrize(("name", "values"), [("ward", list("abcdefghij")), ("ward_id", range(10))])
def test_split_by_groups(name, values):
    data = load(table(x=np.arange(ROWS) + 0.5, **{name: values}), split_by=name)
    assert list(data.train.x) == ["x"]
    assert not data.train.ordered
    assert not set(data.train.x["x"] % 10) & set(data.test.x["x"] % 10)


def test_a_rare_class_stays_in_training():
    data = load(table(y=["a"] * 59 + ["rare"]))
    assert np.bincount(data.train.y)[1] == 1


def test_other_warnings():
    assert not load(table()).warnings
    assert "9 of the 9 test rows are copies" in load(table(), table()[:9]).warnings[0]
    assert "'male' and 'male.'" in load(table(v=["male"] * 9 + ["male."])).warnings[0]
    assert "is the sum" in load(table(y=[*range(59), sum(range(59))])).warnings[0]
    assert "serial numbers" in load(table(sale_date=[45132, 45001])).warnings[0]
    late_class = table(t=SHUFFLED, y=np.where(SHUFFLED == 59, 2, SHUFFLED % 2))
    assert "Only test rows have the class '2'" in load(late_class, split_by="t").warnings[0]


def test_the_stored_schema():
    schema = Schema("y", "regression", (), ("-1",), (Column("d", "date", "why", "dmy"),))
    assert schema.to_json() == {
        "target": "y",
        "task": "regression",
        "class_names": [],
        "missing": ["-1"],
        "columns": [{"name": "d", "kind": "date", "reason": "why", "date_order": "dmy"}],
    }
    assert Schema.from_json(json.loads(json.dumps(schema.to_json()))) == schema
