import shutil

import keras
import numpy as np
import pytest

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import TABLE_IN_MEMORY, load_dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit import checkpoints
from keras_lbd.training.fit.members import fit_members, fit_model, make_checkpoints
from keras_lbd.training.fit.plan import make_plan


class CopyAfter(keras.callbacks.TerminateOnNaN):
    """Keeps what a kill after `steps` would have left."""

    def __init__(self, steps, folder, copy):
        super().__init__()
        self.steps, self.folder, self.copy = steps, folder, copy

    def on_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations) > self.steps and not self.copy.exists():
            shutil.copytree(self.folder, self.copy)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_streamed_vae_goes_on_from_the_middle_of_an_epoch(tmp_path, make_houses, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SECONDS_WITHIN_AN_EPOCH", 0)
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(checkpoints, "_PAUSE_PER_SECOND_SPENT", 0)
    make_houses(1000)[["Area (m²)", "town"]].to_parquet(path := tmp_path / "houses.parquet")
    config = RunConfig(
        str(path), model="vae", stream=True, hidden=(4,), epochs=3, batch_size=8, keep_best=True
    )
    plan = make_plan(config, load_dataset(config))
    stop, first, folder = plan.steps_per_epoch + 64, tmp_path / "first", tmp_path / "left"
    copy = CopyAfter(stop, first, folder)
    whole, _ = fit_model(plan, lambda member: [copy], make_checkpoints(plan, first))
    with np.load(folder / "member_1.npz") as saved:
        assert saved["optimizer_0"] == stop

    epochs = []
    count = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: epochs.append(epoch))
    resumed, _ = fit_model(plan, lambda member: [count], make_checkpoints(plan, folder))
    assert epochs == [1, 2]
    for ours, theirs in zip(resumed.get_weights(), whole.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)

    (folder / "member_1.npz").write_bytes((folder / "member_1.npz").read_bytes()[:999])
    with pytest.raises(UserError, match="Cannot use the checkpoint"):
        fit_model(plan, checkpoints=make_checkpoints(plan, folder))


@pytest.mark.parametrize(("tie", "kept"), [(0, 1), (0.1, 3), (0.5, 4)])
def test_the_last_epoch_that_ties_with_the_best_is_kept(tie, kept):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd")
    checkpoint = checkpoints.Checkpoint(None, ("score", "min"), patience=3, tie=tie)
    checkpoint.load(model)
    checkpoint.set_params({"steps": 1})
    checkpoint.on_train_begin()
    # The last is within 0.1 of the one before it, but not of the best.
    for epoch, score in enumerate([2.0, 1.0, 1.3, 1.08, 1.16]):
        assert not checkpoint.has_stalled
        model.set_weights([np.full((1, 1), epoch)])
        checkpoint.on_epoch_end(epoch, {"score": score})
    checkpoint.on_train_end()
    assert checkpoint.has_stalled
    assert model.get_weights()[0].item() == kept


@pytest.mark.slow
def test_an_averaged_fit_goes_on_exactly_from_within_and_after_an_epoch(
    tmp_path, make_houses, monkeypatch
):
    for name in ("_SECONDS_WITHIN_AN_EPOCH", "_SECONDS_BETWEEN_SAVES", "_PAUSE_PER_SECOND_SPENT"):
        monkeypatch.setattr(checkpoints, name, 0)
    config = RunConfig(TABLE_IN_MEMORY, target="price", hidden=(4,), epochs=3, folds=1)
    plan = make_plan(config, load_dataset(config, make_houses(300)))
    assert plan.config.average_weights
    stops, first = (plan.steps_per_epoch, plan.steps_per_epoch + 32), tmp_path / "first"
    copies = [CopyAfter(stop, first, tmp_path / str(stop)) for stop in stops]
    (whole,), _ = fit_members(plan, lambda member: copies, make_checkpoints(plan, first))
    for each in copies:
        (resumed,), _ = fit_members(plan, checkpoints=make_checkpoints(plan, each.copy))
        for ours, theirs in zip(resumed.get_weights(), whole.get_weights(), strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("best_epoch", "best", "last"), [(1, 1.0, 4), (12, 1.0, 18), (1, 0.1, None)]
)
def test_adaptive_patience_grows_and_a_precise_fit_runs_on(best_epoch, best, last):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd")
    checkpoint = checkpoints.Checkpoint(None, ("score", "min"), 3, precise=0.2)
    checkpoint.load(model)
    checkpoint.set_params({"steps": 1})
    checkpoint.on_train_begin()
    stalled = []
    for epoch in range(1, 25):
        checkpoint.on_epoch_end(epoch - 1, {"score": best + abs(epoch - best_epoch)})
        stalled += [epoch] * bool(checkpoint.has_stalled)
    assert next(iter(stalled), None) == last
