"""The image MLP on three sizes of Fashion-MNIST: learned rates beside the best fixed rate."""

from dataclasses import replace

from harness import print_table, results_of
from novelty_images import published

from keras_lbd.training.config.run_config import RunConfig

SIZES = (3_000, 15_000, 60_000)
FIXED_RATES = (0.05, 0.1, 0.2, 0.5)  # those of `mc:tuned`


def measure(rows: int, rate: float | None) -> dict[str, float]:
    """Trains `mc` at a rate, or without one `lbd`, and gives the held-out NLL and test metrics."""
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan

    dataset = published("fashion_mnist")
    config = RunConfig("images.npz", dropout="mc" if rate else "lbd", rate=rate)
    plan = make_plan(config, replace(dataset, train=dataset.train[:rows]))
    model, held_out = fit_model(plan)
    return plan.task.score(model, dataset.test).metrics | {"held_out_nll": held_out["nll"]}


def main() -> None:
    jobs = [(rows, rate) for rows in SIZES for rate in (None, *FIXED_RATES)]
    runs = results_of("against_tuned_dropout", measure, jobs)
    lines = []
    for rows in SIZES:
        _, rate = min((runs[rows, rate]["held_out_nll"], rate) for rate in FIXED_RATES)
        ours, theirs = runs[rows, None], runs[rows, rate]
        figures = ours["accuracy"], ours["nll"], theirs["nll"], ours["nll"] / theirs["nll"]
        lines.append([f"{rows:,}", *(f"{figure:.3f}" for figure in figures), rate])
    print_table(["Rows", "Accuracy", "`lbd`", "`mc:tuned`", "Ratio", "Its rate"], lines)


if __name__ == "__main__":
    main()
