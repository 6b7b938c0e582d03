"""The registry of methods that a comparison can train, and their variants such as `mc:0.1`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from keras_lbd.training.config.fields import STRATEGIES, Strategy
from keras_lbd.training.config.run_config import ESTIMATORS, RunConfig
from keras_lbd.training.errors import UserError, check_registered_name, suggest

# The data is loaded once for all methods, and each run has its own seed and name.
_SHARED_SETTINGS = {
    *("data", "seed", "backbone", "fine_tune", "target"),
    *("split_by", "random_split", "time_and_groups"),
    *(each.name for each in fields(RunConfig) if each.metadata["group"] in ("Data", "Tracking")),
}
_TUNED_RATES = (0.05, 0.1, 0.2, 0.5)
_MAX_NETWORKS = 50
FIXED_RATE_STRATEGIES = [
    name for name, has in STRATEGIES.items() if Strategy.DROPS in has and Strategy.LEARNS not in has
]


@dataclass(frozen=True)
class Method:
    """A way to estimate uncertainty, which `lbd compare` trains on each seed.

    Args:
        name: What a comparison calls it. `NAME:0.1` sets its dropout rate, if it has one.
        settings: The flags of `lbd train` that it sets, such as `{"dropout": "none", "folds": 5}`.
            The others are the comparison's own, so that all methods share data and budget.
        postprocess: A post-hoc step. It takes the calibrated model, the `TrainingRows` with their
            folds and the run's config, and returns the model to store and score.

    Example:
        >>> import keras_lbd
        >>> keras_lbd.Method("uncalibrated", {"dropout": "lbd", "calibrate": False}).strategy
        'lbd'
    """

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    postprocess: Callable[[Any, Any, RunConfig], Any] | None = None

    @property
    def strategy(self) -> str:
        """The dropout strategy that its networks use."""
        return RunConfig.from_settings(dict(self.settings)).dropout


@dataclass(frozen=True)
class Baseline(Method):
    """A published method on networks without dropout. Its model has no distance term.

    Attributes:
        networks: How many are trained on each fold, from different starts.
        has_laplace: Whether their last layers get a Laplace posterior.
    """

    settings: Mapping[str, Any] = field(default_factory=lambda: {"dropout": "none"})
    networks: int = 1
    has_laplace: bool = False


BASELINES = {
    "ensemble": Baseline("ensemble", networks=5),
    "laplace": Baseline("laplace", has_laplace=True),
    "temperature": Baseline("temperature"),  # which every run's calibration fits
}
METHODS: dict[str, Method] = {name: Method(name, {"dropout": name}) for name in STRATEGIES}
METHODS |= BASELINES
_BUILT_IN = tuple(METHODS)


def register_method(method: Method) -> None:
    """Lets comparisons in this process name a method among their entries.

    Args:
        method: It replaces an earlier one of the same name, unless that is built in.

    Example:
        >>> import keras_lbd
        >>> keras_lbd.register_method(keras_lbd.Method("wide", {"dropout": "mc", "hidden": 512}))
    """
    check_registered_name(method.name, _BUILT_IN)
    RunConfig.from_settings(dict(method.settings))  # refuses a mistake now, and not in a worker
    if shared := [x for x in method.settings if x in _SHARED_SETTINGS]:
        raise UserError(
            f"The method {method.name!r} cannot set {shared[0]!r}, which the comparison sets."
        )
    METHODS[method.name] = method


@dataclass(frozen=True)
class Variant:
    """One entry of a comparison: a method, perhaps with its own `rate` or `estimator`."""

    method: Method
    options: dict[str, Any]

    @property
    def name(self) -> str:
        """The entry in its usual spelling, such as `mc:0.1`."""
        return ":".join(map(str, (self.method.name, *self.options.values())))

    def config(self, base: RunConfig, seed: int) -> RunConfig:
        """Returns the config of this variant's run on one seed."""
        settings = {**self.method.settings, "dropout": self.method.strategy, **self.options}
        if "rate" in settings and base.rate and base.input_rate == base.rate / 2:
            settings = {"input_rate": None} | settings  # a stored default, which follows the rate
        return replace(base, **settings, seed=seed, run_name=f"{self.name} seed {seed}")


def chosen_variants(method: Any, dropout: Any) -> list[Variant]:
    """Reads `--method`, or its other spelling `--dropout`. By default it is every strategy."""
    if method is not None and dropout is not None:
        raise UserError("--method and --dropout both list what to compare. Give only --method.")
    if dropout is not None:
        return parse_variants(dropout, "--dropout")
    return parse_variants(list(STRATEGIES) if method is None else method)


def parse_variants(given: str | Sequence[str], flag: str = "--method") -> list[Variant]:
    """Returns each entry once, in order. `mc:tuned` stands for `mc` at each of `_TUNED_RATES`."""
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    entries = []
    for entry in text.lower().replace(",", " ").split():
        name, _, option = entry.partition(":")
        if name not in METHODS:
            raise UserError(f"There is no {flag} {name!r}. {suggest(name, METHODS)}")
        if option == "tuned" and METHODS[name].strategy in FIXED_RATE_STRATEGIES:
            entries += [f"{name}:{rate}" for rate in _TUNED_RATES]
        else:
            entries.append(entry)
    variants = list({x.name: x for x in (_parse(entry, flag) for entry in entries)}.values())
    if len(variants) < 2:
        raise UserError(f"{flag} needs at least two different entries, such as lbd,mc.")
    return variants


def _parse(entry: str, flag: str) -> Variant:
    name, *options = entry.split(":")
    method, settings = METHODS[name], dict[str, Any]()
    if name == "ensemble" and options:
        size = ":".join(options)
        if not (size.isdecimal() and 2 <= int(size) <= _MAX_NETWORKS):
            raise UserError(
                f"Cannot read {entry!r} in {flag}. An ensemble takes from 2 to {_MAX_NETWORKS} "
                "networks, as in ensemble:10."
            )
        return Variant(Baseline(f"{name}:{int(size)}", networks=int(size)), {})
    has = STRATEGIES[method.strategy]
    for option in options:
        value = option.removeprefix("rate=").removeprefix("estimator=")
        is_rate = value.replace(".", "", 1).isdecimal()
        if value in ESTIMATORS and Strategy.ESTIMATOR in has and "estimator" not in settings:
            settings["estimator"] = value
        elif is_rate and Strategy.DROPS in has and "rate" not in settings:
            settings["rate"] = RunConfig(rate=float(value)).rate
        else:
            raise UserError(
                f"Cannot read {entry!r} in {flag}. A dropout strategy may have a rate or an "
                f"estimator ({', '.join(ESTIMATORS)}): mc, mc:0.1, mc:tuned, lbd:arm."
            )
    return Variant(method, settings)
