"""What a comparison is asked for: its variants, such as `lbd,mc:0.1`, and its report's folder."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from keras_lbd.training.config.fields import STRATEGIES, Strategy
from keras_lbd.training.config.run_config import ESTIMATORS, RunConfig
from keras_lbd.training.errors import UserError
from keras_lbd.training.files import check_replaceable

_TUNED_RATES = (0.05, 0.1, 0.2, 0.5)
FIXED_RATE_STRATEGIES = [
    name for name, has in STRATEGIES.items() if Strategy.DROPS in has and Strategy.LEARNS not in has
]


@dataclass(frozen=True)
class Variant:
    """A strategy, perhaps with its own rate or estimator."""

    name: str
    settings: dict[str, Any]

    def config(self, base: RunConfig, seed: int) -> RunConfig:
        """The base config, for one child run."""
        return replace(base, **self.settings, seed=seed, run_name=f"{self.name} seed {seed}")


def parse_variants(text: str) -> list[Variant]:
    """Each entry once, in order. `mc:tuned` stands for `mc` at each of `_TUNED_RATES`."""
    entries = []
    for entry in text.lower().replace(",", " ").split():
        strategy, _, option = entry.partition(":")
        if option == "tuned" and strategy in FIXED_RATE_STRATEGIES:
            entries += [f"{strategy}:{rate}" for rate in _TUNED_RATES]
        else:
            entries.append(entry)
    variants = list({variant.name: variant for variant in map(_parse, entries)}.values())
    if len(variants) < 2:
        raise UserError("--dropout needs at least two different entries, such as lbd,mc.")
    return variants


def _parse(entry: str) -> Variant:
    strategy, *options = entry.split(":")
    settings: dict[str, Any] = {"dropout": RunConfig(dropout=strategy).dropout}
    has = STRATEGIES[settings["dropout"]]
    for option in options:
        value = option.removeprefix("rate=").removeprefix("estimator=")
        is_rate = value.replace(".", "", 1).isdecimal()
        if value in ESTIMATORS and Strategy.ESTIMATOR in has and "estimator" not in settings:
            settings["estimator"] = value
        elif is_rate and Strategy.DROPS in has and "rate" not in settings:
            settings["rate"] = RunConfig(rate=float(value)).rate
        else:
            raise UserError(
                f"Cannot read {entry!r} in --dropout. Give a strategy, perhaps with a rate or an "
                f"estimator ({', '.join(ESTIMATORS)}): mc, mc:0.1, mc:tuned, lbd:arm."
            )
    return Variant(":".join(map(str, settings.values())), settings)


PAGE, RUNS_FILE = "report.html", "runs.csv"
REPORT = "report"  # the kind of output that both files are


def check_report_folder(folder: Path) -> None:
    """Refuses a folder that cannot be written, or where a report would replace something else."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"--output must be a folder that you can write to; {nearest} is not.")
    for name in (PAGE, RUNS_FILE):
        check_replaceable(folder / name, REPORT)
