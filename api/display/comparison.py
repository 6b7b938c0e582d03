"""Runs a comparison with its progress on show, and presents a summary of runs."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from keras_lbd.display import console
from keras_lbd.display.progress import ProgressDisplay, progress_bar
from keras_lbd.training.comparison import workers
from keras_lbd.training.comparison.methods import Variant
from keras_lbd.training.errors import UserError
from keras_lbd.training.libraries import import_tensorflow
from keras_lbd.training.request import Request

if TYPE_CHECKING:
    from keras_lbd.training.comparison.compare import Comparison, RunJobs


def compare_and_show(
    request: Request,
    variants: Sequence[Variant],
    seeds: int,
    jobs: int,
    cluster: str | None,
    output: Path,
    as_json: bool,
) -> bool:
    """Trains what is missing and reports on all. Returns whether every child finished."""
    base = request.config()
    workers.share_gpus()
    with _job_runner(jobs, cluster) as run_jobs:
        data = request.load(base, ProgressDisplay())
        import_tensorflow()
        from keras_lbd.training.comparison.compare import Comparison

        comparison = Comparison(base, variants, seeds, *data)
        console.warn(request.warnings(comparison.unused))
        if cluster is not None:
            _warn_of_local_artifacts(comparison.client.get_run(comparison.run_id))
        failures = _train_and_show(comparison, run_jobs)
    if not (runs := comparison.finished()):
        raise UserError(f"Every run failed. {failures[0]}")
    extra = {"run_id": comparison.run_id, "failed": failures}
    comparison.keep_report(*report_and_show(comparison.client, runs, output, as_json, extra))
    return not failures


def report_and_show(
    client: Any, runs: Sequence[Any], output: Path, as_json: bool, extra: dict[str, Any]
) -> tuple[list[Path], str]:
    """Writes the report, and prints the table and verdict. Returns the files and a summary."""
    import_tensorflow()  # the task, which says what to show, needs it
    from keras_lbd.training.comparison.records import read_records
    from keras_lbd.training.comparison.report import write_report
    from keras_lbd.training.comparison.summary import summarise

    summary = summarise(read_records(client, runs), extra.get("failed", ()))
    page, runs_file = write_report(summary, output)
    screen = console.messages if as_json else console.results
    for part in console.split_table(*summary.table(), screen.width):
        screen.print(part)
    for line in (*summary.notes, summary.verdict.sentence()):
        screen.print(console.printable(line), soft_wrap=True)
    console.warn(summary.warnings)
    console.say([f"\nOpen {page} for the figures. {runs_file} lists every run."])
    if as_json:
        console.print_json(extra | summary.to_json() | {"report": str(page), "csv": str(runs_file)})
    return [page, runs_file], summary.in_markdown()


@contextmanager
def _job_runner(jobs: int, address: str | None) -> Iterator["RunJobs"]:
    if address is None:
        yield partial(workers.run_jobs, processes=jobs, setup=console.start_quietly)
        return
    if jobs != 1:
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


def _train_and_show(comparison: "Comparison", run_jobs: "RunJobs") -> list[str]:
    """Returns a sentence on each child that failed."""
    total, failures = len(comparison.children), []
    if done := total - len(comparison.missing()):
        console.say([f"{done} of {total} runs are finished already."])
    with progress_bar() as bar, closing(comparison.train(run_jobs)) as outcomes:
        task = bar.add_task("Training", total=total, completed=done, note="")
        for child, error in outcomes:
            bar.advance(task)
            if error:
                failures.append(f"{child.config.run_name} failed. {error}")
            console.say([failures[-1] if error else f"{child.config.run_name} finished."])
    return failures
