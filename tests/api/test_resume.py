"""A run is stopped by real signals, and carried on."""

import json
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import keras_lbd
from keras_lbd.models.engine import speed
from keras_lbd.training import run as training
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.tracking.logger import MemberLogger
from keras_lbd.training.tracking.store import connect

pytestmark = pytest.mark.slow

SETTINGS = {"target": "price", "folds": 2, "epochs": 8, "hidden": "4", "baselines": False}
COLUMNS = ["Area (m²)", "town", "price"]


def wait_for(pattern, process):
    while not list(Path("mlruns/unfinished").glob(pattern)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)


def histories(client, run_id):
    names = set(client.get_run(run_id).data.metrics) - {"train_seconds"}
    return {
        name: sorted((point.step, point.value) for point in client.get_metric_history(run_id, name))
        for name in names
    }


def logged_steps(client, run_id, name):
    """Counts those in the outbox too, where short epochs wait to be sent together."""
    steps = set()
    for path in Path("mlruns/unfinished", run_id).glob("[0-9]*.json"):
        with suppress(FileNotFoundError):  # it has just been sent
            write = json.loads(path.read_text())["arguments"]
            steps |= {write["step"]} if name in write.get("values", ()) else set()
    return steps | {point.step for point in client.get_metric_history(run_id, name)}


def refused(message, **arguments):
    with pytest.raises(UserError, match=message):
        keras_lbd.train(verbose=False, **arguments)


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform == "win32", reason="It sends POSIX signals")
def test_a_run_that_is_stopped_twice_ends_like_one_that_never_was(
    store, tmp_path, background, make_houses
):
    make_houses(400)[COLUMNS].to_csv("houses.csv", index=False)
    # So many steps are compiled with XLA, whose last bit does not vary on a busy machine.
    settings = SETTINGS | {"batch_size": 1, "gates": False}
    Path("recipe.json").write_text(json.dumps(settings))
    command = ["lbd", "train", "houses.csv", "--config", "recipe.json"]
    refused("no unfinished run", resume="latest")

    with background(tmp_path, *command, stderr=subprocess.PIPE) as process:
        wait_for("*/checkpoints/member_1.npz", process)
        process.send_signal(signal.SIGINT)
        messages = process.communicate()[1]
    (run,) = store.search_runs(["0"])
    run_id = run.info.run_id
    assert (process.returncode, run.info.status) == (130, "KILLED")
    assert f"lbd train --resume {run_id[:8]}" in messages
    assert "Traceback" not in messages

    refused("has --epochs 8, and cannot go on with 9", resume=run_id, epochs=9)
    make_houses(120, seed=1)[COLUMNS].to_csv("other.csv", index=False)
    refused("The data has changed", data="other.csv", resume=run_id)

    with background(tmp_path, *command, "--resume", "latest", stderr=subprocess.PIPE) as process:
        wait_for("*/checkpoints/member_2.npz", process)
        while len(logged_steps(store, run_id, "member_2/loss")) < 2:  # past the checkpoint
            time.sleep(0.01)
        process.kill()
    assert store.get_run(run_id).info.status == "RUNNING"
    assert connect().get_run(run_id).info.status == "KILLED"

    Path("houses.csv").rename("moved.csv")
    resumed = keras_lbd.train("moved.csv", resume=run_id[:6], verbose=False)
    config = RunConfig("moved.csv", **settings)
    whole = training.run(make_plan(config, load_dataset(config)), servable=False)
    assert 2 * 8 * make_plan(config, load_dataset(config)).steps_per_epoch >= 2000
    assert (resumed.run_id, store.get_run(run_id).info.status) == (run_id, "FINISHED")
    for ours, theirs in zip(resumed.model.get_weights(), whole.model.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert histories(store, run_id) == histories(store, whole.run_id)
    assert not any(Path("mlruns/unfinished").iterdir())
    refused("has finished", resume=run_id)


def test_a_run_that_diverges_says_why_and_keeps_its_last_good_state(
    store, make_houses, monkeypatch
):
    def poison(logger, epoch, logs=None):
        if epoch == 2:
            refused("is still training", resume="latest")
            logger.model.weights[0].assign(logger.model.weights[0] * np.nan)

    def remember(logger, epoch, logs=None):
        good[:] = logger.model.get_weights()  # the average, which gives way when an epoch begins

    good = []
    monkeypatch.setattr(MemberLogger, "on_epoch_end", remember)
    monkeypatch.setattr(speed, "should_use_xla", lambda *_: False)  # quicker for so few steps
    monkeypatch.setattr(MemberLogger, "on_epoch_begin", poison)
    with pytest.raises(UserError, match=r"diverged.* in epoch 3.*--learning-rate") as caught:
        keras_lbd.train(make_houses(50)[COLUMNS], **SETTINGS, verbose=False)

    (run,) = store.search_runs(["0"])
    assert run.info.status == "FAILED"
    artifact = re.search(r"\S+\.keras", str(caught.value))[0]
    trained = keras_lbd.load(store.download_artifacts(run.info.run_id, artifact))
    assert (trained.predict(make_houses(3))["prediction"] > 1000).all()  # it reads the table
    (kept,) = trained.model.members
    with np.load(f"mlruns/unfinished/{run.info.run_id}/checkpoints/member_1.npz") as checkpoint:
        for index, weight in enumerate(good):
            np.testing.assert_array_equal(kept.get_weights()[index], weight)
            np.testing.assert_array_equal(checkpoint[f"weight_{index}"], weight)
    refused("given its data in Python", resume="latest")
