"""Finds the settings that a run has no use for, from what their fields say they need."""

from collections.abc import Collection, Sequence
from dataclasses import fields

from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.settings.fields import flag
from keras_lbd.training.settings.needs import Need


def unusable(
    config: RunConfig, lacking: Collection[Need], kinds: Sequence[str] = ("requires", "applies_to")
) -> dict[str, str]:
    """Gives the reason for each setting that needs something which the run lacks."""
    reasons = {}
    for each in fields(config):
        if unmet := [need for kind in kinds for need in each.metadata[kind] if need in lacking]:
            reasons[each.name] = unmet[0].value.format(**vars(config), flag=flag(each.name))
    return reasons


def refuse_unusable(config: RunConfig, lacking: Collection[Need]) -> None:
    """Refuses a setting that is given although the run lacks something that it requires."""
    for name, reason in unusable(config, lacking, ["requires"]).items():
        if getattr(config, name) != getattr(RunConfig, name) and not is_turned_off(config, name):
            raise UserError(f"{reason} Leave it out.")


def is_turned_off(config: RunConfig, name: str) -> bool:
    """Says whether the user switched a thing off, which holds true of a run that never had it."""
    value, declared = getattr(config, name), config.__dataclass_fields__[name]
    is_off = value is False or (value == 0 and declared.metadata.get("least") == 0)
    return is_off and value != declared.default
