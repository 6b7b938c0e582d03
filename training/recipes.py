"""Makes a run's config from a stored recipe and the settings given now."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.sources import ignored_settings, names_arrays
from keras_lbd.training.errors import UserError

# They name particular files, and are no part of a recipe for other data.
_OF_THE_OLD_DATA = ("test", "manual_dir", "ood", "ood_manual_dir")
# Each model has its own defaults for these, which a run's config holds as if they were given.
_OF_THE_OLD_MODEL = ["bins"] + [
    setting.name
    for setting in fields(RunConfig)
    if setting.default is None
    and setting.metadata["group"] in ("Model", "VAE", "Dropout", "Training")
]


def make_config(settings: dict[str, Any], recipe: str | Path | None = None) -> RunConfig:
    """`settings` overrule `recipe`, which is a run or a JSON file."""
    stored = read_recipe(recipe)
    forgotten = ["run_name"]
    given = RunConfig.from_settings(stored | settings)
    if "data" in settings:
        forgotten += _OF_THE_OLD_DATA
    if is_new_model := stored.get("model") and given.model != str(stored["model"]).lower():
        forgotten += _OF_THE_OLD_MODEL
    if "data" in settings or is_new_model:
        forgotten += ignored_settings(given.data, given.model, not names_arrays(given.data))
    # For an MLP these two are what they would be anyway, and must follow a new task or rate.
    if given.model in (None, "mlp"):
        if stored.get("likelihood") == "gaussian":
            forgotten.append("likelihood")
        if isinstance(stored.get("rate"), float) and stored.get("input_rate") == stored["rate"] / 2:
            forgotten.append("input_rate")
    stored = {name: value for name, value in stored.items() if name not in forgotten}
    return RunConfig.from_settings(stored | settings)


def read_recipe(recipe: str | Path | None) -> dict[str, Any]:
    """The settings that a run or a JSON file holds."""
    if recipe is None:
        return {}
    path = Path(recipe).expanduser()
    if path.is_dir() or path.suffix or path.exists():
        return _read_file(path)
    from keras_lbd.training.tracking import store

    client = store.connect()
    with store.downloaded(client, store.find_run(client, str(recipe)), store.CONFIG_FILE) as copy:
        return _read_file(copy)


def _read_file(path: Path) -> dict[str, Any]:
    fix = 'Give --config a run, or a JSON file such as {"epochs": 50}.'
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {str(path)!r} as a config ({error}). {fix}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{str(path)!r} holds no settings. {fix}")
    return settings
