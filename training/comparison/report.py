"""Writes a summary as one self-contained page, with a CSV of all runs beside it."""

import io
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from keras_lbd.training.comparison.report_folder import PAGE, REPORT, RUNS_FILE, check_report_folder
from keras_lbd.training.comparison.report_plots import report_figures
from keras_lbd.training.comparison.summary import Summary
from keras_lbd.training.data.tables.writing import write_table
from keras_lbd.training.files import replacing_output, writing_to
from keras_lbd.training.pages import html
from keras_lbd.training.settings.config import logged_path, with_logged_paths


def write_report(summary: Summary, folder: Path) -> list[Path]:
    """The page and the CSV. If either cannot be written, an earlier report stays as it was."""
    headers, rows = summary.table()
    # Runs of 0.3.0 and earlier hold their paths in full.
    params = [with_logged_paths(record.run.data.params) for record in summary.records]
    page = html.render(
        "comparison",
        glossary=html.glossary(headers),
        summary=summary,
        data=", ".join(sorted({Path(each["data"]).name for each in params})),
        headers=headers,
        rows=rows,
        figures=[
            (figure.axes[0].get_title(), _data_uri(figure), caption)
            for figure, caption in report_figures(summary)
        ],
        settings={
            name: value
            for name, value in sorted(params[0].items())
            if all(each.get(name) == value for each in params)
        },
    )
    check_report_folder(folder)  # again, since hours of training may have passed
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with replacing_output(folder / PAGE, REPORT) as draft:
        draft.write_text(page, encoding="utf-8")
        write_table([_all_runs(summary)], folder / RUNS_FILE, REPORT)
    return [folder / PAGE, folder / RUNS_FILE]


def _all_runs(summary: Summary) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "run_id": record.run.info.run_id,
            "variant": record.name,
            "dropout": record.run.data.params["dropout"],
            "seed": record.seed,
            "data": logged_path(record.run.data.params["data"]),
            "held_out_nll": record.run.data.metrics["held_out_nll"],
            **dict(sorted(record.metrics.items())),
        }
        for record in summary.records
    )


def _data_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=150)
    return html.data_uri(image.getvalue())
