import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from keras_lbd.models.tabular.columns import ColumnEncoding
from keras_lbd.models.tabular.encoder import TableEncoder


def numbers(column, cells):
    return TableEncoder([column]).read({column.name: cells}).numbers.numpy()[:, 0]


def encode(column, cells):
    return TableEncoder([column]).encode({column.name: cells}).numpy()


def test_dates_count_days_as_pandas_does():
    seconds = np.random.default_rng(0).integers(-(2**32), 2**33, 500)
    dates = pd.to_datetime(seconds, unit="s")
    for order, spelling in [
        (None, "%Y-%m-%dT%H:%M:%S"),
        ("dmy", "%d/%m/%Y %H.%M.%S"),
        ("mdy", "%m/%d/%Y %H:%M:%S"),
    ]:
        days = numbers(
            ColumnEncoding("when", "date", date_order=order), list(dates.strftime(spelling))
        )
        np.testing.assert_allclose(days, seconds / 86_400, atol=1e-8)


@pytest.mark.parametrize(
    "cell", ["01/02/2024", "soon", "2024-13-01", "2023-02-31", "2024-01-31 25:00"]
)
def test_a_date_that_is_unclear_is_refused(cell):
    with pytest.raises(tf.errors.InvalidArgumentError, match="must hold dates"):
        numbers(ColumnEncoding("when", "date"), [cell])


def test_times_count_hours():
    hours = numbers(ColumnEncoding("at", "time", missing_words=[""]), ["18:30", "06.00.36", ""])
    np.testing.assert_allclose(hours, [18.5, 6.01, np.nan])


def test_numbers_are_filled_flagged_and_binned():
    column = ColumnEncoding(
        "n", "number", [-200.0], fill=1.0, flags_missing=True, edges=[0.0, 2.0, 6.0]
    )
    features = encode(column, np.array([3.0, -200.0, np.nan, 1.0, 0.0]))
    np.testing.assert_array_equal(features[:, 1], [0, 1, 1, 0, 0])
    np.testing.assert_allclose(
        features[:, 2:] - features[4, 2:], [[1, 0.25], *[[0.5, 0]] * 3, [0, 0]], atol=1e-6
    )
    np.testing.assert_array_equal(features[1:3, 0], features[[3, 3], 0])
    with pytest.raises(tf.errors.InvalidArgumentError, match="finite"):
        encode(column, np.array([np.inf]))


def test_categories_ignore_case_and_spaces():
    column = ColumnEncoding("c", "category", missing_words=["na"], levels=[["ü"], ["1"], [""]])
    features = encode(column, [" Ü ", "1.0", "NA", "unseen"])
    np.testing.assert_array_equal(features, np.eye(4)[:, :3])


def test_levels_with_thousands_marks_stay_apart():
    column = ColumnEncoding("band", "category", levels=[["1"], ["1,000"]])
    np.testing.assert_array_equal(encode(column, ["1", "1,000"]), np.eye(2))


def test_the_first_day_of_year_one():
    assert numbers(ColumnEncoding("when", "date"), ["0001-01-01"])[0] == -719_162


def test_each_columns_features_stay_side_by_side_in_a_mixed_table():
    columns = [
        ColumnEncoding("c", "category", levels=[["a"], ["b"]], flags_other=True),
        ColumnEncoding("d", "date", periods=[7.0, 3.5], flags_missing=True),
        ColumnEncoding("n", "number", edges=[0.0, 2.0, 6.0], centre=1.0),
        ColumnEncoding("k", "category", levels=[["b"]]),
        ColumnEncoding("m", "number", scale=2.0),
    ]
    x = {
        "c": ["b", "z"],
        "d": ["2024-01-31", ""],
        "n": [1.0, 5.0],
        "k": ["a", "b"],
        "m": [3.0, 4.0],
    }
    alone = np.hstack([encode(column, x[column.name]) for column in columns])
    np.testing.assert_array_equal(TableEncoder(columns).encode(x), alone)
    np.testing.assert_array_equal(alone[:, :3], [[0, 1, 0], [0, 0, 1]])


def test_a_wide_table_needs_no_more_operations_than_a_narrow_one():
    def operations(width):
        encoder = TableEncoder(
            [ColumnEncoding(f"n{i}", "number", edges=[0.0, 1.0, 2.0]) for i in range(width)]
            + [ColumnEncoding(f"c{i}", "category", levels=[["a"]]) for i in range(width)]
        )
        graph = (
            tf.function(encoder.encode, autograph=False).get_concrete_function(encoder.specs).graph
        )
        return sum(each.type != "Placeholder" for each in graph.get_operations())

    assert operations(100) == operations(2)
