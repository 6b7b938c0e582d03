"""What the accuracy benchmarks share: the data folder, and jobs that resume where they stopped."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from keras_lbd.display import console
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.workers import run_jobs

RESULTS = Path(__file__).parent / "results"
Job = tuple[Any, ...]


def data_folder() -> Path:
    """Where the published data sets are kept."""
    if "LBD_DATA_DIR" not in os.environ:
        sys.exit("Set LBD_DATA_DIR to the folder described in docs/benchmarks.md.")
    return Path(os.environ["LBD_DATA_DIR"])


def fashion_mnist() -> tuple[np.ndarray, ...]:
    """Flat training images in [0, 1], their labels, and the same for the test images."""
    config = RunConfig("tfds:fashion_mnist", manual_dir=str(data_folder() / "fashion_mnist"))
    dataset = load_dataset(config)
    parts = (
        (np.reshape(rows.x, (-1, 784)) / np.float32(255), rows.y)
        for rows in (dataset.train, dataset.test)
    )
    return tuple(array for part in parts for array in part)


def results_of(name: str, measure: Callable[..., Any], jobs: Sequence[Job]) -> dict[Job, Any]:
    """`measure(*job)` for each job. Results are kept in files, and only missing ones are run."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="processes; 0 to only print the table")
    processes = parser.parse_args().jobs
    (RESULTS / name).mkdir(parents=True, exist_ok=True)
    missing = [job for job in jobs if processes and not _path(name, job).exists()]
    for job, error in run_jobs(
        partial(_run, name, measure), missing, max(processes, 1), console.start_quietly
    ):
        print(*job, error or "done", file=sys.stderr)
    paths = {job: _path(name, job) for job in jobs}
    return {job: json.loads(path.read_text()) for job, path in paths.items() if path.exists()}


def fit_and_score(config: RunConfig, dataset: Dataset) -> dict[str, Any]:
    """The test metrics of `lbd train`, without its tracking and export."""
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan

    plan = make_plan(config, dataset)
    model, _ = fit_model(plan)
    found = plan.task.evaluate(model, plan.test_rows, None, plan.rows, plan.config)
    return {"model": found.scores.metrics, **found.others}


def with_error(values: Sequence[float], places: int = 3) -> str:
    """The mean and its standard error."""
    if len(values) < 2:
        return "".join(f"{value:.{places}f}" for value in values)
    error = np.std(values, ddof=1) / np.sqrt(len(values))
    return f"{np.mean(values):.{places}f} ± {error:.{places}f}"


def print_table(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """In Markdown."""
    for row in (headers, ["---"] * len(headers), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def _path(name: str, job: Job) -> Path:
    return RESULTS / name / f"{'-'.join(map(str, job))}.json"


def _run(name: str, measure: Callable[..., Any], job: Job) -> None:
    draft = _path(name, job).with_suffix(".part")
    draft.write_text(json.dumps(measure(*job)))
    draft.replace(_path(name, job))
