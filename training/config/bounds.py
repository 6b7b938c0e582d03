"""Reads the flags that bound a risk, such as `--max-error 2%` and `--min-recall fraud=0.95`.

Each logged MLflow model gets a copy of this and of `errors.py`, so it imports no more of ours.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from keras_lbd.training.errors import UserError, suggest

BOUND_SETTINGS = ("max_error", "tolerance", "min_recall", "bound_confidence")


def find_class(name: str, class_names: Sequence[str]) -> str | None:
    """Returns the class that the user means. Letter case counts only to tell two classes apart."""
    if name in class_names:
        return name
    alike = {each for each in class_names if each.lower() == name.lower()}
    return alike.pop() if len(alike) == 1 else None


def known_class(flag: str, name: str, class_names: Sequence[str]) -> str:
    """Works as `find_class`, but refuses a name that is no class, or that could be several."""
    if (found := find_class(name, class_names)) is not None:
        return found
    key = name.lower()
    if alike := [repr(each) for each in class_names if each.lower() == key]:
        raise UserError(f"{flag} {name} could mean {' or '.join(alike)}. Match the case.")
    raise UserError(f"There is no class {key!r} for {flag}. {suggest(key, class_names)}")


def parse_share(flag: str, value: Any) -> float:
    """Reads a share between 0 and 1, which may be written as a percentage."""
    share, is_percentage = _number(value)
    if 0 < share < 1:
        return share
    meant = f" For {share:g}%, write {share:g}% or {share / 100:g}."
    raise UserError(
        f"{flag} takes a share above 0 and below 1, such as 0.05 or 95%; got {value!r}."
        + (meant if 1 <= share < 100 and not is_percentage else "")
        + (" No number of rows can show that a model never errs." if share in (0, 1) else "")
    )


def _number(value: Any) -> tuple[float, bool]:
    """Returns the number or else NaN, and whether it was a percentage."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        return math.nan, False
    return (round(number / 100, 12), True) if text.endswith("%") else (number, False)


@dataclass(frozen=True)
class BoundOptions:
    """The flags as they were given. Each is None, or empty, unless it was.

    Attributes:
        max_error, bound_confidence: Shares, or percentages as text.
        tolerance: Each entry is `AMOUNT` or `TARGET=AMOUNT`, and an amount may be a percentage.
        min_recall: Each entry is `CLASS=SHARE`. These two may also be a mapping, or one entry.
    """

    max_error: Any = None
    tolerance: Any = ()
    min_recall: Any = ()
    bound_confidence: Any = None

    def __post_init__(self) -> None:
        for name in ("max_error", "bound_confidence"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, parse_share(f"--{name.replace('_', '-')}", value))
        for name in ("tolerance", "min_recall"):
            object.__setattr__(self, name, _entries(getattr(self, name)))
        if self.bound_confidence is not None and self.bound_confidence < 0.5:
            raise UserError(
                "--bound-confidence is the probability that the bound is true, such as 0.95. It "
                f"must be at least 0.5; got {self.bound_confidence:g}."
            )
        self._tolerances()
        self._recalls()

    def __bool__(self) -> bool:
        return any(getattr(self, name) for name in BOUND_SETTINGS)

    def applied(
        self,
        classes_by_target: Mapping[str, Sequence[Any]],
        current: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[dict[str, Any]]:
        """Returns the fields of each target's `Bounds`, and refuses flags that do not suit them.

        Args:
            classes_by_target: Each target's classes; none for a number. A single target may have
                an empty name.
            current: The fields that a trained model has, which stay unless a flag changes them.
        """
        classes = {target: list(map(str, names)) for target, names in classes_by_target.items()}
        bounds = dict(zip(classes, map(dict, current or [{}] * len(classes)), strict=True))
        shared = {"max_error": self.max_error, "confidence": self.bound_confidence}
        for each in bounds.values():
            each |= {name: value for name, value in shared.items() if value is not None}
        self._set_tolerances({name: x for name, x in bounds.items() if not classes[name]})
        self._set_recalls(bounds, classes)
        is_bounded = any(x.get("max_error") or x.get("min_recall") for x in bounds.values())
        if self.bound_confidence and not is_bounded:
            raise UserError("--bound-confidence is for --max-error or --min-recall. Give one too.")
        return list(bounds.values())

    def _set_tolerances(self, of_numbers: dict[str, dict[str, Any]]) -> None:
        if self.tolerance and not of_numbers:
            raise UserError(
                "--tolerance is for a regressor: a class is right or wrong. Leave it out."
            )
        # Sorted, so that an amount for one target overrules an amount for all.
        for name, (amount, is_relative) in sorted(self._tolerances().items()):
            is_for_all = not name or "" in of_numbers
            if not (found := find_class(name, list(of_numbers))) and not is_for_all:
                raise UserError(
                    f"There is no numeric target {name!r} for --tolerance. "
                    f"{suggest(name, of_numbers)}"
                )
            for target in (each for each in of_numbers if is_for_all or each == found):
                of_numbers[target] |= {"tolerance": amount, "is_relative": is_relative}
        for target, each in of_numbers.items():
            if each.get("max_error") and not each.get("tolerance"):
                name = f"{target}=" if target else ""
                raise UserError(
                    f"For a number, --max-error must know how far off counts as wrong. Add "
                    f"--tolerance {name}5 in the target's units, or --tolerance {name}10% of it."
                )
            if each.get("tolerance") and not each.get("max_error"):
                raise UserError("--tolerance says what --max-error counts as wrong. Give that too.")

    def _set_recalls(
        self, bounds: dict[str, dict[str, Any]], classes: dict[str, list[str]]
    ) -> None:
        known, taken = [name for names in classes.values() for name in names], set[str]()
        if self.min_recall and not known:
            raise UserError("--min-recall is for a classifier. Leave it out.")
        for name, share in self._recalls():
            found = known_class("--min-recall", name, known)
            for target in (target for target, names in classes.items() if found in names):
                if target in taken:
                    raise UserError(
                        "--min-recall takes one class of a target, since a row has one decision "
                        "and two classes could both claim it. To favour others too, add --cost."
                    )
                taken.add(target)
                bounds[target] |= {
                    "min_recall": share,
                    "recall_class": classes[target].index(found),
                }

    def _tolerances(self) -> dict[str, tuple[float, bool]]:
        tolerances = {}
        for entry in self.tolerance:
            name, _, amount = entry.rpartition("=")
            if not 0 < _number(amount)[0] < math.inf:
                raise UserError(
                    "--tolerance takes an amount above 0 in the target's units, such as 5000, or a "
                    f"percentage of the true value, such as 10%; got {entry!r}."
                )
            if name.strip() in tolerances:
                raise UserError(
                    "--tolerance is given twice. For several targets, use TARGET=AMOUNT."
                )
            tolerances[name.strip()] = _number(amount)
        return tolerances

    def _recalls(self) -> list[tuple[str, float]]:
        recalls = []
        for entry in self.min_recall:
            name, _, share = entry.rpartition("=")
            if not name.strip() or math.isnan(_number(share)[0]):
                raise UserError(
                    f"--min-recall takes CLASS=SHARE, such as fraud=0.95; got {entry!r}."
                )
            recalls.append((name.strip(), parse_share("--min-recall", share)))
        return recalls


def check_samples(samples: int, members: int, usual: int) -> None:
    """Refuses so few sampled networks that their scores are unlike those that a bound rests on."""
    if samples * members < usual:
        raise UserError(
            f"The bounds of --max-error and --min-recall were tested on {usual} sampled networks, "
            f"and do not hold for fewer. Raise --samples to {math.ceil(usual / members)}."
        )


def _entries(given: Any) -> tuple[str, ...]:
    if isinstance(given, Mapping):
        return tuple(f"{name}={value}" for name, value in given.items())
    if isinstance(given, list | tuple):
        return tuple(map(str, given))
    return () if given is None else (str(given),)
