"""Runs one training with its decisions, progress and results on show."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from keras_lbd.cli import console, tables
from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.dataset import Dataset, Inputs
from keras_lbd.training.data.sources import check_sources, load_dataset, load_other_inputs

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
    config: RunConfig,
    frame: Any = None,
    test_frame: Any = None,
    *,
    quiet: bool = False,
    results_to: Any = console.results,
) -> "RunResult":
    """Trains a model. Mistakes in the data show before TensorFlow loads."""
    dataset, other_inputs = load_and_show(config, frame, test_frame, quiet)
    console.import_tensorflow()
    from keras_lbd.training.plan import make_plan
    from keras_lbd.training.run import run

    plan = make_plan(config, dataset)
    with progress_bar(quiet) as bar:
        result = run(plan, other_inputs, _Progress(bar, len(plan.folds), plan.config.epochs or 0))
    if not quiet:
        models = {config.dropout: result.metrics, **result.others}
        results_to.print(tables.metrics_table(models, result.class_coverage))
        rates = ", ".join(f"{layer} {rate.mean():.3f}" for layer, rate in result.rates.items())
        console.say([f"Mean dropout rates: {rates}."] if rates else [])
    console.warn(result.warnings)
    return result


class _Progress:
    def __init__(self, bar: Progress, members: int, epochs: int) -> None:
        self._bar, self._members, self._epochs = bar, members, epochs
        self._task = bar.add_task("Compiling", total=members * epochs, note="")

    def stage(self, text: str) -> None:
        self._bar.update(self._task, description=text)

    def epoch(self, member: int, epoch: int, logs: Mapping[str, float]) -> None:
        shown = (name for name in ("val_nll", "val_accuracy", "val_rmse") if name in logs)
        note = "  ".join(f"{name} {tables.figure(logs[name])}" for name in shown)
        fold = f" fold {member + 1} of {self._members}" if self._members > 1 else ""
        self._bar.update(self._task, advance=1, description=f"Training{fold}", note=note)
        # A log file gets no live bar, so it gets a line now and then.
        done = epoch + 1
        interval = self._epochs if self._members > 1 else max(self._epochs // 5, 1)
        if not (self._bar.disable or console.messages.is_interactive) and done % interval == 0:
            console.say([f"Training{fold}: epoch {done} of {self._epochs}  {note}"])
