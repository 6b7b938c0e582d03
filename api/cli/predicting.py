"""The commands that apply a stored model to new rows."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keras_lbd.cli.options import Json, OnePass, Run, with_settings
from keras_lbd.display import console
from keras_lbd.display.results import show_drift, show_explanation, show_tally
from keras_lbd.training.config.bounds import BOUND_SETTINGS, BoundOptions
from keras_lbd.training.config.fields import Role
from keras_lbd.training.config.options import PredictOptions, TableOptions
from keras_lbd.training.config.run_config import settings_with
from keras_lbd.training.data.sources import check_file
from keras_lbd.training.files import check_plot, write_plot
from keras_lbd.training.libraries import import_tensorflow, skip_graph_optimiser
from keras_lbd.training.locate import (
    ModelFile,
    is_likely_in_store,
    locate_in_worker,
    locate_model,
    stored_explanation,
)
from keras_lbd.training.workers import Worker

if TYPE_CHECKING:
    from keras_lbd.training.trained import TrainedModel


_MAX_WEIGHTS_OF_A_SMALL_MODEL = 2_000_000
_DRIFTED = 3  # the exit status; a crash has 1, and a user's mistake 2


def load_model(run: str, check: Callable[[], None] = lambda: None) -> "TrainedModel":
    """Loads the model that `run` names, and prints which run that is.

    `check` may refuse the command's other arguments. It is called before TensorFlow is imported.
    """
    with tempfile.TemporaryDirectory() as folder:
        is_cold = not {"mlflow", "tensorflow"} & sys.modules.keys()
        if is_cold and is_likely_in_store(run):
            file = _locate_in_parallel(run, Path(folder), check)
        else:
            check()
            file = locate_model(run, Path(folder))
        if file.run_id:
            console.say([f"Using run {file.run_id[:8]} ({file.run_name})."])
        return _import_trained_model().from_file(file)


def _import_trained_model() -> type["TrainedModel"]:
    import_tensorflow()
    from keras_lbd.training.trained import TrainedModel

    return TrainedModel


def _locate_in_parallel(run: str, folder: Path, check: Callable[[], None]) -> ModelFile:
    """Asks MLflow in a second process, because it and TensorFlow each take seconds to import."""
    worker = Worker(partial(locate_in_worker, folder=folder), setup=console.quieten)
    try:
        worker.submit(run)
        check()
        _import_trained_model()
        return worker.result()
    finally:
        worker.stop()


def _bounds_and_reading(settings: dict[str, Any]) -> tuple[BoundOptions, TableOptions]:
    bounds = {name: value for name, value in settings.items() if name in BOUND_SETTINGS}
    reading = {name: value for name, value in settings.items() if name not in bounds}
    return BoundOptions(**bounds), TableOptions(**reading)


@with_settings(*settings_with(Role.READING), *BOUND_SETTINGS)
def predict(
    run: Run,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A table, an .npz file or images.")],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A .csv, .tsv or .parquet file; .npz for pixel maps."),
    ],
    level: Annotated[
        float | None, typer.Option(help="The coverage of intervals or sets; by default, the run's.")
    ] = None,
    quantile: Annotated[
        list[float] | None,
        typer.Option(help="Add a regressor's quantile, such as 0.95. Repeatable."),
    ] = None,
    samples: Annotated[
        int | None, typer.Option(help="Networks to sample from each member: 50.")
    ] = None,
    reasons: Annotated[
        int | None,
        typer.Option(metavar="N", help="Name the N columns that moved each answer most."),
    ] = None,
    top: Annotated[
        int | None, typer.Option(help="A recommender's items for each user: 10.")
    ] = None,
    one_pass: OnePass = False,
    *,
    settings: Any,
) -> None:
    """Write every row of a file with a prediction and its uncertainty."""
    bounds, reading = _bounds_and_reading(settings)
    options = PredictOptions(level, quantile, samples, reasons, top, one_pass)
    check_file(file)

    def check() -> None:
        from keras_lbd.training.data.tables.writing import check_output  # it needs pandas

        if output.suffix.lower() != ".npz":
            check_output(output, source=Path(file))

    trained = load_model(run, check)
    takes_flat_rows = len(trained.model.predictor.row_shape) <= 1
    if takes_flat_rows and trained.model.count_params() <= _MAX_WEIGHTS_OF_A_SMALL_MODEL:
        skip_graph_optimiser()
    with trained.bounded(bounds), trained.model.predictor.predicting_once():
        rows, tally = trained.write_predictions(file, output, options, reading)
    console.say([f"Wrote {rows:,} rows to {output}."])
    show_tally(tally)


@with_settings(*settings_with(Role.READING), *BOUND_SETTINGS)
def evaluate(
    run: Run,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows with their targets.")],
    as_json: Json = False,
    *,
    settings: Any,
) -> None:
    """Score a saved model on new labelled rows."""
    bounds, reading = _bounds_and_reading(settings)
    check_file(file)
    trained = load_model(run)
    with trained.bounded(bounds):
        report = trained.evaluation_report(file, reading)
    scores, tally = report.scores, report.tally
    console.say(report.notes)
    if as_json:
        counts = tally.to_json() if tally.rows else {}
        said = {"bounds": report.bounds, "warnings": report.warnings}
        console.print_json({"run_id": trained.run_id, **vars(scores), **counts, **said})
    else:
        metrics = console.metrics_table({"model": scores.metrics}, report.summary_metrics)
        for table in (metrics, *console.class_tables(scores)):
            console.results.print(table)
        for line in report.bounds:
            console.results.print(console.printable(line), soft_wrap=True)
    console.warn(report.warnings)
    show_tally(tally)


@with_settings(*settings_with(Role.READING))
def drift(
    run: Run,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A table, an .npz file or images.")],
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .png file for the worst columns.")
    ] = None,
    log: Annotated[
        bool, typer.Option("--log", help="Add the batch to this model's drift run in MLflow.")
    ] = False,
    fail_on_drift: Annotated[
        bool, typer.Option("--fail-on-drift", help="Exit with 3 if the batch has drifted.")
    ] = False,
    as_json: Json = False,
    *,
    settings: Any,
) -> None:
    """Test, with no labels, whether a batch still looks like the training rows."""
    reading = TableOptions(**settings)
    check_file(file)
    plot = check_plot(plot) if plot else None
    trained = load_model(run)
    report = trained.drift_report(file, reading)
    if as_json:
        console.print_json(report.to_json())
    else:
        show_drift(report)
    if plot:
        report.plot(plot)
        console.say([f"Drew the worst columns in {plot}."])
    if log:
        drift_run, step = report.log(trained.run_id, file)
        console.say([f"Logged as batch {step} of run {drift_run[:8]}, in the experiment 'drift'."])
    if fail_on_drift and report.drifted:
        raise typer.Exit(_DRIFTED)


@with_settings(*settings_with(Role.READING))
def explain(
    run: Run,
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="Rows with their targets; by default, the test rows."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .png file for the columns' importance.")
    ] = None,
    as_json: Json = False,
    *,
    settings: Any,
) -> None:
    """Show how much each column matters, and where the model is weak."""
    reading = TableOptions(**settings)
    plot = check_plot(plot) if plot else None
    if file is None:  # the run has it, so TensorFlow need not load
        explanation = stored_explanation(run)
    else:
        check_file(file)
        explanation, notes = load_model(run).explanation_report(file, reading)
        console.say(notes)
    if as_json:
        console.print_json(explanation)
    else:
        show_explanation(explanation)
    console.warn([*explanation["alike"], *explanation["warnings"]])
    if plot:
        from keras_lbd.training.evaluation.plots import importance_figure

        write_plot(importance_figure(explanation), plot)
        console.say([f"Drew the columns' importance in {plot}."])
    elif file is None:
        console.say(["The run has it as plots/importance.png, and --plot FILE draws it here."])


@with_settings(*settings_with(Role.READING))
def select(
    run: Run,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A table, an .npz file or images.")],
    count: Annotated[int, typer.Option(metavar="N", help="How many rows to choose.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .csv, .tsv or .parquet file.")],
    wrong_labels: Annotated[
        bool,
        typer.Option("--wrong-labels", help="List the labels most likely to be wrong instead."),
    ] = False,
    *,
    settings: Any,
) -> None:
    """Choose the unlabelled rows or images that would teach the model most."""
    TableOptions(**settings)  # refuses a mistake before the model loads
    path = output.expanduser()
    check_file(file)
    from keras_lbd.training.analysis.active_learning import check_count
    from keras_lbd.training.data.tables.writing import check_output, write_table

    check_count(count)
    check_output(path, source=Path(file), kind="selection")
    chosen = load_model(run).select(file, count, wrong_labels=wrong_labels, **settings)
    rows = write_table([chosen], path, kind="selection")
    what = "with the most doubtful labels" if wrong_labels else "to label"
    console.say([f"Wrote {rows:,} rows {what} to {output}."])
