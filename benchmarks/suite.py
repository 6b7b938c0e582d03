"""The ten tables of the suite, with their targets."""

import numpy as np
import pandas as pd
from harness import data_folder

from keras_lbd.training.config.run_config import RunConfig

_MAX_TRAINING_ROWS = 8000

TARGETS = {
    "german_credit": "default",
    "cardiotocography": "NSP",
    "hpc_jobs": "class",
    "satellite": "Class",
    "magic_telescope": "Class",
    "credit_default": "default",
    "ames": "Sale_Price",
    "abalone": "rings",
    "nmes_visits": "visits",
    "bike_hourly": "cnt",
}
REGRESSIONS = ("ames", "abalone", "nmes_visits", "bike_hourly")


def task_of(name: str) -> str:
    """Names the task, since satellite's class codes have a gap, and so would pass for numbers."""
    return "regression" if name in REGRESSIONS else "classification"


def config_of(name: str, split: int = 0) -> RunConfig:
    """Gives the config of `lbd train FILE --target COLUMN --task TASK --split-seed SPLIT`."""
    file = data_folder() / "suite" / f"{name}.csv.gz"
    return RunConfig(str(file), target=TARGETS[name], task=task_of(name), split_seed=split)


def rows_of(name: str, split: int, noise: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Gives 70% of the distinct rows to train on, at most 8,000, and the other 30% to test on.

    `noise` is how many useless Gaussian columns to add.
    """
    rows = pd.read_csv(config_of(name).data, keep_default_na=False, na_values=[""])
    rows = rows.drop_duplicates(rows.columns.drop(TARGETS[name])).sample(frac=1, random_state=split)
    useless = np.random.default_rng(split).normal(size=(len(rows), noise))
    rows = rows.join(pd.DataFrame(useless, rows.index).add_prefix("noise_"))
    end = round(0.7 * len(rows))
    return rows[: min(end, _MAX_TRAINING_ROWS)], rows[end:]
