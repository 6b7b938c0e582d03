"""What a user can ask of a stored model, beside the rows."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.fields import flag

_MOST = {"samples": 100_000, "reasons": 100}
_FOR_WHOM = {
    "top": "the recommender",
    "level": "a classifier or regressor",
    "quantile": "a regressor",
    "reasons": "a classifier or regressor",
    "one_pass": "a classifier or regressor",
}


@dataclass(frozen=True)
class Question:
    """The flags of `lbd predict`. Each is None, or empty, unless it was given.

    Attributes:
        level: The coverage of the intervals or sets.
        quantile: The probabilities at which to give a regressor's quantiles.
        samples: How many networks to sample from each member.
        reasons: How many columns to name for each row.
        top: How many items a recommender gives.
        one_pass: Whether to carry means and variances through the networks, and sample none.
    """

    level: float | None = None
    quantile: Any = ()
    samples: int | None = None
    reasons: int | None = None
    top: int | None = None
    one_pass: bool = False

    def __post_init__(self) -> None:
        quantiles = () if self.quantile is None else tuple(np.ravel(self.quantile).tolist())
        object.__setattr__(self, "quantile", quantiles)
        for name, value in (("level", self.level), *(("quantile", each) for each in quantiles)):
            if value is not None and not (
                isinstance(value, Real) and 0.001 <= float(value) <= 0.999
            ):
                raise UserError(
                    f"--{name} must be from 0.001 to 0.999, such as 0.9; got {value!r}."
                )
        for name, most in _MOST.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and 1 <= int(value) <= most):
                raise UserError(f"--{name} must be from 1 to {most:,}; got {value!r}.")
        if self.one_pass and self.samples:
            raise UserError("--one-pass samples no networks. Leave out --samples.")

    def refuse_all_but(self, *taken: str) -> None:
        """Refuses each flag that was given, and that this model has no use for."""
        for name, whom in _FOR_WHOM.items():
            if name not in taken and getattr(self, name) != getattr(Question, name):
                raise UserError(f"{flag(name)} is for {whom}. Leave it out.")
