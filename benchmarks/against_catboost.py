"""The suite's tables beside default CatBoost: as they are, with noise, and with parts left out."""

import time
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from harness import print_table, results_of
from novelty_tables import judged, print_novelty
from scipy.stats import gmean
from sklearn.metrics import log_loss, root_mean_squared_error
from suite import REGRESSIONS, TARGETS, rows_of, task_of

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import TABLE_IN_MEMORY, load_dataset

SPLITS = (3, 4, 5)  # no default was chosen on them
SMALLER = ("hpc_jobs", "bike_hourly", "abalone", "german_credit", "cardiotocography")
NOISE_COLUMNS = 30
FIXED_RATES = {f"mc:{rate}": {"dropout": "mc", "rate": rate} for rate in (0.05, 0.1, 0.2, 0.5)}
VARIANTS: dict[str, dict[str, Any]] = {
    "lbd": {},
    "no gates": {"gates": False},
    "no steering": {"entropy_weight": 4},
    **FIXED_RATES,
}


def catboost_error(name: str, train: pd.DataFrame, test: pd.DataFrame) -> float:
    """Fits CatBoost with its default settings."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    target = TARGETS[name]
    x, new = (rows.drop(columns=target) for rows in (train, test))
    texts = list(x.select_dtypes(exclude="number"))
    kind = CatBoostRegressor if name in REGRESSIONS else CatBoostClassifier
    model = kind(cat_features=texts, verbose=False, allow_writing_files=False).fit(x, train[target])
    if name in REGRESSIONS:
        return root_mean_squared_error(test[target], model.predict(new))
    return log_loss(test[target], model.predict_proba(new), labels=model.classes_)


def measure(name: str, split: int, noise: int, variant: str) -> dict[str, Any]:
    """Gives the log loss or RMSE on the test rows, and the wall time to fit and score."""
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan

    train, test = rows_of(name, split, noise)
    started = time.perf_counter()
    if variant == "catboost":
        return {"error": catboost_error(name, train, test), "time": time.perf_counter() - started}
    settings = {"target": TARGETS[name], "task": task_of(name), **VARIANTS[variant]}
    config = RunConfig(TABLE_IN_MEMORY, **settings)
    plan = make_plan(config, load_dataset(config, train, test))
    model, held_out = fit_model(plan)
    with model.predictor.predicting_once():  # as a run scores its test rows
        metrics = plan.task.score(model, plan.dataset.test).metrics
    found = {
        "error": metrics["rmse" if name in REGRESSIONS else "nll"],
        "coverage": metrics.get("coverage") or metrics["set_coverage"],
        "held_out_nll": held_out["nll"],
        "time": time.perf_counter() - started,
    }
    if variant != "lbd" or noise:
        return found
    return found | {"novelty": judged(model, plan.dataset, plan.task.metrics)}


def print_suite(runs: dict[Any, Any]) -> None:
    """Shows each table's means over the splits."""

    def mean(figure: str, name: str, variant: str) -> float:
        return float(np.mean([runs[name, split, 0, variant][figure] for split in SPLITS]))

    rows, ratios = [], []
    for name in TARGETS:
        ours, theirs = (mean("error", name, variant) for variant in ("lbd", "catboost"))
        ratios.append(ours / theirs)
        coverage = mean("coverage", name, "lbd")
        rows.append([name, f"{ours:.5g}", f"{theirs:.5g}", f"{ratios[-1]:.3f}", f"{coverage:.3f}"])
    rows.append(["Geometric mean", "", "", f"{gmean(ratios):.3f}", ""])
    print_table(["Table", "`lbd`", "CatBoost", "Ratio", "90% coverage"], rows)
    ours, theirs = (sum(mean("time", t, each) for t in TARGETS) for each in ("lbd", "catboost"))
    print(f"Wall time over CatBoost's, which counts only with --jobs 1: {ours / theirs:.1f}\n")


def print_ratios(title: str, names: tuple[str, ...], ratios: dict[str, list[float]]) -> None:
    """Shows a row for each variant, which ends in its geometric mean."""
    rows = [[label, *(f"{x:.3f}" for x in [*each, gmean(each)])] for label, each in ratios.items()]
    print_table([title, *names, "Geometric mean"], rows)


def main() -> None:
    first = SPLITS[0]
    jobs = [(t, split, 0, v) for split in SPLITS for t in TARGETS for v in ("lbd", "catboost")]
    jobs += product(SMALLER, SPLITS, [NOISE_COLUMNS], ("lbd", "catboost", "no gates"))
    jobs += [(t, first, 0, v) for v in list(VARIANTS)[1:] for t in SMALLER]
    runs = results_of("against_catboost", measure, jobs)
    print_suite(runs)
    print_novelty({t: [runs[t, split, 0, "lbd"]["novelty"] for split in SPLITS] for t in TARGETS})

    def ratios(variant: str, rival: str, noise: int, splits: Any = (first,)) -> list[float]:
        errors = (
            [np.mean([runs[t, split, noise, x]["error"] for split in splits]) for t in SMALLER]
            for x in (variant, rival)
        )
        return list(np.divide(*errors))

    noisy = {v: ratios(v, "catboost", NOISE_COLUMNS, SPLITS) for v in ("lbd", "no gates")}
    print_ratios("With noise, over CatBoost", SMALLER, noisy)
    for name in SMALLER:
        fixed = (runs[name, first, 0, variant] for variant in FIXED_RATES)
        runs[name, first, 0, "mc:tuned"] = min(fixed, key=lambda run: run["held_out_nll"])
    rivals = ("no gates", "no steering", "mc:tuned")
    print_ratios("`lbd` over", SMALLER, {v: ratios("lbd", v, 0) for v in rivals})


if __name__ == "__main__":
    main()
