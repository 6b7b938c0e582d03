import shutil
from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest

import keras_lbd
from keras_lbd.models.export.portable import RUNTIMES
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.members import fit_model, make_checkpoints
from keras_lbd.training.fit.plan import make_plan


def rows(count, seed):
    """Two of the ten columns matter."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(count, 10))).add_prefix("x")
    return table.assign(y=table.x0 + np.abs(table.x1) + random.normal(0, 0.2, count))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_pruned_table_model_is_small_calibrated_and_runs_in_onnx(store, tmp_path):
    options = {"epochs": 4, "folds": 2, "bins": 0, "baselines": False, "explain": False}
    trained = keras_lbd.train(rows(1500, 0), "y", prune=0.9, hidden=(32, 32), **options)
    for member in trained.model.members:
        weights = sum(np.prod(x.shape) for x in member.weights if x.name == "kernel")
        assert weights / (10 * 32 + 32 * 32 + 32) == pytest.approx(0.1, abs=0.02)
        assert {0, 1} <= set(member.network.get_layer("kept_inputs").positions.numpy())

    new, loaded = rows(2000, 1), keras_lbd.load("latest")
    new.loc[0, "x0"], new.loc[1, "x1"] = 50, np.nan
    for one_pass in (True, False):
        answers = loaded.predict(new, one_pass=one_pass)
        assert (answers.prediction - new.y)[2:].std() < 0.3
        assert new.y.between(answers.lower, answers.upper).mean() == pytest.approx(0.9, abs=0.04)
        assert answers.unfamiliar[0]

    logged = store.get_run(trained.run_id).data.metrics
    assert logged["pruning/weights_after"] == trained.model.count_params()
    assert logged["pruning/weights_after"] < logged["pruning/weights_before"] / 4
    assert logged["pruning/seconds_per_row_before"] > 0
    searched, after = (
        store.get_metric_history(trained.run_id, x) for x in ("pruning/units/dense_1", "val_nll")
    )
    assert [point.step for point in searched + after[:2]] == [0, 1, 2, 3]

    loaded.export(tmp_path / "model.onnx")
    columns = {name: cells.to_numpy() for name, cells in new.drop(columns="y").items()}
    served = RUNTIMES["onnx"].run((tmp_path / "model.onnx").read_bytes(), columns)
    for name in ("lower", "upper", "epistemic_std", "novelty", "unfamiliar"):
        np.testing.assert_allclose(served[name] * 1.0, answers[name] * 1.0, 1e-4, 1e-4)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_stopped_search_goes_on_to_the_same_model(tmp_path):
    config = RunConfig(
        epochs=4, folds=1, hidden=(8,), prune=0.5, unfamiliar_share=0, calibrate=False
    )
    plan = make_plan(config, load_dataset(config))

    first, second = tmp_path / "first", tmp_path / "second"

    def copy_the_search(epoch, logs):
        if epoch == 1:
            checkpoints[-1].save()
            shutil.copytree(first, second)

    checkpoints = make_checkpoints(plan, first)
    copying = [keras.callbacks.LambdaCallback(on_epoch_begin=copy_the_search)]
    whole = fit_model(plan, checkpoints=checkpoints, search_callbacks=lambda _: copying)
    assert [file.name for file in second.iterdir()] == ["search_1.npz"]
    resumed = fit_model(plan, checkpoints=make_checkpoints(plan, second))
    for ours, theirs in zip(resumed[0].get_weights(), whole[0].get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_only_the_mlp_and_the_convnet_take_it():
    config = RunConfig(model="vae", prune=0.5)
    with pytest.raises(UserError, match="--prune is for the mlp and the convnet"):
        make_plan(config, load_dataset(config))
    with pytest.raises(UserError, match=r"--prune must be at most 0\.999; got 90"):
        replace(config, prune=90)
