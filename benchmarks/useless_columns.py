"""Three tables with 30 columns of noise added, with and without gates, beside default CatBoost."""

import numpy as np
import pandas as pd
from harness import fit_and_score, print_table, results_of
from sklearn.metrics import log_loss, root_mean_squared_error
from suite import TARGETS, rows_of

from keras_lbd.training.data.sources import TABLE_IN_MEMORY, load_dataset
from keras_lbd.training.settings.config import RunConfig

TABLES = {"hpc_jobs": "nll", "bike_hourly": "rmse", "abalone": "rmse"}
MODELS = ("catboost", "plain", "gates")
_NOISE_COLUMNS = 30


def catboost_error(train: pd.DataFrame, test: pd.DataFrame, target: str, metric: str) -> float:
    """Fits CatBoost with its default settings."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    x, new = (rows.drop(columns=target) for rows in (train, test))
    texts = list(x.select_dtypes(exclude="number"))
    kind = CatBoostClassifier if metric == "nll" else CatBoostRegressor
    model = kind(cat_features=texts, verbose=False, allow_writing_files=False).fit(x, train[target])
    if metric == "nll":
        return log_loss(test[target], model.predict_proba(new), labels=model.classes_)
    return root_mean_squared_error(test[target], model.predict(new))


def measure(name: str, model: str) -> dict[str, float]:
    """Gives the log loss or RMSE on the test rows, and our coverage."""
    train, test = rows_of(name, 0, _NOISE_COLUMNS)
    if model == "catboost":
        return {"error": catboost_error(train, test, TARGETS[name], TABLES[name])}
    config = RunConfig(
        TABLE_IN_MEMORY, target=TARGETS[name], gates=model == "gates", baselines=False
    )
    metrics = fit_and_score(config, load_dataset(config, train, test))["model"]
    coverage = metrics.get("coverage") or metrics["set_coverage"]
    return {"error": metrics[TABLES[name]], "coverage": coverage}


def main() -> None:
    runs = results_of("useless_columns", measure, [(t, model) for t in TABLES for model in MODELS])
    rows = []
    for model in MODELS[1:]:
        ratios = [runs[t, model]["error"] / runs[t, "catboost"]["error"] for t in TABLES]
        coverages = ", ".join(f"{runs[t, model]['coverage']:.2f}" for t in TABLES)
        mean = np.exp(np.log(ratios).mean())
        rows.append([model, *(f"{ratio:.2f}" for ratio in [*ratios, mean]), coverages])
    print_table(["Error over CatBoost's", *TABLES, "Geometric mean", "90% coverage"], rows)


if __name__ == "__main__":
    main()
