"""What a release has made public stays. Run this file as a script to add new names to the list."""

import inspect
import json
from dataclasses import fields
from functools import partial
from importlib import import_module
from pathlib import Path

import keras
import pytest
from typer.main import get_command

import keras_lbd
from keras_lbd.cli.app import app
from keras_lbd.layers.dropout import LearnableBernoulliDropout
from keras_lbd.layers.graph import dropout_layers
from keras_lbd.layers.strategies import make_dropout
from keras_lbd.models.predictions import ClassPrediction, RegressionPrediction, VaePrediction
from keras_lbd.models.zoo.convolutional import convnet, segmenter
from keras_lbd.models.zoo.mlp import mlp_classifier, mlp_regressor
from keras_lbd.models.zoo.recommender import Recommender, recommender
from keras_lbd.models.zoo.vae import Vae, vae
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.trained import TrainedModel

LIST = Path(__file__).with_name("fixtures") / "public_interface.json"
PACKAGES = (
    "keras_lbd",
    "keras_lbd.layers",
    "keras_lbd.models",
    "keras_lbd.sklearn",
    "keras_lbd.training",
)
RETURNED = (TrainedModel, ClassPrediction, RegressionPrediction, VaePrediction, Vae, Recommender)
# Members that the reference does not list, and that are for the package itself.
INTERNAL = (
    *("blamed", "calibration", "family", "has_labels", "locations", "nll", "scales", "target"),
    *("drift_report", "evaluation_report", "explanation_report", "from_file", "write_predictions"),
    *("item_logits", "network_mean", "update_report", "bounded"),
)
# Of the public classes, whose other methods are for Keras or for each other.
MEMBERS = (
    "rate",
    "compile",
    "fit",
    "predict_distribution",
    "predict_samples",
    "export",
    "metadata",
    "calibrate",
    "log_model",
    "log_prob",
    "mean",
    "std",
    "encode",
    "measure",
    "recognize",
    "predict",
    "predict_proba",
)


def arguments(function):
    """The names in order, with `*` before those that must be given by name, and `=` if optional.

    `**` stands for Keras's own keywords. The settings that `train` takes through it are named.
    """
    if inspect.isclass(function) and issubclass(function, keras.Layer):
        function = function.__init__  # Python 3.11.2 would give the arguments of `__new__`
    found = inspect.signature(function).parameters if callable(function) else {}
    words = [
        "*" * (each.kind == each.KEYWORD_ONLY) + each.name + "=" * (each.default is not each.empty)
        for each in found.values()
        if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if function is keras_lbd.train:
        words += [f"*{each.name}=" for each in fields(RunConfig) if each.name not in found]
    takes_more = any(each.kind == each.VAR_KEYWORD for each in found.values())
    return " ".join(words + ["**"] * takes_more)


def current():
    found = {}
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            found[f"{package.__name__}.{name}"] = arguments(value := getattr(package, name))
            for member in MEMBERS:
                if hasattr(value, member):
                    found[f"{name}.{member}"] = arguments(getattr(value, member))
    for kind in RETURNED:
        for member in {*vars(kind), *getattr(kind, "__dataclass_fields__", ())}:
            if not (member.startswith("_") or member.endswith("_config") or member in INTERNAL):
                found[f"{kind.__name__}.{member}"] = arguments(getattr(kind, member, None))
    for name, command in get_command(app).commands.items():
        found[f"lbd {name}"] = " ".join(
            "*" * flag.startswith("-") + flag + "=" * (not each.required)
            for each in command.params
            for flag in (*each.opts, *each.secondary_opts)
        )
    return found


def broken(listed, now):
    """The arguments that a call which works with `listed` could not give, or would now lack."""
    old, new = ([word.strip("*=") for word in text.split()] for text in (listed, now))
    positional = [word.strip("=") for word in listed.split() if word[0] != "*"]
    still = [word.strip("=") for word in now.split() if word[0] != "*"][: len(positional)]
    required = [{w.strip("*") for w in text.split() if w[-1] not in "=*"} for text in (listed, now)]
    moved = set(positional) if still != positional else set()
    return (set(old) - set(new)) | moved | (required[1] - required[0])


def removals():
    now = current()
    return {
        name: broken(listed, now[name]) if name in now else "gone"
        for name, listed in json.loads(LIST.read_text()).items()
        if name not in now or broken(listed, now[name])
    }


def test_no_name_argument_or_flag_has_gone():
    assert removals() == {}


def test_the_check_tells_an_addition_from_a_break():
    assert not broken("x y= *seed=", "x y= z= *seed= *top=")
    for now in ("x y=", "y= x *seed=", "x *y= *seed=", "x y *seed=", "x y= *seed= *top"):
        assert broken("x y= *seed=", now)
    assert broken("x *hidden= **", "x **")
    assert broken("x **", "x")


ZOO_ARGUMENTS = {
    mlp_classifier: (4, 3), mlp_regressor: (4,), convnet: ((8, 8), 2), segmenter: ((8, 8), 2),
    vae: (4, 2), recommender: (4, 2),
}  # fmt: skip


@pytest.mark.parametrize("make", ZOO_ARGUMENTS)
def test_the_zoo_hands_its_keywords_on(make):
    given = {
        "estimator": "arm",
        "prior_std": 3,
        "entropy_weight": 7,
        "num_examples": 9,
        "name": "m",
    }
    if make in (vae, recommender):
        given |= {"masks": 2, "beta": 0.5, "warm_up_steps": 6}
    model = make(*ZOO_ARGUMENTS[make], hidden=(5,), rate=0.3, **given)
    assert {name: getattr(model, name) for name in given} == given
    assert any(5 in weight.shape for weight in model.weights)
    assert {layer.initial_rate for layer in dropout_layers(model)} == {0.3}


@pytest.mark.parametrize("make", [LearnableBernoulliDropout, partial(make_dropout, "concrete")])
def test_the_layers_hand_their_keywords_on(make):
    given = {"rate_sharing": "layer", "noise_shape": (None, 1), "seed": 3, "name": "d"}
    assert make(0.3, **given).get_config().items() >= given.items()


if __name__ == "__main__":
    assert not removals(), removals()
    LIST.write_text(json.dumps(current(), indent=2, sort_keys=True) + "\n")
