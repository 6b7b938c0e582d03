"""Makes a run's config from a stored recipe and the settings given now."""

import json
from pathlib import Path
from typing import Any

from keras_lbd.training.config import RunConfig
from keras_lbd.training.errors import UserError

# They name particular files or one particular run, and are no part of a recipe for other data.
_OF_THE_OLD_DATA = ("test", "manual_dir", "ood", "ood_manual_dir")


def make_config(settings: dict[str, Any], recipe: str | Path | None = None) -> RunConfig:
    """`settings` overrule `recipe`, which is a run or a JSON file."""
    stored = {} if recipe is None else _read(recipe)
    stored.pop("run_name", None)
    if "data" in settings and settings["data"] != stored.get("data", settings["data"]):
        stored = {name: value for name, value in stored.items() if name not in _OF_THE_OLD_DATA}
    return RunConfig.from_settings(stored | settings)


def _read(recipe: str | Path) -> dict[str, Any]:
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
