"""A run's model as an export that our own commands can open too."""

import shutil
from pathlib import Path

from keras_lbd.models.export.files import SAVED_MODEL, drafted, format_of
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.files import (
    EXPORTED_MODEL,
    check_replaceable,
    checksum_file,
    record_checksums,
    writing_to,
)


def write_export(
    model: Predictor,
    path: Path,
    format: str = SAVED_MODEL,
    one_pass: bool = False,
    saved: Path | None = None,
) -> None:
    """Exports the model. A SavedModel also gets the `.keras` file, or a copy of `saved`."""
    with writing_to(path):
        if format_of(path, format) != SAVED_MODEL:
            # `model.export` knows an earlier export by its manifest, which editing leaves in place.
            if checksum_file(path).exists():
                check_replaceable(path, "export", "PATH")
            model.export(path, format, one_pass=one_pass)
            record_checksums(path, "export", [path])
            return
        with drafted(path) as draft:
            model.export(draft, one_pass=one_pass)
            if saved:
                shutil.copyfile(saved, draft / EXPORTED_MODEL)
            else:
                model.save(draft / EXPORTED_MODEL)
