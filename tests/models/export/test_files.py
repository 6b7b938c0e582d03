"""An export leaves no scratch folder behind, and replaces nothing that the user changed."""

import signal
import stat
import subprocess
import sys

import pytest

from keras_lbd.models.export import files
from keras_lbd.models.export.files import MANIFEST, atomic_export

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="It needs signals or file modes")

# The module is run from its file, since importing its package would load TensorFlow.
PAUSED_EXPORT = """
import pathlib, runpy, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
atomic_export = runpy.run_path(sys.argv[1])["atomic_export"]
with atomic_export(pathlib.Path(sys.argv[2])) as outer, atomic_export(outer) as inner:
    inner.mkdir()
    print("writing", flush=True)
    time.sleep(600)
"""


def export(folder, text="graph"):
    with atomic_export(folder) as draft:
        (draft / MANIFEST).parent.mkdir(parents=True)
        for name in (MANIFEST, "saved_model.pb", "assets.extra/model.keras"):
            (draft / name).write_text(text)


def scratch_folders(folder):
    return list(folder.glob("**/.export-*"))


@needs_posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_stopped_export_leaves_nothing_and_a_running_one_is_left_alone(tmp_path, name):
    command = [sys.executable, "-c", PAUSED_EXPORT, files.__file__, tmp_path / "stopped"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout.readline() == b"writing\n"
            running = scratch_folders(tmp_path)
            export(tmp_path / "other")
            assert scratch_folders(tmp_path) == running != []
        finally:
            process.send_signal(getattr(signal, name))
    assert process.returncode == -getattr(signal, name)
    if name == "SIGKILL":
        export(tmp_path / "stopped")
    assert not scratch_folders(tmp_path)


def test_a_folder_of_the_users_with_a_similar_name_stays(tmp_path):
    (tmp_path / ".export-settings").mkdir()
    (mine := tmp_path / ".export-settings/notes.txt").write_text("mine")
    export(tmp_path / "model")
    assert list(mine.parent.iterdir()) == [mine]


def test_a_changed_file_of_an_export_is_kept(tmp_path):
    for text in ("first", "second"):
        export(tmp_path, text)
    (tuned := tmp_path / "assets.extra/model.keras").write_text("fine-tuned")
    with pytest.raises(FileExistsError, match=r"model\.keras was changed"):
        export(tmp_path)
    assert (tuned.read_text(), (tmp_path / "saved_model.pb").read_text()) == (
        "fine-tuned",
        "second",
    )


@needs_posix
def test_replaced_files_keep_their_modes(tmp_path):
    export(tmp_path)
    (tmp_path / "saved_model.pb").chmod(0o640)
    export(tmp_path, "new")
    assert stat.S_IMODE((tmp_path / "saved_model.pb").stat().st_mode) == 0o640
