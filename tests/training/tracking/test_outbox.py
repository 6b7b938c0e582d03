"""No write that can never succeed holds up the others, or is tried for ever."""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.errors import UserError
from keras_lbd.training.tracking import store as stores
from keras_lbd.training.tracking.delivery import without_passwords
from keras_lbd.training.tracking.outbox import Outbox, mark_store, unfinished_folder
from keras_lbd.training.tracking.runs import tracked
from keras_lbd.training.tracking.writer import RunWriter


def waiting():
    return list(Path("mlruns/unfinished").glob("*/[0-9]*.json"))


def test_an_experiment_that_was_made_in_the_ui_takes_files(store):
    experiment = store.create_experiment("from the UI", "mlflow-artifacts:/1")
    writer = RunWriter(store, store.create_run(experiment).info.run_id)
    writer.text("note.txt", "kept")
    writer.metrics({"loss": 2})
    writer.end("FINISHED")
    assert Path(store.download_artifacts(writer.run_id, "note.txt")).read_text() == "kept"
    assert store.get_run(writer.run_id).data.metrics == {"loss": 2}


def test_files_that_cannot_be_stored_hold_up_nothing_and_are_given_up(store, caplog):
    Path("a file").write_text("in the place of a folder")
    experiment = store.create_experiment("broken", str(Path("a file/files").absolute()))
    writer = RunWriter(store, store.create_run(experiment).info.run_id)
    writer.text("note.txt", "kept")
    writer.metrics({"loss": 2})
    writer.end("FINISHED")
    run = store.get_run(writer.run_id)
    assert (run.info.status, run.data.metrics) == ("FINISHED", {"loss": 2})
    assert not writer.is_delivered
    for is_waiting in (True, False):
        stores.connect()
        assert bool(waiting()) == is_waiting
    (kept,) = Path("mlruns/unfinished").glob("*/refused/*/note.txt")
    assert str(kept.parent) in caplog.text


def test_no_name_or_value_loses_its_batch_or_takes_the_place_of_another(store):
    names = ["loss", "+", "?", "a/../b", "", "\udcff", *("長" * 300 + end for end in "ab+?")]
    writer = RunWriter(store, store.create_run("0").info.run_id)
    writer.metrics({name: number for number, name in enumerate(names)})
    writer.metrics({"?": 2}, step=1)
    writer.params({name: f"{number}\0\udcff" * 9000 for number, name in enumerate(names)})
    writer.tags({name: f"{number}\0\udcff" * 9000 for number, name in enumerate(names)})
    writer.figures({name: Figure((1, 1)) for name in names})
    writer.end("FINISHED")
    data = store.get_run(writer.run_id).data
    assert sorted(data.metrics.values()) == list(range(len(names)))
    for values in (data.params, data.tags):
        firsts = sorted(x[0] for name, x in values.items() if not name.startswith("mlflow."))
        assert "".join(firsts) == "0123456789"
    assert len(store.list_artifacts(writer.run_id, "plots")) == len(names)


@pytest.mark.parametrize(
    ("location", "fix"),
    [
        ("s3://bucket/runs", "pip install boto3"),
        ("gs://bucket/runs", "pip install google-cloud-storage"),
        ("unheard-of://bucket/runs", "MLflow plugin"),
    ],
)
def test_a_missing_client_library_is_named_and_its_files_wait(store, monkeypatch, location, fix):
    for module in ("boto3", "google.cloud.storage"):
        monkeypatch.setitem(sys.modules, module, None)  # so that no request can be made
    experiment = store.create_experiment("remote", location)
    with pytest.raises(UserError, match=fix), tracked(RunConfig(experiment="remote"), (), {}, None):
        pass
    assert not store.search_runs([experiment])

    writer = RunWriter(store, store.create_run(experiment).info.run_id)
    writer.text("note.txt", "kept")
    writer.end("FINISHED")
    for _ in range(4):
        stores.connect()
    assert len(waiting()) == 1
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        database.execute("UPDATE runs SET artifact_uri = ?", [str(Path("reachable").absolute())])
    stores.connect()
    assert Path("reachable/note.txt").read_text() == "kept"


def test_a_file_on_another_drive_is_given_by_its_whole_path(store, monkeypatch):
    def across_drives(path):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    writer = RunWriter(store, store.create_run("0").info.run_id)
    writer.text("note.txt", "kept")
    writer.end("FINISHED")
    with monkeypatch.context() as patch:
        patch.setattr("os.path.relpath", across_drives)
        found = writer.local_file("note.txt")
    assert found.is_absolute()
    assert found.read_text() == "kept"


def test_a_run_that_is_deleted_meanwhile_is_mentioned_once(store, caplog):
    writer = RunWriter(store, store.create_run("0").info.run_id)
    store.delete_run(writer.run_id)
    for step in range(3):
        writer.metrics({"loss": 2}, step)
    writer.end("FINISHED")
    stores.connect()
    assert len(caplog.records) == 1
    assert "was deleted" in caplog.text
    assert not waiting()


@pytest.mark.parametrize("was_for_this_store", [True, False])
def test_writes_to_a_run_that_is_gone_are_dropped_unless_another_store_may_have_it(
    store, was_for_this_store
):
    outbox = Outbox(unfinished_folder() / ("0" * 32))
    outbox.post("metrics", values={"loss": 2}, time=0, step=0)
    if was_for_this_store:
        mark_store(outbox.folder)
    outbox.close()
    stores.connect()
    assert bool(waiting()) != was_for_this_store


def test_a_run_is_found_past_the_first_thousand_experiments(store):
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        database.executemany(
            "INSERT INTO experiments (name, lifecycle_stage, creation_time) VALUES (?, ?, ?)",
            [(f"newer {number}", "active", 2**42) for number in range(1001)],
        )
    run_id = store.create_run("0").info.run_id
    assert stores.find_run(store, run_id[:8]).info.run_id == run_id


def test_the_latest_run_is_the_last_to_finish(store):
    tags = {stores.MODEL_TAG: "true"}
    resumed, other = (store.create_run("0", start, tags).info.run_id for start in (1, 2))
    store.set_terminated(other, end_time=3)
    store.set_terminated(resumed, end_time=4)
    assert stores.find_run(store, "latest").info.run_id == resumed
    with pytest.raises(UserError, match="There is no model 'models:/none/1'"):
        stores.find_run(store, "models:/none/1")


@pytest.mark.parametrize(
    "uri",
    [
        "postgresql://me:se/cr@et@host/db",
        "https://me:secret@host",
        "mysql://host/db?password=secret",
    ],
)
def test_no_password_is_shown(uri):
    shown = without_passwords(f"Cannot use {uri} now.")
    assert "host" in shown
    assert "cr" not in shown


def test_short_epochs_reach_the_store_together_and_whole(store, monkeypatch):
    writer, requests = RunWriter(store, store.create_run("0").info.run_id), []
    log_batch = store.log_batch
    monkeypatch.setattr(store, "log_batch", lambda *a, **k: requests.append(log_batch(*a, **k)))
    monkeypatch.setattr("keras_lbd.training.tracking.writer._SECONDS_BETWEEN_EPOCH_DELIVERIES", 1e9)
    for step in range(5):
        with writer.epoch():
            writer.metrics({"loss": step}, step)
            writer.metrics({"rate": -step}, step)
    assert len(waiting()) == 8  # on disk, so that a killed run loses none
    writer.end("FINISHED")
    assert len(requests) == 2
    assert [x.value for x in store.get_metric_history(writer.run_id, "loss")] == [0, 1, 2, 3, 4]
