"""Writes the drift picture over no file but an earlier one. It imports nothing slow."""

from contextlib import suppress
from pathlib import Path

from PIL import Image

from keras_lbd.training.errors import UserError

MARK = {"Software": "lbd drift"}  # in the picture's metadata


def check_plot(path: Path) -> Path:
    """Refuses a place that cannot take the picture, or that holds something else."""
    path = path.expanduser()
    if path.suffix.lower() != ".png" or not path.parent.is_dir():
        raise UserError(f"Cannot write {str(path)!r}. Name a .png file in a folder that exists.")
    if path.exists() and not _is_ours(path):
        raise UserError(f"{str(path)!r} exists and holds something else. Choose another --plot.")
    return path


def _is_ours(path: Path) -> bool:
    with suppress(OSError), Image.open(path, formats=["PNG"]) as image:
        return MARK.items() <= image.info.items()
    return False
