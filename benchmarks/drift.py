"""How often `lbd drift` raises a false alarm, and how often it finds a small shift."""

from typing import Any

import numpy as np
import pandas as pd
from harness import print_table, results_of

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import TABLE_IN_MEMORY, load_dataset

TRAINING_ROWS, MODELS = (500, 2000), range(4)
FRESH = {50: 50, 1000: 50, 20_000: 10}  # rows in a batch, and batches for each model
_SHIFT, _SHIFTED_BATCHES = 0.3, 34


def made_up(rows: int, random: np.random.Generator) -> pd.DataFrame:
    """Makes 20 columns: 17 correlated numbers, one of them skewed and one with gaps, and others."""
    numbers = 0.5 * random.normal(size=(rows, 1)) + 0.75**0.5 * random.normal(size=(rows, 17))
    table = pd.DataFrame(numbers).add_prefix("x")
    return table.assign(
        x15=np.exp(table["x15"]),
        x16=table["x16"].mask(random.random(rows) < 0.1),
        visits=random.poisson(0.3, rows),
        plan=random.choice(["a", "b", "c"], rows, p=[0.7, 0.29, 0.01]),
        town=[f"t{number}" for number in random.zipf(1.5, rows)],
        y=table["x0"] * table["x1"] + table["x2"] + random.normal(size=rows),
    )


def measure(rows: int, seed: int) -> dict[str, float]:
    """Trains one model, and gives the share of batches of each kind that raise an alarm."""
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan
    from keras_lbd.training.trained import TrainedModel

    random = np.random.default_rng((rows, seed))
    config = RunConfig(TABLE_IN_MEMORY, target="y", epochs=10, seed=seed)
    dataset = load_dataset(config, made_up(rows, random), made_up(100, random))
    model, _ = fit_model(make_plan(config, dataset))

    def drift(batch: pd.DataFrame) -> dict[str, Any]:
        return TrainedModel(model).drift(batch)

    def finds_shift_in(name: str) -> bool:
        batch = made_up(1000, random)
        batch[name] += _SHIFT * batch[name].std()
        return name in drift(batch)["columns"]

    shares = {
        f"False alarms, {size:,} rows": [drift(made_up(size, random))["drifted"] for _ in range(n)]
        for size, n in FRESH.items()
    }
    shares["Shift found"] = [finds_shift_in(f"x{i % 17}") for i in range(_SHIFTED_BATCHES)]
    return {name: float(np.mean(alarms)) for name, alarms in shares.items()}


def main() -> None:
    results = results_of("drift", measure, [(n, seed) for n in TRAINING_ROWS for seed in MODELS])
    names = list(next(iter(results.values())))
    rows = [
        [rows, *(f"{np.mean([results[rows, s][name] for s in MODELS]):.1%}" for name in names)]
        for rows in TRAINING_ROWS
    ]
    print_table(["Training rows", *names], rows)


if __name__ == "__main__":
    main()
