"""Prints how many rows were unfamiliar, and what has drifted."""

from typing import TYPE_CHECKING

from keras_lbd.display import console, tables

if TYPE_CHECKING:
    from keras_lbd.training.evaluation.unfamiliar import Tally
    from keras_lbd.training.predict.drifting import Drift

_LEAST_SHOWN, _MOST_SHOWN = 6, 20
_FEW_ROWS = 50


def show_tally(tally: "Tally") -> None:
    """Says how many rows were unfamiliar, as a warning if they are far more than usual."""
    (console.warn if tally.is_alarming else console.say)(tally.summary())


def show_drift(found: "Drift") -> None:
    """Prints the tests that found drift, or else the largest changes, and then the verdict."""
    drifted = sum(each.drifted for each in found.findings)
    rows = [
        [
            each.name if each.is_column else f"{each.name} (output)",
            "drifted" if each.drifted else "",
            each.change,
            f"{each.effect:.2f}",
            f"{each.p_value:.3f}" if each.p_value >= 0.001 else "<0.001",
        ]
        for each in found.findings[: min(max(drifted, _LEAST_SHOWN), _MOST_SHOWN)]
    ]
    console.results.print(tables.table(("Tested", "", "Largest change", "Effect", "p"), rows, 3))
    if untested := found.reference.untested:
        console.say([f"Not tested, because time moves on: {', '.join(untested)}."])
    show_tally(found.tally)
    tests = len(found.findings)
    if drifted:
        verdict = f"The batch has drifted, by {drifted:,} of {tests:,} tests."
    else:
        verdict = f"No drift was found, by any of {tests:,} tests."
        verdict += " So few rows show only a large change." if found.tally.rows < _FEW_ROWS else ""
    console.results.print(verdict)
