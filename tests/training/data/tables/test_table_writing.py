import numpy as np
import pandas as pd
import pytest

from keras_lbd.training.data.tables.writing import join_outputs, write_table
from keras_lbd.training.errors import UserError


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out.csv", pd.read_csv),
        ("out.TSV.gz", lambda path: pd.read_csv(path, sep="\t")),
        ("out.parquet", pd.read_parquet),
    ],
)
def test_chunks_become_one_table(tmp_path, name, read):
    frame = pd.DataFrame({"city": [None, "Zürich", 'a,"b"\rc'], "m": [-1.5, 2.0, np.nan]})
    assert write_table([frame[:1], frame[1:]], tmp_path / name) == 3
    pd.testing.assert_frame_equal(read(tmp_path / name), frame)


def test_text_never_becomes_a_formula(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1"]
    harmless = ["-1.5", "-200,0", "-1e-3", "+4", "-", "a=b"]
    write_table([pd.DataFrame({"=name": formulas + harmless})], tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert written["'=name"].tolist() == [f"'{text}" for text in formulas] + harmless


def test_parquet_takes_a_column_whose_type_changes(tmp_path):
    chunks = [pd.DataFrame({"v": [value]}, dtype=object) for value in (None, 1, "a")]
    write_table(chunks, tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")["v"].tolist()[1:] == ["1", "a"]


def failing_chunks():
    yield pd.DataFrame({"v": [1]})
    raise UserError("a bad cell")


@pytest.mark.parametrize("name", ["out.xlsx", "nowhere/out.csv"])
def test_a_bad_path_is_refused_before_any_work(tmp_path, name):
    chunks = failing_chunks()
    with pytest.raises(UserError, match="Cannot write"):
        write_table(chunks, tmp_path / name)
    assert len(next(chunks)) == 1


def test_a_failure_leaves_the_old_file(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(UserError, match="a bad cell"):
        write_table(failing_chunks(), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_outputs_never_overwrite_a_column():
    cells = pd.DataFrame({"Prediction": [1, 2], "lbd_prediction": [3, 4]}, index=[5, 5])
    joined = join_outputs(cells, {"prediction": np.array([7, 8]), "std": np.array([9, 0])})
    assert joined.to_dict("list") == {
        "Prediction": [1, 2],
        "lbd_prediction": [3, 4],
        "lbd_lbd_prediction": [7, 8],
        "std": [9, 0],
    }
