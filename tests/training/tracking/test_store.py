import os
import shutil
import socket
from pathlib import Path

import pytest

from keras_lbd.training.errors import UserError
from keras_lbd.training.tracking.store import connect
from keras_lbd.training.tracking.writer import RunWriter


@pytest.fixture
def in_folder(monkeypatch):
    def enter(folder):
        folder.mkdir(exist_ok=True)
        monkeypatch.chdir(folder)

    return enter


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def log_a_run(text, experiment="0"):
    client = connect()
    run = client.create_run(experiment)
    client.log_text(run.info.run_id, text, "note.txt")
    return run.info.run_id


@pytest.mark.slow
def test_a_copied_or_moved_project_keeps_to_its_own_folder(tmp_path, in_folder, shell):
    old, copy, moved = tmp_path / "old", tmp_path / "a copy é", tmp_path / "moved"
    in_folder(old)
    runs = [log_a_run("first"), log_a_run("second", connect().create_experiment("own"))]
    elsewhere = connect().create_experiment("shared", str(tmp_path / "shared/mlruns/2"))
    before = files_in(old)
    in_folder(shutil.copytree(old, copy))
    runs += [log_a_run("third"), log_a_run("fourth", "1"), log_a_run("fifth", elsewhere)]
    assert files_in(old) == before
    assert len(files_in(tmp_path / "shared")) == 1

    shutil.rmtree(old)
    copy.rename(moved)
    script = f"""
from keras_lbd.training.tracking.store import connect
client = connect()
for run in {runs}:
    print(open(client.download_artifacts(run, "note.txt")).read())
"""
    notes = shell(moved, "python", "-c", script).stdout.split()
    assert notes == ["first", "second", "third", "fourth", "fifth"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["moved", "shared"]


@pytest.mark.parametrize(
    ("file", "message"),
    [("mlruns/0/meta.yaml", "mlflow migrate-filestore --source"), ("mlflow.db", "is damaged")],
)
def test_a_store_that_cannot_be_opened_is_explained_and_left_alone(
    tmp_path, in_folder, file, message
):
    in_folder(tmp_path)
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("name: Default\n" * 100)
    before = files_in(tmp_path)
    with pytest.raises(UserError, match=message):
        connect()
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("hangs", [False, True])
def test_a_server_that_is_down_at_the_start_is_named_without_its_password(monkeypatch, hangs):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if hangs:
            server.listen()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@{address}")
        with pytest.raises(UserError, match=f"at http://{address}: it does not answer"):
            connect()
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ


def test_a_database_server_that_is_down_is_tried_once(monkeypatch, caplog):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"postgresql+psycopg2://me:secret@{address}/runs")
        with pytest.raises(UserError, match=address) as refusal:
            connect()
    assert "secret" not in str(refusal.value)
    assert "retried" not in caplog.text


def test_a_refused_write_does_not_hold_up_the_next(store, caplog):
    writer = RunWriter(store, store.create_run("0").info.run_id)
    too_long = {"name": "rows", "digest": "0" * 99, "source_type": "local", "source": "{}"}
    writer.inputs({"training": too_long})
    writer.metrics({"loss": 2})
    writer.end("FINISHED")
    run = store.get_run(writer.run_id)
    assert (run.info.status, run.data.metrics) == ("FINISHED", {"loss": 2})
    assert "refused a write" in caplog.text
    assert not any(Path("mlruns/unfinished").iterdir())
