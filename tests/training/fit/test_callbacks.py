import keras
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from sklearn.metrics import log_loss

import keras_lbd
from keras_lbd.layers.gates import gates_of
from keras_lbd.models import mlp_classifier, mlp_regressor
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.fit.callbacks import WeightAveraging, calibrated_nll
from keras_lbd.training.fit.members import fit_model, make_checkpoints
from keras_lbd.training.fit.plan import make_plan

RANDOM = np.random.default_rng(0)


def make_table(rows):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(rows, 8))).add_prefix("noise ")
    table = table.assign(kind=random.choice(["a", "b"], rows), size=random.normal(size=rows))
    return table.assign(y=table["size"].abs() + (table.kind == "a") + random.normal(0, 0.3, rows))


TABLE = make_table(600)


def plan_for(**settings):
    config = RunConfig("table", target="y", **settings)
    return make_plan(config, load_dataset(config, TABLE))


def first_gates(plan):
    return gates_of(plan.build()).offsets.numpy()


@pytest.mark.parametrize("folds", [1, 5])
def test_the_gates_rows_neither_train_nor_calibrate_their_network(folds):
    for fold in plan_for(folds=folds).rows.folds:
        assert len(fold.gating) > 20
        assert not set(fold.gating) & {*fold.fit, *fold.validation, *fold.conformal}


def test_a_regressors_calibrated_nll_is_that_of_its_own_errors():
    model, x = mlp_regressor(2, hidden=()), np.float32(RANDOM.normal(size=(500, 2)))
    errors = RANDOM.normal(0, 3, 500)
    nll = calibrated_nll(model, x, np.asarray(model(x)).ravel() + errors)
    assert float(nll) == pytest.approx(np.log(2 * np.pi * np.e * np.mean(errors**2)) / 2, abs=0.003)


def test_a_classifiers_calibrated_nll_is_the_lowest_over_temperatures():
    model, x = mlp_classifier(4, 3, hidden=()), np.float32(3 * RANDOM.normal(size=(500, 4)))
    logits = np.asarray(model.network(x), "float64")
    y = (logits / 2 + RANDOM.gumbel(size=logits.shape)).argmax(axis=1)
    best = minimize_scalar(lambda t: log_loss(y, softmax(logits / t, axis=1)), bounds=(1, 5))
    assert float(calibrated_nll(model, x, y)) == pytest.approx(best.fun, abs=0.001)


def test_a_columns_bins_have_a_gate_of_their_own():
    config = RunConfig("table", target="y", bins=3)
    plan = make_plan(config, load_dataset(config, TABLE[["size", "kind", "y"]]))
    assert plan.rows.encoder.gate_owners() == [0, 1, 1, 1, 2, 2]


@pytest.mark.slow
def test_a_stalled_fit_stops_and_does_not_go_on_when_resumed(tmp_path):
    quick = {"hidden": 8, "folds": 1, "gates": False, "entropy_weight": 1, "unfamiliar_share": 0}
    plan, scores = plan_for(patience=2, epochs=20, learning_rate=0.1, **quick), []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: scores.append(logs["val_calibrated_nll"])
    )
    for _ in ("first", "resumed"):
        fit_model(plan, lambda _: [note], make_checkpoints(plan, tmp_path))
        assert len(scores) == np.argmin(scores) + 3 < 20


def test_only_the_default_length_may_end_early():
    assert plan_for().config.patience
    assert not plan_for(epochs=50).config.patience
    assert not plan_for(keep_best=False).config.patience


@pytest.mark.exhaustive
@pytest.mark.slow
def test_useless_columns_close_and_are_logged_by_name(store):
    # A single network's gates learn from so few rows that chance moves them as much.
    run = keras_lbd.train(make_table(2000), "y", baselines=False, verbose=False)
    logged = store.get_run(run.run_id).data.metrics
    gates = pd.Series({name: logged[f"gate/{name}"] for name in TABLE.columns.drop("y")})
    assert gates[["size", "kind"]].min() > 2 * gates.filter(like="noise").median()
    assert "plots/gates.png" in {each.path for each in store.list_artifacts(run.run_id, "plots")}
    loaded = keras_lbd.load(run.run_id).predict(TABLE)
    pd.testing.assert_frame_equal(loaded, run.predict(TABLE))


@pytest.mark.slow
def test_a_members_gates_start_at_the_mean_of_the_earlier_members():
    plan, starts = plan_for(folds=3, epochs=2, hidden=8, dropout="none", unfamiliar_share=0), []

    class NoteStart(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            starts.append(gates_of(self.model).offsets.numpy())

    model, _ = fit_model(plan, lambda _: [NoteStart()])
    first, second, _ = (gates_of(member).offsets.numpy() for member in model.members)
    assert np.abs(first - first_gates(plan)).max() > 0.01 < np.abs(second - first).max()
    np.testing.assert_allclose(starts, [first_gates(plan), first, (first + second) / 2], atol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_pruned_members_search_starts_at_the_mean_of_the_earlier_members_gates():
    quick = {"epochs": 4, "hidden": 8, "dropout": "none", "unfamiliar_share": 0}
    plan, starts = plan_for(folds=3, prune=0.5, gates=True, **quick), []

    class NoteStart(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            starts.append(gates_of(self.model).offsets.numpy())

    model, _ = fit_model(plan, search_callbacks=lambda _: [NoteStart()])
    first, second, _ = (gates_of(member).offsets.numpy() for member in model.members)
    assert np.abs(first - first_gates(plan)).max() > 0.01 < np.abs(second - first).max()
    np.testing.assert_allclose(starts, [first_gates(plan), first, (first + second) / 2], atol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("folds", [1, 2])
def test_gates_and_a_steered_weight_resume_exactly(folds, tmp_path):
    plan = plan_for(entropy_weight=" Auto", folds=folds, epochs=2, hidden=8, unfamiliar_share=0)

    def stop(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    stopping = [keras.callbacks.LambdaCallback(on_epoch_begin=stop)]
    with pytest.raises(KeyboardInterrupt):
        fit_model(plan, lambda _: stopping, make_checkpoints(plan, tmp_path))
    resumed, whole = fit_model(plan, checkpoints=make_checkpoints(plan, tmp_path)), fit_model(plan)
    first = getattr(whole[0], "members", [whole[0]])[0]
    assert np.abs(gates_of(first).offsets.numpy() - first_gates(plan)).max() > 0.01
    assert float(first._steered.value()) != pytest.approx(1)
    for ours, theirs in zip(resumed[0].get_weights(), whole[0].get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_validation_sees_the_average_and_training_goes_on_from_its_own_weights():
    def fitted(callbacks):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
        # The loss has a slope of -1, so the weight is the number of steps taken.
        model.compile(keras.optimizers.SGD(1.0), loss=lambda y, predicted: -predicted)
        x = np.ones((64, 1), "float32")
        options = {"batch_size": 1, "epochs": 2, "validation_data": (x, x), "verbose": 0}
        return model.fit(x, x, callbacks=callbacks, **options).history

    plain, averaged = fitted([]), fitted([WeightAveraging()])
    assert averaged["loss"] == plain["loss"]
    first = 32 + (64 - 32) * 3 / 5
    third = first + (96 - first) * 3 / 6
    assert averaged["val_loss"] == pytest.approx([-first, -(third + (128 - third) * 3 / 7)])
