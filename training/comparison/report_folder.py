"""Where a report goes."""

import os
from pathlib import Path

from keras_lbd.training.errors import UserError

PAGE, RUNS_FILE = "report.html", "runs.csv"
_OUR_MARKS = {PAGE: b'<meta name="generator" content="keras-lbd">', RUNS_FILE: b"run_id,variant,"}


def check_report_folder(folder: Path) -> None:
    """Refuses a folder that cannot be written, or where a report would replace something else."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"--output must be a folder that you can write to; {nearest} is not.")
    for name, mark in _OUR_MARKS.items():
        if (path := folder / name).exists() and mark not in _start_of(path):
            raise UserError(f"{path} exists and holds something else. Choose another --output.")


def _start_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(512)
