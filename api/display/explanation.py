"""Prints how much each column matters, and the slices of the important ones."""

from collections.abc import Mapping
from typing import Any

from keras_lbd.display import console, tables
from keras_lbd.training.evaluation.words import figure

_MOST_COLUMNS, _MOST_METRICS, _BAR_WIDTH = 30, 6, 20


def show_explanation(found: Mapping[str, Any]) -> None:
    """Prints the two tables."""
    importance, errors = found["importance"], found["standard_error"]
    largest = max(*importance.values(), 1e-30)
    rows = [
        [
            name,
            "#" * round(_BAR_WIDTH * max(value, 0) / largest),
            figure(round(value, 4) if largest > 0.01 else value),
            f"± {errors[name]:.2g}" if errors[name] < 100 else f"± {errors[name]:,.0f}",
        ]
        for name, value in list(importance.items())[:_MOST_COLUMNS]
    ]
    headers = ("Column", "", f"Rise in {found['measure']}", "Standard error")
    console.results.print(tables.table(headers, rows, 2))
    hidden = len(importance) - len(rows)
    more = f" --json has {hidden:,} more columns." if hidden else ""
    console.results.print(f"Each column was shuffled among {found['rows']:,} held-out rows.{more}")

    slices = found["slices"]
    names = list(slices[0]["metrics"])[:_MOST_METRICS]
    rows = [
        [
            "" if before and before["column"] == each["column"] else each["column"],
            each["value"],
            f"{each['rows']:,}",
            *(figure(each["metrics"][name]) for name in names),
        ]
        for before, each in zip([None, *slices], slices, strict=False)
    ]
    console.results.print(tables.table(("Column", "Slice", "rows", *names), rows, 2))
