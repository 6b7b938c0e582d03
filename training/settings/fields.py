"""How a setting is declared, and how its value is checked."""

import math
import operator
from collections.abc import Collection
from dataclasses import Field, field
from enum import Flag, auto
from types import UnionType
from typing import Any, get_args

import numpy as np

from keras_lbd.training.errors import UserError, suggest
from keras_lbd.training.settings.needs import Need

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}


class Role(Flag):
    """What a setting is to the code that handles all settings alike."""

    PLACE = auto()  # it names files, whose content counts and whose path does not
    LABEL = auto()  # it names the run, and changes no result
    READING = auto()  # it says how a file is spelt, so `predict` takes it too
    BY_MODEL = auto()  # each model has its own default, so a recipe keeps it only for that model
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
        role: How recipes, resuming, comparisons and the zoo treat it.
        requires: A run that lacks one of these refuses the setting.
        applies_to: A run that lacks one of these warns of it, and goes on without it.
        **rules: Its `choices`, or its bounds: `least`, `above`, `most` and `below`, and any
            `words` that may stand for a number. With `one_or_more`, it may be repeated.
            A setting that configs of version 1 lack says with
            `in_version_1` how those ran.
    """
    about = {"group": group, "help": text, "role": role}
    needs = {"requires": requires, "applies_to": applies_to}
    return field(default=default, metadata=about | needs | rules)


def flag(name: str) -> str:
    """A setting as it is typed on the command line."""
    return "--" + name.replace("_", "-")


def value_type(setting: Field[Any]) -> Any:
    """A setting's type, less the None that stands for 'not given'."""
    return get_args(setting.type)[0] if isinstance(setting.type, UnionType) else setting.type


def normalised(setting: Field[Any], value: Any) -> Any:
    """The value in its field's type. Values come from flags, JSON and Python alike."""
    if value is None and setting.default is None:
        return None
    kind, rules = value_type(setting), setting.metadata
    if isinstance(value, str) and value.strip().lower() in rules.get("words", ()):
        return value.strip().lower()
    if rules.get("one_or_more"):  # one stays plain text, as stored configs have it
        names = _converted(tuple[str, ...], list(value) if np.ndim(value) == 1 else value)
        return names if names[1:] else next(iter(names), None)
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
