"""Tables as their authors published them."""

import os
from pathlib import Path

import numpy as np
import pytest

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.data.tables.loading import load_table
from keras_lbd.training.errors import UserError

FOLDER = Path(os.environ.get("LBD_DATA_DIR", ""), "tables")
pytestmark = pytest.mark.skipif("LBD_DATA_DIR" not in os.environ, reason="LBD_DATA_DIR is not set")


@pytest.mark.parametrize(
    ("name", "target", "rows", "classes", "dropped"),
    [
        ("penguins.csv", "species", 344, 3, []),
        ("penguins_raw.csv", "Species", 344, 3, ["Region", "Stage", "Individual ID", "Comments"]),
        ("titanic.csv", "Survived", 891, 2, ["PassengerId", "Name", "Ticket", "Cabin"]),
        ("adult_train.csv.gz", "income", 32561, 2, []),
        ("winequality-red.csv", "quality", 1599, 0, []),
        ("winequality-white.csv", "quality", 4898, 0, []),
        ("auto_mpg.csv", "mpg", 398, 0, ["name"]),
        ("california_housing.csv.gz", "median_house_value", 20640, 0, []),
    ],
)
def test_each_table_loads_as_it_is(name, target, rows, classes, dropped):
    data = load_table(FOLDER / name, None, TableOptions(target), seed=0)
    assert len(data.train) + len(data.test) == rows
    assert len(data.class_names) == classes
    assert [c["name"] for c in data.schema["columns"] if c["kind"] == "dropped"] == dropped
    assert not data.warnings


def test_air_quality_is_the_same_as_text_and_as_a_workbook():
    options = TableOptions("C6H6(GT)", missing=("-200",), split_by="Date")
    text, book = (
        load_table(FOLDER / f"AirQualityUCI.{suffix}", None, options, seed=0).train
        for suffix in ("csv", "xlsx")
    )
    assert list(text.x) == list(book.x)
    assert (text.x["Date"][0], text.x["Time"][0], text.y[0]) == ("2004-03-10", "18:00:00", 11.9)
    for name, values in text.x.items():
        if values.dtype == object:
            np.testing.assert_equal(values, book.x[name])
        else:  # the text file was rounded
            np.testing.assert_allclose(values, book.x[name], atol=0.51)


def test_adult_test_labels_get_a_message_with_both_spellings():
    train, test = FOLDER / "adult_train.csv.gz", FOLDER / "adult_test.csv.gz"
    with pytest.raises(UserError, match=r"'<=50K\.'.*'<=50K'"):
        load_table(train, test, TableOptions("income"), seed=0)
