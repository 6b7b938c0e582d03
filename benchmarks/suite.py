"""The ten tables of the suite, with their targets."""

from harness import data_folder

from keras_lbd.training.settings.config import RunConfig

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


def config_of(name: str, split: int = 0) -> RunConfig:
    """Gives the config of `lbd train FILE --target COLUMN --split-seed SPLIT`."""
    file = data_folder() / "suite" / f"{name}.csv.gz"
    return RunConfig(str(file), target=TARGETS[name], split_seed=split)
