import gc
from contextlib import suppress

import keras
import mlflow
import numpy as np
import pytest
import tensorflow as tf
from scipy.sparse import csr_array

from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.models import (
    BayesianModel,
    mlp_classifier,
    mlp_regressor,
    recommender,
    segmenter,
    vae,
)
from keras_lbd.training import MlflowLogger
from keras_lbd.training.data.dataset import DataSpec
from keras_lbd.training.tracking.logger import MemberLogger, overview
from keras_lbd.training.tracking.store import experiment_id
from keras_lbd.training.tracking.writer import Writer

X = np.random.default_rng(0).normal(size=(120, 3)).astype("float32")
Y = X.argmax(axis=1)


def history(client, run_id, name):
    return [metric.value for metric in client.get_metric_history(run_id, name)]


def test_it_starts_and_ends_its_own_run(store):
    model, logger = mlp_classifier(3, 3, hidden=[8]), MlflowLogger()
    model.compile(metrics=["accuracy"], jit_compile=False)
    flip = keras.callbacks.LambdaCallback(
        on_train_end=lambda _: (bias := model.weights[1]).assign(-bias)
    )
    fitted = model.fit(
        X, Y, epochs=3, validation_split=0.25, callbacks=[logger, flip], verbose=0
    ).history
    saved = keras.saving.load_model(store.download_artifacts(logger.run_id, "model.keras"))
    np.testing.assert_allclose(saved(X), model(X), rtol=1e-6)  # with a later callback's change
    flip.on_train_end(None)

    run = store.get_run(logger.run_id)
    assert (run.info.status, mlflow.active_run()) == ("FINISHED", None)
    assert (run.data.params["num_examples"], run.data.params["version.keras"]) == (
        "90",
        keras.__version__,
    )
    for name in ("loss", "nll", "kl", "accuracy", "val_nll"):
        assert history(store, logger.run_id, name) == pytest.approx(fitted[name])
    rate, last = model.network.get_layer("dropout_1").rate, run.data.metrics
    assert (last["rate/dropout_1/mean"], last["rate/dropout_1/std"]) == pytest.approx(
        (rate.mean(), rate.std())
    )
    sampled = model.predict_distribution(X[90:], samples=10)
    assert last["val_entropy"] == pytest.approx(sampled.entropy.mean())
    assert last["val_mutual_information"] == pytest.approx(sampled.mutual_information.mean())
    assert len(history(store, logger.run_id, "val_ece")) == 3
    plots = {file.path for file in store.list_artifacts(logger.run_id, "plots")}
    assert plots == {
        f"plots/{name}.png" for name in ("rates_over_time", "rate_histograms", "reliability")
    }


def test_it_leaves_an_active_run_open_and_caps_a_stream(store):
    model = mlp_regressor(3, hidden=[8])
    model.compile(metrics=[keras.metrics.MeanAbsoluteError("error@all")], jit_compile=False)
    batches = tf.data.Dataset.from_tensor_slices((X, X[:, 0])).batch(16)
    logger = MlflowLogger(max_rows=20, log_artifacts=False)
    with mlflow.start_run() as run:
        model.fit(batches, validation_data=batches, callbacks=[logger], verbose=0)
        model.fit(
            batches,
            validation_data=batches,
            initial_epoch=1,
            epochs=3,
            callbacks=[logger],
            verbose=0,
        )
        assert mlflow.active_run().info.run_id == logger.run_id == run.info.run_id
    assert len(history(store, logger.run_id, "error_all")) == 3
    expected = model.predict_distribution(X[:20], samples=10).std.mean()
    assert history(store, logger.run_id, "val_std")[-1] == pytest.approx(expected)


def two_input_segmenter():
    inputs = [keras.Input((8, 8, 1)) for _ in range(2)]
    joined = LearnableBernoulliDropout()(keras.layers.Concatenate()(inputs))
    return BayesianModel(keras.Model(inputs, keras.layers.Conv2D(2, 1)(joined)))


PIXELS = np.random.default_rng(0).integers(0, 2, (20, 8, 8)).astype("float32")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("make", "data", "metric", "plot"),
    [
        (lambda: vae((8, 8), 2, hidden=[4]), (PIXELS, None), "val_bound", "reconstructions"),
        (
            lambda: recommender(64, 2, hidden=[4]),
            (csr_array(PIXELS.reshape(20, 64)), None),
            "val_predictive_ndcg_at_100",
            "rate_by_popularity",
        ),
        (
            lambda: segmenter((8, 8), 2, ignore_label=9, hidden=[2, 2]),
            (PIXELS, 9 * PIXELS),
            "val_mean_iou",
            "segmentations",
        ),
        (two_input_segmenter, ([PIXELS[..., None]] * 2, PIXELS), "val_brier", "reliability"),
    ],
)
@pytest.mark.slow
def test_each_model_logs_its_own_metrics_and_pictures(store, make, data, metric, plot):
    model, logger = make(), MlflowLogger(samples=2)
    model.compile(jit_compile=False)
    model.fit(*data, validation_data=data, callbacks=[logger], verbose=0)
    assert np.isfinite(store.get_run(logger.run_id).data.metrics[metric])
    assert f"plots/{plot}.png" in {x.path for x in store.list_artifacts(logger.run_id, "plots")}


def test_a_plain_models_crashed_fit_is_marked_failed(store):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    crash = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(X, Y, callbacks=[MlflowLogger(), crash], verbose=0)
    gc.collect()
    (run,) = store.search_runs(["0"])
    assert (run.info.status, set(run.data.metrics)) == ("FAILED", {"loss", "2 Loss/training loss"})


def test_a_metrics_last_value_is_that_of_the_epoch_that_was_kept(store):
    model, logger = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]), MlflowLogger()
    model.compile("sgd", "mse", jit_compile=False)
    worst = keras.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)
    losses = model.fit(X, Y, epochs=3, callbacks=[worst, logger], verbose=0).history["loss"]
    assert history(store, logger.run_id, "loss") == pytest.approx([*losses, losses[0]])
    shown = store.get_run(logger.run_id).data.metrics
    assert (shown["kept_epoch"], shown["2 Loss/training loss"]) == (1, pytest.approx(losses[0]))


@pytest.mark.parametrize("writes", range(4))
def test_curves_end_alike_wherever_their_ending_was_stopped(writes):
    def ended(logged, writes=9):
        writer, posted = Writer(), []
        writer.logged = logged

        def post(kind, **arguments):
            if len(posted) == writes:
                raise KeyboardInterrupt
            posted.append(arguments)

        writer._post = post
        with suppress(KeyboardInterrupt):
            MemberLogger(writer, 0, "", DataSpec("classification")).log_kept_epoch(1)
        for each in posted:
            logged = logged | {
                key: logged.get(key, {}) | {each["step"]: x} for key, x in each["values"].items()
            }
        return logged

    curves = {"loss": {0: 1.0, 1: 2.0}, "2 Loss/training loss": {1: 1.0, 2: 2.0}}
    assert ended(curves)["loss"] == {0: 1.0, 1: 2.0, 2: 1.0}
    assert ended(ended(curves, writes)) == ended(curves)


def test_an_experiment_may_be_named_by_its_id(store):
    first, year = store.create_experiment("first"), experiment_id(store, "2024")
    assert experiment_id(store, first) == experiment_id(store, "first") == first
    assert store.get_experiment(year).name == "2024"
    assert experiment_id(store, "2024") == year


def test_curves_on_another_scale_get_a_chart_of_their_own():
    assert overview({"nll": 12}, "price") == {"2 Loss/training log loss of price": 12}
    assert overview({"nll": 0.4}) == {"2 Loss/training log loss": 0.4}
