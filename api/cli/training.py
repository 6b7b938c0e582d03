"""Runs one training with its decisions, progress and results on show."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from keras_lbd.cli import console, tables
from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.dataset import Dataset, Inputs
from keras_lbd.training.data.sources import check_sources, load_dataset, load_other_inputs
from keras_lbd.training.recipes import make_config

if TYPE_CHECKING:
    from keras_lbd.training.run import RunResult


def progress_bar(quiet: bool = False) -> Progress:
    """A bar on stderr, with a note beside it."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=console.messages,
        disable=quiet,
    )


def load_and_show(
    config: RunConfig, frame: Any = None, test_frame: Any = None, quiet: bool = False
) -> tuple[Dataset, Inputs | None]:
    """The data and the out-of-distribution rows, with what was decided about them."""
    if frame is None:
        check_sources(config)
    if any(name.lower().startswith("tfds:") for name in (config.data, config.ood or "")):
        console.import_tensorflow()
    dataset = load_dataset(config, frame, test_frame)
    if not quiet:
        if dataset.schema:
            console.messages.print(tables.columns_table(dataset.schema))
        console.say(dataset.notes)
    console.warn(dataset.warnings)
    return dataset, load_other_inputs(config, dataset)


def train_and_show(
    settings: dict[str, Any],
    recipe: str | Path | None,
    resume: str | None,
    frame: Any = None,
    test_frame: Any = None,
    *,
    quiet: bool = False,
    results_to: Any = console.results,
) -> "RunResult":
    """Trains a model, or finishes a run. Mistakes in the data show before TensorFlow loads."""
    if resume is None:
        resumed, config = None, make_config(settings, recipe)
    else:
        from keras_lbd.training import resuming

        resumed, config = resuming.find_unfinished(resume, settings, recipe)
    dataset, other_inputs = load_and_show(config, frame, test_frame, quiet)
    if resumed:
        resuming.check_same_data(resumed, dataset)
    console.import_tensorflow()
    from keras_lbd.cli.progress import ProgressShown
    from keras_lbd.training.plan import make_plan
    from keras_lbd.training.run import run

    plan, bar = make_plan(config, dataset), progress_bar(quiet)
    shown = ProgressShown(bar, len(plan.folds), plan.config.epochs or 0, bool(resumed))
    try:
        with bar:
            result = run(plan, other_inputs, shown, resumed=resumed)
    except KeyboardInterrupt:
        if run_id := shown.run_id[:8]:
            command = f"lbd train --resume {run_id}"
            command = command if frame is None else f"keras_lbd.train(data, resume={run_id!r})"
            console.say([f"Stopped. To carry on: {command}"])
        raise
    if not quiet:
        models = {config.dropout: result.metrics, **result.others}
        results_to.print(tables.metrics_table(models, result.class_coverage))
        rates = ", ".join(f"{layer} {rate.mean():.3f}" for layer, rate in result.rates.items())
        console.say([f"Mean dropout rates: {rates}."] if rates else [])
    console.warn(result.warnings)
    return result
