import numpy as np
import pytest

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.data.tables.apply_schema import read_chunks

X = np.arange(120.0).reshape(40, 3)
Y = np.arange(40) % 3


@pytest.mark.parametrize(
    ("arrays", "sizes", "names"),
    [
        ({"arr_0": X}, (32, 8), ()),
        ({"x_train": X, "x_val": X[:2], "x_test": X[:5]}, (42, 5), ()),
        ({"x": X, "y": Y}, (32, 8), ("0", "1", "2")),
        ({"x": X, "y": Y, "x_test": X[:5]}, (40, 5), ()),
        ({"x": X, "y": Y * 0}, (32, 8), ()),
        ({"x": X, "y": Y[:7]}, (32, 8), ()),
        ({"x": X, "y": X[:, 0] / 7}, (32, 8), ()),
    ],
)
def test_arrays_keep_labels_only_if_they_are_classes(tmp_path, arrays, sizes, names):
    np.savez(tmp_path / "data.npz", **arrays)
    dataset = load_dataset(RunConfig(str(tmp_path / "data.npz"), model="vae"))
    assert (dataset.task, dataset.class_names) == ("density", names)
    assert (len(dataset.train), len(dataset.test)) == sizes
    for rows in (dataset.train, dataset.test):
        np.testing.assert_array_equal(rows.y, rows.x[:, 0] / 3 % 3 * bool(names))


def test_a_table_needs_no_target(make_houses, tmp_path):
    make_houses(50).to_csv(path := tmp_path / "houses.csv")
    dataset = load_dataset(RunConfig(str(path), model="vae"))
    schema = dataset.spec.schema
    assert (dataset.task, schema.target, dataset.class_names) == ("density", "", ())
    assert "price" in dataset.train.x
    [(_, x)] = read_chunks(path, schema, TableOptions())
    assert sorted(x["price"]) == sorted([*dataset.train.x["price"], *dataset.test.x["price"]])


def test_a_tables_dates_are_left_out_and_its_constants_kept(make_houses):
    houses = make_houses(50).assign(faults=0)
    usual, forced = (
        load_dataset(RunConfig("DataFrame", model="vae", type=kinds), houses).train.x
        for kinds in ((), "sold=date")
    )
    assert ("faults" in usual, "sold" in usual, "sold" in forced) == (True, False, True)


def test_a_tables_target_is_no_input_and_costs_no_row(make_houses):
    houses = make_houses(50).assign(copy=lambda table: table["town"])
    houses.loc[:4, "town"] = None
    config = RunConfig("DataFrame", model="vae", target="town")
    dataset = load_dataset(config, houses, make_houses(9, 1).rename(columns={"town": "copy"}))
    assert ("town" in dataset.train.x, dataset.warnings) == (False, ())
    names = np.array(dataset.class_names)
    assert names[dataset.train.y].tolist() == houses["town"].fillna("(no label)").tolist()
    assert names[dataset.test.y].tolist() == ["(no label)"] * 9
