"""`lbd train` and `lbd predict` for Python."""

import os
from pathlib import Path
from typing import Any

from keras_lbd.cli import training
from keras_lbd.training.locate import model_file
from keras_lbd.training.recipes import make_config
from keras_lbd.training.trained import TrainedModel, open_trained


def train(
    data: Any = None,
    target: str | None = None,
    *,
    test: Any = None,
    config: str | Path | None = None,
    verbose: bool = True,
    **settings: Any,
) -> TrainedModel:
    """Trains, calibrates, scores and tracks a model, as `lbd train` does.

    Args:
        data: A DataFrame, arrays `(x, y)`, or anything that `lbd train` takes.
        target: A table's column to predict.
        test: Test rows of the same kind, in place of a held-out fifth.
        config: A run or JSON file whose recipe to repeat.
        verbose: Whether to show decisions, progress and results. Warnings always show.
        **settings: The flags of `lbd train`, such as `dropout="mc"` or `split_by="year"`.
    """
    in_memory = {}
    for name, given in {"data": data, "test": test}.items():
        if isinstance(given, str | os.PathLike):
            settings[name] = os.fspath(given)
        elif given is not None:
            in_memory[name] = given
    if "data" in in_memory:
        settings["data"] = type(data).__name__
    if target is not None:
        settings["target"] = target
    result = training.train_and_show(
        make_config(settings, config),
        in_memory.get("data"),
        in_memory.get("test"),
        quiet=not verbose,
    )
    return TrainedModel(result.model, result.run_id, result.metrics)


def load(run: str | Path | TrainedModel) -> TrainedModel:
    """A model from a run (its id, a prefix of it, or `"latest"`) or from an exported folder."""
    if isinstance(run, TrainedModel):
        return run
    with model_file(run) as (path, found):
        return open_trained(path, found)
