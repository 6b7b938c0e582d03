"""Whether --max-error and --min-recall hold, and how many rows they accept beside MAPIE.

It needs the `benchmarks` group.
"""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from harness import data_folder, print_table, results_of
from scipy import stats
from scipy.special import expit, ndtr

from keras_lbd.models.posthoc.risk import Bounds, RiskControl, score_of
from keras_lbd.models.posthoc.risk_counts import Design, class_counts, number_counts
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.fit.members import fit_model
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.trained import TrainedModel

DRAWS, CONFIDENCE = 500, 0.9

# Simulated scores, for which the true risk of any threshold is known.

SIMULATIONS = {
    "independent": "Independent rows",
    "few": "300 rows",
    "overconfident": "A model that is twice too sure",
    "flat": "Scores that say nothing, and an error just over the bound",
    "groups": "100 groups that err together",
    "weights": "Weights that are larger for harder rows",
    "numbers": "A regressor",
}


def scores(kind: str, rows: int, random: np.random.Generator) -> tuple[Any, ...]:
    """Each row's predicted probability of class 1, its true one, its group and its weight."""
    logits, groups, weights = random.normal(-1, 3, rows), None, None
    truth = expit(logits)
    if kind == "overconfident":
        logits = 2 * logits
    elif kind == "flat":
        truth = np.where(logits > 0, 0.948, 0.052)
    elif kind == "groups":
        groups = np.arange(rows) // 30
        truth = expit(logits + random.normal(0, 2, groups.max() + 1)[groups])
    elif kind == "weights":
        weights = random.lognormal(0, 0.7, rows) / (1 + np.abs(logits))
    return expit(logits), truth, groups, weights


def simulate(kind: str) -> dict[str, float]:
    """The share of draws in which each bound is false, and the mean share that is accepted."""
    random, found = np.random.default_rng(0), []
    rows, bound = 300 if kind == "few" else 3000, 0.05
    new, truth, _, counted = scores(kind, 60_000 if kind == "flat" else 600_000, random)
    counted = np.ones(len(new)) if counted is None else counted
    score, wrong = np.maximum(new, 1 - new), np.where(new > 0.5, 1 - truth, truth)
    if kind == "numbers":
        score = -random.lognormal(0, 0.5, len(new))
        wrong = 2 * ndtr(2 / (1.3 * score))  # the noise is 1.3 times the predicted one
    order, rising = np.argsort(-score), np.argsort(new)
    risk = np.cumsum((counted * wrong)[order]) / np.cumsum(counted[order])
    missed = np.r_[0, np.cumsum((counted * truth)[rising])] / (counted @ truth)
    falling, new = -score[order], new[rising]
    for _ in range(DRAWS):
        if kind == "numbers":
            std = random.lognormal(0, 0.5, rows)
            stored = number_counts(
                {"mean": np.ones(rows), "std": std}, random.normal(1, 1.3 * std), Design(rows)
            )
        else:
            p, truth, groups, weights = scores(kind, rows, random)
            y = (random.random(rows) < truth).astype(int)
            stored = class_counts(np.c_[1 - p, p], y, Design(rows, weights, groups))
        control = RiskControl(stored, Bounds(bound, 2, min_recall=1 - bound, recall_class=1))
        count = np.searchsorted(falling, -control.accept_threshold(), side="right")
        misses = np.nan
        if kind != "numbers":
            misses = float(missed[np.searchsorted(new, control.recall_threshold())] > bound)
        found.append([count > 0 and risk[count - 1] > bound, count / len(risk), misses])
    best = np.flatnonzero(risk <= bound)
    names = ("error_fails", "accepted", "recall_fails")
    return dict(zip(names, np.mean(found, axis=0).tolist(), strict=True)) | {
        "possible": float(best[-1] + 1) / len(risk) if len(best) else 0.0
    }


# Whole runs on made-up tables, whose delivered model is scored on 20,000 fresh rows.

RUNS = {  # each with its number of seeds
    "ensemble": ("Five classifiers", 1),
    "single": ("One classifier", 1),
    "number": ("Five regressors", 1),
    "constant": ("Five regressors with constant noise", 1),
    "groups": ("New groups", 1),
    "time": ("Later rows, with drift", 1),
}
RUN_BOUNDS, RUN_RECALLS = (0.02, 0.05, 0.1), (0.5, 0.8, 0.95)
TOLERANCES = {"number": 1.5, "constant": 2.2}


def made_up(kind: str, rows: int, seed: int, is_new: bool = False) -> tuple[pd.DataFrame, Any]:
    """A table, and each row's true probability of class 1, or its true mean and noise."""
    random = np.random.default_rng([seed, is_new])
    x = random.normal(size=(rows, 6))
    table, signal = pd.DataFrame(x).add_prefix("x"), 3 * x[:, 0] + 2 * x[:, 1] * x[:, 2] - 1
    if kind in ("number", "constant"):
        noise = 0.7 * np.exp(x[:, 3] / 2)
        return table.assign(y=random.normal(signal, noise)), (signal, noise)
    if kind == "groups":
        groups = np.arange(rows) // 10
        signal = signal + random.normal(0, 1.5, groups.max() + 1)[groups]
        table["customer_id"] = [f"{'new' if is_new else 'c'}{each}" for each in groups]
    if kind == "time":
        years = np.linspace(3.2, 4, rows) if is_new else np.linspace(0, 4, rows)  # as the test rows
        signal = signal + 0.4 * years * x[:, 3]
        table["date"] = np.datetime64("2020-01-01") + (365 * years).astype(int)
    return table.assign(y=(random.random(rows) < expit(signal)).astype(int)), expit(signal)


def delivered(kind: str, seed: int) -> dict[str, Any]:
    """For each bound and each way to predict, the true risk over the bound, and the share."""
    settings = {
        "single": {"folds": 1},
        "number": {"likelihood": "heteroscedastic"},
        "groups": {"split_by": "customer_id"},
        "time": {"split_by": "date"},
    }.get(kind, {})
    config = RunConfig("table", target="y", seed=seed, hidden=(32, 32), epochs=6, **settings)
    dataset = load_dataset(config, made_up(kind, 5000, seed)[0])
    model = fit_model(make_plan(config, dataset))[0]
    new, truth = made_up(kind, 20_000, seed, is_new=True)
    x = TrainedModel(model)._read_labelled(new, config.table_options())[0].x
    found: dict[str, Any] = {"error": [], "accepted": [], "missed": []}
    for one_pass in (False, True):
        result = model.predict_distribution(x, one_pass=one_pass)
        for bound in RUN_BOUNDS:
            if isinstance(truth, tuple):
                offset, accepted = result.mean - truth[0], result.accept(bound, TOLERANCES[kind])
                wrong = sum(ndtr((side * offset - TOLERANCES[kind]) / truth[1]) for side in (-1, 1))
            else:
                accepted = result.accept(bound)
                wrong = np.where(result.mean.argmax(axis=1), 1 - truth, truth)
            found["error"].append(float(wrong @ accepted / max(accepted.sum(), 1) / bound))
            found["accepted"].append(float(accepted.mean()))
        for recall in () if isinstance(truth, tuple) else RUN_RECALLS:
            missed = truth @ (result.decision({1: recall}) == 0) / truth.sum()
            found["missed"].append(float(missed / (1 - recall)))
    return found


# Real tables.

TABLES = {  # the file, its test file, the target, and a class to catch
    "banking77": ("text/banking77_train", "text/banking77_test", "target", None),
    "satellite": ("suite/satellite", None, "Class", None),
    "magic_telescope": ("suite/magic_telescope", None, "Class", 1),
}
TABLE_BOUNDS, TABLE_RECALL, HALVINGS = (0.02, 0.05), 0.95, 30


def plain_threshold(score: np.ndarray, is_wrong: np.ndarray, bound: float) -> float:
    """Fixed-sequence testing on 100 quantiles, from the first with rows enough to pass."""
    chosen = np.inf
    for threshold in np.quantile(score, np.linspace(0.99, 0, 100)):
        rows, wrong = np.sum(score >= threshold), np.sum(is_wrong[score >= threshold])
        if stats.binom.cdf(wrong, rows, bound) <= 1 - CONFIDENCE:
            chosen = threshold
        elif (1 - bound) ** rows <= 1 - CONFIDENCE:
            break
    return chosen


def mapie_threshold(score: np.ndarray, is_wrong: np.ndarray, bound: float, method: str) -> float:
    """The lowest threshold at which MAPIE controls the precision of "the answer is right"."""
    from mapie.risk_control import BinaryClassificationController

    controller = BinaryClassificationController(
        lambda x: np.c_[1 - x, x], "precision", 1 - bound, CONFIDENCE, fwer_method=method
    )
    with warnings.catch_warnings(action="ignore"):
        controller.calibrate(score, (~is_wrong).astype(int))
    return min(controller.valid_predict_params, default=np.inf)


def on_test_rows(result: Any, y: np.ndarray, caught: int | None) -> dict[str, Any]:
    """The run's own bounds on its test rows, and each method's on halves of their scores."""
    probabilities, found = result.network_mean.astype("float64"), dict[str, Any]()
    score, is_wrong = score_of({"mean": probabilities}), probabilities.argmax(axis=1) != y
    for bound in TABLE_BOUNDS:
        accepted, halves = result.accept(bound), []
        for seed in range(HALVINGS):
            first, second = np.array_split(np.random.default_rng(seed).permutation(len(y)), 2)
            stored = class_counts(probabilities[first], y[first], Design(len(first)))
            held = score[first], is_wrong[first], bound
            thresholds = [
                RiskControl(stored, Bounds(bound)).accept_threshold(),
                plain_threshold(*held),
                *(mapie_threshold(*held, x) for x in ("bonferroni_holm", "fixed_sequence")),
            ]
            halves.append([np.mean(score[second] >= each) for each in thresholds])
        own = accepted.mean(), is_wrong[accepted].sum() / max(accepted.sum(), 1)
        found[str(bound)] = [float(x) for x in (*own, *np.mean(halves, axis=0))]
    if caught is not None:
        is_decided = result.decision({caught: TABLE_RECALL}) == caught
        found["recall"] = [float(is_decided[rows].mean()) for rows in (y == caught, y != caught)]
    return found


def real(name: str) -> dict[str, Any]:
    """Trains with the defaults, and measures the bounds."""
    *files, target, caught = TABLES[name]
    data, test = (each and str(data_folder() / f"{each}.csv.gz") for each in files)
    config = RunConfig(data, test, target=target)
    plan = make_plan(config, load_dataset(config))
    result = fit_model(plan)[0].predict_distribution(plan.test_rows.x)
    return on_test_rows(result, plan.test_rows.y, caught)


def measure(part: str, *job: Any) -> dict[str, Any]:
    return {"simulated": simulate, "delivered": delivered, "real": real}[part](*job)


def share(value: float) -> str:
    return "" if np.isnan(value) else f"{value:.1%}"


def main() -> None:
    jobs = [("delivered", kind, seed) for kind, (_, seeds) in RUNS.items() for seed in range(seeds)]
    jobs += [*(("simulated", kind) for kind in SIMULATIONS), *(("real", x) for x in TABLES)]
    results = results_of("bounded_risk", measure, jobs)

    def of(part: str, name: str) -> list[Any]:
        return [found for job, found in results.items() if job[:2] == (part, name)]

    names = ("error_fails", "recall_fails", "accepted", "possible")
    print_table(
        ("Scores", "Error bound false", "Recall bound false", "Accepted", "At best"),
        [
            [words, *(share(found[name]) for name in names)]
            for kind, words in SIMULATIONS.items()
            for found in of("simulated", kind)
        ],
    )
    rows = []
    for kind, (words, _) in RUNS.items():
        if runs := of("delivered", kind):
            error, missed, accepted = (
                np.ravel([each[name] for each in runs]) for name in ("error", "missed", "accepted")
            )
            over = [
                f"{np.sum(x > 1)} of {x.size} ({x.max():.2f})" if x.size else ""
                for x in (error, missed)
            ]
            rows.append([words, len(runs), *over, share(accepted.mean())])
    print_table(("Model", "Runs", "Error bounds false", "Recall bounds false", "Accepted"), rows)
    tables = {name: found for name in TABLES for found in of("real", name)}
    print_table(
        ("Table", "Bound", "Accepted", "Wrong", "Ours", "Plain", "MAPIE", "MAPIE in sequence"),
        [
            [name, f"{bound:.0%}", *map(share, found[str(bound)])]
            for name, found in tables.items()
            for bound in TABLE_BOUNDS
        ],
    )
    recalls = [[name, *map(share, x["recall"])] for name, x in tables.items() if "recall" in x]
    print_table(("Table", "Caught", "False alarms"), recalls)


if __name__ == "__main__":
    main()
