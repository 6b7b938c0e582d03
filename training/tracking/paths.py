"""Keeps this machine's paths out of a run, and remembers them here for `--resume` and `--config`.

A run is shared, and a path can give away a user's name, a client or a project.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from keras_lbd.training.config.run_config import logged_path, path_settings
from keras_lbd.training.data.sources import ARRAYS_IN_MEMORY, SOURCES, TABLE_IN_MEMORY
from keras_lbd.training.errors import UserError
from keras_lbd.training.files import replacing, writing_to
from keras_lbd.training.tracking import database

_FOLDERS = re.compile(r"""(?<![\w:/\\.])(?:[A-Za-z]:|~)?(?:[/\\]+[^/\\'"\n:,]+)+[/\\]""")


def without_folders(message: str) -> str:
    """Shortens each absolute path in an error message to its last part."""
    return _FOLDERS.sub("", message)


def remember_paths(run_id: str, settings: Mapping[str, Any]) -> None:
    """Stores where the run's files are, in a file on this machine that is no part of the run."""
    file, root = _paths_file(run_id)
    paths = {}
    for name, typed in path_settings(settings).items():
        if not _is_built_in(typed) and (path := Path(typed).expanduser().absolute()).exists():
            # What lies in the store's own folder moves with it.
            kept = path.relative_to(root) if root and path.is_relative_to(root) else path
            paths[name] = {"path": str(kept), "was_relative": logged_path(typed) == typed}
    if paths:
        with suppress(UserError), writing_to(file):  # without it, the user names the files again
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file) as draft:
                draft.write_text(json.dumps(paths), encoding="utf-8")


def recall_paths(run_id: str, settings: Mapping[str, Any], same_files: bool) -> dict[str, Any]:
    """Returns a run's stored settings, with the paths at which this machine has its files.

    Args:
        run_id: The run.
        settings: The content of its `config.json`.
        same_files: Whether the very files of the run are wanted, as for resuming. If not, a path
            that was typed as relative means the file in the current folder, if there is one.
    """
    file, root = _paths_file(run_id)
    try:
        paths = json.loads(file.read_bytes())
    except (OSError, ValueError):  # the run is from another machine, or holds its paths itself
        return dict(settings)
    recalled = dict(settings)
    for name in paths.keys() & settings.keys():
        path, here = Path(root or "", paths[name]["path"]), Path(settings[name])
        is_here = paths[name]["was_relative"] and here.exists()
        if path.exists() and not (is_here and (not same_files or here.samefile(path))):
            recalled[name] = str(path)
    return recalled


def _paths_file(run_id: str) -> tuple[Path, Path | None]:
    """Returns the file that holds a run's paths, and the folder of its store, if it has one."""
    if store := database.current_file():
        return store.parent / database.ARTIFACTS_FOLDER / "paths" / f"{run_id}.json", store.parent
    # A server's runs can be named from any folder.
    return Path.home() / ".keras-lbd" / "paths" / f"{run_id}.json", None


def _is_built_in(name: str) -> bool:
    """Returns whether a name such as `digits` means no file, even if a file has that name."""
    is_sample = any(not source.is_path and source.reads(name) for source in SOURCES)
    return is_sample or name in (ARRAYS_IN_MEMORY, TABLE_IN_MEMORY)
