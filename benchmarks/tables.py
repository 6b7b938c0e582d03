"""Six published tables with default settings, beside a linear model and HistGradientBoosting."""

from typing import Any

import numpy as np
from harness import data_folder, fit_and_score, print_table, results_of

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset

# File, target, metric and number of splits.
TABLES = {
    "Titanic": ("titanic.csv", "Survived", "nll", 5),
    "Adult": ("adult_train.csv.gz", "income", "nll", 1),
    "penguins": ("penguins.csv", "species", "nll", 5),
    "white wine": ("winequality-white.csv", "quality", "rmse", 5),
    "auto-mpg": ("auto_mpg.csv", "mpg", "rmse", 5),
    "California housing": ("california_housing.csv.gz", "median_house_value", "rmse", 1),
}


def measure(name: str, split: int) -> dict[str, Any]:
    """What `lbd train FILE --target COLUMN --split-seed SPLIT` reports."""
    file, target, _, _ = TABLES[name]
    config = RunConfig(str(data_folder() / "tables" / file), target=target, split_seed=split)
    return fit_and_score(config, load_dataset(config))


def main() -> None:
    jobs = [(name, split) for name, (*_, splits) in TABLES.items() for split in range(splits)]
    results = results_of("tables", measure, jobs)
    rows = []
    for name, (_, _, metric, _) in TABLES.items():
        runs = [result for job, result in results.items() if job[0] == name]
        means = [
            np.mean([run[model][metric] for run in runs])
            for model in ("model", "boosting", "linear")
        ]
        coverage = np.mean(
            [run["model"].get("coverage") or run["model"]["set_coverage"] for run in runs]
        )
        figures = [f"{mean:.5g}" if mean > 100 else f"{mean:.3f}" for mean in means]
        rows.append(
            [name, len(runs), metric, *figures, f"{means[0] / means[1]:.3f}", f"{coverage:.3f}"]
        )
    headers = [
        "Table",
        "Splits",
        "Metric",
        "`lbd`",
        "Boosting",
        "Linear",
        "`lbd` / boosting",
        "90% coverage",
    ]
    print_table(headers, rows)


if __name__ == "__main__":
    main()
