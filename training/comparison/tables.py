"""A comparison's tables as DataFrames, Markdown and LaTeX. In the last two, names stay text."""

import re

import pandas as pd

from keras_lbd.training.comparison.summary import Summary

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # At the start of a row, the line break before it would take these as its own arguments.
    "[": "{[}",
    "*": "{*}",
}
# An underscore inside a word, and a colon that starts no link, mean nothing to Markdown.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&#~!@$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def means(summary: Summary) -> pd.DataFrame:
    """Returns each method's number of seeds, and its means over them."""
    table = _statistic(summary, 0)
    table.insert(0, "seeds", [len(runs) for runs in summary.ranked.values()])
    return table


def standard_errors(summary: Summary) -> pd.DataFrame:
    """Returns the standard errors of those means."""
    return _statistic(summary, 1)


def with_errors(summary: Summary) -> pd.DataFrame:
    """Returns the means, and then their standard errors as `nll_se` and so on."""
    return means(summary).join(standard_errors(summary).add_suffix("_se"))


def by_strength(summary: Summary) -> pd.DataFrame:
    """Returns the means over seeds for each method, kind of corruption and strength."""
    rows = [
        {"method": name, "kind": kind, "strength": strength}
        | {metric: values[strength] for metric, values in curves.items()}
        for name, runs in summary.ranked.items()
        for run in runs
        for kind, curves in run.shift.items()
        for strength in range(len(curves["nll"]))
    ]
    grouped = pd.DataFrame(rows).groupby(["method", "kind", "strength"], sort=False)
    return grouped.mean()


def markdown(summary: Summary) -> str:
    """Returns each table under its title, and then the verdict."""

    def escaped(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", _one_line(text))

    parts = []
    for title, headers, rows in summary.tables():
        head, *body = ([escaped(cell) for cell in row] for row in (headers, *rows))
        lines = [head, ["---", *["---:"] * (len(headers) - 1)], *body]
        parts += [f"### {title}", "\n".join(f"| {' | '.join(cells)} |" for cells in lines)]
    return "\n\n".join([*parts, *map(escaped, (*summary.notes, *summary.sentences()))]) + "\n"


def latex(summary: Summary) -> str:
    """Returns a `tabular` for each table, which needs no package."""

    def line(cells: list[str]) -> str:
        escaped = ("".join(_LATEX.get(x, x) for x in _one_line(cell)) for cell in cells)
        return " & ".join(escaped) + r" \\"

    parts = []
    for title, headers, rows in summary.tables():
        begin = rf"\begin{{tabular}}{{l{'r' * (len(headers) - 1)}}}"
        body = [r"\hline", line(headers), r"\hline", *map(line, rows), r"\hline"]
        parts.append("\n".join([f"% {title}", begin, *body, r"\end{tabular}"]))
    return "\n\n".join(parts) + "\n"


def _statistic(summary: Summary, index: int) -> pd.DataFrame:
    columns = [metric for metrics in summary.metrics().values() for metric in metrics]
    rows = [{k: x[index] for k, x in summary.statistics(name).items()} for name in summary.ranked]
    return pd.DataFrame(rows, pd.Index(list(summary.ranked), name="method"), columns)


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
