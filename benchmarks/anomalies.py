"""The VAE's anomaly score beside IsolationForest's and the distance to the fifth nearest row."""

from typing import Any

import numpy as np
import pandas as pd
from harness import data_folder, print_table, results_of
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import TABLE_IN_MEMORY, load_dataset

SETS = ("annthyroid", "cardio", "mammography", "pendigits")
SEEDS = range(3)
SCORES = ("anomaly_score", "novelty", "IsolationForest", "fifth neighbour")


def split(name: str) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Gives half of the normal rows to train on, and halves all others for validation and test."""
    rows = pd.read_csv(data_folder() / "anomaly" / f"{name}.csv.gz").sample(frac=1, random_state=0)
    train = rows[rows["anomaly"] == 0].iloc[::2]
    others = rows.drop(train.index).sort_values("anomaly", kind="stable")
    return train, others.iloc[::2], others.iloc[1::2]


def aurocs(train: pd.DataFrame, scored: pd.DataFrame, **settings: Any) -> dict[str, float]:
    """Fits every detector to `train`, with no labels."""
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan

    x, new = (rows.drop(columns="anomaly") for rows in (train, scored))
    config = RunConfig(TABLE_IN_MEMORY, model="vae", **settings)
    dataset = load_dataset(config, x, new)
    answer: Any = fit_model(make_plan(config, dataset))[0].predict_distribution(dataset.test.x)
    scaler = StandardScaler().fit(x)
    neighbours = NearestNeighbors(n_neighbors=5).fit(scaler.transform(x))
    scores = [
        answer.anomaly_score,
        answer.novelty,
        -IsolationForest(random_state=config.seed).fit(x).score_samples(new),
        neighbours.kneighbors(scaler.transform(new))[0][:, -1],
    ]
    return {
        name: roc_auc_score(scored["anomaly"], s) for name, s in zip(SCORES, scores, strict=True)
    }


def measure(name: str, seed: int) -> dict[str, float]:
    """Scores the test rows."""
    train, _, test = split(name)
    return aurocs(train, test, seed=seed)


def main() -> None:
    results = results_of("anomalies", measure, [(name, seed) for name in SETS for seed in SEEDS])
    rows = []
    for score in SCORES:
        means = [np.mean([results[name, seed][score] for seed in SEEDS]) for name in SETS]
        rows.append([score, *(f"{mean:.3f}" for mean in [*means, np.mean(means)])])
    print_table(["AUROC", *SETS, "Mean"], rows)


if __name__ == "__main__":
    main()
