"""The reported score beside the one on the rows that come next: later rows, and new people."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from harness import data_folder, print_table, results_of

import keras_lbd

NEXT_SHARE = 0.2
MEASURES = ("rmse", "coverage", "interval_width", "unfamiliar")


def in_time(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """Keeps the last fifth away."""
    start = round(len(table) * (1 - NEXT_SHARE))
    return table[:start], {"the last fifth": table[start:]}


def by_person(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """Keeps away a fifth of the people, and a fifth of the others' rows."""
    random, people = np.random.default_rng(0), table["group"].unique()
    chosen = random.choice(people, round(len(people) * NEXT_SHARE), replace=False)
    is_new, is_later = table["group"].isin(chosen), random.random(len(table)) < NEXT_SHARE
    later = {"new people": table[is_new], "known people": table[~is_new & is_later]}
    return table[~is_new & ~is_later], later


def read(name: str) -> tuple[pd.DataFrame, dict[str, pd.DataFrame], dict[str, Any]]:
    """Returns the rows to train on, those that come next, and the flags that the file needs."""
    if name == "vic_elec_hourly":
        table = pd.read_csv(data_folder() / "series/vic_elec_hourly.csv.gz")
        return *in_time(table), {"target": "value"}
    if name == "AirQualityUCI":
        table = pd.read_csv(data_folder() / "tables/AirQualityUCI.csv", sep=";", decimal=",")
        table = table.dropna(how="all").dropna(how="all", axis=1)
        return *in_time(table), {"target": "C6H6(GT)", "missing": ["-200"]}
    table = pd.read_csv(data_folder() / "tables/parkinsons_groups.csv.gz")
    return *by_person(table), {"target": "target"}


def measure(name: str) -> dict[str, Any]:
    """Trains with default flags, and scores the rows that were kept away."""
    import mlflow

    rows, later, flags = read(name)
    with TemporaryDirectory() as folder:
        mlflow.set_tracking_uri(f"sqlite:///{Path(folder, 'mlflow.db')}")
        mlflow.create_experiment(name, Path(folder, "artifacts").as_uri())
        run = keras_lbd.train(rows, experiment=name, **flags)
        scores = {what: run.evaluate(table) for what, table in later.items()}
        return {"reported": run.metrics} | scores


def main() -> None:
    jobs = [("AirQualityUCI",), ("parkinsons_groups",), ("vic_elec_hourly",)]
    lines = [
        [name, what, *(f"{metrics[each]:.3f}" for each in MEASURES)]
        for (name,), scores in results_of("next_rows", measure, jobs).items()
        for what, metrics in scores.items()
    ]
    print_table(["Table", "Rows", "RMSE", "Coverage", "Width", "Unfamiliar"], lines)


if __name__ == "__main__":
    main()
