"""Where a report goes."""

import os
from pathlib import Path

from keras_lbd.training.errors import UserError
from keras_lbd.training.files import check_replaceable

PAGE, RUNS_FILE = "report.html", "runs.csv"
REPORT = "report"  # the kind of output that both files are


def check_report_folder(folder: Path) -> None:
    """Refuses a folder that cannot be written, or where a report would replace something else."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"--output must be a folder that you can write to; {nearest} is not.")
    for name in (PAGE, RUNS_FILE):
        check_replaceable(folder / name, REPORT)
