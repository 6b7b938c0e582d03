"""A column type from outside the package works wherever a built-in one does."""

import runpy
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import keras_lbd
from keras_lbd.models.tabular.columns import ENCODERS
from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.data.tables.column_types import (
    CUSTOM_TYPES,
    ColumnType,
    register_column_type,
)
from keras_lbd.training.data.tables.loading import load_table
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.encoding import fit_encoder

EXAMPLE = Path(__file__).parents[3] / "examples/custom_column_type.py"


class Bytes(ColumnType):
    name = "bytes"

    def encode(self, texts, state):
        return tf.cast(tf.strings.length(texts), "float32")[:, None]


@pytest.fixture(autouse=True)
def registries():
    """Undoes each test's registrations."""
    before = [(registry, dict(registry)) for registry in (CUSTOM_TYPES, ENCODERS)]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


@pytest.fixture
def paints():
    return runpy.run_path(str(EXAMPLE))["paints"](100)


def fitted(table, **options):
    dataset = load_table(table, table, TableOptions("tone", **options), seed=0)
    return dataset, fit_encoder(dataset, bins=4)


@pytest.mark.slow
def test_the_example_trains_and_answers_alike_in_every_interface(store):
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    run, served = example["run"], example["served"]
    rows = pd.DataFrame({"paint": ["#702010", " #10207A ", "#ffffff", "NA"]})
    predicted = run.predict(rows, reasons=1)
    assert predicted["prediction"][:2].tolist() == ["warm", "cool"]
    assert predicted["reason_1"][0].startswith("paint = #702010 raises P(warm)")
    assert predicted["unfamiliar_because"][2:].tolist() == [
        "paint = #ffffff (unlike the training values)",
        "paint is missing",
    ]

    outputs = served(paint=tf.constant(rows["paint"]))
    np.testing.assert_allclose(outputs["mean"].numpy().max(1), predicted["confidence"], atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="must hold colours such as"):
        served(paint=tf.constant(["red"]))
    logged = mlflow.pyfunc.load_model(f"runs:/{run.run_id}/model").predict(rows, {"reasons": 1})
    for name in ("prediction", "reason_1", "unfamiliar_because"):
        assert logged[name].tolist() == predicted[name].tolist()

    darker = pd.DataFrame({"paint": [f"#0{n % 10}0{n // 10}00" for n in range(100)]})
    assert any(x["name"] == "paint" and x["drifted"] for x in run.drift(darker)["tests"])
    assert all("#" not in each["value"] for each in run.explain()["slices"])

    pd.testing.assert_frame_equal(keras_lbd.load(run.run_id).predict(rows, reasons=1), predicted)
    del CUSTOM_TYPES["colour"], ENCODERS["colour"]
    with pytest.raises(UserError, match="'paint' has the type 'colour', which is not registered"):
        keras_lbd.load(run.run_id)


def test_its_features_stay_together_under_one_gate_in_a_mixed_table(paints):
    table = paints.assign(litres=np.arange(100) % 2 + 0.5, shop=["a", "b", "b", "c"] * 25)
    table.loc[0, "paint"] = ""
    dataset, encoder = fitted(table)
    assert [column.name for column in encoder.read_order] == ["litres", "paint", "shop"]
    assert encoder.gate_owners() == [1, 1, 1, 1, 0, 2, 2, 2]
    features = encoder.encode(dataset.train.x).numpy()
    np.testing.assert_array_equal(features[0, :4], [0, 0, 0, 1])
    np.testing.assert_allclose(features[1:, :4].mean(axis=0), 0, atol=1e-6)


def test_a_cell_that_does_not_match_is_refused_by_its_row(paints):
    paints.loc[6, "paint"] = "red"
    with pytest.raises(UserError, match=r"row 7, column 'paint': 'red' .* must hold colours"):
        fitted(paints)


def test_the_type_flag_takes_a_name_once_it_is_registered():
    table = pd.DataFrame({"note": ["e\u0301", "1.0", "-", "abcd"] * 5, "tone": np.arange(20) / 3})
    with pytest.raises(UserError, match="COLUMN=KIND"):
        fitted(table, types=("note=bytes",))
    register_column_type(Bytes)
    assert Schema.from_json(fitted(table)[0].schema).columns[0].kind == "category"
    dataset, encoder = fitted(table, types=("note=bytes",))
    # The reader changes no text, so the type sees the same in training as in an export.
    assert encoder.encode(dataset.train.x).numpy()[:4, 0].tolist() == [3, 3, 1, 4]


@pytest.mark.parametrize("name", ["number", "dropped", "Upper", "a=b", ""])
def test_a_name_that_is_taken_or_unusable_is_refused(name):
    with pytest.raises(ValueError, match="must be a lower-case identifier"):
        register_column_type(type("Named", (Bytes,), {"name": name}))


def test_features_of_the_wrong_shape_are_refused(paints):
    register_column_type(type("Flat", (Bytes,), {"encode": ColumnType.measure}))
    with pytest.raises(ValueError, match=r"must return the shape \(rows, features\)"):
        fitted(paints, types=("paint=bytes",))


def test_registering_loads_neither_pandas_nor_tensorflow():
    script = (
        f"import sys; from {ColumnType.__module__} import ColumnType, register_column_type;"
        "register_column_type(type('Own', (ColumnType,), {'name': 'own'}));"
        "print(*{'pandas', 'tensorflow'} & sys.modules.keys())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert done.stdout.strip() == b""
