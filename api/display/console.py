"""Where the command line writes, the tables that it prints, and how it keeps other noise out."""

import io
import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.evaluation.metrics import format_number, in_words
from keras_lbd.training.libraries import import_tensorflow, set_up_own_process

if TYPE_CHECKING:
    from keras_lbd.training.evaluation.metrics import Scores
_MAX_COLUMNS_SHOWN = 100
_MAX_CLASSES_SHOWN, _MAX_CLASSES_IN_A_MATRIX = 20, 10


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
    set_up_own_process()
    import_tensorflow()


def table(headers: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> Table:
    """Returns a table of text columns and then right-aligned numbers. Long cells wrap."""
    made = Table(box=box.SIMPLE_HEAD)
    for index, header in enumerate(headers):
        made.add_column(
            Text(printable(header)),
            justify="left" if index < text_columns else "right",
            overflow="fold",
        )
    for row in rows:
        made.add_row(*(Text(printable(cell)) for cell in row))
    return made


def split_table(headers: list[str], rows: list[list[str]], width: int) -> list[Table]:
    """Returns as few tables as fit in `width`, each with the first column."""
    widths = [max(map(len, column)) + 3 for column in zip(headers, *rows, strict=True)]
    parts = [[0]]
    for index in range(1, len(headers)):
        if len(parts[-1]) > 1 and sum(widths[i] for i in (*parts[-1], index)) >= width:
            parts.append([0])
        parts[-1].append(index)
    return [
        table([headers[i] for i in part], [[row[i] for i in part] for row in rows])
        for part in parts
    ]


def columns_table(schema: Schema) -> Table:
    """Returns a table of how each column is read.

    If it is cut short, dropped columns come first.
    """
    rows = [(column.name, column.kind, column.reason) for column in schema.columns]
    if (hidden := len(rows) - _MAX_COLUMNS_SHOWN) > 0:
        rows = sorted(rows, key=lambda row: row[1] != "dropped")[:_MAX_COLUMNS_SHOWN]
        rows.append((f"and {hidden:,} more", "", "see the run's data.json"))
    if schema.is_supervised:
        rows[:0] = [(part.target, "target", part.task) for part in schema.targets]
    elif schema.target:
        rows.insert(0, (schema.target, "label", "not modelled"))
    return table(("Column", "Read as", ""), rows, 3)


def metrics_table(models: Mapping[str, Mapping[str, float]], shown: Sequence[str]) -> Table:
    """Returns a table with a column for each model, and a row for each metric in `shown`."""
    rows = [
        [
            name,
            in_words(name),
            *(format_number(x[name]) if name in x else "" for x in models.values()),
        ]
        for name in shown
    ]
    return table(("Test rows", "", *models), rows, 2)


def class_tables(scores: "Scores") -> list[Table]:
    """Shows the classes that are found least often, and for a few classes the confusion matrix."""
    matrix, metrics = scores.confusion_matrix, scores.metrics
    names = [name for name in matrix if f"recall/{name}" in metrics]
    weakest = sorted(names, key=lambda name: metrics[f"recall/{name}"])[:_MAX_CLASSES_SHOWN]
    rows = [
        [
            name,
            f"{sum(matrix[name].values()):,}",
            *(format_number(metrics[f"{metric}/{name}"]) for metric in ("precision", "recall")),
            format_number(scores.class_coverage[name]) if name in scores.class_coverage else "",
        ]
        for name in names
        if name in weakest
    ]
    shown = [table(("Class", "rows", "precision", "recall", "set_coverage"), rows)] if rows else []
    if rows and len(matrix) <= _MAX_CLASSES_IN_A_MATRIX:
        counts = [[name, *(f"{count:,}" for count in row.values())] for name, row in matrix.items()]
        shown.append(table(("True \\ predicted", *matrix), counts))
    return shown
