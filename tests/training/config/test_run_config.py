import json

import pytest
from typer.main import get_command

from keras_lbd.cli.app import app
from keras_lbd.layers.estimators import ESTIMATORS
from keras_lbd.layers.strategies import STRATEGIES, make_dropout
from keras_lbd.training.config import fields, run_config
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit import members
from keras_lbd.training.request import Request


def make_config(settings, recipe):
    return Request(settings, recipe).config()


def test_the_listed_names_are_the_registered_ones():
    assert set(run_config.ESTIMATORS) == set(ESTIMATORS)
    assert set(run_config.OPTIMIZERS) == set(members.OPTIMIZERS)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_has_what_the_registry_says(name):
    layer = make_dropout(name, 0.2)
    layer.build((None, 3))
    has = {
        fields.Strategy.DROPS: layer.rate.any(),
        fields.Strategy.SAMPLES: layer.samples_at_prediction,
        fields.Strategy.LEARNS: layer.trainable_weights,
        fields.Strategy.ESTIMATOR: layer.needs_estimator,
    }
    assert fields.STRATEGIES[name] == {need for need, holds in has.items() if holds}


def test_values_from_flags_json_and_python_agree():
    typed = RunConfig(hidden="8, 4", dropout="MC", drop=["a"], missing=["-200"], type=["a=date"])
    assert typed == RunConfig(
        hidden=(8, 4), dropout="mc", drop="a", missing=-200, type={"a": "date"}
    )
    assert typed == RunConfig.from_settings(typed.to_json())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dropout": "lbdd"}, "Did you mean 'lbd'"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"epochs": 0}, "--epochs must be at least 1"),
        ({"epochs": 2.5}, "--epochs cannot be 2.5"),
        ({"rate": float("nan")}, "--rate must be"),
        ({"level": 90}, "--level must be at most 0.999"),
        ({"hidden": "64x64"}, "--hidden cannot be"),
        ({"calibrate": "false"}, "--calibrate cannot be"),
        ({"format_version": 99}, "newer keras-lbd"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        RunConfig.from_settings(settings)


def test_a_recipe_keeps_its_test_file_only_for_its_own_data(tmp_path):
    path = tmp_path / "recipe.json"
    path.write_text(json.dumps({"data": "a.csv", "test": "b.csv", "epochs": 3, "seed": 4}))
    assert make_config({"seed": 5}, path) == RunConfig("a.csv", test="b.csv", epochs=3, seed=5)
    assert make_config({"data": "c.csv"}, path) == RunConfig("c.csv", epochs=3, seed=4)


def test_a_recipe_leaves_behind_what_does_not_apply(tmp_path):
    path = tmp_path / "recipe.json"
    old = RunConfig("a.csv", target="y", likelihood="gaussian", rate=0.1, input_rate=0.05)
    path.write_text(json.dumps(old.to_json()))
    assert make_config({"data": "digits", "rate": 0.5}, path) == RunConfig("digits", rate=0.5)


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        ({"data": "tfds:a", "stream": True, "image_size": 9}, {"data": "b.npz"}, {}),
        ({"data": "tfds:a", "stream": True}, {"data": "b.parquet"}, {"stream": True}),
        ({"data": "a.npz", "ignore_label": 0}, {"data": "b.csv"}, {}),
        ({"data": "a.npz", "ignore_label": 0}, {"data": "b.npz"}, {"ignore_label": 0}),
        ({"model": "mlp", "folds": 5, "prior_std": 1, "l2": 1}, {"model": "vae"}, {"l2": 1}),
        ({"model": "vae", "latent": 3}, {"model": "VAE"}, {"latent": 3}),
        ({"model": "vae", "likelihood": "gaussian"}, {"model": "vae"}, {"likelihood": "gaussian"}),
        ({"latent": 3}, {"model": "vae"}, {"latent": 3}),
        ({"model": "recommender", "min_users": 2}, {"data": "b.csv", "model": "mlp"}, {}),
    ],
)
def test_a_recipe_suits_other_data_and_another_model(tmp_path, old, new, kept):
    (path := tmp_path / "recipe.json").write_text(json.dumps(old))
    assert make_config(new, path) == RunConfig(**new, **kept)


def test_flags_that_only_repeat_a_stored_config_are_hidden_and_still_accepted():
    train = get_command(app).commands["train"]
    hidden = {each.name for each in train.params if each.hidden}
    assert hidden == {
        "keep_pretrained",
        "rate_floor",
        "best_when_calibrated",
        "extreme_weight",
        "group_copies",
        "likeliest_in_set",
        "sharpen_ensemble",
    }
    assert train.make_context("train", ["--no-group-copies"]).params["group_copies"] is False
    migrated = run_config.migrate({"format_version": 1, "group_copies": True})
    assert {name for name in hidden if migrated[name]} == {"group_copies"}
