"""A run of the user's own network gets all that a run of the zoo's gets."""

import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import keras_lbd
from keras_lbd.display.progress import ProgressDisplay
from keras_lbd.layers.graph import nested_layers

pytestmark = pytest.mark.slow

QUICK = {"epochs": 4, "baselines": False, "explain": False, "verbose": False}


def table(rows, seed):
    x = np.random.default_rng(seed).normal([0, 1000, 5], [1, 100, 2], (rows, 3))
    rows = pd.DataFrame(x, columns=list("abc")).assign(y=300 + 20 * x[:, 0] + x[:, 2])
    return rows.assign(b=rows.b.mask(rows.index % 10 == 0))


def test_a_run_outlasts_its_file_and_can_be_resumed_repeated_and_updated(store, monkeypatch):
    rows, scaling = table(200, 0), layers.Normalization()
    scaling.adapt(rows[list("abc")].dropna().to_numpy())
    hidden = [layers.Dense(8, trainable=False, name="frozen"), layers.Dense(16)]
    network = keras.Sequential([keras.Input((3,)), scaling, *hidden, layers.Dense(1)])
    network.save(file := Path("Net.keras").absolute())

    def interrupt(self, member, epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patched.setattr(ProgressDisplay, "epoch", interrupt)
        keras_lbd.train(rows, "y", model=file, learning_rate=0.03, **QUICK)
    file.write_text("changed since")
    run = keras_lbd.train(rows, model=file, resume="latest", verbose=False)
    assert run.metrics["rmse"] < rows.y.std() / 2
    logged = store.get_run(run.run_id)
    assert logged.data.params["model"] == "Net.keras"
    assert str(file.parent) not in json.dumps(logged.data.params | logged.data.tags)

    file.unlink()
    again = keras_lbd.train(rows, config=run.run_id, verbose=False)
    assert again.metrics["nll"] == pytest.approx(run.metrics["nll"], rel=1e-4)
    new = table(100, 1)
    updated = run.update(table(100, 2), calibrate_only=True).update(new)
    (frozen,) = (each for each in nested_layers(updated.model) if each.name == "frozen")
    np.testing.assert_equal(frozen.get_weights(), hidden[0].get_weights())
    assert np.abs(updated.predict(new)["prediction"] - new.y).mean() < rows.y.std() / 2
