"""The recommender beside Mult-VAE, EASE and popularity, on the same held-out users."""

from typing import Any

import numpy as np
from harness import data_folder, print_table, results_of, with_error

from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.evaluation.ranking import HEADLINE, user_metrics

FILES = {"Last.fm": "lastfm_user_artists.tsv.gz", "CiteULike-a": "citeulike_a.csv.gz"}
OTHER_WEIGHTS = {"Last.fm": (0.0, 0.003, 0.3), "CiteULike-a": ()}
_METRICS = (HEADLINE, "recall_at_20", "recall_at_50")
_RIVAL = "Mult-VAE (`standard`)"


def measure(name: str, strategy: str, entropy_weight: float | None) -> dict[str, Any]:
    """Each test user's metrics, for the model and, once, for the baselines."""
    from keras_lbd.layers.graph import dropout_layers
    from keras_lbd.training.evaluation.ranking_baselines import baseline_scorers
    from keras_lbd.training.fitting import fit_model
    from keras_lbd.training.plan import make_plan
    from keras_lbd.training.tasks.ranking import by_user, hidden_items

    path = str(data_folder() / "interactions" / FILES[name])
    config = RunConfig(path, model="recommender", dropout=strategy, entropy_weight=entropy_weight)
    plan = make_plan(config, load_dataset(config))
    model, held_out = fit_model(plan)
    result = {"validation": held_out[HEADLINE], "rate": float(dropout_layers(model)[0].rate.mean())}
    if entropy_weight is not None:  # tried on validation users only
        return result
    test, (fold,) = hidden_items(plan.dataset.test.x), plan.folds
    found = {"`lbd`" if strategy == "lbd" else _RIVAL: by_user(model, test)}
    if strategy != "lbd":
        validation = hidden_items(plan.features[fold.validation])
        for baseline, scorer in baseline_scorers(plan.features[fold.fit], validation).items():
            found[baseline] = user_metrics(scorer, *test)
    return result | {"test": {k: {m: v[m].tolist() for m in _METRICS} for k, v in found.items()}}


def main() -> None:
    jobs: list[Any] = [(name, strategy, None) for name in FILES for strategy in ("lbd", "standard")]
    jobs += [(name, "lbd", weight) for name in FILES for weight in OTHER_WEIGHTS[name]]
    results = results_of("recommenders", measure, jobs)
    for name in FILES:
        runs = {job[1:]: result for job, result in results.items() if job[0] == name}
        tests = {k: v for run in runs.values() for k, v in run.get("test", {}).items()}
        rows = []
        for model, found in tests.items():
            gaps = np.subtract(found[HEADLINE], tests.get(_RIVAL, found)[HEADLINE])
            means = (f"{np.mean(found[metric]):.4f}" for metric in _METRICS)
            rows.append([model, *means, with_error(gaps.tolist(), 4) if gaps.any() else ""])
        print_table([name, "NDCG@100", "Recall@20", "Recall@50", "NDCG less Mult-VAE's"], rows)
        rows = [
            [*job, f"{run['rate']:.3f}", f"{run['validation']:.4f}"] for job, run in runs.items()
        ]
        print_table(["Strategy", "--entropy-weight", "Mean rate", "Validation NDCG@100"], rows)


if __name__ == "__main__":
    main()
