"""How a setting is declared, what it needs of a run, and how its value is checked.

The four enums below are the things that a setting may need. Each member's value is the message for
a run that lacks it.
"""

import math
import operator
import tomllib
from collections.abc import Collection
from dataclasses import Field, field
from enum import Enum, Flag, auto
from importlib import resources
from types import UnionType
from typing import Any, get_args

import numpy as np

from keras_lbd.training.errors import UserError, suggest

_REGISTRY = (resources.files("keras_lbd") / "layers/strategies.toml").read_text(encoding="utf-8")

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}


class Data(Enum):
    """Properties of the data and the model that their names show, before any file is read."""

    TABLE = "{flag} is for tables, which {data!r} is not."
    ARRAYS = "{flag} is for masks. For a table's labels, use --missing."
    TABLE_FILE = "{flag} is for tables in files, and this run reads none."
    STREAMABLE = "{flag} reads TFDS and Parquet files, and {data!r} is neither."
    RESIZABLE = "{flag} is for a folder of images or TFDS."
    TFDS = "{flag} is for TFDS, which {data!r} is not."
    OTHER_TFDS = "{flag} is for an --ood set from TFDS."
    PAIRS = "{flag} is for --model recommender."
    ROWS = "{flag} does not apply to the {model}, which reads a user and an item from each row."
    SERIES = "{flag} is for a forecaster, which needs --horizon N. For a table, see --split-by."
    NO_SERIES = "{flag} does not apply to a forecaster, which is tested on its latest values."
    ZOO_MODEL = "{flag} is for the zoo's models, and {model} has layers of its own."


class Network(Enum):
    """Parts that only some networks have."""

    LATENT = "The {model} has no use for {flag}, as it has no latent units."
    DENSITY = "{flag} is for the vae."
    INPUT_DROPOUT = "The {model} has no use for {flag}."
    CHAIN = "{flag} is for the mlp and the convnet."
    BACKBONE = (
        "{flag} is for a pretrained network from --backbone or a file, and not for --model {model}."
    )


class TaskTrait(Enum):
    """Properties that only some tasks have, or only on some data."""

    NOISE = "{flag} is for regression and the VAE, and this run is neither."
    TARGET_VALUES = "{flag} is for regression, which this run is not."
    CLASS_SETS = "{flag} is for a classifier with prediction sets, which this run does not make."
    COVERAGE = "{flag} is for a model with intervals or prediction sets, which the {model} is not."
    LEVEL = "{flag} is for a model with intervals or sets, which the {model} is not."
    CALIBRATION = "{flag} has no effect, because the {model} is not calibrated."
    MASKS = "{flag} is for a segmenter's masks, which this run does not use."
    COLUMNS = "{flag} is for a table's columns, which this {model} does not take."
    GATES = "{flag} is for the columns of a table with a target."
    IMAGES = "{flag} is for images that each have a class or a value."
    BASELINES = "{flag} is for a table with a target, and for the recommender."


class Strategy(Enum):
    """Properties of dropout strategies, as `layers/strategies.toml` lists them."""

    DROPS = "{flag} has no effect with --dropout {dropout}, which drops nothing."
    SAMPLES = "{flag} has no effect with --dropout {dropout}, which is not sampled."
    LEARNS = "{flag} has no effect with --dropout {dropout}, which learns no rates."
    ESTIMATOR = "{flag} has no effect with --dropout {dropout}, which needs no estimator."


Need = Data | Network | TaskTrait | Strategy

STRATEGIES = {
    name: {Strategy[trait.upper()] for trait in entry["has"]}
    for name, entry in tomllib.loads(_REGISTRY).items()
}


class Role(Flag):
    """How the code that loops over all settings treats one."""

    PLACE = auto()  # it names files, whose content counts and whose path does not
    LABEL = auto()  # it names the run, and changes no result
    READING = auto()  # it says how a file is spelt, so `predict` takes it too
    BY_MODEL = auto()  # each model has its own default, so --config keeps it only for that model
    NETWORK = auto()  # it is an argument of the zoo's functions
    VARIANT = auto()  # an entry of a comparison may have its own
    UNNAMED = auto()  # a report never tells runs apart by it


def setting(
    group: str,
    default: Any,
    text: str,
    role: Role = Role(0),  # noqa: B008
    requires: Collection[Need] = (),
    applies_to: Collection[Need] = (),
    **rules: Any,
) -> Any:
    """Declares a field of `RunConfig`, and so a flag.

    Args:
        group, default, text: Its panel in `--help`, its default and its help.
        role: How `--config`, resuming, comparisons and the zoo treat it.
        requires: A run that lacks one of these refuses the setting.
        applies_to: A run that lacks one of these warns of it, and goes on without it.
        **rules: Its `choices`, or its bounds: `least`, `above`, `most` and `below`, and any
            `words` that may stand for a number. With `one_or_more`, it may be repeated.
            `parse` reads and checks the value instead, given the flag and the value.
            A `hidden` flag is left out of `--help`; it exists to repeat a stored config.
    """
    about = {"group": group, "help": text, "role": role}
    needs = {"requires": requires, "applies_to": applies_to}
    return field(default=default, metadata=about | needs | rules)


def flag(name: str) -> str:
    """Returns a setting as it is typed on the command line."""
    return "--" + name.replace("_", "-")


def value_type(setting: Field[Any]) -> Any:
    """Returns a setting's type, less the None that stands for 'not given'."""
    return get_args(setting.type)[0] if isinstance(setting.type, UnionType) else setting.type


def normalised(setting: Field[Any], value: Any) -> Any:
    """Returns the value in its field's type. Values come from flags, JSON and Python alike."""
    if value is None and setting.default is None:
        return None
    kind, rules = value_type(setting), setting.metadata
    if "parse" in rules:
        return rules["parse"](flag(setting.name), value)
    if isinstance(value, str) and value.strip().lower() in rules.get("words", ()):
        return value.strip().lower()
    if rules.get("one_or_more"):  # one stays plain text, as stored configs have it
        names = _converted(tuple[str, ...], list(value) if np.ndim(value) == 1 else value)
        return names if len(names) > 1 else next(iter(names), None)
    try:
        value = _converted(kind, value)
    except (TypeError, ValueError):
        raise UserError(
            f"{flag(setting.name)} cannot be {value!r}. {rules.get('help', '')}"
        ) from None
    if "choices" in rules and (value := value.strip().lower()) not in rules["choices"]:
        raise UserError(
            f"There is no {flag(setting.name)} {value!r}. {suggest(value, rules['choices'])}"
        )
    for rule, (holds, words) in _BOUNDS.items():
        if rule in rules and not (holds(value, rules[rule]) and math.isfinite(value)):
            raise UserError(f"{flag(setting.name)} must be {words} {rules[rule]}; got {value}.")
    return value


def _converted(kind: Any, value: Any) -> Any:
    if kind == tuple[int, ...]:
        parts = value.replace(",", " ").split() if isinstance(value, str) else np.ravel(value)
        return tuple(int(str(part)) for part in parts)
    if kind == tuple[str, ...]:
        if isinstance(value, dict):
            return tuple(f"{name}={given}" for name, given in value.items())
        return tuple(map(str, value)) if isinstance(value, list | tuple) else (str(value),)
    if value is None or (kind is bool) != isinstance(value, bool):
        raise TypeError
    return int(str(value)) if kind is int else kind(value)
