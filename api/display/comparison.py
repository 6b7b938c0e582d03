"""Runs a comparison with its progress on show, and presents a summary of runs."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import numpy as np

from keras_lbd.display import console
from keras_lbd.display.progress import ProgressDisplay, progress_bar
from keras_lbd.training import workers
from keras_lbd.training.comparison.methods import Variant
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation.metrics import format_number
from keras_lbd.training.libraries import import_tensorflow
from keras_lbd.training.request import Request

if TYPE_CHECKING:
    from keras_lbd.training.comparison.compare import Comparison, RunJobs
    from keras_lbd.training.comparison.result import ComparisonResult
    from keras_lbd.training.comparison.summary import Summary

NOT_COMPARED = {"baselines": False, "explain": False}
_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.:-=+*#"


def compare_and_show(
    request: Request,
    variants: Sequence[Variant],
    output: Path,
    *,
    seeds: int,
    shift: bool,
    jobs: int | None,
    cluster: str | None,
    quiet: bool = False,
) -> tuple["ComparisonResult", list[Path]]:
    """Trains what is missing, and writes the report on all. Returns its files too.

    Args:
        jobs: How many processes to train in, or None for this one.
    """
    request = replace(request, settings=request.settings | NOT_COMPARED)
    # A limit that comes with `--config` is left behind, since no flag could take it away.
    base = replace(request.config(), time_limit=request.settings.get("time_limit"))
    workers.share_gpus()
    with _job_runner(jobs, cluster) as run_jobs:
        data = request.load(base, ProgressDisplay(quiet))
        import_tensorflow()
        from keras_lbd.training.comparison.compare import Comparison

        comparison = Comparison(base, variants, seeds, *data, shift)
        console.warn(request.warnings(comparison.unused))
        if cluster is not None:
            _warn_of_local_artifacts(comparison.client.get_run(comparison.run_id))
        failures = _train_and_show(comparison, run_jobs, quiet)
    if not (runs := comparison.finished()):
        raise UserError(f"Every run failed. {failures[0]}")
    from keras_lbd.training.comparison.result import ComparisonResult

    summary, files = report_on(comparison.client, runs, output, failures, comparison.notes)
    comparison.keep_report(files, summary.in_markdown())
    return ComparisonResult(summary, comparison.run_id, failures), files


def report_on(
    client: Any,
    runs: Sequence[Any],
    output: Path,
    failures: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> tuple["Summary", list[Path]]:
    """Summarises finished runs, and writes the report's files."""
    import_tensorflow()  # the task, which says what to show, needs it
    from keras_lbd.training.comparison.records import read_records
    from keras_lbd.training.comparison.report import write_report
    from keras_lbd.training.comparison.summary import summarise

    summary = summarise(read_records(client, runs), failures, notes)
    return summary, write_report(summary, output)


def show_summary(summary: "Summary", files: Sequence[Path], json: dict[str, Any] | None) -> None:
    """Prints the tables and the verdict. Given `json`, stdout gets that and the summary."""
    screen = console.results if json is None else console.messages
    tables = summary.tables()
    if summary.shifted:
        tables.insert(
            2, _strength_table(summary, _ASCII_BARS if screen.options.ascii_only else _BARS)
        )
    for title, headers, rows in tables:
        screen.print(title, style="bold")
        for part in console.split_table(headers, rows, screen.width):
            screen.print(part)
    for line in (*summary.notes, *summary.sentences()):
        screen.print(console.printable(line), soft_wrap=True)
    console.warn(summary.warnings)
    if files:
        others = ", ".join(file.name for file in files[1:])
        console.say([f"\nOpen {files[0]} for the figures. Beside it: {others}."])
    if json is not None:
        paths = {"report": str(files[0]), "csv": str(files[1]), "files": list(map(str, files))}
        console.print_json(json | summary.to_json() | paths)


def _strength_table(summary: "Summary", bars: str) -> Any:
    """Returns the NLL at each strength, with a plot of bars that share one scale."""
    assert summary.shifted is not None
    names = summary.shifted.ranking
    values = np.array([summary.by_strength(name, "nll").mean(axis=0) for name in names])
    finite = values[np.isfinite(values)]
    low, span = (finite.min(), np.ptp(finite) or 1) if finite.size else (0, 1)
    heights = np.nan_to_num((values - low) / span, nan=1).clip(0, 1) * (len(bars) - 1)
    rows = [
        [name, *map(format_number, row), "".join(bars[round(x)] * 3 for x in of_row)]
        for name, row, of_row in zip(names, values, heights, strict=True)
    ]
    headers = ["Method", "clean", *map(str, range(1, values.shape[1])), ""]
    return "NLL by strength of shift", headers, rows


@contextmanager
def _job_runner(jobs: int | None, address: str | None) -> Iterator["RunJobs | None"]:
    if address is None:
        yield (
            partial(workers.run_jobs, processes=jobs, setup=console.start_quietly) if jobs else None
        )
        return
    if jobs not in (None, 1):
        raise UserError(
            "--jobs is for this machine. With --cluster, each worker trains as many runs at a time "
            "as its `dask worker --nthreads` says. Leave --jobs out."
        )
    if not find_spec("distributed"):
        raise UserError("--cluster needs Dask. Install keras-lbd with its extra: keras-lbd[dask].")
    import mlflow

    from keras_lbd.training.comparison.cluster import Cluster

    with closing(Cluster(address, mlflow.get_tracking_uri())) as cluster:
        yield partial(cluster.run_jobs, setup=console.start_quietly)


def _warn_of_local_artifacts(parent: Any) -> None:
    if urlsplit(parent.info.artifact_uri).scheme in ("", "file"):
        warning = (
            f"This experiment keeps its files in a folder, {parent.info.artifact_uri}. Unless "
            "every machine shares it, name a new --experiment, whose files the server will keep."
        )
        console.warn([warning])


def _train_and_show(comparison: "Comparison", run_jobs: "RunJobs | None", quiet: bool) -> list[str]:
    """Returns a sentence on each child that failed."""
    total, failures = len(comparison.children), []
    if (done := total - len(comparison.missing())) and not quiet:
        console.say([f"{done} of {total} runs are finished already."])
    with progress_bar(quiet) as bar, closing(comparison.train(run_jobs)) as outcomes:
        task = bar.add_task("Training", total=total, completed=done, note="")
        for child, error in outcomes:
            bar.advance(task)
            if error:
                failures.append(f"{child.config.run_name} failed. {error}")
            if not quiet:
                console.say([failures[-1] if error else f"{child.config.run_name} finished."])
    return failures
