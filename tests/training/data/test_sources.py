import numpy as np
import pytest

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import data_tags
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.errors import UserError

X = np.arange(120.0).reshape(40, 3)
Y = np.arange(40) % 3


def load(tmp_path, settings=None, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return load_dataset(RunConfig(str(tmp_path / "data.npz"), **settings or {}))


@pytest.mark.parametrize(
    ("name", "task", "rows"), [("digits", "classification", 1797), ("diabetes", "regression", 442)]
)
def test_bundled_sets(name, task, rows):
    dataset = load_dataset(RunConfig(name))
    assert (dataset.task, len(dataset.train) + len(dataset.test)) == (task, rows)
    assert data_tags(dataset) == data_tags(load_dataset(RunConfig(name, seed=5)))
    assert data_tags(dataset) != data_tags(load_dataset(RunConfig(name, split_seed=5)))


@pytest.mark.parametrize(
    ("y", "names"),
    [
        (Y, ("0", "1", "2")),
        (Y[:, None] + 1.0, ("1", "2", "3")),
        (np.eye(3)[Y], ("0", "1", "2")),
        (np.array([b"a", b"b", b"c"])[Y], ("a", "b", "c")),
    ],
)
def test_labels_in_any_usual_form(tmp_path, y, names):
    dataset = load(tmp_path, X_train=X, y_train=y, X_test=X[:6], y_test=y[:6])
    assert dataset.class_names == names
    np.testing.assert_array_equal(dataset.train.y, Y)
    np.testing.assert_array_equal(dataset.test.y, Y[:6])


def test_a_held_out_fifth_shares_no_row_with_training(tmp_path):
    dataset = load(tmp_path, {"task": "regression"}, x=X, y=Y)
    assert (dataset.task, len(dataset.test)) == ("regression", 8)
    assert sorted([*dataset.train.x[:, 0], *dataset.test.x[:, 0]]) == list(X[:, 0])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": X}, "must hold the arrays 'x_train' and 'y_train'"),
        ({"x": X, "y": Y[:-1]}, "one target for each"),
        ({"x": X, "y": Y * 0}, "only one value"),
        ({"x": X[:4], "y": Y[:4]}, "too few rows"),
        ({"x": np.where(X == 7, np.nan, X), "y": Y}, "row 2"),
        ({"x": X.astype(object), "y": Y}, "not of Python objects"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y + 1}, r"never saw the test labels \['3'\]"),
        ({"x": X, "y": Y, "x_test": X[:, :2], "y_test": Y}, "shape"),
        ({"x": X, "y": Y, "x_test": X}, "'x_test' and 'y_test'"),
    ],
)
def test_bad_archives(tmp_path, arrays, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, **arrays)


@pytest.mark.parametrize("limit", ["npz.MAX_ARRAY_BYTES", "arrays.MAX_CLASSES"])
def test_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(f"keras_lbd.training.data.{limit}", 2)
    with pytest.raises(UserError, match="the limit"):
        load(tmp_path, {"task": "classification"}, x=X, y=Y)
