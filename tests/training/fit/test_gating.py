import keras
import numpy as np
import pandas as pd
import pytest

import keras_lbd
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.fit.members import fit_model, make_checkpoints
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.settings.config import RunConfig

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(RANDOM.normal(size=(600, 8))).add_prefix("noise ")
TABLE = TABLE.assign(kind=RANDOM.choice(["a", "b"], 600), size=RANDOM.normal(size=600))
TABLE["y"] = np.abs(TABLE["size"]) + (TABLE["kind"] == "a") + RANDOM.normal(0, 0.3, 600)


def plan_for(**settings):
    config = RunConfig("table", target="y", gates=True, **settings)
    return make_plan(config, load_dataset(config, TABLE))


@pytest.mark.parametrize("folds", [1, 5])
def test_the_gates_rows_neither_train_nor_calibrate_their_network(folds):
    for fold in plan_for(folds=folds).rows.folds:
        assert len(fold.gating) > 20
        assert not set(fold.gating) & {*fold.fit, *fold.validation, *fold.conformal}


@pytest.mark.slow
def test_useless_columns_close_and_are_logged_by_name(store):
    run = keras_lbd.train(TABLE, "y", gates=True, folds=2, epochs=6, baselines=False, verbose=False)
    logged = store.get_run(run.run_id).data.metrics
    gates = pd.Series({name: logged[f"gate/{name}"] for name in TABLE.columns.drop("y")})
    assert gates[["size", "kind"]].min() > 2 * gates.filter(like="noise").median()
    assert "plots/gates.png" in {each.path for each in store.list_artifacts(run.run_id, "plots")}
    loaded = keras_lbd.load(run.run_id).predict(TABLE)
    pd.testing.assert_frame_equal(loaded, run.predict(TABLE))


@pytest.mark.slow
def test_gates_and_a_steered_weight_resume_exactly(tmp_path):
    plan = plan_for(entropy_weight=" Auto", folds=1, epochs=2, hidden=8, unfamiliar_share=0)

    def stop(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    stopping = [keras.callbacks.LambdaCallback(on_epoch_begin=stop)]
    with pytest.raises(KeyboardInterrupt):
        fit_model(plan, lambda _: stopping, make_checkpoints(plan, tmp_path))
    resumed, whole = fit_model(plan, checkpoints=make_checkpoints(plan, tmp_path)), fit_model(plan)
    assert float(whole[0].members[0]._steered.value()) != pytest.approx(4)
    for ours, theirs in zip(resumed[0].get_weights(), whole[0].get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
