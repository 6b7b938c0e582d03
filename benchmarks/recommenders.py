"""The recommender and its two parts beside Mult-VAE, EASE and popularity, on the same users."""

from collections import defaultdict
from typing import Any, cast

import numpy as np
from harness import Job, data_folder, print_table, results_of, with_error

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.evaluation.ranking import HEADLINE, Scorer, baseline_scorers, user_metrics

FILES = {"Last.fm": "lastfm_user_artists.tsv.gz", "CiteULike-a": "citeulike_a.csv.gz"}
OTHER_WEIGHTS = {"Last.fm": (0.0, 0.03), "CiteULike-a": ()}
SEEDS = range(3)
_METRICS = (HEADLINE, "recall_at_20", "recall_at_50")
_RIVALS = ("ease", "`standard` alone", "the term alone")  # the second is Mult-VAE
_LINEAR = "linear"
# `mc` has the mixture posterior at a fixed rate, so it shows what learning the rates adds.
_STRATEGIES = ("lbd", "mc", "standard")


def measure(name: str, strategy: str, entropy_weight: float | None, seed: int) -> dict[str, Any]:
    """Each test user's metrics, for a VAE with and without the linear term, or for no VAE."""
    from keras_lbd.layers.graph import dropout_layers
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan
    from keras_lbd.training.tasks.ranking import by_user, hidden_items

    config = RunConfig(
        str(data_folder() / "interactions" / FILES[name]),
        model="recommender",
        dropout="lbd" if strategy == _LINEAR else strategy,
        entropy_weight=entropy_weight,
        seed=seed,
    )
    plan = make_plan(config, load_dataset(config))
    test, (fold,) = hidden_items(plan.dataset.test.x), plan.rows.folds
    validation = hidden_items(plan.rows.features[fold.validation])
    if strategy == _LINEAR:
        scorers = linear_scorers(plan.rows.features[fold.fit], validation, plan.config.neighbours)
        return {"test": {k: listed(user_metrics(v, *test)) for k, v in scorers.items()}}

    model, found = cast(Any, fit_model(plan)[0]), {}
    is_tested = entropy_weight is None  # other weights are tried on validation users only
    if is_tested:
        found[f"`{strategy}` with the term"] = listed(by_user(model, test))
    model.linear_term.clear()  # the VAE trains alike with `--neighbours 0`
    if is_tested:
        found[f"`{strategy}` alone"] = listed(by_user(model, test))
    return {
        "test": found,
        "validation": float(by_user(model, validation)[HEADLINE].mean()),
        "rate": float(dropout_layers(model)[0].rate.mean()),
    }


def linear_scorers(x: Any, validation: Any, neighbours: Any) -> dict[str, Scorer]:
    """The baselines, and the linear term with no VAE."""
    from keras import ops

    from keras_lbd.models.zoo.linear_term import LinearTerm

    term = LinearTerm(x.shape[1], neighbours)
    term.fit(x)

    def scores(shown: Any) -> np.ndarray:
        return ops.convert_to_numpy(term.scores(ops.convert_to_tensor(shown.toarray())))

    return {"the term alone": scores} | baseline_scorers(x, validation)


def listed(by_user: dict[str, np.ndarray]) -> dict[str, list[float]]:
    return {metric: by_user[metric].tolist() for metric in _METRICS}


def print_test_users(name: str, runs: dict[Job, dict[str, Any]]) -> None:
    """A user's score is their mean over the seeds, and the standard error is over the users."""
    by_model: dict[str, dict[int, Any]] = defaultdict(dict)
    for (*_, seed), run in runs.items():
        for model, found in run["test"].items():
            by_model[model][seed] = [found[metric] for metric in _METRICS]
    rows = []
    for model, seeds in by_model.items():
        own = np.array(list(seeds.values()))  # seeds, metrics, users
        gaps = []
        for rival in (by_model.get(each, {}) for each in _RIVALS):
            paired = [np.subtract(seeds[s][0], rival[s][0]) for s in seeds if s in rival]
            is_other = paired and rival is not seeds
            gaps.append(with_error(np.mean(paired, axis=0).tolist(), 4) if is_other else "")
        means = (f"{mean:.4f}" for mean in own.mean(axis=(0, 2)))
        by_seed = ", ".join(f"{mean:.4f}" for mean in own[:, 0].mean(axis=1))
        rows.append([model, *means, *gaps, by_seed])
    headers = "NDCG@100", "Recall@20", "Recall@50", *(f"Gap to {each}" for each in _RIVALS)
    print_table([name, *headers, "NDCG by seed"], rows)


def main() -> None:
    settings: list[Any] = [(name, s, None) for name in FILES for s in _STRATEGIES]
    settings += [(name, "lbd", weight) for name in FILES for weight in OTHER_WEIGHTS[name]]
    jobs = [(name, _LINEAR, None) for name in FILES] + settings
    results = results_of("recommenders", measure, [(*job, seed) for seed in SEEDS for job in jobs])
    for name in FILES:
        print_test_users(name, {job: run for job, run in results.items() if job[0] == name})
    rows = []
    for setting in settings:
        runs = [run for job, run in results.items() if job[:3] == setting]
        figures = (with_error([run[key] for run in runs]) for key in ("rate", "validation"))
        rows.append([*setting, *figures])
    headers = "Mean rate", "The VAE's validation NDCG@100"
    print_table(["Set", "Strategy", "--entropy-weight", *headers], rows)


if __name__ == "__main__":
    main()
