"""The export formats, and atomic writing that never overwrites a user's files."""

import hashlib
import keyword
import re
import shutil
import signal
import tempfile
import threading
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

SAVED_MODEL, ONNX, LITERT = "tf_saved_model", "onnx", "litert"
TITLES = {ONNX: "ONNX", LITERT: "LiteRT"}

_NAMES = {
    SAVED_MODEL: SAVED_MODEL, "saved_model": SAVED_MODEL, "savedmodel": SAVED_MODEL,
    ONNX: ONNX, LITERT: LITERT, "tflite": LITERT,
}  # fmt: skip
_FORMAT_BY_SUFFIX = {".onnx": ONNX, ".tflite": LITERT, ".litert": LITERT}
_REFUSED_SUFFIXES = (".xml", ".keras", ".h5")
_PACKAGES = {ONNX: ("tf2onnx", "onnxruntime"), LITERT: ("ai_edge_litert",)}

MANIFEST = Path("assets.extra/keras_lbd.json")
DRAFT = "new"  # the name of an export while it is in its scratch folder

_CHECKSUMS = MANIFEST.with_name("checksums.txt")
_KERAS_FILE = MANIFEST.with_name("model.keras")
_GRAPH = Path("saved_model.pb")
_SCRATCH_PREFIX, _LOCK = ".export-", "lock"
_SCRATCH_CONTENTS = (DRAFT, _LOCK, _GRAPH.name, _KERAS_FILE.name)


def format_of(path: Path, asked: str) -> str:
    """Returns the format that was asked for, or by default the one that the suffix implies."""
    if (format := _NAMES.get(str(asked).strip().lower())) is None:
        raise ValueError(
            f"The format must be {SAVED_MODEL}, {ONNX} or {LITERT}. Received: {asked!r}"
        )
    suffix = path.suffix.lower()
    if format == SAVED_MODEL:
        format = _FORMAT_BY_SUFFIX.get(suffix, format)
    if suffix in _REFUSED_SUFFIXES or _FORMAT_BY_SUFFIX.get(suffix, format) != format:
        raise ValueError(
            f"{path.name!r} is no name for the format {format}. Name a folder for a SavedModel, "
            "a .onnx file for ONNX, or a .tflite file for LiteRT."
        )
    if not all(map(find_spec, _PACKAGES.get(format, ()))):
        raise ValueError(
            f"Exporting to {TITLES[format]} needs an extra. Install it with "
            f"`pip install 'keras-lbd[{format}]'`."
        )
    return format


@contextmanager
def atomic_export(folder: Path) -> Iterator[Path]:
    """Yields the place to write a SavedModel, which goes to `folder` only once it is complete.

    Raises:
        FileExistsError: If that would replace anything but the unchanged files of an export.
    """
    is_free = folder.is_dir() and all(map(_is_scratch, folder.iterdir()))
    if folder.exists() and not is_free and not (folder / MANIFEST).exists():
        raise FileExistsError(f"{folder} already holds something else. Export to a new folder.")
    _remove_abandoned(folder.parent)  # a first export to this folder was atomic_export beside it
    nearest = folder if folder.exists() else folder.parent  # on the same disk, even as a mount
    with scratch_folder(nearest) as scratch:
        draft = scratch / DRAFT
        yield draft
        files = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
        files = [file for file in files if file != _CHECKSUMS]
        # The old files are listed too, in case this process dies when it has replaced only some.
        checksums = _checksums(draft, files) | _check_unchanged(folder, [*files, _KERAS_FILE])
        (draft / _CHECKSUMS).parent.mkdir(exist_ok=True)
        (draft / _CHECKSUMS).write_text("\n".join(sorted(checksums)), encoding="utf-8")
        if folder.exists():
            _move_in(draft, folder, [_CHECKSUMS, *files], scratch)
        else:
            draft.rename(folder)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a private folder in `parent`, which is removed however the block ends.

    A process that is killed outright cannot remove its own, so the next export does that.
    """
    parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(parent)
    with (
        _unwinding_on_sigterm(),
        tempfile.TemporaryDirectory(dir=parent, prefix=_SCRATCH_PREFIX) as scratch,
        FileLock(Path(scratch, _LOCK)),  # the system releases it when this process dies
    ):
        yield Path(scratch)


def move_over(draft: Path, file: Path) -> None:
    """Renames `draft` to `file`, with the group and mode of any file that it replaces."""
    _copy_permissions(file, draft)
    draft.replace(file)


def _copy_permissions(file: Path, draft: Path) -> None:
    if not file.exists():
        return
    with suppress(PermissionError):  # some mounted drives have no modes
        draft.chmod(file.stat().st_mode & 0o707)  # the group's rights are for the old group only
        if file.stat().st_gid != draft.stat().st_gid:
            shutil.chown(draft, group=file.stat().st_gid)
        shutil.copymode(file, draft)


def _move_in(draft: Path, folder: Path, files: list[Path], discarded: Path) -> None:
    """Moves the files by renames alone, and leaves whatever the user has put beside them.

    What a loader looks for first leaves first and arrives last, so a mixture never loads.
    """
    for file in files:
        _copy_permissions(folder / file, draft / file)
    for old in (_GRAPH, _KERAS_FILE):
        if (folder / old).exists():
            (folder / old).rename(discarded / old.name)
    for file in sorted(files, key=lambda x: (x == _GRAPH, x != _CHECKSUMS, x != MANIFEST)):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (draft / file).replace(folder / file)


def _check_unchanged(folder: Path, files: list[Path]) -> set[str]:
    """Returns the checksums of those files in `folder`, or raises if the user has changed one."""
    found = _checksums(folder, files)
    if (folder / _CHECKSUMS).exists():  # exports of 0.3.0 and earlier have none
        written = (folder / _CHECKSUMS).read_text(encoding="utf-8").splitlines()
        if changed := sorted(line.partition("  ")[2] for line in found.difference(written)):
            raise FileExistsError(
                f"{folder / changed[0]} was changed after the last export. Export to a new "
                "folder, or delete that file."
            )
    return found


def _checksums(folder: Path, files: list[Path]) -> set[str]:
    lines = set()
    for name in files:
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                lines.add(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name.as_posix()}")
    return lines


def _is_scratch(path: Path) -> bool:
    """Returns whether the path is an export's scratch folder, by its name and its contents."""
    if not (path.name.startswith(_SCRATCH_PREFIX) and path.is_dir()) or path.is_symlink():
        return False
    return all(
        x.name in _SCRATCH_CONTENTS or x.suffix in (".onnx", ".tflite") or _is_scratch(x)
        for x in path.iterdir()
    )


def _remove_abandoned(parent: Path) -> None:
    for path in parent.glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError):  # its lock is held by a running export, or it is another user's
            if _is_scratch(path):
                with FileLock(path / _LOCK, timeout=0):
                    pass  # Windows cannot remove the folder while its lock is held
                shutil.rmtree(path)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Lets the block clean up before SIGTERM ends the process, unless the program handles it."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)


def signature_names(columns: Iterable[str]) -> dict[str, str]:
    """Returns a unique name for each column, valid in a signature: `C6H6(GT)` gives `c6h6_gt`."""
    names: dict[str, str] = {}
    taken = {"samples", "seed", "self"}
    for column in columns:
        plain = unicodedata.normalize("NFKD", column).encode("ascii", "ignore").decode()
        stem = re.sub(r"[^a-z0-9]+", "_", plain.lower()).strip("_")
        if not stem[:1].isalpha() or keyword.iskeyword(stem):
            stem = f"column_{stem}".rstrip("_")
        name, number = stem, 1
        while name in taken:
            number += 1
            name = f"{stem}_{number}"
        taken.add(name)
        names[column] = name
    return names
