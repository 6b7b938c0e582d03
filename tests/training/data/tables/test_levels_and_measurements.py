"""Classes, categories and measurements survive reading, and rare values are not stored."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from keras_lbd.models.tabular.limits import fit_limits
from keras_lbd.models.tabular.vocabulary import UNSEEN
from keras_lbd.training.config.options import TableOptions, check_costs, costs_of
from keras_lbd.training.data.tables.apply_schema import read_inputs, read_labelled
from keras_lbd.training.data.tables.loading import load_table
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.encoding import fit_encoder

ROWS = 120
MANY = range(1, 41)


def table(**columns):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=ROWS), "y": random.normal(size=ROWS)})
    return frame.assign(**{name: np.resize(values, ROWS) for name, values in columns.items()})


def load(source, **options):
    """All rows are training rows, in their own order."""
    return load_table(source, None, TableOptions("y", **options), seed=0, test_fraction=0)


def column(data):
    return next(c for c in Schema.from_json(data.schema).columns if c.name == "v")


def codes(data, cells):
    others = dict.fromkeys(data.train.x, np.zeros(len(cells)))
    return fit_encoder(data, 0).read(others | {"v": cells}).codes[:, 0].numpy()


@pytest.fixture
def saved(tmp_path):
    def save(frame):
        frame.to_csv(tmp_path / "t.csv", index=False)
        return tmp_path / "t.csv"

    return save


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        (["AA", "Aa", "aa"], 3),
        (["North", "north", "NORTH", "South"], 2),
        (["yes", "Yes", "YES", "no", "No", "maybe"], 3),
        (["M", "m", "F", "f"], 2),
        (["NY", "ny", "CA", "ca", "TX", "tx"], 3),
        (["S"] * 60 + ["C"] * 59 + ["s"], 2),
        (["Old Port", "Old\xa0Port", "Old Po\u200brt", "Hill"], 2),
        (["NA", "EU", "APAC"], 3),
    ],
)
def test_stray_spellings_merge_and_real_levels_do_not(saved, values, levels):
    data = load(saved(table(v=values)))
    assert column(data).reason == f"{levels} levels"
    assert set(codes(data, values)) == set(range(levels))
    data = load(saved(table(y=values)))
    assert (len(data.class_names), len(set(data.train.y)), len(data.train)) == (
        levels,
        levels,
        ROWS,
    )


@pytest.mark.parametrize("name", ["v", "y"])
@pytest.mark.parametrize(
    "values", [["a", "A", "b", "B"], ["AaBb", "aabb", "AABB", "Cc"], ["DCe", "DcE", "dce", "x"]]
)
def test_letter_case_is_asked_about_where_the_file_cannot_say(saved, name, values):
    source = saved(table(**{name: values}))
    with pytest.raises(UserError, match=f"line .*--type '{name}=exact'.*--type '{name}=caseless'"):
        load(source)
    for kind, levels in (("exact", 4), ("caseless", 2)):
        data = load(source, types=(f"{name}={kind}",))
        assert len(set(data.train.y if name == "y" else codes(data, values))) == levels


def test_a_cost_names_one_of_two_classes_that_differ_in_case():
    assert costs_of(["aa=5", "AA=2", "NORTH=3"], ["AA", "Aa", "aa", "North"]) == (2, 1, 5, 3)
    with pytest.raises(UserError, match="aA could mean 'AA' or 'Aa' or 'aa'"):
        check_costs(["aA=5"], ["AA", "Aa", "aa"])
    with pytest.raises(UserError, match="twice"):
        check_costs(["north=5", "North=2"], ["North", "South"])


def test_a_stored_schema_keeps_classes_apart(saved):
    data = load(saved(table(y=["a", "A", "NA"])), types=("y=exact",))
    schema = Schema.from_json(json.loads(json.dumps(data.schema)))
    rows, _ = read_labelled(saved(table(y=["NA", "a", "A"])), schema, TableOptions())
    assert [schema.class_names[index] for index in rows.y[:3]] == ["NA", "a", "A"]


def test_na_among_codes_is_asked_about(saved):
    source = saved(table(y=["NA", "DE", "FR"]))
    with pytest.raises(UserError, match=r"line 2.*--type 'y=exact'.*--missing NA"):
        load(source)
    assert load(source, types=("y=exact",)).class_names == ("DE", "FR", "NA")
    assert load(source, missing=("NA",)).class_names == ("DE", "FR")
    assert load(saved(table(y=["NA", "Yes", "No"]))).class_names == ("No", "Yes")
    assert "missing" in column(load(saved(table(v=["NA", "DE", "FR"])))).reason
    with pytest.raises(UserError, match="--type 'v=exact'"):
        load(saved(table(v=["NA", "DE", "FR", ""])))


def test_a_data_frame_and_parquet_say_what_is_missing(tmp_path):
    frame = table(y=["NA", "null", "DE", None], v=["NA", None, "FR"], n=["1.5", "NA"])
    frame.to_parquet(tmp_path / "t.parquet")
    for source in (frame, tmp_path / "t.parquet"):
        data = load(source, drop_leaks=False)  # the gaps of `n` follow the classes
        assert (data.class_names, len(data.train)) == (("DE", "NA", "null"), 90)
        assert len(set(codes(data, ["NA", "", "FR", "other"]))) == 4
        assert np.isnan(data.train.x["n"]).sum() == 30


def test_a_categorical_is_a_category():
    frame = table(y=[3, 4, 5, 6], v=[10115, 80331, 20095], w=["North", "north"])
    data = load(frame.astype(dict.fromkeys("yvw", "category")))
    assert data.class_names == ("3", "4", "5", "6")
    assert [c["reason"] for c in data.schema["columns"][1:]] == ["3 levels", "2 levels"]
    assert load(frame.astype({"y": "category"}), task="regression").task == "regression"


@pytest.mark.parametrize(
    ("values", "task"),
    [
        ([1, 2, 3, 5], "classification"),
        ([-1, 0, 1], "classification"),
        ([10, 20, 30], "classification"),
        ([0, 1, 2, 9], "classification"),
        (np.repeat([0, 1, 2, 3, 4, 6, 9], [50, 35, 20, 8, 4, 2, 1]), "regression"),
        (np.repeat([3, 5, 6, 7, 8], [1, 50, 45, 20, 4]), "regression"),
        ([0.5, 1, 2.5], "regression"),
        (range(0, 150, 10), "regression"),
    ],
)
def test_class_codes_and_counts(values, task):
    assert load(table(y=values)).task == task


@pytest.mark.parametrize(
    "read",
    [
        {"2h 50m": 10_200, "45m": 2700, "3h": 10_800, "1d 2h": 93_600, "2h05": 7500},
        {"1 hour, 5 mins": 3900, "1.5 hrs": 5400, "30 sec": 30, "2 hours and 1 minute": 7260},
        {"1.2K": 1200, "3M": 3e6, "950": 950, "2.5 bn": 2.5e9},
        {"$1.2M": 1.2e6, "$300k": 3e5, "-$5k": -5000, "$12": 12},
        {"$1.5 million": 1.5e6, "$2 billion": 2e9, "$1.1T": 1.1e12},
        {"1,5K €": 1500, "2M €": 2e6},
        {"5'11\"": 5 + 11 / 12, "6'": 6, "5 ft 6 in": 5.5, "5\u2032 3\u2033": 5.25},
        {"1 1/2": 1.5, "3/4": 0.75, "2": 2, "-2 1/4": -2.25, "2½": 2.5, "½": 0.5},
        {"12 m": 12, "3 m": 3},
        {"1'000": 1000, "12'500": 12_500},
    ],
    ids=lambda read: next(iter(read)),
)
def test_common_notations_are_read_in_python_and_in_the_graph(saved, read):
    cells, expected = [*read, ""], [*read.values(), np.nan]
    data = load(saved(table(v=cells)), drop=("x",))
    np.testing.assert_allclose(data.train.x["v"][: len(cells)], expected)
    in_graph = fit_encoder(data, 0).read_numbers(tf.constant(cells)[:, None])["numbers"]
    np.testing.assert_allclose(in_graph[:, 0], expected)


@pytest.mark.parametrize(("values", "bare"), [(["1.2K", "3K"], "900"), (["5'11\"", "6'"], "180")])
def test_a_bare_number_on_an_unknown_scale_is_refused_even_alone(values, bare):
    data = load(table(v=values), drop=("x",))
    with pytest.raises(UserError, match=bare):
        read_inputs(pd.DataFrame({"v": [bare]}), Schema.from_json(data.schema), TableOptions())
    with pytest.raises(tf.errors.InvalidArgumentError, match=bare):
        fit_encoder(data, 0).read_numbers(tf.constant([[bare]]))


def test_months_and_quarters_are_dates():
    read = {"Jan-24": "2024-01", "Sept 99": "1999-09", "Q3 2021": "2021-07", "2020M02": "2020-02"}
    data = load(table(v=list(read)), drop=("x",))
    assert data.train.x["v"][:4].tolist() == [f"{month}-01" for month in read.values()]
    days = fit_encoder(data, 0).read({"v": list(read)}).numbers[:, 0]
    np.testing.assert_equal(days.numpy(), np.array([*read.values()], "M8[D]").astype(float))


@pytest.mark.parametrize(
    "values",
    [
        [f"<{n}" if n % 3 else str(n) for n in MANY],
        [f"{n} {['g', 'kg', 'lb', 'oz'][n % 4]}" for n in MANY],
        [f"{n} lb {n % 16} oz" for n in MANY],
        [f"{n} years {n % 12} months" for n in MANY],
        [f"{100 + n}/{60 + n}" for n in MANY],
        [f"{n}.5 ± 0.2" for n in MANY],
        [f"${n}K-${n + 20}K" for n in range(ROWS)],
        [f"{n}h 5m" for n in MANY] + ["45"],
        [f"{n},000+" for n in MANY],
        [f"{['USD', 'EUR'][n % 2]} {n}" for n in MANY],
        [f"{n % 28 + 1} {['Mai', 'Okt', 'Januar'][n % 3]} 2021" for n in MANY],
        [f"2024-W{n:02}" for n in MANY],
        [f"{n % 28 + 1}-Jan" for n in MANY],
        [f"Mar-{n % 31 + 1:02}" for n in MANY],
        [f"{n % 28 + 1:02}JAN2024" for n in MANY],
    ],
    ids=lambda values: values[0],
)
def test_other_notations_are_refused_with_the_fix(saved, values):
    source = saved(table(v=values))
    with pytest.raises(UserError, match=r"line \d+, column 'v'.*Write"):
        load(source)
    assert column(load(source, types=("v=category",))).kind == "category"


@pytest.mark.parametrize(
    "values",
    [
        [f"{2000 + n // 2}{['SPRING', 'AUTUMN'][n % 2]}" for n in MANY],
        [f"{2000 + n}TERM" for n in MANY],
        [f"{n}{'ABCDEF'[n % 6]}" for n in MANY],
        [f"{n}{'AB'[n % 2]}" for n in MANY],
        [f"{n}{'LW'[n % 2]}" for n in MANY],
        [f"Market-{n + 10}" for n in MANY],
        [f"{5 * n}-{5 * n + 4}" for n in range(18)],
        [f"{n}-{n + 9} kg" for n in range(0, 200, 10)],
        ["< 1 year", "2 years", "10+ years"],
        ["4K", "8K", "1080"],
        ["2D", "3H", "4S"],
        ["4th", "5th", "6th"],
    ],
    ids=lambda values: values[0],
)
def test_codes_and_bands_stay_categories(values):
    assert column(load(table(v=values))).reason == f"{len(values)} levels"


def test_values_of_fewer_than_three_rows_are_not_stored():
    values = ["twice@home"] * 2 + ["once@home", "Common."] + ["thrice"] * 3 + ["Common"] * 113
    moments = pd.date_range("2020-03-04 05:06:07", periods=ROWS, freq="25h").astype(str)
    data = load(table(v=values, seen=moments, sparse=["12 Downing"] + [""] * 119))
    columns = [asdict(each) for each in fit_encoder(data, 0).columns]
    stored = json.dumps([columns, data.schema, data.notes, data.warnings]).lower()
    assert "thrice" in stored
    assert "rare spelling" in stored
    for private in ("@home", "common.", "2020-03-04", "downing"):
        assert private not in stored


def test_a_rare_value_reads_as_an_unseen_one():
    data = load(table(v=["rare"] * 2 + ["a", "b"] * 59))
    assert codes(data, ["rare", "new"]).tolist() == [UNSEEN, UNSEEN]
    only_rare = load(table(v=[f"n{n}" for n in range(ROWS)]), types=("v=category",))
    features = fit_encoder(only_rare, 0).encode({"x": [0.0, 0.0], "v": ["n1", "new"]})
    np.testing.assert_array_equal(features[0], features[1])


@pytest.mark.parametrize("tail", [1.3, 2.0, 3.0])
def test_rare_values_seldom_make_an_ordinary_row_unfamiliar(tail):
    shares = []
    for seed in range(5):
        random = np.random.default_rng(seed)
        cells = [f"level {n}" for n in random.zipf(tail, 5_500)]
        data = load(pd.DataFrame({"v": cells[:500], "y": random.normal(size=500)}))
        encoder = fit_encoder(data, 0)
        limits = fit_limits(encoder, encoder.read(data.train.x), np.arange(500), 0.01, []).limits
        shares.append(np.mean(limits.distances(encoder.read({"v": cells[500:]})) > 1))
    assert np.mean(shares) < 0.01
