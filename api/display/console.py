"""Where the command line writes, and how it keeps other libraries' noise out."""

import io
import json
import logging
import os
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.text import Text

from keras_lbd.training.libraries import import_tensorflow


class _EscapingConsole(Console):
    """Writes a character that its stream cannot encode as an escape, as Python's stderr does.

    On Windows, redirected output has a code page that lacks most scripts.
    """

    def print(self, *objects: Any, **options: Any) -> None:
        if isinstance(stream := self.file, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        super().print(*objects, **options)


# No markup, so that a column called "[red]" or ":smile:" stays as it is.
messages = _EscapingConsole(stderr=True, markup=False, emoji=False, highlight=False)
results = _EscapingConsole(markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Returns `text` without the control characters that a terminal would obey."""
    return "".join(
        char if char.isprintable() or char == "\n" else "\N{REPLACEMENT CHARACTER}" for char in text
    )


def say(lines: Iterable[str], label: str = "", style: str = "") -> None:
    """Writes each line to stderr, unwrapped so that it can be copied and searched."""
    for line in lines:
        messages.print(Text.assemble((label, style), printable(line)), soft_wrap=True)


def warn(lines: Iterable[str]) -> None:
    """Writes warnings to stderr."""
    say(lines, "Warning: ", "bold yellow")


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        (warn if record.levelno >= logging.WARNING else say)([record.getMessage()])


def print_json(result: dict[str, Any]) -> None:
    """Prints strict JSON, in which NaN and infinity become null."""
    print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None)))


def quieten() -> None:
    """Turns down the logs and progress bars of libraries that are yet to be imported."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    for name in ("absl", "tensorflow", "urllib3.connectionpool"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    logging.getLogger("mlflow.store.db.utils").addFilter(lambda _: False)  # it raises them too
    ours = logging.getLogger("keras_lbd")
    ours.handlers, ours.propagate = [_Notices()], False
    ours.setLevel(logging.INFO)


def start_quietly() -> None:
    """Quietens a worker process's libraries, and imports TensorFlow."""
    quieten()
    import_tensorflow()
