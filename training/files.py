"""Writes files that appear whole or not at all, and never over a user's own work."""

import errno
import hashlib
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from keras_lbd.training.errors import UserError

EXPORTED_MODEL = Path("assets.extra/model.keras")  # beside the SavedModel, for `lbd predict`
REPORT_PAGE, RUNS_FILE = "report.html", "runs.csv"  # of a comparison
TABLE_FILES, SHIFT_PLOT = ("table.csv", "table.md", "table.tex"), "shift.png"
REPORT = "report"  # the kind of output that all of these are
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_MAX_NAME_BYTES = 240  # file systems allow 255, and a checksum file's name is a little longer


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft, which takes the place of `path` if the block ends without an error.

    A file that is replaced keeps its permissions, and only the owner can read its draft.
    """
    target = path.resolve()  # a link stays a link
    draft = target.with_name(f".part-{uuid.uuid4().hex}{target.suffix}")
    with writing_to(path):
        try:
            draft.touch(0o600 if target.exists() else 0o666)
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            if target.exists():
                _copy_permissions(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def replacing_output(path: Path, kind: str, flag: str = "--output") -> Iterator[Path]:
    """Works as `replacing`, for a file that the user named and may edit afterwards.

    The file's checksum is kept beside it, so that the next command can tell whether it was edited.

    Args:
        path: The file to write.
        kind: What it holds, such as `predictions`. One kind of output never replaces another.
        flag: The flag that named the file, for the error message.
    """
    with replacing(path) as draft:
        yield draft
        check_replaceable(path, kind, flag)  # the user may have saved it while the block ran
        # The old content is listed too, in case this process dies before the draft is renamed.
        record_checksums(path, kind, [file for file in (draft, path) if file.exists()])


def check_replaceable(path: Path, kind: str, flag: str = "--output") -> None:
    """Refuses a file, unless it is empty or is an output of that kind with no byte changed."""
    if not path.exists():
        return
    with suppress(OSError):
        if path.is_file() and (
            path.stat().st_size == 0
            or _checksum_line(path, kind) in checksum_file(path).read_bytes()
        ):
            return
    raise UserError(
        f"{str(path)!r} holds something else, or was changed after lbd wrote it, so it may hold "
        f"labels or other work of yours. Choose another {flag}, or delete the file."
    )


def record_checksums(path: Path, kind: str, contents: list[Path]) -> None:
    """Records that `path` may be replaced while it equals one of the files in `contents`."""
    with replacing(checksum_file(path)) as draft:
        draft.write_bytes(b"".join(_checksum_line(file, kind) for file in contents))


def checksum_file(path: Path) -> Path:
    """Returns the hidden file beside an output that holds its checksum."""
    target = path.resolve()
    name = os.fsencode(target.name)
    stem = target.name if len(name) <= _MAX_NAME_BYTES else hashlib.sha256(name).hexdigest()
    return target.with_name(f".{stem}.lbd")


def _checksum_line(path: Path, kind: str) -> bytes:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {kind}\n".encode()


def _copy_permissions(source: Path, draft: Path) -> None:
    old = source.stat()
    mode = stat.S_IMODE(old.st_mode)
    if old.st_gid != draft.stat().st_gid:
        try:
            os.chown(draft, -1, old.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG  # the old group's rights must not pass to another group
    with suppress(PermissionError):  # some mounted drives have no modes
        draft.chmod(mode)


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


def write_export(
    model: Any,
    path: Path,
    format: str = "tf_saved_model",
    one_pass: bool = False,
    saved: Path | None = None,
) -> None:
    """Exports the model. A SavedModel also gets the `.keras` file, or a copy of `saved`."""
    from keras_lbd.models.export.files import SAVED_MODEL, atomic_export, format_of  # loads Keras

    with writing_to(path):
        if format_of(path, format) != SAVED_MODEL:
            # `model.export` knows an earlier export by its manifest, which editing leaves in place.
            if checksum_file(path).exists():
                check_replaceable(path, "export", "PATH")
            model.export(path, format, one_pass=one_pass)
            record_checksums(path, "export", [path])
            return
        with atomic_export(path) as draft:
            model.export(draft, one_pass=one_pass)
            if saved:
                shutil.copyfile(saved, draft / EXPORTED_MODEL)
            else:
                model.save(draft / EXPORTED_MODEL)


def import_exporter() -> None:
    """Loads what `exported_files` needs, in a process that has time for that now."""
    import keras_lbd.models.export.exporter
    import keras_lbd.models.tabular.encoder  # noqa: F401


def exported_files(model_file: bytes) -> dict[Path, bytes]:
    """Returns the files of the SavedModel of a `.keras` file, by their paths within it."""
    import keras

    import keras_lbd.models  # noqa: F401  # registers the classes

    with tempfile.TemporaryDirectory() as scratch:
        saved, folder = Path(scratch, "model.keras"), Path(scratch, "export")
        with writing_to(saved):
            saved.write_bytes(model_file)
        write_export(keras.saving.load_model(saved, compile=False), folder, saved=saved)
        return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def check_report_folder(folder: Path) -> None:
    """Refuses a folder that cannot be written, or where a report would replace something else."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"--output must be a folder that you can write to; {nearest} is not.")
    for name in (REPORT_PAGE, RUNS_FILE, *TABLE_FILES, SHIFT_PLOT):
        check_replaceable(folder / name, REPORT)
