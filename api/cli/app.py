"""The commands. Each imports what is slow only after its arguments have been checked."""

import gc
import shlex
import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keras_lbd.cli import predicting
from keras_lbd.cli.options import (
    DataName,
    Json,
    OnePass,
    ReportFolder,
    Run,
    StoredConfig,
    with_settings,
)
from keras_lbd.cli.predicting import load_model
from keras_lbd.cli.second_core import on_two_cores
from keras_lbd.display import console
from keras_lbd.display.comparison import NOT_COMPARED, compare_and_show, report_on, show_summary
from keras_lbd.display.progress import ProgressDisplay, train_and_show
from keras_lbd.training.comparison.methods import METHODS, chosen_variants
from keras_lbd.training.config.bounds import BOUND_SETTINGS, BoundOptions
from keras_lbd.training.config.fields import Role
from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.config.run_config import settings_with
from keras_lbd.training.data.sources import check_file
from keras_lbd.training.errors import UserError
from keras_lbd.training.files import NO_ROOM, check_report_folder
from keras_lbd.training.libraries import library_output_hidden
from keras_lbd.training.recipes import RECIPES, own_network
from keras_lbd.training.request import Request

if TYPE_CHECKING:
    from keras_lbd.training.reports.result import RunResult

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # tracing makes many objects, and little garbage
_LOADERS = {
    "tf_saved_model": "tf.saved_model.load",
    "onnx": "onnxruntime.InferenceSession",
    "litert": "ai_edge_litert.interpreter.Interpreter",
}

app = typer.Typer(
    help="Train networks that learn their own dropout rates and say how sure they are.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@with_settings()
def train(
    data: DataName = None,
    config: StoredConfig = None,
    resume: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="Carry on an unfinished run: an id, a prefix or latest."),
    ] = None,
    as_json: Json = False,
    *,
    settings: Any,
) -> None:
    """Train, calibrate and score a model, and keep it in MLflow."""
    settings |= {"data": data} if data else {}
    screen = console.messages if as_json else console.results
    with on_two_cores():
        result = train_and_show(Request(settings, config, resume), results_to=screen)
    _report_run(result, {} if as_json else None)


@app.command()
@with_settings(*settings_with(Role.READING))
def update(
    run: Run,
    file: Annotated[str, typer.Argument(metavar="FILE", help="New rows with their targets.")],
    calibrate_only: Annotated[
        bool,
        typer.Option("--calibrate-only", help="Keep the weights, and correct the intervals."),
    ] = False,
    as_json: Json = False,
    *,
    settings: Any,
) -> None:
    """Make a new run that has also learned from new labelled rows."""
    reading = TableOptions(**settings)
    check_file(file)
    trained = load_model(run)
    with closing(_CalibrationDisplay() if calibrate_only else ProgressDisplay()) as shown:
        done = trained.update_report(file, reading, calibrate_only, shown)
    screen = console.messages if as_json else console.results
    screen.print(console.metrics_table(done.side_by_side, done.result.summary_metrics))
    console.say(done.result.evaluation.bounds)
    console.warn(done.result.warnings)
    more = {"updated_from": trained.run_id, "previous_on_all_rows": done.before}
    _report_run(done.result, more if as_json else None)


class _CalibrationDisplay(ProgressDisplay):
    """Shows no epochs, since the weights stay as they are."""

    def epoch(self, *_: Any) -> None:
        pass


def _report_run(result: "RunResult", more_json: dict[str, Any] | None) -> None:
    """Prints the next commands, and first the result as JSON unless `more_json` is None."""
    if more_json is not None:
        scores = result.evaluation.scores
        console.print_json(
            {
                "run_id": result.run_id,
                "metrics": result.metrics,
                "compared_with": result.evaluation.others,
                "class_coverage": scores.class_coverage,
                "confusion_matrix": scores.confusion_matrix,
                "bounds": result.evaluation.bounds,
                "warnings": result.warnings,
                "model_uri": result.model_uri,
                **more_json,
            }
        )
    run = shlex.quote(str(result.local_model or result.run_id[:8]))
    # Reaching the server delivers the run, and removes the local model.
    commands = [*([] if result.local_model else ["lbd ui"]), *result.next_commands(run)]
    console.say([f"Its model card is {result.card}"] if result.card else [])
    console.say([f"\nRun {result.run_id}. Next:", *(f"  {each}" for each in commands)])


for command in (
    predicting.predict,
    predicting.evaluate,
    predicting.explain,
    predicting.drift,
    predicting.select,
):
    app.command()(command)


@app.command()
@with_settings(without=("dropout", *NOT_COMPARED, *BOUND_SETTINGS))
def compare(
    data: DataName = None,
    method: Annotated[
        str | None,
        typer.Option(
            help=f"Any of {', '.join(METHODS)}, or variants such as mc:0.1, mc:tuned and lbd:arm. "
            "By default, every dropout strategy."
        ),
    ] = None,
    dropout: Annotated[str | None, typer.Option(help="The same as --method.")] = None,
    shift: Annotated[
        bool, typer.Option("--shift", help="Also score on test rows corrupted at five strengths.")
    ] = False,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Runs of each method.")] = 5,
    jobs: Annotated[int, typer.Option(min=1, max=256, help="Processes at a time.")] = 1,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Train on this Dask scheduler's workers.")
    ] = None,
    output: ReportFolder = Path("comparison"),
    config: StoredConfig = None,
    as_json: Json = False,
    *,
    settings: Any,
) -> None:
    """Compare dropout strategies and baselines. Run it again to finish what was interrupted."""
    variants = chosen_variants(method, dropout)
    request = Request(settings | ({"data": data} if data else {}), config)
    check_report_folder(output)
    result, files = compare_and_show(
        request, variants, output, seeds=seeds, shift=shift, jobs=jobs, cluster=cluster
    )
    more = {"run_id": result.run_id, "failed": result.failed}
    show_summary(result.summary, files, more if as_json else None)
    if result.failed:
        raise typer.Exit(1)


@app.command()
def report(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUNS", help="Run ids; a parent's means its children."),
    ] = None,
    experiment: Annotated[str | None, typer.Option(help="Take all of its runs.")] = None,
    output: ReportFolder = Path("comparison"),
    as_json: Json = False,
) -> None:
    """Compare runs that are in the store already."""
    check_report_folder(output)
    from keras_lbd.training.comparison.records import choose_runs
    from keras_lbd.training.tracking.store import connect

    client = connect()
    summary, files = report_on(client, choose_runs(client, runs or [], experiment), output)
    show_summary(summary, files, {} if as_json else None)


@app.command()
@with_settings(*BOUND_SETTINGS)
def export(
    run: Run,
    folder: Annotated[
        Path, typer.Argument(metavar="PATH", help="A new folder, or a .onnx or .tflite file.")
    ],
    format: Annotated[
        str, typer.Option(help="Or onnx or litert, which PATH's ending chooses too.")
    ] = "tf_saved_model",
    one_pass: OnePass = False,
    *,
    settings: Any,
) -> None:
    """Write a run's model for TensorFlow alone, for onnxruntime or for LiteRT."""
    bounds = BoundOptions(**settings)
    trained = load_model(run)
    from keras_lbd.models.export.files import format_of

    with trained.bounded(bounds), library_output_hidden():
        trained.export(folder, format, one_pass=one_pass)
    loader = _LOADERS[format_of(folder, format)]
    console.say([f"Exported to {folder}. Load it with {loader}({str(folder)!r})."])


@app.command()
def models(as_json: Json = False) -> None:
    """List the zoo."""
    listed = {name: recipe.summary for name, recipe in RECIPES.items()}
    if as_json:
        console.print_json(listed)
    else:
        rows = [*listed.items(), (own_network.RECIPE.name, own_network.RECIPE.summary)]
        console.results.print(console.table(("--model", "What it does"), rows, 2))


@app.command()
def ui(
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="By default, the first free from 5000.")
    ] = None,
) -> None:
    """Open the runs in MLflow's UI, on this machine only."""
    from keras_lbd.cli.ui import serve

    serve(port)


def main() -> None:
    """Runs the command, and shows a user's mistake without a traceback."""
    console.quieten()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to stop as after Ctrl-C
    try:
        app()
    except Exception as error:
        if not (message := _explanation(error)):
            raise
        console.say([message], "Error: ", "bold red")
        sys.exit(2)
    finally:
        gc.freeze()  # or Python would search all of TensorFlow's objects on its way out


def _explanation(error: Exception) -> str | None:
    """Returns the message for an error that the user can fix, or None if it is a bug."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return f"Cannot write a file ({error}). Free some disk space, and try again."
    if type(error).__module__ == "mlflow.exceptions":
        from keras_lbd.training.tracking.delivery import failure

        return failure(error)
    return None
