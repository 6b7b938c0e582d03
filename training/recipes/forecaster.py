"""The recipe of `--model forecaster`, which `--horizon` chooses: one network for all series."""

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.recipes.base import Builder, Recipe, Settings, Setup, check_weights

_MANY_VALUES = 10_000
_VALUES_PER_ENTROPY = 4_000  # the KL term is divided by the values, and the rates must not vanish


def defaults(config: RunConfig, dataset: Dataset) -> Settings:
    """Returns settings under which the time hardly depends on the number of series."""
    if config.likelihood not in (None, "quantile"):
        raise UserError("The forecaster's likelihood is quantile. Leave out --likelihood.")
    if config.entropy_weight == "auto":
        raise UserError("The forecaster needs a number for --entropy-weight, not auto.")
    return {
        "hidden": (128, 128),
        "activation": "relu",
        "likelihood": "quantile",
        "rate": 0.1,
        "prior_std": 1.0,
        "entropy_weight": max(round(dataset.training_rows / _VALUES_PER_ENTROPY), 1),
        "epochs": 14 if dataset.training_rows > _MANY_VALUES else 8,
        "batch_size": 64,
        "learning_rate": 8e-3,
        "beta_2": 0.99,
        "weight_decay": 0.05,
        "keep_best": False,
    }


def builder(config: RunConfig, dataset: Dataset, setup: Setup) -> Builder:
    """Builds the network for the windows that the data set describes."""
    from keras_lbd.models.zoo.forecaster import WindowEncoder, forecasting_network
    from keras_lbd.training.data.windows import independent_examples

    assert dataset.spec.series is not None
    encoder = WindowEncoder(**dataset.spec.series["encoder"])
    check_weights([encoder.context, *(config.hidden or ()), encoder.horizon])
    examples = independent_examples(dataset.training_rows, encoder.horizon)
    options: Settings = {**setup.options, "num_examples": examples}
    return lambda: forecasting_network(encoder, **options)


RECIPE = Recipe(
    "forecaster",
    "Forecasts time series, with an interval for each step ahead. --horizon chooses it.",
    ("forecasting",),
    builder,
    defaults,
    learns_from="a table of series, and --horizon",
)
