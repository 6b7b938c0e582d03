"""`--prune` on MNIST beside two other ways to the same size."""

import random
from dataclasses import replace
from typing import Any

import numpy as np
from harness import print_table, results_of, with_error
from kept_models import images_config, kept_model

from keras_lbd.training.data.sources import load_dataset

SHARE, SEEDS = 0.86, (0,)
WAYS = ("whole", "learned rates", "magnitude", "trained small")


def fitted(way: str, seed: int) -> tuple[Any, Any]:
    """Gives the model and its test rows. All ways have the same recipe and calibration."""
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan, with_defaults

    config = images_config("mnist", hidden=(300, 100), seed=seed)
    dataset = load_dataset(config)
    pruned, _ = with_defaults(replace(config, prune=SHARE), dataset)
    config = replace(pruned, prune=None)
    if way in ("whole", "learned rates"):
        return kept_model(f"mnist {way} {seed}", config if way == "whole" else pruned), dataset.test
    from keras_lbd.models.pruning import Chain, Search, cut

    learned = kept_model(f"mnist learned rates {seed}", pruned)
    widths = [site.units for site in Chain.of(learned).sites]
    plan = make_plan(config, dataset)
    epochs = plan.config.epochs or 0
    random.seed(seed)
    if way == "magnitude":
        epochs //= 2
        whole: Any = fit_model(replace(plan, config=replace(plan.config, epochs=epochs)))[0]
        kernels = [x.kernel.numpy() for x in whole.network.layers if hasattr(x, "kernel")]
        scores = [np.linalg.norm(kernel, axis=1) for kernel in kernels]  # of the weights out
    else:
        whole = plan.build()
        scores = [np.reshape(dataset.train.x, (-1, 784)).std(axis=0), np.ones(300), np.ones(100)]
    search = Search(whole, 1 - SHARE, 1, 1.0)
    for mask, score in zip(search.masks, scores, strict=True):  # all open, in that order
        mask.offsets.assign((6 + 2 * score / score.max()) / mask.gain)

    def build() -> Any:
        small = cut(whole, search, widths)
        for layer in small.network.layers:
            if way == "trained small" and hasattr(layer, "kernel"):
                layer.kernel.assign(layer.kernel_initializer(layer.kernel.shape))
        return small

    plan = replace(plan, build=build, config=replace(plan.config, epochs=epochs))
    return fit_model(plan)[0], dataset.test


def measure(way: str, seed: int) -> dict[str, Any]:
    from keras_lbd.models.pruning import Chain
    from keras_lbd.training.tasks import task_of

    model, test = fitted(way, seed)
    widths = "-".join(str(site.units) for site in Chain.of(model).sites)
    weights = sum(np.prod(x.shape) for x in model.weights if x.name == "kernel")
    share = float(weights / (784 * 300 + 300 * 100 + 100 * 10))
    return task_of(model).score(model, test).metrics | {"widths": widths, "share": share}


def main() -> None:
    results = results_of("pruning", measure, [(way, seed) for seed in SEEDS for way in WAYS])
    rows = []
    for way in WAYS:
        runs = [run for job, run in results.items() if job[0] == way]
        scores = (with_error([run[name] for run in runs], 4) for name in ("accuracy", "nll"))
        sizes = (
            " and ".join(dict.fromkeys(run["widths"] for run in runs)),
            with_error([run["share"] for run in runs]),
        )
        rows.append([way, *sizes, *scores])
    print_table(["MNIST", "Units", "Share of weights", "Accuracy", "NLL"], rows)


if __name__ == "__main__":
    main()
