"""Recipes, methods and column types that are registered from outside the package."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import keras_lbd
from keras_lbd.training.comparison.methods import METHODS, parse_variants
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.errors import UserError
from keras_lbd.training.recipes import RECIPES

EXAMPLES = Path(__file__).parents[2] / "examples"
# As in a notebook, these registrations are in no file that a worker could import.
SCRIPT = """
import dataclasses, runpy, sys
import keras_lbd
from keras_lbd.cli.app import main

def overheat(model, rows, config):
    model.calibration = dataclasses.replace(model.calibration, temperature=50.0)
    return model

examples = sys.argv.pop(1)
runpy.run_path(f"{examples}/custom_recipe.py")
runpy.run_path(f"{examples}/custom_column_type.py")["paints"](600).to_csv("paints.csv", index=False)
keras_lbd.register_method(keras_lbd.Method("hot", {"dropout": "lbd"}, overheat))
main()
"""


@pytest.fixture
def registries():
    before = dict(RECIPES), dict(METHODS)
    yield
    for registry, entries in zip((RECIPES, METHODS), before, strict=True):
        registry.clear()
        registry.update(entries)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_registrations_reach_a_comparisons_workers(shell, store, tmp_path):
    data = ["paints.csv", "--target", "tone", "--type", "paint=colour"]
    flags = ["compare", *data, "--model", "skip", "--dropout", "pair,hot", "--seeds", "1", "--json"]
    result = json.loads(shell(tmp_path, sys.executable, "-c", SCRIPT, EXAMPLES, *flags).stdout)
    assert [row["name"] for row in result["ranking"]] == ["pair", "hot"]
    pair, hot = (store.get_run(row["run_ids"][0]).data for row in result["ranking"])
    assert [pair.params[name] for name in ("model", "dropout", "folds")] == ["skip", "none", "2"]
    assert pair.metrics["test_accuracy"] > 0.9
    assert hot.metrics["calibration/temperature"] == 50
    assert hot.metrics["test_nll"] > 0.5


def test_a_methods_rate_can_be_tuned(registries):
    keras_lbd.register_method(keras_lbd.Method("wide", {"dropout": "mc", "hidden": 512}))
    variants = parse_variants("wide:tuned")
    assert [each.name for each in variants] == ["wide:0.05", "wide:0.1", "wide:0.2", "wide:0.5"]
    config = variants[0].config(RunConfig(epochs=3), seed=7)
    assert (config.dropout, config.hidden, config.rate, config.epochs) == ("mc", (512,), 0.05, 3)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("mc", {}, "is built in"),
        ("My:method", {}, "lower-case letter"),
        ("mine", {"epoch": 3}, "Did you mean 'epochs'"),
        ("mine", {"split_seed": 3}, "cannot set 'split_seed'"),
    ],
)
def test_a_faulty_method_is_refused(registries, name, settings, message):
    with pytest.raises(UserError, match=message):
        keras_lbd.register_method(keras_lbd.Method(name, settings))


def test_a_recipe_replaces_only_a_users_own(registries):
    with pytest.raises(UserError, match="is built in"):
        keras_lbd.register_recipe(RECIPES["mlp"])
    for summary in ("first", "second"):
        keras_lbd.register_recipe(replace(RECIPES["mlp"], name="mine", summary=summary))
    assert RECIPES["mine"].summary == "second"


def test_a_registered_likelihood_trains_in_the_targets_own_units(store, tmp_path):
    from keras import ops

    from keras_lbd.models import Likelihood, register_likelihood

    @register_likelihood("laplace")
    class Laplace(Likelihood):
        outputs_per_target = 2

        def mean(self, outputs):
            return outputs[..., :1]

        def std(self, outputs):
            return ops.softplus(outputs[..., 1:]) + 1e-3

        def log_prob(self, y, outputs):
            scale = self.std(outputs) / 2**0.5
            return -ops.abs(y - self.mean(outputs)) / scale - ops.log(2 * scale)

    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.normal(size=1500)})
    table["y"] = 50_000 + 3000 * table.x + random.laplace(0, 500, len(table))
    quick = {"folds": 1, "epochs": 3, "baselines": False, "explain": False, "verbose": False}
    run = keras_lbd.train(table[:700], "y", likelihood="laplace", **quick)
    metrics = keras_lbd.load(run.run_id).evaluate(table[700:])
    assert metrics["rmse"] < 1.25 * 500 * 2**0.5
    assert metrics["coverage"] == pytest.approx(0.9, abs=0.08)
