"""What `keras_lbd.compare` returns."""

from collections.abc import Sequence
from html import escape

import pandas as pd
from matplotlib.figure import Figure

from keras_lbd.training.comparison import tables
from keras_lbd.training.comparison.report import data_uri, report_figures, shift_figure
from keras_lbd.training.comparison.summary import Summary


class ComparisonResult:
    """A finished comparison. A notebook shows its verdict, its tables and its plot under shift.

    Attributes:
        table: Each metric's mean over seeds. It is indexed by method, with the best first.
        standard_errors: The standard errors of those means.
        shift: With `shift=True`, the means for each method, kind of corruption and strength.
        verdict: Whether the first is ahead by more than chance explains, in words.
        winner: The method that beats all others, on any shifted rows too, or None.
        run_id: The MLflow run, which holds the report.
        run_ids: Each method's runs, by seed, for `keras_lbd.load`.
        failed: A sentence on each run that failed.
        summary: All that the report is made from.
    """

    def __init__(self, summary: Summary, run_id: str, failed: Sequence[str]) -> None:
        self.summary, self.run_id, self.failed = summary, run_id, list(failed)
        self.table: pd.DataFrame = tables.means(summary)
        self.standard_errors: pd.DataFrame = tables.standard_errors(summary)
        self.shift: pd.DataFrame | None = tables.by_strength(summary) if summary.shifted else None
        self.verdict, self.winner = " ".join(summary.sentences()), summary.winner
        self.run_ids = {
            name: [record.run.info.run_id for record in runs]
            for name, runs in summary.ranked.items()
        }

    def plot(self) -> Figure:
        """Returns the metrics against the strength of shift, or else the report's first figure."""
        if self.summary.shifted:
            return shift_figure(self.summary)
        return next(report_figures(self.summary))[0]

    def to_markdown(self) -> str:
        """Returns the tables, with standard errors, and the verdict."""
        return tables.markdown(self.summary)

    def to_latex(self) -> str:
        """Returns a `tabular` for each table, with standard errors."""
        return tables.latex(self.summary)

    def __repr__(self) -> str:
        names = ("nll", "accuracy", "rmse", "ece", "shifted_nll", "shifted_ece", "train_seconds")
        shown = [x for x in self.table if x in (self.summary.verdict.metric.name, *names)]
        return "\n".join([self.table[shown].round(4).to_string(), *self.summary.sentences()])

    def _repr_html_(self) -> str:
        summary = self.summary
        parts = [f"<p><b>{escape(sentence)}</b></p>" for sentence in summary.sentences()]
        parts += [f"<p>Warning: {escape(warning)}</p>" for warning in summary.warnings]
        for title, headers, rows in summary.tables():
            table = pd.DataFrame(rows, columns=headers).to_html(index=False, border=0)
            style = "overflow-x: auto; white-space: nowrap"
            parts.append(f'<h4>{title}</h4><div style="{style}">{table}</div>')
        parts += [f"<p>{escape(note)}</p>" for note in summary.notes]
        if summary.shifted:
            source = data_uri(self.plot())
            parts.append(f'<img alt="Metrics under shift" style="max-width: 100%" src="{source}">')
        # These classes keep a notebook from reading dollar signs in a name as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
