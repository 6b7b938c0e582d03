"""Makes a run's config from a stored one and the settings given now."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from keras_lbd.training.config.fields import Need, Role, flag
from keras_lbd.training.config.run_config import RunConfig, settings_with
from keras_lbd.training.errors import UserError


def unusable(
    config: RunConfig, lacking: Collection[Need], kinds: Sequence[str] = ("requires", "applies_to")
) -> dict[str, str]:
    """Returns the reason for each setting that needs something which the run lacks."""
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
    """Returns whether the user turned a setting off, which any run can honour."""
    value, declared = getattr(config, name), config.__dataclass_fields__[name]
    is_off = value is False or (value == 0 and declared.metadata.get("least") == 0)
    return is_off and value != declared.default


def merge_settings(
    stored: dict[str, Any],
    settings: dict[str, Any],
    data_lacks: Callable[[RunConfig], Collection[Need]],
) -> RunConfig:
    """Lets `settings` overrule `stored`, and leaves behind what suited only its data or model."""
    forgotten = ["run_name"]
    if settings.get("backbone") and stored.get("model"):
        settings = {"model": "backbone"} | settings
    if settings.get("random_split") or settings.get("split_by"):  # each replaces the other
        stored = {k: x for k, x in stored.items() if k not in ("random_split", "split_by")}
    given = RunConfig.from_settings(stored | settings)
    if "data" in settings:
        forgotten += settings_with(Role.PLACE)
    if is_new_model := stored.get("model") and given.model != str(stored["model"]).lower():
        forgotten += settings_with(Role.BY_MODEL)
    if "epochs" in settings:
        forgotten.append("patience")
    if "data" in settings or is_new_model:
        forgotten += unusable(given, data_lacks(given), ["requires"])
    # For an MLP these two are what they would be anyway, and must follow a new task or rate.
    if given.model in (None, "mlp"):
        if stored.get("likelihood") == "gaussian":
            forgotten.append("likelihood")
        if isinstance(stored.get("rate"), float) and stored.get("input_rate") == stored["rate"] / 2:
            forgotten.append("input_rate")
    stored = {name: value for name, value in stored.items() if name not in forgotten}
    return RunConfig.from_settings(stored | settings)


def read_config_file(path: Path) -> dict[str, Any]:
    """Reads the settings in a JSON file."""
    fix = 'Give --config a run, or a JSON file such as {"epochs": 50}.'
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {str(path)!r} as a config ({error}). {fix}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{str(path)!r} holds no settings. {fix}")
    return settings
