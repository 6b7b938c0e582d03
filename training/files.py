"""Writes files that appear whole or not at all."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keras_lbd.training.errors import UserError

EXPORTED_MODEL = Path("assets.extra/model.keras")  # beside the SavedModel, for `lbd predict`
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write to, which takes the place of `path` if the block ends without an error."""
    target = path.resolve()  # a link stays a link
    draft = target.with_name(f".part-{uuid.uuid4().hex}{target.suffix}")
    with writing_to(path):
        try:
            draft.touch()
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turns the system's refusal to write into a message with the fix."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # not the system's, so it has a message of its own
            raise UserError(str(error)) from error
        fix = "Free some disk space" if error.errno in NO_ROOM else "Check that you can write there"
        raise UserError(
            f"Cannot write {str(path)!r} ({error.strerror}). {fix}, and try again."
        ) from error
