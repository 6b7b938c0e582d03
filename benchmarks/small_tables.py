"""Coverage of 90% intervals and sets after training on a file of 30, 50 or 100 rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
from harness import data_folder, fit_and_score, print_table, results_of, with_error

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.data.tables.apply_schema import read_labelled

TABLES = {
    "abalone": ("suite/abalone.csv.gz", "rings", "regression"),
    "california": ("tables/california_housing.csv.gz", "median_house_value", "regression"),
    "magic": ("suite/magic_telescope.csv.gz", "Class", "classification"),
}
SIZES, SEEDS, NEW_ROWS = (30, 50, 100), range(5), 1000


def measure_table(name: str, rows: int, seed: int) -> dict[str, float]:
    """Trains on random rows, a fifth of which are held out as usual, and scores 1,000 others."""
    file, target, task = TABLES[name]
    table = pd.read_csv(data_folder() / file).sample(rows + NEW_ROWS, random_state=seed)
    config = RunConfig(file, target=target, task=task, seed=seed, baselines=False, explain=False)
    dataset = load_dataset(config, table[:rows])
    assert dataset.spec.schema is not None
    new_rows, _ = read_labelled(table[rows:], dataset.spec.schema, TableOptions())
    metrics = fit_and_score(config, replace(dataset, test=new_rows))["model"]
    if task == "classification":
        error = 1 - metrics["accuracy"]
        return {"coverage": metrics["set_coverage"], "width": metrics["set_size"], "error": error}
    spread = table[target].std()
    width, error = metrics["interval_width"] / spread, metrics["rmse"] / spread
    return {"coverage": metrics["coverage"], "width": width, "error": error}


def measure(seed: int, rows: int) -> dict[str, dict[str, float]]:
    """Measures every table."""
    return {name: measure_table(name, rows, seed) for name in TABLES}


def main() -> None:
    runs = results_of("small_tables", measure, [(seed, rows) for seed in SEEDS for rows in SIZES])
    lines = []
    for rows in SIZES:
        own = [run for job, run in runs.items() if job[1] == rows]
        line = [rows, with_error([run[name]["coverage"] for run in own for name in TABLES])]
        for name in TABLES:
            means = np.mean([list(run[name].values()) for run in own], axis=0)
            line.append(", ".join(f"{mean:.2f}" for mean in means))
        lines.append(line)
    by_table = [f"{name}: coverage, width, error" for name in TABLES]
    print_table(["Rows", "Coverage", *by_table], lines)


if __name__ == "__main__":
    main()
