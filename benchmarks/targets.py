"""Counts beside the Gaussian, several targets beside separate runs, and other levels."""

import time

import numpy as np
import pandas as pd
from harness import data_folder, print_table, results_of
from suite import TARGETS, rows_of

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import TABLE_IN_MEMORY, load_dataset

COUNTS, LIKELIHOODS = ("nmes_visits", "bike_hourly"), ("gaussian", "negative_binomial")
SEVERAL = {"enb": 2, "jura": 3, "emotions": 6}  # how many of the last columns are targets
LEVELS, SPLITS = (0.5, 0.8, 0.9, 0.95), (0, 1)


def fitted(config: RunConfig, *frames: pd.DataFrame) -> tuple:
    """Gives the model, its test rows and their metrics."""
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan

    plan = make_plan(config, load_dataset(config, *frames))
    model, _ = fit_model(plan)
    return model, plan.dataset.test, plan.task.score(model, plan.dataset.test).metrics


def measure_counts(name: str, likelihood: str) -> dict:
    """Trains on the suite's first split."""
    config = RunConfig(
        TABLE_IN_MEMORY, target=TARGETS[name], task="regression", likelihood=likelihood
    )
    model, test, metrics = fitted(config, *rows_of(name, 0))
    intervals = list(map(model.predict_distribution(test.x).interval, LEVELS))
    covered = [float(np.mean((low <= test.y) & (test.y <= high))) for low, high in intervals]
    return metrics | {"covered": covered, "lowest": float(intervals[-1][0].min())}


def measure_several(name: str, split: int, how: str) -> dict:
    """Gives each target's RMSE or log loss, and the CPU time, from one run or from one for each."""
    table = pd.read_csv(data_folder() / "targets" / f"{name}.csv.gz")
    names, metric = list(table.columns[-SEVERAL[name] :]), "nll" if name == "emotions" else "rmse"
    test = table.sample(frac=0.3, random_state=split)
    train, errors, started = table.drop(test.index), [], time.process_time()
    for targets in [names] if how == "together" else [[each] for each in names]:
        others = tuple(each for each in names if each not in targets)
        metrics = fitted(RunConfig(TABLE_IN_MEMORY, target=targets, drop=others), train, test)[2]
        errors += [metrics[f"{metric}_{each}" if targets[1:] else metric] for each in targets]
    return {"errors": errors, "time": time.process_time() - started}


def main() -> None:
    jobs = [(name, likelihood) for name in COUNTS for likelihood in LIKELIHOODS]
    rows = [
        [*job, *(f"{x:.3f}" for x in (run["crps"], run["rmse"], run["lowest"], *run["covered"]))]
        for job, run in results_of("counts", measure_counts, jobs).items()
    ]
    print_table(["Table", "Likelihood", "CRPS", "RMSE", "Lowest bound", *map(str, LEVELS)], rows)

    ways = ("together", "apart")
    jobs = [(name, split, how) for name in SEVERAL for split in SPLITS for how in ways]
    runs, rows = results_of("several", measure_several, jobs), []
    for name in SEVERAL:
        errors, times = (
            [np.mean([runs[name, split, how][figure] for split in SPLITS], axis=0) for how in ways]
            for figure in ("errors", "time")
        )
        rows.append([name, f"{np.mean(errors[0] / errors[1]):.3f}", f"{times[0] / times[1]:.2f}"])
    print_table(["One run over separate runs", "Mean error", "CPU time"], rows)


if __name__ == "__main__":
    main()
