"""Warnings about a finished run, each with its fix."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy  # which loads `stats` only when it is used

from keras_lbd.models.engine.dropout_warnings import have_collapsed
from keras_lbd.models.ensemble import Model
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.conformal import conformal_rank
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import DataSpec, Rows
from keras_lbd.training.evaluation.heads import heads_of
from keras_lbd.training.evaluation.metrics import Scores, effective_rows

_SATURATED_ABOVE, _STILL_WITHIN = 0.95, 0.002
_SIGNIFICANCE = 0.05
# The warnings about coverage overall, by class and by slice share the 5% of sound runs.
OVERALL_SIGNIFICANCE, SUBSET_SIGNIFICANCE = _SIGNIFICANCE / 2, _SIGNIFICANCE / 4
_MIN_SHORTFALL = 0.02
_CLEARLY_BETTER = 0.85  # of the network's error
_SIGN_FLIPS, _MAX_BLOCKS = 2000, 500
_MAX_NAMED_COLUMNS = 8


def rate_warnings(
    initial: Mapping[str, float], final: Mapping[str, np.ndarray], config: RunConfig
) -> list[str]:
    """Warns of learned rates that never moved or that collapsed.

    Both mappings are by layer name.
    """
    if not initial:
        return []
    if all(np.abs(final[layer] - start).max() < _STILL_WITHIN for layer, start in initial.items()):
        return [
            "The dropout rates never moved. Train for more --epochs or at a higher "
            "--learning-rate, with --optimizer adam."
        ]
    means = [final[layer].mean() for layer in initial]
    weight = config.entropy_weight or 1
    larger = f"--entropy-weight {weight * 4:g}, or " if isinstance(weight, float | int) else ""
    if have_collapsed(final[layer] for layer in initial):
        source = "the folds' disagreement alone" if config.folds != 1 else "almost nothing"
        return [
            f"The dropout rates collapsed towards 0, so epistemic uncertainty rests on {source}. "
            f"To keep dropout, try {larger}--dropout mc."
        ]
    if max(means) > _SATURATED_ABOVE:
        return [
            "A layer's dropout rates collapsed towards 1. Try a lower --learning-rate or --rate."
        ]
    return []


def is_gain_beyond_chance(gains: np.ndarray, rows: Rows | None = None) -> bool:
    """Returns whether the rows' gains over another model add up to more than chance explains.

    It is a sign-flip test, which holds for few rows and for heavy tails. Rows count by their
    weights, and those of one group count as one observation.
    """
    blocks = np.arange(len(gains))
    if rows is not None and rows.weights is not None:
        gains = gains * rows.weights
    if rows is not None and rows.groups is not None and not rows.ordered:
        blocks = np.unique(rows.groups, return_inverse=True)[1]
    sums = np.bincount(blocks % _MAX_BLOCKS, gains)
    flipped = np.random.default_rng(0).integers(2, size=(_SIGN_FLIPS, len(sums)))
    # Flipping some signs leaves the total as high only if those gains add up to 0 or less.
    return bool(np.mean(flipped @ sums > 0) > 1 - _SIGNIFICANCE)


def no_skill_warning(
    model: Model, constant: str, metric: str, ours: float, theirs: float, is_ahead: bool
) -> str:
    """Says that the model does not beat a `constant` answer, and names the columns left out."""
    text = (
        f"The model is no better than {constant}: its {metric} on the test rows is {ours:.4g} "
        f"against {theirs:.4g}{', a lead that chance could explain' if is_ahead else ''}."
    )
    schema = DataSpec.from_metadata(model.metadata).schema
    weight = schema.weight.name if schema and schema.weight else None
    left_out = [
        f"{column.name!r} ({column.reason})"
        for column in (schema.columns if schema else ())
        if column.is_dropped and column.name != weight
    ]
    text += " Do not rely on it. It needs more rows, more --epochs or more telling inputs."
    if not left_out:
        return text
    more = len(left_out) - _MAX_NAMED_COLUMNS
    names = ", ".join(left_out[:_MAX_NAMED_COLUMNS]) + (f" and {more} more" if more > 0 else "")
    return f"{text} These columns were left out: {names}. To keep one, pass --type COLUMN=KIND."


def baseline_warnings(
    losses: Mapping[str, np.ndarray], errors: Mapping[str, float], metric: str, is_ordered: bool
) -> list[str]:
    """Warns of a baseline that is well ahead, and not by chance. The network's key is empty."""
    best = min(errors, key=errors.__getitem__)
    if errors[best] >= _CLEARLY_BETTER * errors[""]:
        return []
    if (
        not scipy.stats.ttest_rel(losses[best], losses[""], alternative="less").pvalue
        < _SIGNIFICANCE
    ):
        return []
    fix = "Use it for predictions, or try more --epochs or wider --hidden layers."
    if is_ordered and best == "linear":
        fix = (
            "A network does not carry a trend on past its training rows. Predict the change from "
            "the last known value instead, or use the linear model."
        )
    return [
        f"The {best} baseline clearly beats the network: its {metric} is {errors[best]:.4g} "
        f"against {errors['']:.4g}. {fix}"
    ]


def model_coverage_warnings(model: Model, scores: Scores, rows: Rows) -> list[str]:
    """Warns if the model's intervals or sets cover too few of the scored rows."""
    if scores.warnings is not None:
        return list(scores.warnings)
    count, heads = effective_rows(len(rows), rows.weights), heads_of(model)
    if len(heads) == 1:
        return coverage_warnings(scores, count, model.calibration, heads[0].class_names)
    short = []
    for head in heads:
        share = scores.metrics.get(
            head.named("set_coverage" if head.class_names else "coverage"), 1
        )
        if falls_short(share, count, head.calibration, OVERALL_SIGNIFICANCE / len(heads)):
            short.append(f"{share:.0%} of {head.name!r}")
    if not short:
        return []
    return [
        f"The {model.calibration.level * 100:g}% intervals or sets cover only "
        f"{', '.join(short[:5])}. These rows may differ from those that the model was calibrated "
        "on."
    ]


def coverage_warnings(
    scores: Scores, rows: float, calibration: Calibration, class_names: Sequence[Any] = ()
) -> list[str]:
    """Warns of coverage that is below the level by more than chance explains.

    Args:
        rows: How many equal rows the scored rows are worth.
        class_names: All of the model's classes, in its order.
    """
    level = calibration.level
    coverage = scores.metrics.get("coverage", scores.metrics.get("set_coverage"))
    if coverage is not None and falls_short(coverage, rows, calibration, OVERALL_SIGNIFICANCE):
        what = "prediction sets" if scores.class_coverage else "intervals"
        return [
            f"The {level * 100:g}% {what} cover only {coverage:.0%} of these rows, which may "
            "differ from those the model was calibrated on. Train on rows like the ones you will "
            "predict, or raise --level."
        ]
    significance = SUBSET_SIGNIFICANCE / max(len(scores.class_coverage), 1)
    row_worth = rows / max(sum(scores.class_rows.values()), 1)
    indices = {str(name): index for index, name in enumerate(class_names)}
    short = [
        f"{share:.0%} of {name!r}"
        for name, share in scores.class_coverage.items()
        if falls_short(
            share,
            row_worth * scores.class_rows[name],
            calibration,
            significance,
            indices.get(str(name)),
        )
    ]
    if short:
        return [
            f"The {level * 100:g}% prediction sets cover only {', '.join(short[:5])}. "
            "Train with --per-class to cover every class."
        ]
    return []


def falls_short(
    coverage: float,
    rows: float,
    calibration: Calibration,
    significance: float,
    class_index: int | None = None,
) -> bool:
    """Returns whether coverage is below the level by more than chance explains.

    Chance chose the calibration rows as well as the scored rows. The true coverage of the k-th of n
    conformal scores is Beta(k, n + 1 - k), so the count of covered rows is beta-binomial.
    """
    level, count = calibration.level, max(round(rows), 1)
    if not coverage < level - _MIN_SHORTFALL:
        return False
    covered, scores = round(coverage * count), calibration.conformal_rows(class_index)
    if scores is None:  # the model is not conformal, so its level is a plain claim
        return bool(scipy.stats.binom.cdf(covered, count, level) < significance)
    rank = conformal_rank(scores, level)
    if rank > scores:  # with so few scores, the class is in every set
        return False
    return bool(scipy.stats.betabinom.cdf(covered, count, rank, scores + 1 - rank) < significance)
