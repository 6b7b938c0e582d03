"""The one description of a run. The command line makes its flags from these fields."""

import json
import math
import operator
from dataclasses import Field, asdict, dataclass, field, fields
from types import UnionType
from typing import Any, Self, get_args

import numpy as np

from keras_lbd.training.data.tables.options import TableOptions
from keras_lbd.training.errors import UserError, suggest

FORMAT_VERSION = 1

# Listed here as well as where they are built, so that a typo is caught before TensorFlow loads.
STRATEGIES = ("lbd", "mc", "concrete", "gaussian", "standard", "none")
ESTIMATORS = ("disarm", "arm", "reinforce")
MODELS = {
    "mlp": "Classifies or regresses tables, arrays and small images.",
    "convnet": "Classifies images: a VGG-style network that drops whole channels.",
    "segmenter": "Labels each pixel of an image: a small U-Net.",
    "vae": "Models images or tables without labels: encodes, generates and scores anomalies.",
    "recommender": "Ranks the items that each user has not seen, from a user-item table.",
}
OPTIMIZERS = ("adam", "rmsprop", "sgd", "ngd")

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}
_BY_DATA = " By default it suits the data."


def _setting(group: str, default: Any, text: str, **rules: Any) -> Any:
    """A field with its help text, and `choices`, or bounds: `least`, `above`, `most`, `below`."""
    return field(default=default, metadata={"group": group, "help": text, **rules})


@dataclass(frozen=True)
class RunConfig:
    """Everything that decides a run's result. `with_defaults` fills in what is left as None."""

    data: str = "digits"
    test: str | None = _setting("Data", None, "A file of test rows, in place of a held-out fifth.")
    task: str | None = _setting(
        "Data", None, "Overrules the inferred task.", choices=("classification", "regression")
    )
    manual_dir: str | None = _setting("Data", None, "A folder with a TFDS data set's files.")
    ood: str | None = _setting("Data", None, "Other data, to measure how well it is told apart.")
    ood_manual_dir: str | None = _setting("Data", None, "The same as --manual-dir, for --ood.")
    split_seed: int = _setting("Data", 0, "Chooses the test rows.", least=0, below=2**31)
    stream: bool | None = _setting(
        "Data", None, "Train from TFDS or Parquet without loading it. By default, if it is large."
    )
    image_size: int | None = _setting(
        "Data", None, "The side to which a folder's images are resized.", least=8, most=512
    )
    ignore_label: int | None = _setting("Data", None, "The label of unlabelled pixels.")

    target: str | None = _setting("Tables", None, "The column to predict.")
    drop: tuple[str, ...] = _setting("Tables", (), "A column to leave out. Repeatable.")
    type: tuple[str, ...] = _setting(
        "Tables", (), "COLUMN=number, category, boolean, date or time. Repeatable."
    )
    missing: tuple[str, ...] = _setting("Tables", (), "A marker for 'missing'. Repeatable.")
    split_by: str | None = _setting("Tables", None, "A time or group column to split by.")
    encoding: str | None = _setting("Tables", None, "The text encoding, if it is not detected.")
    decimal: str | None = _setting("Tables", None, "The decimal mark, . or ,")
    date_order: str | None = _setting("Tables", None, "dmy, mdy or ymd.")
    bins: int | None = _setting(
        "Tables", None, "Quantile bins for each number; 0 for none." + _BY_DATA, least=0, most=256
    )
    baselines: bool = _setting("Tables", True, "Also score a linear model and gradient boosting.")

    user_column: str | None = _setting("Recommender", None, "The column of user ids.")
    item_column: str | None = _setting("Recommender", None, "The column of item ids.")
    min_users: int | None = _setting(
        "Recommender", None, "Leave out items with fewer users." + _BY_DATA, least=1
    )

    model: str | None = _setting("Model", None, "The architecture." + _BY_DATA, choices=MODELS)
    hidden: tuple[int, ...] | None = _setting("Model", None, "Widths, such as 64,64." + _BY_DATA)
    activation: str | None = _setting("Model", None, "Any Keras activation." + _BY_DATA)
    likelihood: str | None = _setting(
        "Model",
        None,
        "For regression, constant or input-dependent noise; for a VAE, gaussian or bernoulli.",
        choices=("gaussian", "heteroscedastic", "bernoulli"),
    )
    target_transform: str = _setting(
        "Model", "none", "log suits a positive, skewed target.", choices=("none", "log")
    )

    latent: int | None = _setting("VAE", None, "Latent units." + _BY_DATA, least=1, most=4096)
    masks: int | None = _setting("VAE", None, "Masks for each training row.", least=1, most=64)
    beta: float | None = _setting("VAE", None, "The weight of the latent KL term.", least=0)
    warm_up: float | None = _setting(
        "VAE", None, "The share of training over which beta rises from 0.", least=0, most=1
    )

    dropout: str = _setting("Dropout", "lbd", "The strategy.", choices=STRATEGIES)
    rate: float | None = _setting(
        "Dropout", None, "The initial or fixed rate." + _BY_DATA, least=1e-4, most=0.9999
    )
    input_rate: float | None = _setting(
        "Dropout", None, "The same on the inputs; 0 for none." + _BY_DATA, least=0, most=0.9999
    )
    estimator: str = _setting("Dropout", "disarm", "For lbd's gradient.", choices=ESTIMATORS)
    prior_std: float | None = _setting("Dropout", None, "Of the weights' prior.", above=0)
    entropy_weight: float | None = _setting("Dropout", None, "The pull towards rate 0.5.", least=0)

    epochs: int | None = _setting("Training", None, "How long to train." + _BY_DATA, least=1)
    batch_size: int | None = _setting("Training", None, "Rows per step." + _BY_DATA, least=1)
    optimizer: str = _setting(
        "Training", "adam", "ngd is normalised gradient descent.", choices=OPTIMIZERS
    )
    learning_rate: float | None = _setting("Training", None, "At the start." + _BY_DATA, above=0)
    l2: float = _setting("Training", 0.0, "Weight decay on top of the prior's.", least=0)
    folds: int | None = _setting(
        "Training", None, "Ensemble members; 1 for a single network." + _BY_DATA, least=1, most=50
    )
    keep_best: bool | None = _setting(
        "Training", None, "Keep the best epoch on held-out rows, not the last." + _BY_DATA
    )
    seed: int = _setting("Training", 0, "For weights, masks and folds.", least=0, below=2**31)

    calibrate: bool = _setting("Uncertainty", True, "Calibrate on held-out rows.")
    level: float = _setting(
        "Uncertainty", 0.9, "The coverage of intervals and prediction sets.", above=0, most=0.999
    )
    per_class: bool = _setting("Uncertainty", False, "Make prediction sets cover every class.")

    experiment: str | None = _setting("Tracking", None, "The MLflow experiment.")
    run_name: str | None = _setting("Tracking", None, "The MLflow run's name.")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = _normalised(setting, getattr(self, setting.name))
            object.__setattr__(self, setting.name, value)
        if self.hidden is not None and not all(0 < width <= 65_536 for width in self.hidden):
            raise UserError(f"--hidden takes widths from 1 to 65,536; got {self.hidden}.")
        if self.input_rate and self.input_rate < 1e-4:
            raise UserError(f"--input-rate must be 0, or at least 0.0001; got {self.input_rate}.")
        self.table_options()

    def table_options(self) -> TableOptions:
        """The settings that the table reader takes."""
        names = (option.name for option in fields(TableOptions) if option.name != "types")
        return TableOptions(types=self.type, **{name: getattr(self, name) for name in names})

    def to_json(self) -> dict[str, Any]:
        """Plain JSON values, with the format's version."""
        return json.loads(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}))

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """The inverse of `to_json`. Settings that are left out keep their defaults."""
        settings = dict(settings)
        if settings.pop("format_version", FORMAT_VERSION) not in range(FORMAT_VERSION + 1):
            raise UserError("This config was written by a newer keras-lbd. Upgrade to use it.")
        known = [setting.name for setting in fields(cls)]
        for name in settings:
            if name not in known:
                raise UserError(f"There is no setting {name!r}. {suggest(name, known)}")
        return cls(**settings)


def flag(name: str) -> str:
    """A setting as it is typed on the command line."""
    return "--" + name.replace("_", "-")


def value_type(setting: Field[Any]) -> Any:
    """A setting's type, less the None that stands for 'not given'."""
    return get_args(setting.type)[0] if isinstance(setting.type, UnionType) else setting.type


def _normalised(setting: Field[Any], value: Any) -> Any:
    """The value in its field's type. Values come from flags, JSON and Python alike."""
    if value is None and setting.default is None:
        return None
    kind, rules = value_type(setting), setting.metadata
    try:
        value = _converted(kind, value)
    except (TypeError, ValueError):
        raise UserError(
            f"{flag(setting.name)} cannot be {value!r}. {rules.get('help', '')}"
        ) from None
    if "choices" in rules and (value := value.strip().lower()) not in rules["choices"]:
        raise UserError(
            f"There is no {flag(setting.name)} {value!r}. {suggest(value, rules['choices'])}"
        )
    for rule, (holds, words) in _BOUNDS.items():
        if rule in rules and not (holds(value, rules[rule]) and math.isfinite(value)):
            raise UserError(f"{flag(setting.name)} must be {words} {rules[rule]}; got {value}.")
    return value


def _converted(kind: Any, value: Any) -> Any:
    if kind == tuple[int, ...]:
        parts = value.replace(",", " ").split() if isinstance(value, str) else np.ravel(value)
        return tuple(int(str(part)) for part in parts)
    if kind == tuple[str, ...]:
        if isinstance(value, dict):
            return tuple(f"{name}={given}" for name, given in value.items())
        return tuple(map(str, value)) if isinstance(value, list | tuple) else (str(value),)
    if value is None or (kind is bool) != isinstance(value, bool):
        raise TypeError
    return int(str(value)) if kind is int else kind(value)
