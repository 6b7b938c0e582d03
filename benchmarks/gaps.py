"""Uncertainty in a gap of the data: a sine beside an exact Gaussian process, and six UCI sets."""

from pathlib import Path
from typing import Any

import numpy as np
from harness import print_table, results_of, with_error
from uci import SETS, read_table

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset

SEEDS = (0, 1, 2)
COLUMNS = {"first": 0, "last": -2}  # the target comes after the last column
GRID = np.linspace(-5, 5, 1001)
ZONES = {"data": (1.1, 2.9), "gap": (0, 0.7), "outside": (3.5, 5)}  # of |x|
PICTURE = Path(__file__).parents[1] / "docs" / "images" / "gap.png"


def sine(rows: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns noisy values of sin(2x), for |x| between 1 and 3."""
    x = random.uniform(1, 3, rows) * random.choice([-1, 1], rows)
    return x[:, None], np.sin(2 * x) + random.normal(0, 0.1, rows)


def measure_sine(seed: int) -> dict[str, Any]:
    """Fits the default regressor and an exact Gaussian process to the same 200 rows."""
    import keras
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    from keras_lbd.models import mlp_regressor

    keras.utils.set_random_seed(seed)
    random = np.random.default_rng(seed)
    x, y = sine(200, random)
    model = mlp_regressor(1)
    model.compile("adam")
    model.fit(x, y, epochs=300, verbose=0)
    model.calibrate(*sine(200, random))
    ours = model.predict_distribution(GRID[:, None])
    with model.predictor.without_novelty():
        alone = model.predict_distribution(GRID[:, None])
    kernel = kernels.ConstantKernel() * kernels.RBF() + kernels.WhiteKernel()
    exact = GaussianProcessRegressor(kernel).fit(x, y)
    mean, std = exact.predict(GRID[:, None], return_std=True)
    spread = np.sqrt(std**2 - exact.kernel_.k2.noise_level)
    curves = {
        "Dropout alone": (alone.mean, alone.epistemic_std, *alone.interval(0.9)),
        "With the distance variance": (ours.mean, ours.epistemic_std, *ours.interval(0.9)),
        "Exact Gaussian process": (mean, spread, mean - 1.645 * std, mean + 1.645 * std),
    }
    lists = {name: np.array(each).tolist() for name, each in curves.items()}
    return {"curves": lists, "unfamiliar": ours.unfamiliar.tolist()}


def measure_uci(name: str, column: str) -> dict[str, dict[str, float]]:
    """Tests on the middle third of one column, after Foong et al. (2019)."""
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan

    table = read_table(name)
    order = np.argsort(table.iloc[:, COLUMNS[column]].to_numpy(), kind="stable")
    test = np.sort(order[len(order) // 3 : 2 * len(order) // 3])
    config = RunConfig(name, target="y", task="regression", baselines=False)
    plan = make_plan(config, load_dataset(config, table.drop(index=test), table.iloc[test]))
    model, _ = fit_model(plan)
    scores = {"with": plan.task.score(model, plan.test_rows).metrics}
    with model.predictor.without_novelty():
        return scores | {"without": plan.task.score(model, plan.test_rows).metrics}


def draw(result: dict[str, Any]) -> None:
    """Draws the first seed's intervals."""
    from matplotlib.figure import Figure

    figure = Figure((11, 3.5), layout="constrained")
    x, y = sine(200, np.random.default_rng(SEEDS[0]))
    each = zip(figure.subplots(1, 3, sharey=True), result["curves"].items(), strict=True)
    for axes, (name, (mean, _, lower, upper)) in each:
        axes.fill_between(GRID, lower, upper, alpha=0.25, linewidth=0, label="90% interval")
        axes.plot(GRID, mean, label="prediction")
        axes.plot(GRID, np.sin(2 * GRID), "--", color="grey", linewidth=1, label="sin(2x)")
        axes.plot(x, y, "k.", markersize=2, label="training rows")
        axes.set(title=name, xlabel="x", xlim=(-5, 5), ylim=(-3.5, 3.5))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(PICTURE, dpi=90)


def report_sine(results: list[dict[str, Any]]) -> None:
    from scipy.stats import norm

    zones = {k: (abs(GRID) >= low) & (abs(GRID) <= high) for k, (low, high) in ZONES.items()}
    truth, rows = np.sin(2 * GRID), []
    for name in results[0]["curves"]:
        mean, spread, lower, upper = np.stack([each["curves"][name] for each in results], axis=1)
        covered = norm.cdf(upper, truth, 0.1) - norm.cdf(lower, truth, 0.1)
        errors = np.sqrt(np.square(mean - truth)[:, zones["data"]].mean(axis=1))
        by_zone = [x[:, zone].mean(axis=1) for x in (spread, covered) for zone in zones.values()]
        rows.append([name, *(f"{x.min():.2f} to {x.max():.2f}" for x in (errors, *by_zone))])
    measures = [f"{x}, {zone}" for x in ("Epistemic std", "Coverage") for zone in zones]
    print_table(["", "RMSE, data", *measures], rows)
    for name, zone in zones.items():
        print(
            f"Flagged, {name}:", *(f"{np.mean(x['unfamiliar'], where=zone):.0%}" for x in results)
        )
    draw(results[0])


def main() -> None:
    if sines := results_of("sine", measure_sine, [(seed,) for seed in SEEDS]):
        report_sine(list(sines.values()))
    results = results_of("gaps", measure_uci, [(x, column) for x in SETS for column in COLUMNS])
    rows = []
    for name in SETS:
        runs = [result for (of, _), result in results.items() if of == name]
        cells = [
            with_error([sign * run[way][metric] for run in runs])
            for metric, sign in (("nll", -1), ("coverage", 1))
            for way in ("with", "without")
        ]
        rows.append([name, *cells])
    print_table(["Set", "Log-likelihood", "Without", "90% coverage", "Without"], rows)


if __name__ == "__main__":
    main()
