"""The recommender beside Mult-VAE, EASE and popularity, on the same held-out users."""

from collections import defaultdict
from typing import Any

import numpy as np
from harness import data_folder, print_table, results_of, with_error

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.evaluation.ranking import HEADLINE, user_metrics

FILES = {"Last.fm": "lastfm_user_artists.tsv.gz", "CiteULike-a": "citeulike_a.csv.gz"}
OTHER_WEIGHTS = {"Last.fm": (0.0, 0.03), "CiteULike-a": ()}
SEEDS = range(3)
_METRICS = (HEADLINE, "recall_at_20", "recall_at_50")
_RIVAL = "Mult-VAE (`standard`)"
# `mc` has the mixture posterior at a fixed rate, so it shows what learning the rates adds.
_MODELS = {"lbd": "`lbd`", "mc": "`mc`", "standard": _RIVAL}


def measure(name: str, strategy: str, entropy_weight: float | None, seed: int) -> dict[str, Any]:
    """Each test user's metrics, for the model and, once, for the baselines."""
    from keras_lbd.layers.graph import dropout_layers
    from keras_lbd.training.evaluation.ranking import baseline_scorers
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan
    from keras_lbd.training.tasks.ranking import by_user, hidden_items

    path = str(data_folder() / "interactions" / FILES[name])
    config = RunConfig(
        path, model="recommender", dropout=strategy, entropy_weight=entropy_weight, seed=seed
    )
    plan = make_plan(config, load_dataset(config))
    model, held_out = fit_model(plan)
    result = {"validation": held_out[HEADLINE], "rate": float(dropout_layers(model)[0].rate.mean())}
    if entropy_weight is not None:  # tried on validation users only
        return result
    test, (fold,) = hidden_items(plan.dataset.test.x), plan.rows.folds
    found = {_MODELS[strategy]: by_user(model, test)}
    if strategy == "standard":
        validation = hidden_items(plan.rows.features[fold.validation])
        for baseline, scorer in baseline_scorers(plan.rows.features[fold.fit], validation).items():
            found[baseline] = user_metrics(scorer, *test)
    return result | {"test": {k: {m: v[m].tolist() for m in _METRICS} for k, v in found.items()}}


def print_test_users(name: str, runs: list[dict[str, Any]]) -> None:
    """A user's score is their mean over the seeds, and the standard error is over the users."""
    by_model = defaultdict(list)
    for run in runs:
        for model, found in run.get("test", {}).items():
            by_model[model].append([found[metric] for metric in _METRICS])
    rows = []
    for model, found in by_model.items():  # seeds, metrics, users
        ndcg, rival = (np.array(x)[:, 0] for x in (found, by_model.get(_RIVAL, found)))
        gaps = ndcg.mean(axis=0) - rival.mean(axis=0)
        means = (f"{mean:.4f}" for mean in np.mean(found, axis=(0, 2)))
        by_seed = ", ".join(f"{mean:.4f}" for mean in ndcg.mean(axis=1))
        rows.append([model, *means, with_error(gaps.tolist(), 4) if gaps.any() else "", by_seed])
    headers = "NDCG@100", "Recall@20", "Recall@50", "NDCG less Mult-VAE's", "NDCG by seed"
    print_table([name, *headers], rows)


def main() -> None:
    settings: list[Any] = [(name, s, None) for name in FILES for s in _MODELS]
    settings += [(name, "lbd", weight) for name in FILES for weight in OTHER_WEIGHTS[name]]
    results = results_of("recommenders", measure, [(*s, seed) for s in settings for seed in SEEDS])
    for name in FILES:
        print_test_users(name, [run for job, run in results.items() if job[0] == name])
    rows = []
    for setting in settings:
        runs = [run for job, run in results.items() if job[:3] == setting]
        figures = (with_error([run[key] for run in runs]) for key in ("rate", "validation"))
        rows.append([*setting, *figures])
    print_table(["Set", "Strategy", "--entropy-weight", "Mean rate", "Validation NDCG@100"], rows)


if __name__ == "__main__":
    main()
