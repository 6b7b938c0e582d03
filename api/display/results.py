"""Prints what a stored model finds: important columns, unfamiliar rows and drift."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from keras_lbd.display import console
from keras_lbd.training.evaluation.metrics import format_number

if TYPE_CHECKING:
    from keras_lbd.training.evaluation.unfamiliar import Tally
    from keras_lbd.training.trained import DriftReport


_MAX_COLUMNS, _MAX_METRICS, _BAR_WIDTH = 30, 6, 20

_MIN_SHOWN, _MAX_SHOWN = 6, 20
_FEW_ROWS = 50


def show_explanation(explanation: Mapping[str, Any]) -> None:
    """Prints the two tables."""
    importance, errors = explanation["importance"], explanation["standard_error"]
    largest = max(*importance.values(), 1e-30)
    rows = [
        [
            name,
            "#" * round(_BAR_WIDTH * max(value, 0) / largest),
            format_number(round(value, 4) if largest > 0.01 else value),
            f"± {errors[name]:.2g}" if errors[name] < 100 else f"± {errors[name]:,.0f}",
        ]
        for name, value in list(importance.items())[:_MAX_COLUMNS]
    ]
    headers = ("Column", "", f"Rise in {explanation['measure']}", "Standard error")
    console.results.print(console.table(headers, rows, 2))
    hidden = len(importance) - len(rows)
    more = f" --json has {hidden:,} more columns." if hidden else ""
    console.results.print(
        f"Each column was shuffled among {explanation['rows']:,} held-out rows.{more}"
    )

    slices = explanation["slices"]
    names = list(slices[0]["metrics"])[:_MAX_METRICS]
    rows = [
        [
            "" if before and before["column"] == each["column"] else each["column"],
            each["value"],
            f"{each['rows']:,}",
            *(format_number(each["metrics"][name]) for name in names),
        ]
        for before, each in zip([None, *slices], slices, strict=False)
    ]
    console.results.print(console.table(("Column", "Slice", "rows", *names), rows, 2))


def show_tally(tally: "Tally") -> None:
    """Says how many rows were unfamiliar, as a warning if they are far more than usual."""
    (console.warn if tally.is_alarming else console.say)(tally.summary())


def show_drift(report: "DriftReport") -> None:
    """Prints the tests that found drift, or else the largest changes, and then the verdict."""
    drifted = sum(each.drifted for each in report.findings)
    rows = [
        [
            each.name if each.is_column else f"{each.name} (output)",
            "drifted" if each.drifted else "",
            each.change,
            f"{each.effect:.2f}",
            f"{each.p_value:.3f}" if each.p_value >= 0.001 else "<0.001",
        ]
        for each in report.findings[: min(max(drifted, _MIN_SHOWN), _MAX_SHOWN)]
    ]
    console.results.print(console.table(("Tested", "", "Largest change", "Effect", "p"), rows, 3))
    if untested := report.reference.untested:
        console.say([f"Not tested, because time moves on: {', '.join(untested)}."])
    show_tally(report.tally)
    tests = len(report.findings)
    if drifted:
        verdict = f"The batch has drifted, by {drifted:,} of {tests:,} tests."
    else:
        verdict = f"No drift was found, by any of {tests:,} tests."
        verdict += " So few rows show only a large change." if report.tally.rows < _FEW_ROWS else ""
    console.results.print(verdict)
