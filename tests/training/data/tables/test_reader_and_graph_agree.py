"""Whatever a cell holds, the Python reader and the exported graph make the same of it."""

import datetime as dt
import unicodedata
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.data.formats import opening
from keras_lbd.training.data.tables.apply_schema import read_chunks, read_inputs
from keras_lbd.training.data.tables.loading import load_table
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.encoding import fit_encoder

LEVELS = ["1,5", "2.50", "007", "XL", "Zürich", "Việt", "한국", "ΟΔΟΣ", "İzmir", "1,000", "none"]
TRAINING = pd.DataFrame(
    {
        "category": LEVELS * 3,
        "boolean": ["yes", "no", "no"] * 11,
        "date": ["31/01/2024", "01/02/2024", "15/03/2023"] * 11,
        "time": ["18:30", "06:00", "12:15"] * 11,
        "km": ["45.000", "1.200,5", "3"] * 11,
        "weight": ["12 kg", "3.5 kg", "1,200.5 kg"] * 11,
        "wait": ["0 days 01:00:00", "2 days 03:00:00", "0 days 00:00:30"] * 11,
        "y": np.arange(33) * 1.5,
    }
)
DATE_FORMATS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d %b %Y", "%A, %B %d, %Y", "%Y%m%d", "%Y-%m"]
TIME_FORMATS = ["%H:%M", "%H.%M.%S", "%I:%M %p", "%H:%M:%S.%f"]
MOMENTS = st.datetimes(dt.datetime(1900, 1, 1), dt.datetime(2100, 1, 1))
WITH_TIME = [f"{day}{time}" for day in DATE_FORMATS for time in ("", " %I:%M%p", "T%H:%M:%SZ")]
AMOUNTS = st.builds(
    lambda value, form, marks: form.format(value / 1000).translate(str.maketrans(",.", marks)),
    st.integers(-(10**8), 10**8),
    st.sampled_from(["{:,.3f}", "{:.1f}", "{:,.0f}", "({:.2f})", "{:e}"]),
    st.sampled_from([",.", ".,", "\u202f,"]),
)
CELLS = {
    "category": st.sampled_from(
        [*LEVELS, "1.5", "2.5", "7", "7.0", "1", "other", "Vie\u0302\u0323t"]
    ),
    "boolean": st.sampled_from(["Y", "false", "1.0", "0", "maybe", "2", "-"]),
    "date": st.builds(format, MOMENTS, st.sampled_from(WITH_TIME))
    | st.sampled_from(
        ["2023-02-31", "29/02/2023", "2024-02-29", "2024Q3", "Jan-24", "today", "1.5"]
    ),
    "time": st.builds(format, MOMENTS, st.sampled_from(TIME_FORMATS))
    | st.sampled_from(["25:00", "13:00 pm", "6pm", "12:60", "\uff11\uff12:30"]),
    "km": AMOUNTS | st.sampled_from(["45.000", "lots", "inf", "\u22123", "\uff11\uff12", "1e39"]),
    "weight": st.builds("{}{}".format, AMOUNTS, st.sampled_from([" kg", "kg", "", " lb"])),
    "wait": st.builds(str, st.timedeltas(dt.timedelta(-9), dt.timedelta(9)))
    | st.sampled_from(["P1DT2H0M5S", "PT5M", "2h 5m", "5x", "125:30", "-1:30:00", "90", "soon"]),
}
RESPELLINGS = st.sampled_from(
    [str, str.upper, "\xa0{} ".format, "{}\u200b".format, partial(unicodedata.normalize, "NFD")]
)


@pytest.fixture(scope="module")
def model():
    dataset = load_table(TRAINING, TRAINING, TableOptions("y", missing=("-200", "n/k")), seed=0)
    return Schema.from_json(dataset.schema), fit_encoder(dataset, bins=0)


def outcome(read):
    try:
        return read().numpy()
    except (UserError, tf.errors.InvalidArgumentError):
        return "refused"


@pytest.mark.parametrize("name", CELLS)
def test_they_give_the_same_features_or_both_refuse(model, name):
    schema = replace(model[0], columns=tuple(c for c in model[0].columns if c.name == name))
    encoder = TableEncoder([c for c in model[1].columns if c.name == name])
    kinds = set()

    @tf.function(input_signature=[tf.TensorSpec((None,), "string")], autograph=False)
    def served(cells):
        if encoder.endpoints():
            cells = encoder.read_numbers(cells[:, None])["numbers"][:, 0]
        return encoder.encode({name: cells})

    encode = tf.function(encoder.encode, input_signature=[encoder.specs], autograph=False)
    cell = CELLS[name] | CELLS[name] | st.sampled_from(["", "NA", "?", "N/K", "-200", "-200,0"])

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.builds(lambda f, text: f(text), RESPELLINGS, cell), min_size=1, max_size=3))
    def compare(cells):
        frame = pd.DataFrame({name: cells})
        in_python = outcome(lambda: encode(read_inputs(frame, schema, TableOptions())))
        in_graph = outcome(lambda: served(cells))
        kinds.add(type(in_python))
        assert type(in_python) is type(in_graph)
        if not isinstance(in_graph, str):
            np.testing.assert_allclose(in_graph, in_python, rtol=1e-6, atol=1e-6)

    compare()
    assert kinds == ({np.ndarray} if name == "category" else {np.ndarray, str})


def test_every_spelling_of_a_category_finds_its_level(model):
    encoder = TableEncoder([model[1].columns[0]])
    spelt = [f"\xa0{unicodedata.normalize('NFD', level)}\u3000" for level in LEVELS]
    others = ["1.5", "2.5", "7", "xl", "ZÜRICH", "Vie\u0302\u0323t", "1", "Zurich"]
    codes = encoder.read({"category": spelt + others}).codes[:, 0]
    assert codes.numpy().tolist() == [*range(len(LEVELS)), *range(6), -1, -1]


def fitted(cells, **options):
    frame = pd.DataFrame({"v": np.resize(cells, 36), "y": np.arange(36) * 1.5})
    dataset = load_table(frame, frame, TableOptions("y", **options), seed=0)
    return Schema.from_json(dataset.schema), fit_encoder(dataset, bins=0)


def readers(schema, encoder):
    """Gives functions from cells to values or "refused", in Python and in the graph."""

    @tf.function(input_signature=[tf.TensorSpec((None,), "string")], autograph=False)
    def graph(cells):
        if encoder.endpoints():
            return encoder.read_numbers(cells[:, None])["numbers"][:, 0]
        return encoder.read({"v": cells}).numbers[:, 0]

    def python(cells):
        values = read_inputs(pd.DataFrame({"v": cells}), schema, TableOptions())["v"]
        return graph(values) if values.dtype == object else tf.constant(values)

    return [lambda cells, read=read: outcome(lambda: read(cells)) for read in (python, graph)]


NUMBERS = ["1,500", "1.500", "1200,5", "1200.5", "1.200,5", "7"]
DATES = ["01/12/2023", "13/01/2023", "01/13/2023", "01/02/03", "31/01/24", "05/05/24", "2023-04-05"]


@pytest.mark.parametrize(
    ("training", "cells"),
    [
        (["1.5", "2.25"], NUMBERS),
        (["1,5", "2,25"], NUMBERS),
        ([3, 40], NUMBERS),
        (["31/01/2024", "01/02/2024"], DATES),
        (["01/31/24", "01/02/24"], DATES),
        (["99/01/31", "98/02/01"], DATES),
        (["2024-01-31", "2024-02-01"], DATES),
    ],
)
def test_a_cell_has_one_value_in_any_batch_or_is_refused(training, cells):
    in_python, in_graph = readers(*fitted(training))
    answers, refusals = {cell: set() for cell in cells}, 0
    for batch in map(list, product(cells, cells)):
        values = in_python(batch)
        np.testing.assert_equal(in_graph(batch), values, err_msg=str(batch))
        if isinstance(values, str):
            refusals += 1
        else:
            answers[batch[0]].add(values[0])
    assert max(map(len, answers.values())) == 1
    assert 0 < refusals < len(cells) ** 2


@pytest.mark.parametrize(
    ("training", "unclear", "value", "contrary", "flag"),
    [
        (["01/31/2024", "01/02/2024"], "01/12/2023", "2023-01-12", "13/01/2023", "--date-order"),
        (["1.5", "2.25"], "1.500", 1.5, "1200,5", "--decimal"),
        (["1,5", "2,25"], "1.500", 1500, "1200.5", "--decimal"),
    ],
)
def test_a_contradiction_is_found_in_any_chunk(
    tmp_path, monkeypatch, training, unclear, value, contrary, flag
):
    monkeypatch.setattr(opening, "_CHUNK_CELLS", 4)
    schema, encoder = fitted(training)

    def read(cells):
        pd.DataFrame({"v": cells, "n": 1}).to_parquet(tmp_path / "new.parquet")
        return [x["v"] for _, x in read_chunks(tmp_path / "new.parquet", schema, TableOptions())]

    assert np.concatenate(read([unclear] * 5)).tolist() == [value] * 5
    for cells in ([unclear, *[""] * 5, contrary], [contrary, *[""] * 5, unclear]):
        with pytest.raises(UserError, match=f"row {cells.index(unclear) + 1},.*{unclear}.*{flag}"):
            read(cells)
    cells = tf.constant([unclear, contrary])
    in_graph = partial(encoder.read_numbers, cells[:, None])
    with pytest.raises(tf.errors.InvalidArgumentError, match=flag):
        in_graph() if encoder.endpoints() else encoder.read({"v": cells})


def test_true_is_not_read_as_the_1_beside_it():
    schema, _ = fitted(["1", "True", "a"])
    frame = pd.DataFrame({"v": [1, True, None]})
    assert read_inputs(frame, schema, TableOptions())["v"].tolist() == ["1", "True", ""]
