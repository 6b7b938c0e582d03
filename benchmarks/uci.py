"""Test log-likelihood and coverage on six UCI regression sets, beside Gal's tuned MC dropout."""

from typing import Any

import numpy as np
import pandas as pd
from harness import data_folder, fit_and_score, print_table, results_of, with_error

from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.settings.config import RunConfig

SPLITS = {
    "concrete": 20,
    "energy": 20,
    "wine-quality-red": 20,
    "yacht": 20,
    "kin8nm": 5,
    "power-plant": 5,
}
RIVAL_SPLITS = 5
STRATEGIES: dict[str, dict[str, Any]] = {
    "lbd": {},
    "none": {"dropout": "none"},
    "mc": {"dropout": "mc"},
}


def measure(strategy: str, name: str, split: int) -> dict[str, float]:
    """One standard split, read as a table."""
    folder = data_folder() / "uci" / name / "data"
    values = np.loadtxt(folder / "data.txt")
    features, target, train, test = (
        np.loadtxt(folder / f"index_{part}.txt", dtype=int)
        for part in ("features", "target", f"train_{split}", f"test_{split}")
    )
    table = pd.DataFrame(values[:, features]).add_prefix("x").assign(y=values[:, target])
    config = RunConfig(name, target="y", task="regression", baselines=False, **STRATEGIES[strategy])
    return fit_and_score(config, load_dataset(config, table.iloc[train], table.iloc[test]))["model"]


def main() -> None:
    jobs = [
        (strategy, name, split)
        for strategy in STRATEGIES
        for name, count in SPLITS.items()
        for split in range(count if strategy == "lbd" else RIVAL_SPLITS)
    ]
    results = results_of("uci", measure, jobs)

    def values(metric: str, strategy: str, name: str, count: int) -> np.ndarray:
        found = [
            results[job][metric] for job in jobs if job[:2] == (strategy, name) and job in results
        ]
        return np.array(found[:count])

    rows = []
    for name, count in SPLITS.items():
        ours = -values("nll", "lbd", name, count)
        path = data_folder() / "uci" / name / "results" / "test_ll_100_xepochs_1_hidden_layers.txt"
        gal = np.loadtxt(path)[: len(ours)]
        others = [with_error(values(metric, "lbd", name, count)) for metric in ("rmse", "coverage")]
        rows.append([name, len(ours), *map(with_error, (ours, gal, ours - gal)), *others])
    print_table(
        ["Set", "Splits", "`lbd`", "Gal", "Paired difference", "RMSE", "90% coverage"], rows
    )
    rows = [
        [
            name,
            *(with_error(-values("nll", strategy, name, RIVAL_SPLITS)) for strategy in STRATEGIES),
        ]
        for name in SPLITS
    ]
    print_table(["Set", *STRATEGIES], rows)


if __name__ == "__main__":
    main()
