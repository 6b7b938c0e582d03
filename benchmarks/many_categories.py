"""Error on a table of 600 shops, and the cost of encoding one of 10,000."""

import resource

import numpy as np
import pandas as pd
from harness import print_table, results_of

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset

ROWS_PER_SHOP, SHOP_STD = 20, 10


def sales(shops: int) -> pd.DataFrame:
    """Each shop has its own mean, with noise of 1 around it. `x` says nothing."""
    random = np.random.default_rng(1)  # with 0, the split would undo the shuffle
    shop = random.permutation(np.repeat(np.arange(shops), ROWS_PER_SHOP))
    means, (x, noise) = random.normal(0, SHOP_STD, shops), random.normal(size=(2, len(shop)))
    return pd.DataFrame({"shop": [f"s{i}" for i in shop], "x": x, "y": means[shop] + noise})


def measure(shops: int, trains: bool) -> dict[str, float]:
    """Encodes the table with default flags, and if it `trains`, scores known and unseen shops."""
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan

    config = RunConfig("shops.csv", target="y")
    plan = make_plan(config, load_dataset(config, sales(shops)))
    found = {
        "features": plan.rows.features.shape[1],
        "features, MB": plan.rows.features.nbytes / 1e6,
        "peak memory so far, MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
    }
    if not trains:
        return found
    model, test = fit_model(plan)[0], plan.test_rows
    evaluation = plan.task.evaluate(model, test, None, plan.rows, plan.config)
    found |= {name: evaluation.scores.metrics[name] for name in ("rmse", "coverage")}
    found |= {f"{name} rmse": evaluation.others[name]["rmse"] for name in ("linear", "boosting")}
    assert isinstance(test.x, dict)
    test.x["shop"] = test.x["shop"] + " (new)"
    unseen = plan.task.score(model, test).metrics
    return found | {f"unseen {name}": unseen[name] for name in ("rmse", "coverage")}


def main() -> None:
    runs = results_of("many_categories", measure, [(600, False), (10_000, False), (600, True)])
    names = list(dict.fromkeys(name for run in runs.values() for name in run))
    lines = [
        [name, *(f"{x[name]:.4g}" if name in x else "" for x in runs.values())] for name in names
    ]
    print_table(["Shops", *(f"{shops:,}{', trained' * trains}" for shops, trains in runs)], lines)


if __name__ == "__main__":
    main()
