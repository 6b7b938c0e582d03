"""Writes a command's picture over no file but an earlier one. It imports nothing slow."""

from pathlib import Path
from typing import Any

from keras_lbd.training.errors import UserError
from keras_lbd.training.files import check_replaceable, replacing_output


def check_plot(path: Path) -> Path:
    """Refuses a place that cannot take the picture, or that holds something else."""
    path = path.expanduser()
    if path.suffix.lower() != ".png" or not path.parent.is_dir():
        raise UserError(f"Cannot write {str(path)!r}. Name a .png file in a folder that exists.")
    check_replaceable(path, "plot", "--plot")
    return path


def write_plot(figure: Any, path: Path) -> None:
    """Writes a Matplotlib figure."""
    with replacing_output(path, "plot", "--plot") as draft:
        figure.savefig(draft, format="png")
