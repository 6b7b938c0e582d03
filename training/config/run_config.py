"""The one description of a run, and how a stored one is merged with new settings.

The command line makes its flags from `RunConfig`'s fields.
"""

import json
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from keras_lbd.training.config.bounds import BoundOptions, parse_share
from keras_lbd.training.config.fields import (
    STRATEGIES,
    Data,
    Need,
    Network,
    Role,
    Strategy,
    TaskTrait,
    flag,
    normalised,
    setting,
)
from keras_lbd.training.config.options import TableOptions, parse_costs
from keras_lbd.training.errors import UserError, suggest

FORMAT_VERSION = 3
NETWORK_FILE = "network.keras"  # a run's copy of the user's network, and the name of one in memory

# The settings that format 2 added, each with the value that a config of format 1 implies.
_IMPLIED_BY_FORMAT_1 = {
    "augment": False,
    "best_when_calibrated": False,
    "beta_2": 0.999,
    "extreme_weight": 0.0,
    "floor_at_zero": False,
    "gates": False,
    "group_copies": False,
    "importance_weighted": False,
    "likeliest_in_set": False,
    "sharpen_ensemble": False,
    "unfamiliar_share": 0.0,
    "weight_decay": 0.0,
}

# The same for the settings that format 3 added.
_IMPLIED_BY_FORMAT_2 = {
    "adaptive_patience": False,
    "average_weights": False,
    "cross_conformal": False,
    "distance_variance": False,
    "drop_leaks": False,
    "keep_pretrained": False,
    "many_categories": False,
    "neighbours": 0,
    "rate_floor": False,
    "screen_columns": False,
    "text_columns": False,
    "time_and_groups": False,
}

# These are listed here as well as where they are built, to catch a typo before TensorFlow loads.
ESTIMATORS = ("disarm", "arm", "reinforce", "darn")
OPTIMIZERS = ("adam", "rmsprop", "sgd", "ngd")
_LIKELIHOODS = (
    "gaussian",
    "heteroscedastic",
    "student_t",
    "negative_binomial",
    "quantile",
    "bernoulli",
)

_BY_DATA = " By default it suits the data."
_ZOO = Role.NETWORK | Role.BY_MODEL

_of_columns = partial(setting, "Tables", requires=[Data.TABLE, Data.ROWS])
_of_spelling = partial(
    setting, "Tables", role=Role.READING, requires=[Data.TABLE], applies_to=[Data.ROWS]
)
_of_pairs = partial(setting, "Recommender", requires=[Data.PAIRS])
_of_latents = partial(setting, "VAE", None, role=_ZOO, requires=[Network.LATENT])
_of_bounds = partial(setting, "Bounded risk", role=Role.UNNAMED, requires=[TaskTrait.COVERAGE])
_of_training = partial(setting, "Training", None, role=Role.BY_MODEL)


def registered_likelihoods() -> dict[str, Any]:
    """Returns the user's likelihoods by name. Whoever has one has imported the models already."""
    return getattr(sys.modules.get("keras_lbd.models.likelihoods"), "CUSTOM_LIKELIHOODS", {})


class _LikelihoodNames:
    """The choices of `--likelihood`, which grow as the user registers more."""

    def __iter__(self) -> Iterator[str]:
        return iter((*_LIKELIHOODS, *registered_likelihoods()))


@dataclass(frozen=True)
class RunConfig:
    """Everything that decides a run's result. `with_defaults` fills in what is left as None."""

    # fmt: off
    data: str = setting("", "digits", "", Role.PLACE)
    test: str | None = setting(
        "Data", None, "A file of test rows, in place of a held-out fifth.",
        Role.PLACE, [Data.NO_SERIES],
    )
    task: str | None = setting(
        "Data", None, "Overrules the inferred task.",
        requires=[Data.ROWS, Data.NO_SERIES], choices=("classification", "regression"),
    )
    manual_dir: str | None = setting(
        "Data", None, "A folder with a TFDS data set's files.", Role.PLACE, applies_to=[Data.TFDS]
    )
    ood: str | None = setting(
        "Data", None, "Other data, to measure how well it is told apart.",
        Role.PLACE, [Data.ROWS, Data.NO_SERIES],
    )
    ood_manual_dir: str | None = setting(
        "Data", None, "The same as --manual-dir, for --ood.",
        Role.PLACE, applies_to=[Data.OTHER_TFDS],
    )
    split_seed: int = setting(
        "Data", 0, "Chooses the test rows.", applies_to=[Data.NO_SERIES], least=0, below=2**31
    )
    stream: bool | None = setting(
        "Data", None, "Train from TFDS or Parquet without loading it. By default, if it is large.",
        requires=[Data.ROWS, Data.NO_SERIES, Data.STREAMABLE],
    )
    image_size: int | None = setting(
        "Data", None, "The side to which a folder's images are resized.",
        requires=[Data.RESIZABLE], least=8, most=512,
    )
    group_copies: bool = setting(
        "Data", True, "Keep copies of an image in one split.",
        applies_to=[Data.ARRAYS], hidden=True,
    )
    ignore_label: int | None = setting(
        "Data", None, "The label of unlabelled pixels.",
        requires=[Data.ARRAYS], applies_to=[TaskTrait.MASKS],
    )

    target: str | tuple[str, ...] | None = _of_columns(
        None, "The column to predict. Repeatable.", one_or_more=True
    )
    weight: str | None = setting(
        "Tables", None, "A column that says how much each row counts.",
        requires=[Data.TABLE, Data.ROWS, TaskTrait.COVERAGE],
    )
    drop: tuple[str, ...] = _of_columns((), "A column to leave out. Repeatable.")
    type: tuple[str, ...] = _of_columns(
        (), "COLUMN=number, category, exact, caseless, boolean, date, time or text. Repeatable."
    )
    missing: tuple[str, ...] = setting(
        "Tables", (), "A marker for 'missing'. Repeatable.", requires=[Data.TABLE]
    )
    split_by: str | None = _of_columns(
        None, "A time or group column to split by. By default, one is looked for.",
        requires=[Data.TABLE, Data.ROWS, Data.NO_SERIES],
    )
    random_split: bool = setting(
        "Tables", False, "Treat the rows as independent, whatever their dates and ids suggest.",
        applies_to=[Data.TABLE, Data.ROWS, Data.NO_SERIES],
    )
    time_and_groups: bool = setting(
        "", True, "Find a time column and a repeated id, and fit for later rows and new groups.",
        applies_to=[Data.TABLE, Data.ROWS, Data.NO_SERIES],
    )
    encoding: str | None = setting(
        "Tables", None, "The text encoding, if it is not detected.",
        Role.READING, applies_to=[Data.TABLE_FILE],
    )
    decimal: str | None = _of_spelling(None, "The decimal mark, . or ,")
    date_order: str | None = _of_spelling(None, "dmy, mdy or ymd.")
    bins: int | None = setting(
        "Tables", None, "Quantile bins for each number; 0 for none." + _BY_DATA,
        Role.BY_MODEL, applies_to=[TaskTrait.COLUMNS], least=0, most=256,
    )
    pad_rare_categories: bool = setting(
        "", False, "Keep an idle input for each rare category, so that older checkpoints fit.",
        applies_to=[TaskTrait.COLUMNS],
    )
    many_categories: bool = setting(
        "", True, "Learn every category that has rows enough, and not only the commonest 256.",
        applies_to=[TaskTrait.COLUMNS],
    )
    text_columns: bool = setting(
        "", True, "Learn from free text, and from short strings with many different values.",
        applies_to=[TaskTrait.COLUMNS],
    )
    drop_leaks: bool = setting(
        "", True, "Leave out a column whose values or gaps give the target away.",
        applies_to=[TaskTrait.COLUMNS],
    )
    gates: bool | None = setting(
        "Tables", None, "Learn how much of each column to keep, from held-out rows.",
        Role.BY_MODEL, applies_to=[TaskTrait.GATES],
    )
    screen_columns: bool = setting(
        "", True, "Start the gates low, and make no bins, for columns that look unrelated.",
        applies_to=[TaskTrait.GATES],
    )
    baselines: bool = setting(
        "Tables", True, "Also score a linear model and gradient boosting.",
        Role.UNNAMED, applies_to=[TaskTrait.BASELINES],
    )

    horizon: int | None = setting(
        "Forecaster", None, "Train a forecaster, for this many steps ahead.",
        requires=[Data.TABLE], least=1, most=1000,
    )
    time: str | None = setting(
        "Forecaster", None, "The column of dates, periods or whole numbers.", requires=[Data.SERIES]
    )
    series: str | tuple[str, ...] | None = setting(
        "Forecaster", None, "The column that names each row's series, if there are several. "
        "Repeatable.",
        requires=[Data.SERIES], one_or_more=True,
    )

    user_column: str | None = _of_pairs(None, "The column of user ids.")
    item_column: str | None = _of_pairs(None, "The column of item ids.")
    min_users: int | None = _of_pairs(None, "Leave out items with fewer users." + _BY_DATA, least=1)
    neighbours: int | None = _of_pairs(
        None, "From how many others the linear term predicts an item: 300, or 0 for the VAE alone.",
        Role.BY_MODEL, least=0, most=1000,
    )

    model: str | None = setting(
        "Model", None, "One of `lbd models`, or your own network's .keras file." + _BY_DATA,
        Role.BY_MODEL,
    )
    fine_tune: bool | None = setting(
        "Model", None, "Start from your own network's weights, or train the --backbone too.",
        Role.BY_MODEL, [Network.BACKBONE],
    )
    hidden: tuple[int, ...] | None = setting(
        "Model", None, "Widths, such as 64,64." + _BY_DATA, _ZOO, [Data.ZOO_MODEL]
    )
    activation: str | None = setting(
        "Model", None, "Any Keras activation." + _BY_DATA, _ZOO, [Data.ZOO_MODEL]
    )
    likelihood: str | None = setting(
        "Model", None,
        "For regression: constant noise, noise that varies, outliers, counts or any shape. "
        "bernoulli is for a VAE.",
        Role.BY_MODEL, [TaskTrait.NOISE],
        choices=_LikelihoodNames(),
    )
    target_transform: str = setting(
        "Model", "none", "log suits a positive, skewed target, and log1p one with zeros too.",
        requires=[TaskTrait.TARGET_VALUES], choices=("none", "log", "log1p"),
    )
    floor_at_zero: bool = setting(
        "Model", True, "Predict nothing negative for a target that never is, and crowds 0.",
        applies_to=[TaskTrait.TARGET_VALUES],
    )

    prune: float | None = setting(
        "Model", None, "Learn which units to remove, and remove this share of the weights.",
        Role.BY_MODEL, [Network.CHAIN], least=0, most=0.999,
    )
    backbone: str | None = setting(
        "Model", None,
        "A pretrained network: a folder, a .keras file, or a preset such as "
        "hf://timm/resnet18.a1_in1k or, for text, hf://sentence-transformers/all-MiniLM-L6-v2.",
        Role.BY_MODEL, [Data.ZOO_MODEL, Network.BACKBONE],
    )
    keep_pretrained: bool = setting(
        "Images", True,
        "Fine-tune a --backbone from a fitted head, with the prior centred on its weights.",
        applies_to=[Network.BACKBONE], hidden=True,
    )
    augment: bool | None = setting(
        "Images", None, "Flip, shift and crop the images in training. By default, for a folder.",
        Role.BY_MODEL, applies_to=[TaskTrait.IMAGES],
    )

    latent: int | None = _of_latents("Latent units." + _BY_DATA, least=1, most=4096)
    masks: int | None = _of_latents(
        "Masks for each training row.", applies_to=[Strategy.SAMPLES], least=1, most=64
    )
    beta: float | None = _of_latents("The weight of the latent KL term.", least=0)
    warm_up: float | None = _of_latents(
        "The share of training over which beta rises from 0.", role=Role.BY_MODEL, least=0, most=1
    )
    importance_weighted: bool | None = _of_latents(
        "Train on the importance-weighted bound over the masks.",
        requires=[Network.DENSITY], applies_to=[Strategy.SAMPLES],
    )
    extreme_weight: float = setting(
        "VAE", 1.0, "How much a table's extreme numbers add to the anomaly score.",
        applies_to=[Network.DENSITY, TaskTrait.COLUMNS], least=0, hidden=True,
    )

    dropout: str = setting(
        "Dropout", "lbd", "The strategy.", Role.NETWORK | Role.UNNAMED, choices=STRATEGIES
    )
    rate: float | None = setting(
        "Dropout", None, "The initial or fixed rate." + _BY_DATA,
        _ZOO | Role.VARIANT, applies_to=[Strategy.DROPS], least=1e-4, most=0.9999,
    )
    input_rate: float | None = setting(
        "Dropout", None, "The same on the inputs; 0 for none." + _BY_DATA,
        _ZOO | Role.VARIANT, [Network.INPUT_DROPOUT], [Strategy.DROPS], least=0, most=0.9999,
    )
    estimator: str = setting(
        "Dropout", "disarm", "For lbd's gradient.",
        Role.NETWORK | Role.VARIANT, applies_to=[Strategy.ESTIMATOR], choices=ESTIMATORS,
    )
    prior_std: float | None = setting("Dropout", None, "Of the weights' prior.", _ZOO, above=0)
    entropy_weight: float | str | None = setting(
        "Dropout", None, "The pull towards rate 0.5; auto lets held-out rows steer it.",
        _ZOO, applies_to=[Strategy.LEARNS], least=0, words=("auto",),
    )
    rate_floor: bool = setting(
        "Dropout", True, "With auto, also keep each of a classifier's rates off 0.",
        applies_to=[Strategy.LEARNS, TaskTrait.CLASS_SETS], hidden=True,
    )

    epochs: int | None = _of_training("How long to train." + _BY_DATA, least=1)
    batch_size: int | None = _of_training("Rows per step." + _BY_DATA, least=1)
    patience: int | None = _of_training(
        "Stop after this many epochs with no new best; 0 for never, as with --epochs.", least=0
    )
    adaptive_patience: bool | None = setting(
        "", None, "Wait longer late in a fit, and never stop a precise regressor early.",
        Role.BY_MODEL,
    )
    time_limit: float | None = setting(
        "Training", None, "Seconds for the whole run. It trains less if it must, and says so.",
        Role.UNNAMED, above=0,
    )
    optimizer: str = setting(
        "Training", "adam", "ngd is normalised gradient descent.", choices=OPTIMIZERS
    )
    learning_rate: float | None = _of_training("At the start." + _BY_DATA, above=0)
    beta_2: float | None = _of_training(
        "The decay of Adam's second moment." + _BY_DATA, above=0, below=1
    )
    weight_decay: float | None = _of_training(
        "Shrinks the kernels at each step, as in AdamW." + _BY_DATA, least=0
    )
    l2: float = setting(
        "Training", 0.0, "Weight decay on top of the prior's.",
        Role.NETWORK, [Data.ZOO_MODEL], least=0,
    )
    folds: int | None = _of_training(
        "Ensemble members; 1 for a single network." + _BY_DATA, least=1, most=50
    )
    keep_best: bool | None = _of_training(
        "Keep the best epoch on held-out rows, not the last." + _BY_DATA
    )
    average_weights: bool | None = _of_training(
        "Validate and keep a moving average of the weights. By default, for a table."
    )
    best_when_calibrated: bool = setting(
        "Training", True, "Judge an epoch by its NLL after calibration, not before.",
        applies_to=[TaskTrait.COVERAGE], hidden=True,
    )
    seed: int = setting(
        "Training", 0, "For weights, masks and folds.", Role.UNNAMED, least=0, below=2**31
    )

    calibrate: bool = setting(
        "Uncertainty", True, "Calibrate on held-out rows.", applies_to=[TaskTrait.CALIBRATION]
    )
    level: float = setting(
        "Uncertainty", 0.9, "The coverage of intervals and prediction sets.",
        applies_to=[TaskTrait.LEVEL], above=0, most=0.999,
    )
    per_class: bool = setting(
        "Uncertainty", False, "Make prediction sets cover every class.",
        applies_to=[TaskTrait.CLASS_SETS],
    )
    likeliest_in_set: bool = setting(
        "Uncertainty", True, "Put the likeliest class in every prediction set.",
        applies_to=[TaskTrait.CLASS_SETS], hidden=True,
    )
    cost: tuple[str, ...] = setting(
        "Uncertainty", (), "CLASS=N: missing that class costs N, any other 1. Repeatable.",
        Role.UNNAMED, requires=[TaskTrait.CLASS_SETS],
    )
    cross_conformal: bool = setting(
        "", True, "On few rows, choose each member's epoch on other rows than calibrate it.",
        applies_to=[TaskTrait.COVERAGE],
    )
    sharpen_ensemble: bool = setting(
        "Uncertainty", True, "Lower an ensemble's temperature by what averaging gains.",
        applies_to=[TaskTrait.CLASS_SETS], hidden=True,
    )
    distance_variance: bool = setting(
        "", True, "Add uncertainty by distance to every row, and not only to unfamiliar ones.",
        applies_to=[Data.ROWS, Data.NO_SERIES],
    )
    unfamiliar_share: float = setting(
        "Uncertainty", 0.01, "The share of ordinary rows to flag as unfamiliar; 0 for no novelty.",
        applies_to=[Data.ROWS, Data.NO_SERIES], least=0, most=0.5,
    )
    explain: bool = setting(
        "Uncertainty", True, "Measure which columns matter, and where the model is weak.",
        Role.UNNAMED, applies_to=[TaskTrait.COVERAGE],
    )

    max_error: float | None = _of_bounds(
        None, "Add the column accept: at most this share of accepted rows is wrong, such as 2%.",
        parse=parse_share, metavar="SHARE",
    )
    tolerance: tuple[str, ...] = _of_bounds(
        (), "How far off a number may be for --max-error: 5000, 10% or TARGET=5000. Repeatable.",
        metavar="AMOUNT",
    )
    min_recall: tuple[str, ...] = _of_bounds(
        (), "Set the column decision to catch at least this share of a class, such as fraud=95%.",
        metavar="CLASS=SHARE",
    )
    bound_confidence: float | None = _of_bounds(
        None, "The probability that such a bound is true: 0.9.", parse=parse_share, metavar="SHARE"
    )

    experiment: str | None = setting("Tracking", None, "The MLflow experiment.", Role.LABEL)
    run_name: str | None = setting("Tracking", None, "The MLflow run's name.", Role.LABEL)
    # fmt: on

    def __post_init__(self) -> None:
        for each in fields(self):
            object.__setattr__(self, each.name, normalised(each, getattr(self, each.name)))
        if not self.has_own_network:
            object.__setattr__(self, "model", self.model and self.model.strip().lower())
        if self.hidden is not None and not all(0 < width <= 65_536 for width in self.hidden):
            raise UserError(f"--hidden takes widths from 1 to 65,536; got {self.hidden}.")
        if self.input_rate and self.input_rate < 1e-4:
            raise UserError(f"--input-rate must be 0, or at least 0.0001; got {self.input_rate}.")
        if self.random_split and self.split_by:
            raise UserError("--random-split and --split-by each choose the split. Give only one.")
        self.table_options()
        parse_costs(self.cost)
        if self.bound_options() and not self.calibrate:
            raise UserError("A bound is tested on held-out rows. Leave out --no-calibrate.")

    @property
    def has_own_network(self) -> bool:
        """Whether `model` names a file, and not a recipe."""
        return _is_path(self.model)

    @property
    def model_name(self) -> str:
        """The recipe's name, or the name of the network's file without its folder."""
        return PureWindowsPath(self.model or "").name or str(self.model)

    def table_options(self) -> TableOptions:
        """Returns the settings that the table reader takes."""
        names = (option.name for option in fields(TableOptions) if hasattr(self, option.name))
        given = {name: getattr(self, name) for name in names}
        # The user's network has its inputs already, and a forecaster reads no text.
        given["text_columns"] &= not (self.has_own_network or self.horizon)
        return TableOptions(types=self.type, **given)

    def bound_options(self) -> BoundOptions:
        """Returns the settings that bound a risk."""
        return BoundOptions(self.max_error, self.tolerance, self.min_recall, self.bound_confidence)

    def to_json(self) -> dict[str, Any]:
        """Returns plain JSON values, with the format's version."""
        return json.loads(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}))

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Makes a config from flags or from `to_json`'s result.

        Missing settings keep their defaults.
        """
        settings = migrate(settings)
        known = [each.name for each in fields(cls)]
        for name in settings:
            if name not in known:
                raise UserError(f"There is no setting {name!r}. {suggest(name, known)}")
        return cls(**settings)


def _is_path(model: Any) -> bool:
    """Returns whether `--model` names a file. No recipe's name has a dot or a slash."""
    return bool(re.search(r"[./\\]", str(model)))


def migrate(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns stored settings in today's format, so that they repeat the run that stored them.

    A setting that the config's format did not have gets the value that turns it off.
    """
    settings = dict(stored)
    version = settings.pop("format_version", FORMAT_VERSION)
    if version not in range(FORMAT_VERSION + 1):
        raise UserError("This config was written by a newer keras-lbd. Upgrade to use it.")
    if version < 2:
        settings = _IMPLIED_BY_FORMAT_1 | settings
    if version < 3:
        settings = _IMPLIED_BY_FORMAT_2 | settings
    if "format_version" in stored:
        settings.setdefault("text_columns", False)
    if version < 3 and settings.get("bins") is not None:  # it is a table's run
        settings.setdefault("pad_rare_categories", True)
    return settings


def settings_with(role: Role) -> list[str]:
    """Names the settings that have any of the roles."""
    return [each.name for each in fields(RunConfig) if each.metadata["role"] & role]


def path_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Picks the settings that are given and may name a file or folder."""
    names = [*settings_with(Role.PLACE), "backbone"]
    names += ["model"] if _is_path(settings.get("model")) else []
    return {name: settings[name] for name in names if settings.get(name)}


def with_logged_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings as a run may show them, with `logged_path` of each path."""
    return {**settings, **{name: logged_path(x) for name, x in path_settings(settings).items()}}


def logged_path(typed: str) -> str:
    """Returns a path as a run shows it: only its last part, if it leaves the current folder."""
    path = PureWindowsPath(typed)  # which reads the separators of every system
    if not (path.anchor or typed.startswith("~") or ".." in path.parts):
        return typed
    # A folder's bare name could be taken for a bundled data set or a preset.
    return path.name if path.suffix else f"./{path.name}"


def unusable(
    config: RunConfig, lacking: Collection[Need], kinds: Sequence[str] = ("requires", "applies_to")
) -> dict[str, str]:
    """Returns the reason for each setting that needs something which the run lacks."""
    reasons = {}
    for each in fields(config):
        if unmet := [need for kind in kinds for need in each.metadata[kind] if need in lacking]:
            reasons[each.name] = unmet[0].value.format(**vars(config), flag=flag(each.name))
    return reasons


def refuse_unusable(config: RunConfig, lacking: Collection[Need]) -> None:
    """Refuses a setting that is given although the run lacks something that it requires."""
    for name, reason in unusable(config, lacking, ["requires"]).items():
        if getattr(config, name) != getattr(RunConfig, name) and not is_turned_off(config, name):
            raise UserError(f"{reason} Leave it out.")


def is_turned_off(config: RunConfig, name: str) -> bool:
    """Returns whether the user turned a setting off, which any run can honour."""
    value, declared = getattr(config, name), config.__dataclass_fields__[name]
    is_off = value is False or (value == 0 and declared.metadata.get("least") == 0)
    return is_off and value != declared.default


def merge_settings(
    stored: dict[str, Any],
    settings: dict[str, Any],
    data_lacks: Callable[[RunConfig], Collection[Need]],
) -> RunConfig:
    """Lets `settings` overrule `stored`, and leaves behind what suited only its data or model."""
    forgotten = ["run_name"]
    if settings.get("backbone") and stored.get("model"):
        settings = {"model": "backbone"} | settings
    if settings.get("random_split") or settings.get("split_by"):  # each replaces the other
        stored = {k: x for k, x in stored.items() if k not in ("random_split", "split_by")}
    given = RunConfig.from_settings(stored | settings)
    if "data" in settings:
        forgotten += settings_with(Role.PLACE)
    is_new_model = stored.get("model") and given.model != str(stored["model"]).lower()
    # One network of the user's is trained as another was.
    if is_new_model := is_new_model and not (given.has_own_network and _is_path(stored["model"])):
        forgotten += settings_with(Role.BY_MODEL)
    if "epochs" in settings:
        forgotten.append("patience")
    if "patience" in settings:
        forgotten.append("adaptive_patience")
    if "data" in settings or is_new_model:
        forgotten += unusable(given, data_lacks(given), ["requires"])
    # For an MLP these two are likely its defaults, and must follow a new task or rate.
    is_mlp, rate = given.model in (None, "mlp"), stored.get("rate")
    is_default = stored.get("likelihood") == "gaussian" and not stored.get("max_error")
    if (is_mlp or given.has_own_network) and is_default:
        forgotten.append("likelihood")
    is_half = isinstance(rate, float) and stored.get("input_rate") == rate / 2
    if is_mlp and is_half and (is_new_model or settings.keys() & {"rate", "data", "dropout"}):
        forgotten.append("input_rate")
    if given.has_own_network and (given.model != stored.get("model") or "rate" in settings):
        is_usual = stored.get("input_rate") in (0.05, 0.1, rate and rate / 2)
        forgotten += ["input_rate"] if is_usual else []  # its default follows both
    stored = {name: value for name, value in stored.items() if name not in forgotten}
    return RunConfig.from_settings(stored | settings)


def read_config_file(path: Path) -> dict[str, Any]:
    """Reads the settings in a JSON file."""
    fix = 'Give --config a run, or a JSON file such as {"epochs": 50}.'
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {str(path)!r} as a config ({error}). {fix}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{str(path)!r} holds no settings. {fix}")
    return settings
