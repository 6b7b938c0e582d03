"""Learning curves for `lbd select`, random choice and top mutual information; and wrong labels."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from harness import print_table, results_of, with_error
from kept_models import images_config
from suite import rows_of

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset, Rows
from keras_lbd.training.data.sources import load_dataset

SEEDS, WAYS = (0, 1, 2), ("select", "information", "random")
POOL_ROWS, TEST_ROWS = 20_000, 5000
# The first labels are random. Each later count is reached in one round.
COUNTS = {
    "MNIST": (100, 200, 300, 450, 600),
    "MNIST x 3": (100, 200, 300, 450, 600),
    "satellite": (300, 500, 700, 900),
    "bike_hourly": (300, 500, 700, 900),
    "ames": (300, 500, 700, 900),
}
# A house's neighbourhood is one of 28 classes, which no target of the suite comes near.
TABLES = {
    "satellite": ("Class", "classification"),
    "bike_hourly": ("cnt", "regression"),
    "ames": ("Neighborhood", "classification"),
}
# Smaller than the defaults, since there are 150 fits.
RECIPE = {"epochs": 3, "folds": 3, "unfamiliar_share": 0}
FOR_IMAGES = {"hidden": (256,), "learning_rate": 3e-3}
FLIPPED_SHARE, LISTED_SHARE = 0.05, 0.1


def fitted(config: RunConfig, dataset: Dataset) -> Any:
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan
    from keras_lbd.training.trained import TrainedModel

    return TrainedModel(fit_model(make_plan(config, dataset))[0])


def images(name: str, seed: int) -> tuple[Any, Any]:
    """Gives the pool, and what trains on some of its rows and scores the test rows."""
    config = images_config("mnist", seed=seed, **RECIPE, **FOR_IMAGES)
    dataset, copies = load_dataset(config), 3 if name == "MNIST x 3" else 1
    order = np.random.default_rng(seed).permutation(len(dataset.train))
    originals = np.repeat(order[: POOL_ROWS // copies], copies)
    pool, test = dataset.train[originals], dataset.test[:TEST_ROWS]

    def train(chosen: np.ndarray) -> tuple[Any, float]:
        rows = Rows(pool.x[chosen], pool.y[chosen], groups=originals[chosen])
        trained = fitted(config, replace(dataset, train=rows))
        answer = trained.model.predict_distribution(test.x, one_pass=True)
        return trained, float((answer.mean.argmax(axis=1) == test.y).mean())

    return pool.x, train


def table(name: str, seed: int) -> tuple[Any, Any]:
    """Gives the same for a table."""
    (pool, test), (target, task) = rows_of(name, seed), TABLES[name]
    config = RunConfig("DataFrame", target=target, task=task, seed=seed, **RECIPE)

    def train(chosen: np.ndarray) -> tuple[Any, float]:
        labelled = pool.iloc[chosen]
        trained = fitted(config, load_dataset(config, labelled, labelled))
        predicted = trained.predict(test, one_pass=True)["prediction"]
        if task == "classification":
            return trained, float((predicted == test[target]).mean())
        return trained, float(np.sqrt(np.mean((predicted - test[target]) ** 2)))

    return pool.drop(columns=target), train


def picked(way: str, trained: Any, pool: Any, free: np.ndarray, count: int) -> np.ndarray:
    """Chooses among the `free` rows, which are in a random order."""
    if way == "random":
        return free[:count]
    rows = pool.iloc[free] if isinstance(pool, pd.DataFrame) else pool[free]
    if way == "select":
        return free[trained.select(rows, count)["row"]]
    answers = trained.predict(rows, one_pass=True)
    doubt = answers.get("mutual_information", answers.get("epistemic_std"))
    return free[np.argsort(-doubt.to_numpy(), kind="stable")[:count]]


def curves(name: str, seed: int) -> dict[str, dict[int, float]]:
    pool, train = (images if name.startswith("MNIST") else table)(name, seed)
    order, (first, *counts) = np.random.default_rng(seed).permutation(len(pool)), COUNTS[name]
    start, found = train(order[:first]), {}
    for way in WAYS:
        chosen, trained, found[way] = order[:first], start[0], {first: start[1]}
        is_unguided = way == "random" and name.startswith("MNIST")
        for count in (300, 600, 1000) if is_unguided else counts:
            free = order[~np.isin(order, chosen)]
            chosen = np.concatenate([chosen, picked(way, trained, pool, free, count - len(chosen))])
            trained, found[way][count] = train(chosen)
    return found


def flips_found(seed: int) -> float:
    """Trains with the defaults on digits with wrong labels, and checks those same rows."""
    from sklearn.datasets import load_digits

    (x, y), random = load_digits(return_X_y=True), np.random.default_rng(seed)
    flipped = random.permutation(len(y))[: round(FLIPPED_SHARE * len(y))]
    y[flipped] = (y[flipped] + random.integers(1, 10, len(flipped))) % 10
    config = RunConfig("arrays", seed=seed)
    trained = fitted(config, load_dataset(config, (x, y)))
    listed = trained.select((x, y), round(LISTED_SHARE * len(y)), wrong_labels=True)
    return float(np.isin(flipped, listed["row"]).mean())


def measure(name: str, seed: int) -> Any:
    return flips_found(seed) if name == "flips" else curves(name, seed)


def main() -> None:
    jobs = [(name, seed) for seed in SEEDS for name in (*reversed(COUNTS), "flips")]
    results = results_of("selecting", measure, jobs)
    for name in COUNTS:
        runs = [found for job, found in results.items() if job[0] == name]
        counts = sorted({count for run in runs for way in WAYS for count in run[way]}, key=int)
        places = 1 if name == "bike_hourly" else 3
        rows = [
            [way, *(with_error([x[way][n] for x in runs if n in x[way]], places) for n in counts)]
            for way in WAYS
        ]
        print_table([name, *counts], rows)
    shares = [f"{found:.2f}" for job, found in results.items() if job[0] == "flips"]
    print("Share of the flipped labels that are listed:", *shares)


if __name__ == "__main__":
    main()
