"""What a release has made public stays. Run this file as a script to add new names to the list."""

import inspect
import json
from importlib import import_module
from pathlib import Path

from typer.main import get_command

from keras_lbd.cli.app import app
from keras_lbd.models.predictions import ClassPrediction, RegressionPrediction, VaePrediction
from keras_lbd.models.recommending import Recommender
from keras_lbd.models.variational import Vae
from keras_lbd.training.trained import TrainedModel

LIST = Path(__file__).with_name("fixtures") / "public_interface.json"
PACKAGES = ("keras_lbd", "keras_lbd.layers", "keras_lbd.models", "keras_lbd.training")
RETURNED = (TrainedModel, ClassPrediction, RegressionPrediction, VaePrediction, Vae, Recommender)
# Of the public classes, whose other methods are for Keras or for each other.
MEMBERS = ("rate", "compile", "fit", "predict_distribution", "export", "metadata")


def arguments(function):
    """The names in order, with `*` before those that must be given by name, and `=` if optional."""
    found = inspect.signature(function).parameters.values() if callable(function) else ()
    return " ".join(
        "*" * (each.kind == each.KEYWORD_ONLY) + each.name + "=" * (each.default is not each.empty)
        for each in found
        if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )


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
            if not member.startswith("_") and not member.endswith("_config"):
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
    required = [{w.strip("*") for w in text.split() if w[-1] != "="} for text in (listed, now)]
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


if __name__ == "__main__":
    assert not removals(), removals()
    LIST.write_text(json.dumps(current(), indent=2, sort_keys=True) + "\n")
