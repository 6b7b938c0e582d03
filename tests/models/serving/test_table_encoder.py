import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from keras_lbd.models.serving.table_encoder import ColumnEncoding


def test_dates_count_days_as_pandas_does():
    seconds = np.random.default_rng(0).integers(-(2**32), 2**33, 500)
    dates = pd.to_datetime(seconds, unit="s")
    for order, spelling in [
        (None, "%Y-%m-%dT%H:%M:%S"),
        ("dmy", "%d/%m/%Y %H.%M.%S"),
        ("mdy", "%m/%d/%Y %H:%M:%S"),
    ]:
        days = ColumnEncoding("when", "date", date_order=order).numbers(
            list(dates.strftime(spelling))
        )
        np.testing.assert_allclose(days, seconds / 86_400, atol=1e-8)


@pytest.mark.parametrize("cell", ["01/02/2024", "soon", "2024-13-01"])
def test_a_date_that_is_unclear_is_refused(cell):
    with pytest.raises(tf.errors.InvalidArgumentError, match="must hold dates"):
        ColumnEncoding("when", "date").numbers([cell])


def test_times_count_hours():
    hours = ColumnEncoding("at", "time", missing_words=[""]).numbers(["18:30", "06.00.36", ""])
    np.testing.assert_allclose(hours, [18.5, 6.01, np.nan])


def test_numbers_are_filled_flagged_and_binned():
    column = ColumnEncoding(
        "n", "number", [-200.0], fill=1.0, flags_missing=True, edges=[0.0, 2.0, 6.0]
    )
    features = column.encode(np.array([3.0, -200.0, np.nan, 1.0, 0.0])).numpy()
    np.testing.assert_array_equal(features[:, 1], [0, 1, 1, 0, 0])
    np.testing.assert_allclose(
        features[:, 2:] - features[4, 2:], [[1, 0.25], *[[0.5, 0]] * 3, [0, 0]], atol=1e-6
    )
    np.testing.assert_array_equal(features[1:3, 0], features[[3, 3], 0])
    with pytest.raises(tf.errors.InvalidArgumentError, match="finite"):
        column.encode(np.array([np.inf]))


def test_categories_ignore_case_and_spaces():
    column = ColumnEncoding("c", "category", missing_words=["na"], levels=[["ü"], ["1"], [""]])
    features = column.encode([" Ü ", "1.0", "NA", "unseen"])
    np.testing.assert_array_equal(features, np.eye(4)[:, :3])


def test_levels_with_thousands_marks_stay_apart():
    column = ColumnEncoding("band", "category", levels=[["1"], ["1,000"]])
    np.testing.assert_array_equal(column.encode(["1", "1,000"]), np.eye(2))


def test_the_first_day_of_year_one():
    assert ColumnEncoding("when", "date").numbers(["0001-01-01"])[0] == -719_162
