import pickle

import numpy as np
import pandas as pd
import pytest

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data import limits, streaming
from keras_lbd.training.data.dataset import data_tags
from keras_lbd.training.data.formats import opening
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.errors import UserError

ROWS = 6_000


@pytest.fixture(autouse=True)
def small_bounds(monkeypatch):
    monkeypatch.setattr(streaming, "SAMPLE_ROWS", 200)
    monkeypatch.setattr(streaming, "CHUNK_ROWS", 512)
    monkeypatch.setattr(opening, "_CHUNK_CELLS", 4_000)


@pytest.fixture
def table():
    """Sorted by its target. `x` tells the rows apart, and gives the other columns."""
    row = np.arange(ROWS)
    town = np.array(["a", "b", "c"])[row % 3]
    label = np.where(row < ROWS / 2, "no", "yes")
    return pd.DataFrame({"n": row, "x": row + 0.5, "town": town, "label": label})


@pytest.fixture
def load(tmp_path):
    def load(table, **settings):
        table.to_parquet(tmp_path / "rows.parquet")  # as one row group
        settings = {"target": "label", "stream": True} | settings
        return load_dataset(RunConfig(str(tmp_path / "rows.parquet"), **settings))

    return load


def xs(chunks):
    return np.concatenate([rows.x["x"] for rows in chunks]).tolist()


def test_every_row_is_used_once_and_a_sorted_file_is_mixed(table, load):
    dataset = load(table)
    chunks = list(dataset.stream.chunks(0))
    assert (len(dataset.train), len(dataset.test), dataset.stream.rows) == (200, 200, ROWS - 400)
    assert sorted(xs([dataset.train, dataset.test, *chunks])) == table["x"].tolist()
    for rows in (dataset.train, dataset.test, *chunks):
        row = rows.x["x"].astype(int)
        assert (set(rows.x), rows.y.dtype, len(rows) <= 512) == ({"x", "town"}, "int32", True)
        assert rows.x["town"].tolist() == table["town"][row].tolist()
        np.testing.assert_array_equal(rows.y, row >= ROWS / 2)
        assert rows.y.mean() == pytest.approx(0.5, abs=0.06)
    assert all(0.25 < rows.y[:64].mean() < 0.75 for rows in chunks)


def test_the_seed_decides_the_order_in_a_pickled_copy_too(table, load):
    original = load(table).stream
    pickled = pickle.dumps(original)
    assert len(pickled) < 10_000
    order = xs(pickle.loads(pickled).chunks(1))
    assert order == xs(original.chunks(1))
    assert set(order[:400]) != set(xs(original.chunks(2))[:400])

    load(table.assign(x=-table["x"]))
    with pytest.raises(UserError, match="changed"):
        pickle.loads(pickled).chunks(1)


def test_rows_outside_the_samples_are_checked_and_counted(table, load):
    dataset = load(table)
    row = int(xs(dataset.stream.chunks(0))[0])

    def changed(column, value):
        return table.assign(**{column: table[column].mask(table["n"] == row, value)})

    tags, other = data_tags(dataset), data_tags(load(changed("town", "d")))
    assert (tags["data.train"] != other["data.train"], tags["data.test"]) == (
        True,
        other["data.test"],
    )
    assert load(changed("label", None)).stream.rows == dataset.stream.rows - 1
    rare = load(changed("label", "rare"))
    assert rare.train.x["x"][rare.train.y == rare.class_names.index("rare")].tolist() == [row + 0.5]
    with pytest.raises(UserError, match=f"row {row + 1}, column 'x'.*infinite"):
        load(changed("x", np.inf))
    with pytest.raises(UserError, match="needs positive targets, but one is -1"):
        load(changed("x", -1), target="x", target_transform="log")


def test_a_file_past_the_limits_streams_unless_told_not_to(table, load, monkeypatch):
    assert load(table, stream=None).stream is None
    monkeypatch.setattr(limits, "MAX_CELLS", ROWS)
    assert load(table, stream=None, target="x").task == "regression"
    with pytest.raises(UserError, match=r"the limit.*--stream"):
        load(table, stream=False)


def test_small_files_test_files_and_no_labels(table, load, tmp_path):
    small = load(table[::120])
    assert (len(small.train) + len(small.test), small.stream.rows) == (20, 30)
    table.assign(x=-table["x"]).to_parquet(tmp_path / "test.parquet")
    given = load(table, test=str(tmp_path / "test.parquet"), model="vae", target=None)
    assert (given.task, len(given.test), given.stream.rows) == ("density", 200, ROWS - 200)
    assert max(xs([given.test])) < 0


def test_mistakes(table, load):
    with pytest.raises(UserError, match="--split-by cannot be used with --stream"):
        load(table, split_by="town")
    with pytest.raises(UserError, match="too few rows to stream: 49"):
        load(table[:49])
    with pytest.raises(UserError, match="Did you mean 'label'"):
        load(table, target="lable")
    with pytest.raises(UserError, match="--stream reads TFDS and Parquet"):
        load_dataset(RunConfig("digits", stream=True))


def test_a_dated_stream_ends_where_the_test_rows_begin(table, load):
    times = pd.date_range("2020-01-01", periods=ROWS, freq="h")
    dataset = load(table.assign(time=times, label=np.arange(ROWS) % 2))
    assert dataset.split.kind == "time"
    streamed = xs(dataset.stream.chunks(0))
    assert len(streamed) == dataset.stream.rows > ROWS / 4
    assert max(streamed) < min(xs([dataset.test]))
    assert max(xs(dataset.stream.whole.chunks(0))) > min(xs([dataset.test]))
