"""Test log-likelihood and coverage on six UCI regression sets, beside Gal's tuned MC dropout."""

import numpy as np
import pandas as pd
from harness import data_folder, fit_and_score, print_table, results_of, with_error

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset

SETS = ("concrete", "energy", "wine-quality-red", "yacht", "kin8nm", "power-plant")
SPLITS = range(5)
STRATEGIES = ("lbd", "none")


def measure(strategy: str, name: str, split: int) -> dict[str, float]:
    """One standard split, read as a table."""
    folder = data_folder() / "uci" / name / "data"
    values = np.loadtxt(folder / "data.txt")
    features, target, train, test = (
        np.loadtxt(folder / f"index_{part}.txt", dtype=int)
        for part in ("features", "target", f"train_{split}", f"test_{split}")
    )
    table = pd.DataFrame(values[:, features]).add_prefix("x").assign(y=values[:, target])
    config = RunConfig(name, target="y", task="regression", baselines=False, dropout=strategy)
    return fit_and_score(config, load_dataset(config, table.iloc[train], table.iloc[test]))["model"]


def main() -> None:
    jobs = [(strategy, name, split) for strategy in STRATEGIES for name in SETS for split in SPLITS]
    results = results_of("uci", measure, jobs)

    def values(metric: str, strategy: str, name: str) -> np.ndarray:
        return np.array([results[strategy, name, split][metric] for split in SPLITS])

    rows = []
    for name in SETS:
        ours, plain = (-values("nll", strategy, name) for strategy in STRATEGIES)
        path = data_folder() / "uci" / name / "results" / "test_ll_100_xepochs_1_hidden_layers.txt"
        gal = np.loadtxt(path)[: len(ours)]
        others = [values(metric, "lbd", name) for metric in ("rmse", "coverage")]
        rows.append([name, *map(with_error, (ours, plain, gal, *others))])
    print_table(["Set", "`lbd`", "`none`", "Gal", "RMSE", "90% coverage"], rows)


if __name__ == "__main__":
    main()
