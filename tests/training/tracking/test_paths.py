"""A run holds no path of this machine, and its files are found again all the same."""

import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest
from PIL import Image

from keras_lbd.training.config.run_config import RunConfig, logged_path
from keras_lbd.training.data.dataset import TRAINING_TAG
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.resuming import find_unfinished
from keras_lbd.training.observer import Observer
from keras_lbd.training.request import Request
from keras_lbd.training.tracking.paths import without_folders
from keras_lbd.training.tracking.runs import tracked


def stopped_run(**settings):
    config = RunConfig(**settings)
    with pytest.raises(KeyboardInterrupt), tracked(config, (), {TRAINING_TAG: "0"}, None) as writer:
        raise KeyboardInterrupt
    return writer.run_id


@pytest.mark.parametrize(
    ("typed", "logged"),
    [
        ("/home/ada/rows.csv", "rows.csv"),
        (r"C:\Users\ada\rows.csv", "rows.csv"),
        (r"\\server\share\rows.csv", "rows.csv"),
        ("~/client/rows.csv", "rows.csv"),
        ("../../ada/rows.csv", "rows.csv"),
        ("/home/ada/digits/", "./digits"),
        *((x, x) for x in ("data/rows.csv", "digits", "tfds:mnist/3.0.1", "hf://timm/resnet18")),
    ],
)
def test_only_a_path_that_leaves_the_current_folder_is_shortened(typed, logged):
    assert logged_path(typed) == logged


def test_a_run_shows_names_and_resumes_from_another_folder(store, tmp_path_factory, monkeypatch):
    outside = tmp_path_factory.mktemp("secret")
    files = {"data": Path("rows.csv"), "test": outside / "t.csv", "backbone": outside / "b.keras"}
    for file in files.values():
        file.touch()
    whole = {name: str(file.absolute()) for name, file in files.items()}
    monkeypatch.setattr("sys.argv", [str(outside / "train.py")])
    run_id = stopped_run(**files)
    data = store.get_run(run_id).data
    config = Path(store.download_artifacts(run_id, "config.json")).read_text()
    assert "secret" not in f"{data.params}{data.tags}{config}"
    assert (data.params["test"], data.tags["mlflow.source.name"]) == ("t.csv", "train.py")

    monkeypatch.chdir(outside)
    Path("rows.csv").write_text("another file of the same name")
    resumed = find_unfinished(run_id, {}, {})[1]
    assert {name: getattr(resumed, name) for name in files} == whole
    assert find_unfinished(run_id, {"backbone": "b.keras"}, {})[1].backbone == "b.keras"
    with pytest.raises(UserError, match="has --backbone"):
        find_unfinished(run_id, {"backbone": "rows.csv"}, {})
    repeated = Request({}, run_id).config()
    assert (repeated.data, repeated.test) == ("rows.csv", whole["test"])


def test_a_copied_project_resumes_from_its_own_files(
    store, tmp_path, tmp_path_factory, monkeypatch
):
    Path("rows.csv").touch()
    run_id = stopped_run(data=tmp_path / "rows.csv")
    monkeypatch.chdir(copy := shutil.copytree(tmp_path, tmp_path_factory.mktemp("to") / "copy"))
    mlflow.set_tracking_uri(f"sqlite:///{copy}/mlflow.db")
    assert find_unfinished(run_id, {}, {})[1].data == str(copy / "rows.csv")


def test_the_notes_on_a_folder_hold_no_path(tmp_path):
    random = np.random.default_rng(0)
    for part in ("train/cat", "train/dog", "val/cat", "val/dog", "test/cat", "test/dog"):
        (folder := tmp_path / "pets" / part).mkdir(parents=True)
        for number in range(12):
            pixels = random.integers(0, 256, (8, 8, 3), "uint8")
            Image.fromarray(pixels).save(folder / f"{number}.png")
    request = Request({"data": str(tmp_path / "pets")})
    notes = " ".join(request.load(request.config(), Observer())[0].notes)
    assert str(Path("pets/val")) in notes
    assert str(tmp_path) not in notes


def test_an_error_loses_its_folders():
    error = r"Cannot write '/home/a b/x.npz' or C:\Users\ada\y.csv, in 1/2/3 of http://host/a/b."
    assert without_folders(error) == "Cannot write 'x.npz' or y.csv, in 1/2/3 of http://host/a/b."
