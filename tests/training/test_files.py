"""A command replaces its own output, and never a file that the user has changed."""

import gzip
import os
import stat
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image, PngImagePlugin

from keras_lbd.training.data.tables.writing import check_output, write_table
from keras_lbd.training.errors import UserError
from keras_lbd.training.files import (
    REPORT,
    RUNS_FILE,
    check_plot,
    check_report_folder,
    replacing,
    write_plot,
)

ROWS = pd.DataFrame({"spam": [None, "no"], "prediction": ["a", "b"], "mutual_information": [0, 1]})
EDITS = {
    "column": lambda rows: rows.assign(reviewer="me"),
    "typed cell": lambda rows: rows.assign(spam=["yes", "no"]),
    "corrected cell": lambda rows: rows.assign(prediction=["b", "b"]),
    "row": lambda rows: pd.concat([rows, rows[:1]]),
}
needs_modes = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz", "out.parquet", "x" * 251 + ".csv"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_table_is_replaced_until_it_is_edited(tmp_path, name, edit):
    path, source = tmp_path / name, tmp_path / "in.csv"
    source.touch()
    for rows in (ROWS[:1], ROWS):
        check_output(path, source)
        write_table([rows], path)
    edited = EDITS[edit](ROWS)
    if name.endswith(".parquet"):
        edited.to_parquet(path)
    else:
        edited.to_csv(path, index=False, sep="\t" if ".tsv" in name else ",")
    before = path.read_bytes()
    with pytest.raises(UserError, match="Choose another --output"):
        check_output(path, source)
    with pytest.raises(UserError, match="Choose another --output"):
        write_table([ROWS], path)
    assert path.read_bytes() == before


def test_an_edit_that_is_saved_while_the_command_runs_is_kept(tmp_path):
    path = tmp_path / "out.csv.gz"
    write_table([ROWS], path)

    def chunks():
        yield ROWS
        path.write_bytes(gzip.compress(b"my labels"))

    with pytest.raises(UserError, match="was changed"):
        write_table(chunks(), path)
    assert gzip.decompress(path.read_bytes()) == b"my labels"


def test_outputs_can_be_replaced_after_their_folder_has_moved(tmp_path):
    (tmp_path / "old").mkdir()
    write_table([ROWS], tmp_path / "old/out.csv")
    (tmp_path / "old").rename(tmp_path / "new")
    assert write_table([ROWS[:1]], tmp_path / "new/out.csv") == 1
    with pytest.raises(UserError, match="holds something else"):
        write_table([ROWS], tmp_path / "new/out.csv", kind="selection")


def test_an_annotated_plot_is_kept(tmp_path):
    path = tmp_path / "plot.png"
    for _ in range(2):
        write_plot(Figure(), check_plot(path))
    with Image.open(path) as image:
        pixels, text = np.array(image), PngImagePlugin.PngInfo()
        text.add_text("Software", image.info["Software"])
    pixels[:5] = 0
    Image.fromarray(pixels).save(path, pnginfo=text)
    with pytest.raises(UserError, match="Choose another --plot"):
        check_plot(path)


def test_a_report_with_an_added_note_is_kept(tmp_path):
    write_table([pd.DataFrame({"run_id": [1], "variant": ["mc"]})], tmp_path / RUNS_FILE, REPORT)
    check_report_folder(tmp_path)
    with (tmp_path / RUNS_FILE).open("a") as file:
        file.write("2,my own\n")
    with pytest.raises(UserError, match=RUNS_FILE):
        check_report_folder(tmp_path)


@needs_modes
@pytest.mark.parametrize("old", [0o600, 0o640, 0o664, 0o400])
def test_a_replaced_file_keeps_its_mode_and_its_draft_is_private(tmp_path, old):
    (path := tmp_path / "out.csv").touch()
    path.chmod(old)
    with replacing(path) as draft:
        assert mode(draft) == 0o600
        draft.write_text("new")
    assert (mode(path), path.read_text()) == (old, "new")


@needs_modes
def test_a_new_file_follows_the_umask(tmp_path):
    usual = os.umask(0o027)
    try:
        write_table([ROWS], tmp_path / "out.csv")
    finally:
        os.umask(usual)
    assert mode(tmp_path / "out.csv") == 0o640
