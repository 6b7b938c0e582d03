"""Test log-likelihood and coverage on six UCI regression sets, beside Gal's tuned MC dropout."""

import numpy as np
import pandas as pd
from harness import data_folder, fit_and_score, print_table, results_of, with_error

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset

SETS = ("concrete", "energy", "wine-quality-red", "yacht", "kin8nm", "power-plant")
SPLITS = range(5)
STRATEGIES = ("lbd", "none")


def read_indices(name: str, part: str) -> np.ndarray:
    """Returns the positions of a set's features or target, or of the rows of one of its splits."""
    return np.loadtxt(data_folder() / "uci" / name / "data" / f"index_{part}.txt", dtype=int)


def read_table(name: str) -> pd.DataFrame:
    """Returns a whole set, with its target `y` last."""
    values = np.loadtxt(data_folder() / "uci" / name / "data" / "data.txt")
    features, target = (values[:, read_indices(name, part)] for part in ("features", "target"))
    return pd.DataFrame(features).add_prefix("x").assign(y=target)


def measure(strategy: str, name: str, split: int) -> dict[str, float]:
    """One standard split, read as a table."""
    table = read_table(name)
    train, test = (table.iloc[read_indices(name, f"{part}_{split}")] for part in ("train", "test"))
    config = RunConfig(name, target="y", task="regression", baselines=False, dropout=strategy)
    return fit_and_score(config, load_dataset(config, train, test))["model"]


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
