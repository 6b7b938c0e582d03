"""`keras_lbd.train`, `keras_lbd.compare` and `keras_lbd.load`, the entry points for Python."""

import os
import tempfile
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from keras_lbd.display import console
from keras_lbd.display.comparison import compare_and_show, show_summary
from keras_lbd.display.progress import train_and_show
from keras_lbd.training.comparison.methods import chosen_variants
from keras_lbd.training.data.sources import ARRAYS_IN_MEMORY, TABLE_IN_MEMORY
from keras_lbd.training.errors import UserError
from keras_lbd.training.files import check_report_folder
from keras_lbd.training.libraries import own_random_state, quiet_libraries
from keras_lbd.training.locate import locate_model
from keras_lbd.training.request import Request
from keras_lbd.training.trained import TrainedModel, UserData
from keras_lbd.training.workers import without_main_script

if TYPE_CHECKING:
    from keras_lbd.training.comparison.result import ComparisonResult


@quiet_libraries()
@own_random_state()
def train(
    data: UserData | None = None,
    target: str | Sequence[str] | None = None,
    *,
    test: UserData | None = None,
    config: str | Path | None = None,
    resume: str | None = None,
    verbose: bool = True,
    **settings: Any,
) -> TrainedModel:
    """Trains, calibrates, scores and tracks a model, as `lbd train` does.

    Args:
        data: A DataFrame, arrays `(x, y)`, for a VAE `x` alone, or anything that `lbd train` takes.
        target: A table's column to predict, or a list of several.
        test: Test rows of the same kind, in place of a held-out fifth.
        config: A run or JSON file whose settings to repeat.
        resume: An unfinished run to carry on: its id, a prefix of it, or `"latest"`.
        verbose: Whether to show decisions, progress and results. Warnings always show.
        **settings: The flags of `lbd train`, such as `dropout="mc"` or `split_by="year"`.
            `model` may also be your own Keras model or `BayesianModel`, which is left unchanged.

    Returns:
        A `TrainedModel`, with the run's id and test metrics.

    Example:
        >>> import keras_lbd
        >>> from sklearn.datasets import load_diabetes
        >>> rows = load_diabetes(as_frame=True).frame
        >>> run = keras_lbd.train(rows, target="target", epochs=1, folds=1, verbose=False)
        >>> run.metrics["rmse"] < 80
        True
    """
    request = _request(data, target, test, settings, config, resume)
    result = train_and_show(request, quiet=not verbose)
    return TrainedModel(result.model, result.run_id, result.metrics)


@quiet_libraries()
@own_random_state()
def compare(
    data: UserData | None = None,
    target: str | Sequence[str] | None = None,
    *,
    method: str | Sequence[str] | None = None,
    shift: bool = False,
    seeds: int = 5,
    test: UserData | None = None,
    output: str | Path | None = None,
    jobs: int = 1,
    cluster: str | None = None,
    config: str | Path | None = None,
    verbose: bool = True,
    **settings: Any,
) -> "ComparisonResult":
    """Trains and ranks several ways to estimate uncertainty, as `lbd compare` does.

    The same call again trains only what is missing.

    Args:
        data, target, test, config: These are as in `train`.
        method: Dropout strategies and the baselines `ensemble`, `laplace` and `temperature`, as a
            list or as `"lbd,mc,ensemble"`. By default, every dropout strategy.
        shift: Whether to score them on corrupted test rows too, at five strengths.
        seeds: How many runs each method gets. A verdict needs two or more.
        output: A folder for the report and its tables. The MLflow run has them in any case.
        jobs: How many processes train at a time. With 1, this one does.
        cluster: The address of a Dask scheduler, whose workers then train.
        verbose: Whether to show decisions, progress and results. Warnings always show.
        **settings: The other flags of `lbd train`, such as `epochs=10`. `model` may be your own
            Keras model, which is left unchanged.

    Returns:
        A result whose `table` is a DataFrame, indexed by method. It also has `verdict`, `plot()`,
        `to_markdown()` and `to_latex()`.

    Example:
        >>> import keras_lbd
        >>> small = {"seeds": 1, "epochs": 1, "hidden": 8, "verbose": False}
        >>> result = keras_lbd.compare("diabetes", method="laplace,temperature", **small)
        >>> result.table[["nll", "ece"]].shape
        (2, 2)
    """
    variants = chosen_variants(method, settings.pop("dropout", None))
    for name, count, most in (("seeds", seeds, 1000), ("jobs", jobs, 256)):
        if isinstance(count, bool) or not (isinstance(count, Integral) and 1 <= count <= most):
            raise UserError(f"`{name}` must be a whole number from 1 to {most:,}; got {count!r}.")
    request = _request(data, target, test, settings, config)
    with tempfile.TemporaryDirectory() as scratch, without_main_script(jobs > 1):
        check_report_folder(folder := Path(scratch if output is None else output).expanduser())
        options: Any = {"seeds": seeds, "shift": bool(shift), "cluster": cluster}
        options |= {"jobs": None if jobs == 1 else jobs, "quiet": not verbose}
        result, files = compare_and_show(request, variants, folder, **options)
    if verbose and not console.results.is_jupyter:  # where the result shows itself
        show_summary(result.summary, [] if output is None else files, None)
    else:
        console.warn(result.summary.warnings)
    return result


@quiet_libraries()
def load(run: str | Path | TrainedModel) -> TrainedModel:
    """Opens the model of a run or of an exported folder.

    Args:
        run: A run's id, a prefix of that, `"latest"`, the `models:/` URI of its model, an exported
            folder or a `.keras` file.

    Example:
        >>> import keras_lbd
        >>> run = keras_lbd.train("diabetes", epochs=1, folds=1, verbose=False)
        >>> keras_lbd.load("latest").run_id == run.run_id
        True
    """
    if isinstance(run, TrainedModel):
        return run
    with tempfile.TemporaryDirectory() as folder:
        return TrainedModel.from_file(locate_model(run, Path(folder)))


def _request(
    data: Any, target: Any, test: Any, settings: dict[str, Any], config: Any, resume: Any = None
) -> Request:
    data, test = ((x, None) if isinstance(x, np.ndarray) else x for x in (data, test))
    if target is None and isinstance(data, tuple) and isinstance(data[0], pd.DataFrame):
        # As one table, its columns are typed, and matched by name at prediction.
        target = _target_names(*data)
        data, test = _with_target(data, target), _with_target(test, target)
    in_memory: dict[str, Any] = {}
    for name, given in {"data": data, "test": test}.items():
        if isinstance(given, str | os.PathLike):
            settings[name] = os.fspath(given)
        elif isinstance(given, tuple | pd.DataFrame):
            in_memory[name] = given
        elif given is not None:
            raise UserError(f"`{name}` must be a DataFrame, a tuple (x, y) or a path.")
    if "data" in in_memory:
        settings["data"] = ARRAYS_IN_MEMORY if isinstance(data, tuple) else TABLE_IN_MEMORY
    if target is not None:
        settings["target"] = target
    return Request(settings, config, resume, in_memory.get("data"), in_memory.get("test"))


def _target_names(x: pd.DataFrame, y: Any) -> list[str]:
    names = list(map(str, pd.DataFrame(y).columns))
    names = names if len(names) > 1 else ["target"]
    while any(name in x for name in names):
        names = [f"{name}_" for name in names]
    return names


def _with_target(rows: Any, names: Sequence[str]) -> Any:
    if not isinstance(rows, tuple):
        return rows
    columns = (cells.to_numpy() for _, cells in pd.DataFrame(rows[1]).items())
    return rows[0].assign(**dict(zip(names, columns, strict=True)))
