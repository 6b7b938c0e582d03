"""`lbd update` on abalone: after the target rises by 40%, and when nothing has changed."""

import tempfile
from contextlib import chdir

import pandas as pd
from harness import print_table, results_of, with_error
from suite import TARGETS, config_of

import keras_lbd

TABLE, RISE, OLD_ROWS, NEW_ROWS, SEEDS = "abalone", 1.4, 2000, 1000, range(2)
TARGET, SHOWN = TARGETS[TABLE], ("rmse", "coverage", "interval_width", "unfamiliar")


def measure(seed: int) -> dict[str, dict[str, float]]:
    """Scores each model on the 1,177 rows that are neither old nor new."""
    rows = pd.read_csv(config_of(TABLE).data).sample(frac=1, random_state=seed)
    risen, end = rows.assign(**{TARGET: RISE * rows[TARGET]}), OLD_ROWS + NEW_ROWS
    new, risen_new = rows[OLD_ROWS:end], risen[OLD_ROWS:end]
    short = new[new["length"] < rows["length"].median()]
    settings = {"task": "regression", "baselines": False, "explain": False, "verbose": False}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        import mlflow

        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        old = keras_lbd.train(rows[:OLD_ROWS], TARGET, **settings)
        models = {
            "Risen: the old model": old,
            "Risen: `--calibrate-only`": old.update(risen_new, calibrate_only=True),
            "Risen: `update`": old.update(risen_new),
            "Risen: a new fit on all rows": keras_lbd.train(risen[:end], TARGET, **settings),
            "Unchanged: the old model": old,
            "Unchanged: `update`": old.update(new),
            "Unchanged: `update` on the shorter half": old.update(short),
        }
        return {
            name: model.evaluate((risen if name.startswith("Risen") else rows)[end:])
            for name, model in models.items()
        }


def main() -> None:
    runs = list(results_of("updating", measure, [(seed,) for seed in SEEDS]).values())
    lines = [
        [name, *(with_error([run[name][metric] for run in runs]) for metric in SHOWN)]
        for name in next(iter(runs), ())
    ]
    print_table(["Target and model", *SHOWN], lines)


if __name__ == "__main__":
    main()
