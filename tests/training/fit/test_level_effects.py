"""A column of many categories is learned through a few features."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.fit.encoding import encode_training_rows
from keras_lbd.training.fit.level_effects import shrunk_means
from keras_lbd.training.fit.members import fit_model
from keras_lbd.training.fit.plan import make_plan


def sales(shops=400, rows=10, spread=10.0, slope=0.0):
    random = np.random.default_rng(1)
    shop = random.permutation(np.repeat(np.arange(shops), rows))
    means, (x, noise) = random.normal(0, spread, shops), random.normal(size=(2, len(shop)))
    frame = {"shop": [f"s{i}" for i in shop], "x": x, "y": means[shop] + slope * x + noise}
    return pd.DataFrame(frame), dict(zip(frame["shop"], means[shop], strict=True))


def encoded(frame, **settings):
    config = RunConfig("shops.csv", **{"target": "y"} | settings)
    dataset = load_dataset(config, frame)
    return dataset, *encode_training_rows(dataset, config)


def test_shrinkage_is_that_of_a_random_intercept():
    random = np.random.default_rng(0)
    counts = random.integers(3, 30, 5000)
    codes = np.repeat(np.arange(5000), counts)
    y = random.normal(size=5000)[codes] + 2 * random.normal(size=len(codes))
    found = shrunk_means(codes, 5001, y, np.ones(len(y)))
    np.testing.assert_allclose(found[:-1], np.bincount(codes, y) / (counts + 4), rtol=0.04)
    assert found[-1] == 0


def test_every_level_of_three_rows_is_stored_and_no_other():
    dataset, encoder, features = encoded(sales(shops=2000, rows=4)[0])
    counts = pd.Series(dataset.train.x["shop"]).value_counts()
    assert {level for [level] in encoder.columns[0].levels} == set(counts.index[counts >= 3])
    assert features.shape[1] == 3
    assert not encoder.encode({"shop": ["new", ""], "x": [0.0, 0.0]}).numpy()[:, :2].any()


def test_few_levels_and_older_configs_stay_one_hot():
    few, many = sales(shops=256)[0], sales()[0]
    np.testing.assert_array_equal(encoded(few)[2], encoded(few, many_categories=False)[2])
    assert encoded(many, many_categories=False)[2].shape[1] == 257


def test_a_rows_own_target_is_not_in_its_features():
    frame = sales(spread=0.3, rows=8)[0]
    dataset, encoder, features = encoded(frame)
    new = encoder.encode(dataset.test.x).numpy()
    known = np.corrcoef(features[:, 0], dataset.train.y)[0, 1]
    assert known == pytest.approx(np.corrcoef(new[:, 0], dataset.test.y)[0, 1], abs=0.1)


def test_a_strong_column_does_not_drown_the_levels():
    frame, means = sales(spread=1, slope=30)
    column = encoded(frame, bins=32)[1].columns[0]
    truth = [means[level] for [level] in column.levels]
    assert np.corrcoef(np.array(column.effects)[:, 0], truth)[0, 1] > 0.9


@pytest.mark.parametrize(("classes", "width"), [(2, 1), (5, 5), (40, 32)])
def test_classes_get_a_bounded_number_of_effects(classes, width):
    frame = sales()[0]
    frame["y"] = pd.qcut(frame.y, classes, labels=[f"c{i}" for i in range(classes)]).astype(str)
    assert encoded(frame)[1].columns[0].effect_width == width


def test_without_a_target_levels_are_described_by_the_other_columns():
    dataset, encoder, _ = encoded(sales()[0], target=None, model="vae")
    decoded = encoder.decode(encoder.encode(dataset.train.x).numpy())
    assert np.mean(decoded["shop"] == dataset.train.x["shop"]) > 0.95


@pytest.mark.exhaustive
@pytest.mark.slow
def test_all_shops_are_learned_and_a_new_one_gets_a_wide_interval(tmp_path):
    quick = {"folds": 1, "epochs": 6, "hidden": (32,), "baselines": False, "explain": False}
    config = RunConfig("shops.csv", target="y", **quick)
    plan = make_plan(config, load_dataset(config, sales()[0]))
    model, test = fit_model(plan)[0], plan.test_rows
    assert plan.task.score(model, test).metrics["rmse"] < 1.5

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    new = test.x | {"shop": test.x["shop"] + " (new)"}
    lower, upper = loaded.predict_distribution(new).interval(0.9)
    assert 0.85 < np.mean((lower <= test.y) & (test.y <= upper)) < 0.97

    loaded.export(tmp_path / "served")
    serve = tf.saved_model.load(tmp_path / "served").signatures["serving_default"]
    served = serve(shop=tf.constant(test.x["shop"]), x=tf.constant(test.x["x"]))["mean"]
    np.testing.assert_allclose(served, model.predict_distribution(test.x).mean, atol=1e-3)
