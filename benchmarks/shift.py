"""One LBD network beside the usual baselines, on clean and corrupted rows, with an ablation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
from harness import RESULTS, Job, print_table, results_of
from novelty_images import published
from suite import config_of

from keras_lbd.training.comparison.methods import BASELINES, METHODS
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset, Rows
from keras_lbd.training.data.sources import load_dataset

SEEDS = (0, 1, 2)
IMAGES = {
    "mlp": {"model": "mlp", "hidden": (128, 128)},
    "convnet": {"model": "convnet", "hidden": (16, 32), "epochs": 10},
}
CASES = (*IMAGES, "german_credit", "cardiotocography", "hpc_jobs")
FIXED_RATES = (0.05, 0.1, 0.2, 0.5)  # those of `mc:tuned`
TRAINING_IMAGES, TEST_IMAGES, OTHER_ROWS = 6_000, 5_000, 1_000
SWAPPED_SHARE = 0.1
COMPARED = ("lbd", "mc", "laplace", "temperature", "ensemble")
ROWS = ("", "shifted_", "other_")  # the prefixes of the metrics; clean rows have none
ABLATIONS = ("no_floor", "no_input_rates", "perturbed_validation", "fixed_entropy_weight")

# Each fit's settings. Laplace and temperature scaling take the first network of the ensemble.
FITS: dict[str, dict[str, Any]] = {
    "ensemble": {"dropout": "none"},
    **{f"mc_{rate}": {"dropout": "mc", "rate": rate} for rate in FIXED_RATES},
    "lbd": {},
    "no_floor": {"rate_floor": False},
    "no_input_rates": {"input_rate": 0},
    "perturbed_validation": {},
    "fixed_entropy_weight": {"entropy_weight": 4},
}


@cache
def dataset_of(case: str) -> Dataset:
    """Returns a table of the suite, or the first of Fashion-MNIST's images."""
    if case not in IMAGES:
        return load_dataset(config_of(case))
    whole = published("fashion_mnist")
    train, test = whole.train[:TRAINING_IMAGES], whole.test[:TEST_IMAGES]
    if case == "convnet":  # at half the size, since it is trained so many times
        train, test = (replace(rows, x=halved(rows.x)) for rows in (train, test))
    return replace(whole, train=train, test=test)


def halved(images: Any) -> np.ndarray:
    """Averages each square of four pixels."""
    return images.reshape(-1, 14, 2, 14, 2, 1).mean(axis=(2, 4)).round().astype("uint8")


def other_kinds(rows: Rows) -> Rows:
    """Corrupts the rows in ways that played no part in any choice of a default."""
    rows, random = rows[:OTHER_ROWS], np.random.default_rng(0)
    if isinstance(x := rows.x, dict):
        # A column is stuck at one row's value, or rounded to whole standard deviations.
        stuck, rounded = dict(x), dict(x)
        for name, cells in x.items():
            is_stuck = random.random(len(cells)) < 1 / 3
            stuck[name] = np.where(is_stuck, random.choice(cells), cells)
            if cells.dtype.kind == "f" and (step := np.nanstd(cells)):
                rounded[name] = np.round(cells / step) * step
        return replace(rows, x=stuck).followed_by(replace(rows, x=rounded))
    side = x.shape[1]
    coarse = np.arange(side) // (side // 7) * (side // 7)
    middle = np.arange(side) * 3 // 4 + side // 8
    is_dead = random.random((len(x), side, 1, 1)) < 1 / 4
    # Images are pixelated, enlarged by a third, or lose a quarter of their lines.
    copies = [x[:, coarse][:, :, coarse], x[:, middle][:, :, middle], np.where(is_dead, 0, x)]
    return Rows(np.concatenate(copies), np.tile(rows.y, len(copies)))


def plan_of(case: str, fit: str, seed: int, method: str = "lbd") -> Any:
    """Returns the plan that `lbd compare --folds 1` would make."""
    from keras_lbd.training.comparison.fitting import method_plan

    base = RunConfig("images.npz", **IMAGES[case]) if case in IMAGES else config_of(case)
    config = replace(base, folds=1, seed=seed, **FITS[fit])
    return method_plan(METHODS[method], config, dataset_of(case))


def with_perturbed_validation(plan: Any) -> Any:
    """Swaps some of each validation image's pixels for those of another image."""
    random, rows = np.random.default_rng(0), plan.rows.folds[0].validation
    features = plan.rows.features.copy()
    is_swapped = random.random(features[rows].shape) < SWAPPED_SHARE
    features[rows] = np.where(is_swapped, features[random.permutation(rows)], features[rows])
    return replace(plan, rows=replace(plan.rows, features=features))


def networks(case: str, fit: str, seed: int, plan: Any) -> Any:
    """Trains the plan's networks, or reads the weights that an earlier call kept."""
    from keras_lbd.training.fit.members import fit_members, make_checkpoints

    path = RESULTS / "shift_weights" / f"{case}-{fit}-{seed}.npz"
    if path.exists():
        members = [plan.build() for _ in plan.rows.folds]
        with np.load(path) as stored:
            for number, member in enumerate(members):
                member.set_weights([stored[f"{number}_{i}"] for i in range(len(member.weights))])
        return members, plan.build() if len(members) > 1 else members[0], make_checkpoints(plan)
    is_perturbed = fit == "perturbed_validation"
    members, network = fit_members(with_perturbed_validation(plan) if is_perturbed else plan)
    weights = {
        f"{number}_{index}": weight
        for number, member in enumerate(members)
        for index, weight in enumerate(member.get_weights())
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path.with_suffix(".part.npz"), **weights)
    path.with_suffix(".part.npz").replace(path)
    return members, network, make_checkpoints(plan)


def fitted(case: str, fit: str, seed: int, method: str, **settings: Any) -> tuple[Any, ...]:
    """Returns a method's plan, its calibrated model, its held-out NLL and its distance term."""
    from keras_lbd.training.comparison.fitting import MethodFitter

    plan = plan_of(case, fit, seed, method)
    plan = replace(plan, config=replace(plan.config, **settings))
    fitter = MethodFitter(METHODS[method], {}, plan, partial(networks, case, fit, seed))
    model, held_out = fitter.fit()
    return plan, model, held_out["nll"], fitter.detector


def tuned_rate(case: str) -> float:
    """Returns the fixed rate with the lowest NLL on the first seed's held-out rows."""
    path = RESULTS / "shift_weights" / f"{case}-rate.txt"
    if not path.exists():
        nlls = {r: fitted(case, f"mc_{r}", 0, "mc", unfamiliar_share=0)[2] for r in FIXED_RATES}
        path.write_text(str(min(nlls, key=nlls.__getitem__)))
    return float(path.read_text())


def measure(case: str, row: str, seed: int) -> dict[str, Any]:
    """Scores one method as `lbd compare --shift` does."""
    from keras_lbd.layers.graph import dropout_layers
    from keras_lbd.training.comparison.scoring import Scorer, shifted_means

    fit, method = (row, "lbd") if row in ABLATIONS else (row, row)
    if row == "mc":
        fit = f"mc_{tuned_rate(case)}"
    elif row in BASELINES:
        fit = "ensemble"
    plan, model, held_out_nll, detector = fitted(case, fit, seed, method)
    scorer = Scorer(model, plan, detector)
    curves = scorer.shifted()
    other = replace(plan.dataset, test=other_kinds(plan.dataset.test))
    of_other = Scorer(model, replace(plan, dataset=other), detector).clean()
    return (
        scorer.clean()
        | shifted_means(curves)
        | {
            **{f"other_{name}": value for name, value in of_other.items()},
            "held_out_nll": held_out_nll,
            "rates": [float(layer.rate.mean()) for layer in dropout_layers(model)],
            "curves": curves,
        }
    )


class Table:
    """The finished jobs of one data set, on the seeds that all of `rows` have."""

    def __init__(self, results: dict[Job, Any], case: str, rows: Sequence[str]) -> None:
        self._results, self._case = results, case
        self.seeds = [x for x in SEEDS if all((case, row, x) in results for row in rows)]

    def mean(self, row: str, name: str) -> float:
        """Returns a metric's mean over the seeds."""
        return float(np.mean([self._results[self._case, row, x][name] for x in self.seeds]))

    def nlls(self, row: str, distance: str) -> np.ndarray:
        """Returns the NLL of each kind of rows, `with` or `without` the distance term."""
        return np.array([self.mean(row, f"{kind}nll_{distance}_distance") for kind in ROWS])


def figures(values: Any) -> list[str]:
    return [f"{value:.3f}" for value in values]


def print_ratios(tables: dict[str, Table], ours: str, theirs: str) -> None:
    """Prints LBD's NLL over the best single network's, and over the ensemble's."""
    lines = []
    for case, table in tables.items():
        best = np.min([table.nlls(row, theirs) for row in ("mc", "laplace", "temperature")], axis=0)
        ratios = (table.nlls("lbd", ours) / x for x in (best, table.nlls("ensemble", theirs)))
        lines.append([case, len(table.seeds), *figures(np.concatenate(list(ratios)))])
    print(f"LBD {ours} the distance term, and the others {theirs} it:\n")
    others = ("Shifted", "Other")
    print_table(["Data", "Seeds", "Best single: clean", *others, "Ensemble: clean", *others], lines)


def print_methods(tables: dict[str, Table]) -> None:
    """Prints each method's figures, with the distance term for LBD alone."""
    lines = []
    for (case, table), row in product(tables.items(), COMPARED):
        nlls = table.nlls(row, "with" if row == "lbd" else "without")
        accuracies = (table.mean(row, name) for name in ("accuracy", "shifted_accuracy"))
        lines.append([case, f"`{row}`", *figures([*nlls, *accuracies])])
    print_table(["Data", "Method", "NLL: clean", "Shifted", "Other", "Accuracy", "Shifted"], lines)


def print_ablation(results: dict[Job, Any]) -> None:
    """Prints each variant's NLL over the default's."""
    lines = []
    for row, case in product(("no_distance", *ABLATIONS), CASES):
        variant, distance = ("lbd", "without") if row == "no_distance" else (row, "with")
        if (table := Table(results, case, ("lbd", variant))).seeds:
            ratios = table.nlls(variant, distance) / table.nlls("lbd", "with")
            lines.append([row.replace("_", " "), case, len(table.seeds), *figures(ratios)])
    print_table(["Variant", "Data", "Seeds", "Clean", "Shifted", "Other"], lines)


def main() -> None:
    rows = dict.fromkeys(CASES, (*COMPARED, "no_floor")) | {"mlp": (*COMPARED, *ABLATIONS)}
    jobs = [(case, row, seed) for seed in SEEDS for case in CASES for row in rows[case]]
    results = results_of("shift", measure, jobs)
    tables = {case: x for case in CASES if (x := Table(results, case, COMPARED)).seeds}
    for ours, theirs in (("with", "without"), ("with", "with"), ("without", "without")):
        print_ratios(tables, ours, theirs)
    print_methods(tables)
    print_ablation(results)


if __name__ == "__main__":
    main()
