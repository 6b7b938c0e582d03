"""The limit reads a clock that only training steps move, so no test depends on the machine."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest

import keras_lbd
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import TABLE_IN_MEMORY, load_dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit import time_limit
from keras_lbd.training.fit.members import fit_members, fit_model, make_checkpoints
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.observer import Observer
from keras_lbd.training.request import Request
from keras_lbd.training.run import train

pytestmark = pytest.mark.slow
SETTINGS = {"target": "price", "hidden": (4,), "epochs": 6, "folds": 3, "gates": False}


class Clock(keras.callbacks.TerminateOnNaN):
    """Moves on by a second for each block of 32 steps."""

    now = 0.0

    def on_train_batch_begin(self, batch, logs=None):
        self.now += 1
        self.rates.append(float(self.model.optimizer.learning_rate))


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    clock.rates = []
    monkeypatch.setattr(time_limit, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def fitted(table, clock, seconds, folder=None):
    config = RunConfig(TABLE_IN_MEMORY, time_limit=seconds, **SETTINGS)
    plan = make_plan(config, load_dataset(config, table))
    limit = time_limit.limit_of(plan, clock.now)
    members, _ = fit_members(plan, lambda _: [clock], make_checkpoints(plan, folder), limit=limit)
    return members, limit


def test_a_generous_limit_changes_nothing(make_houses, clock):
    (limited, limit), (free, _) = (fitted(make_houses(300), clock, x) for x in (1000, None))
    assert limit.cuts() == []
    for ours, theirs in zip(limited[-1].get_weights(), free[-1].get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_the_whole_schedule_runs_in_the_time_and_is_not_resumed(make_houses, clock, tmp_path):
    members, limit = fitted(make_houses(300), clock, 30, tmp_path / "state")  # it would take 54
    assert len(members) == 3
    assert 20 <= clock.now <= 30
    assert clock.rates[-1] < clock.rates[0] / 10
    assert "skipped" in limit.cuts()[0]
    assert limit.overrun() == []

    spent = clock.now
    resumed, _ = fitted(make_houses(300), clock, None, tmp_path / "state")
    assert clock.now == spent
    np.testing.assert_array_equal(resumed[0].get_weights()[0], members[0].get_weights()[0])


def test_with_no_time_it_still_gives_a_calibrated_model_of_fewer_networks(make_houses):
    config = RunConfig(TABLE_IN_MEMORY, time_limit=0.001, **SETTINGS)
    plan = make_plan(config, load_dataset(config, make_houses(600)))
    model, _ = fit_model(plan)
    assert len(model.members) == 1
    assert plan.task.score(model, plan.dataset.test).metrics["coverage"] > 0.8


def test_a_run_says_what_it_cut_and_that_it_is_late(make_houses, store):
    request = Request(
        SETTINGS | {"data": TABLE_IN_MEMORY, "time_limit": 0.001}, frame=make_houses(600)
    )
    result = train(request, Observer())
    assert "boosting" not in result.baselines
    said = " ".join(result.warnings)
    assert "trained 1 of its 3 networks" in said
    assert "over --time-limit 0.001" in said


def test_a_comparison_refuses_it(make_houses, store):
    with pytest.raises(UserError, match="takes no --time-limit"):
        keras_lbd.compare(make_houses(100), target="price", time_limit=60)
