"""Refuses the numbers that a likelihood or a transform cannot model."""

import numpy as np

from keras_lbd.training.errors import UserError

COUNTS = "negative_binomial"


def check_values(y: np.ndarray, likelihood: str | None, transform: str, name: str = "") -> None:
    """`name` is the target's, if there are several."""
    one = f"one {name!r}" if name else "one"
    if transform == "log" and y.min() <= 0:
        fix = "Use log1p, which takes zeros" if y.min() == 0 else "Train without it"
        raise UserError(
            f"--target-transform log needs positive targets, but {one} is {y.min():g}. "
            f"{fix}, or leave those rows out."
        )
    if transform == "log1p" and y.min() < 0:
        raise UserError(
            f"--target-transform log1p needs targets of 0 or more, but {one} is {y.min():g}. "
            "Train without it, or leave those rows out."
        )
    if likelihood == COUNTS and (wrong := y[(y < 0) | (y % 1 != 0)]).size:
        raise UserError(
            f"--likelihood {COUNTS} needs whole numbers from 0 upwards, but {one} is "
            f"{wrong[0]:g}. For amounts, use --target-transform log1p."
        )


def crowds_zero(y: np.ndarray) -> bool:
    """Says whether a target is never negative, and comes within a standard deviation of 0."""
    return bool(0 <= y.min() < y.std())
