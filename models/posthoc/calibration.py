"""A model's calibration: its temperature or scales, and its conformal scores, as it stores them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from keras import ops
from scipy.special import softmax

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.posthoc.conformal import LEVEL_STEPS, ConformalIntervals, ConformalSets
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.models.posthoc.risk import Bounds, RiskControl
from keras_lbd.models.posthoc.temperature import TemperatureScaling, VarianceScaling

_WIDENING_BOUNDS = (0.5, 5.0)


class Scales(NamedTuple):
    """The scales as an input of a traced function, so that new values need no new trace."""

    temperature: Tensor
    spread: Tensor
    noise: Tensor
    overall: Tensor
    target_mean: Tensor
    target_std: Tensor
    widening: Tensor
    new_groups: tuple[Tensor, ...] = ()  # the same seven, for the rows of new groups


@dataclass(frozen=True)
class Calibration:
    """All that calibration has fitted for a model. The defaults change nothing.

    Files store these fields by name. `scales`, `sets`, `intervals` and `risk` apply them.

    Attributes:
        temperature: As in `TemperatureScaling`.
        spread_scale, noise_scale, overall_scale: As in `VarianceScaling`.
        level: The coverage of the exported intervals, and of the prediction sets.
        half_widths, signed_scores: As in `ConformalIntervals`.
        set_thresholds, set_scores, holds_likeliest: As in `ConformalSets`.
        costs: What it costs to miss each class, if the model makes decisions.
        target_mean, target_std: The held-out targets' moments, on the network's scale.
        parts: For a model with several outputs, the calibration of each.
        one_pass: The same, fitted to one-pass predictions.
        widening: Multiplies the one-pass spread, which ignores correlations between hidden units.
        new_groups: The calibration of the networks for new groups, if the model has any.
        risk_counts: The held-out rows' errors at each threshold, as `RiskControl` reads them.
        bounds: The error and the recall that `accept` and `decision` keep to, if any.
    """

    temperature: float = 1.0
    spread_scale: float = 1.0
    noise_scale: float = 1.0
    overall_scale: float = 1.0
    level: float = 0.9
    half_widths: tuple[float, ...] = ()
    set_thresholds: tuple[float, ...] = ()
    signed_scores: tuple[float, ...] = ()
    set_scores: tuple[tuple[float, ...], ...] = ()
    holds_likeliest: bool = False
    costs: tuple[float, ...] = ()
    target_mean: float = 0.0
    target_std: float = 1.0
    parts: tuple["Calibration", ...] = ()
    one_pass: "Calibration | None" = None
    widening: float = 1.0
    new_groups: "Calibration | None" = None
    risk_counts: str = field(default="", repr=False)
    bounds: Bounds = field(default_factory=Bounds)

    @classmethod
    def fit(
        cls,
        for_scales: HeldOut,
        for_conformal: HeldOut,
        level: float,
        members: int = 1,
        per_class: bool = False,
        holds_likeliest: bool = True,
    ) -> Self:
        """Fits one output's temperature or scales, and then its conformal scores."""
        held = for_conformal.each_row_once()
        if held.noise is None:
            temperature = TemperatureScaling.fit(for_scales, members)
            probabilities = temperature.probabilities(held)
            sets = ConformalSets.fit(held, probabilities, level, per_class, holds_likeliest)
            return cls(temperature.temperature, **vars(sets))
        scaling = VarianceScaling.fit(for_scales, members)
        return cls(
            spread_scale=scaling.spread,
            noise_scale=scaling.noise,
            overall_scale=scaling.overall,
            level=level,
            target_mean=float(held.y.mean()),
            target_std=float(held.y.std()) or 1.0,
            **vars(ConformalIntervals.fit(held, *scaling.components(held), level)),
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Restores a calibration from the output of `dataclasses.asdict`."""
        parts: Any = tuple(map(cls.from_json, stored.get("parts", ())))
        names = ("one_pass", "new_groups")
        others: Any = {name: stored.get(name) and cls.from_json(stored[name]) for name in names}
        others["bounds"] = Bounds(**stored.get("bounds", {}))
        return cls(**stored | others | {"parts": parts})

    @classmethod
    def joined(cls, parts: Sequence["Calibration"]) -> "Calibration":
        """Makes a model's calibration from those of its outputs."""
        if len(parts) == 1:
            return parts[0]
        of_one_pass = [part.one_pass for part in parts if part.one_pass]
        one_pass = cls.joined(of_one_pass) if of_one_pass else None
        sampled_parts = tuple(replace(part, one_pass=None) for part in parts)
        return cls(level=parts[0].level, parts=sampled_parts, one_pass=one_pass)

    def of(self, output: int) -> "Calibration":
        """Returns the calibration of one of the model's outputs."""
        return self.parts[output] if self.parts else self

    def for_mode(self, one_pass: bool) -> "Calibration":
        """Returns the one-pass calibration if it is asked for and exists, or else this one."""
        return self.one_pass if one_pass and self.one_pass else self

    def with_new_groups(self, other: "Calibration") -> "Calibration":
        """Returns this calibration with `other` for new groups, in each output and mode."""
        one_pass = self.one_pass and self.one_pass.with_new_groups(other.for_mode(one_pass=True))
        parts = tuple(map(Calibration.with_new_groups, self.parts, other.parts))
        own = None if parts else replace(other, one_pass=None)
        return replace(self, parts=parts, one_pass=one_pass, new_groups=own)

    def for_new_groups(self) -> "Calibration":
        """Returns the calibration for the rows of new groups, which may be this one."""
        if self.parts:
            return replace(self, parts=tuple(part.for_new_groups() for part in self.parts))
        return self.new_groups or self

    def with_bounds(self, bounds: Sequence[Bounds]) -> "Calibration":
        """Returns this calibration with each output's bounds, in each mode and for new groups."""
        one_pass = self.one_pass and self.one_pass.with_bounds(bounds)
        if self.parts:
            parts = (part.with_bounds([own]) for part, own in zip(self.parts, bounds, strict=True))
            return replace(self, parts=tuple(parts), one_pass=one_pass)
        new_groups = self.new_groups and self.new_groups.with_bounds(bounds)
        return replace(self, bounds=bounds[0], one_pass=one_pass, new_groups=new_groups)

    @property
    def risk(self) -> RiskControl:
        """The rules of `accept` and `decision`."""
        return RiskControl(self.risk_counts, self.bounds, self.costs)

    @property
    def decides(self) -> bool:
        """Whether a classifier has a `decision`, by cost or for a recall."""
        return bool(self.costs) or self.bounds.min_recall is not None

    @property
    def has_risk_counts(self) -> bool:
        """Whether every output has the counts that a bound is tested on."""
        return all(x.risk_counts and x.for_new_groups().risk_counts for x in self.parts or [self])

    def check_risk_counts(self) -> None:
        """Raises a ValueError unless it has those counts."""
        if not self.has_risk_counts:
            raise ValueError(
                "This model keeps no counts of its held-out errors, so it cannot bound them. It "
                "must be calibrated, by version 0.4.0 or later, and predict one class or number "
                "for each target. Give it labelled rows that it has not seen: `lbd update RUN FILE "
                "--calibrate-only`, or `model.calibrate(x, y)` for a model of your own."
            )

    @property
    def sets(self) -> ConformalSets:
        """The prediction sets of a classifier."""
        return ConformalSets(self.level, self.set_scores, self.set_thresholds, self.holds_likeliest)

    @property
    def intervals(self) -> ConformalIntervals:
        """The intervals and quantiles of a regressor."""
        return ConformalIntervals(self.half_widths, self.signed_scores)

    def nll(self, held: HeldOut) -> float:
        """Returns the mean NLL of held-out rows, each under the one member that held it out."""
        if held.noise is None:
            return TemperatureScaling(self.temperature).nll(held)
        return VarianceScaling(self.spread_scale, self.noise_scale).nll(held)

    @property
    def has_every_level(self) -> bool:
        """Whether it keeps the conformal scores, so that the level can be chosen later."""
        return all(part.half_widths or part.set_scores for part in self.parts or [self])

    def conformal_rows(self, class_index: int | None = None) -> int | None:
        """Returns the number of rows behind the conformal scores, or None if there are none.

        It is a lower bound where the model keeps fewer scores than it had rows.

        Args:
            class_index: Counts that class's rows alone, if each class has scores of its own.
        """
        if len(self.set_scores) > 1 and class_index is not None:
            return len(self.set_scores[class_index])
        if self.set_scores or self.signed_scores:
            return sum(map(len, self.set_scores)) + len(self.signed_scores)
        if not (self.half_widths or self.set_thresholds):
            return None
        # A model of format 1 keeps no scores, but n rows support no level above n / (n + 1).
        highest = len(self.half_widths) / LEVEL_STEPS or self.level
        return math.ceil(round(highest / (1 - highest), 6))

    def scales(self) -> Scales:
        """Returns the scales in float32."""

        def of(x: Calibration) -> tuple[Any, ...]:
            scales = x.temperature, x.spread_scale, x.noise_scale, x.overall_scale
            return tuple(map(np.float32, (*scales, x.target_mean, x.target_std, x.widening)))

        return Scales(*of(self))._replace(new_groups=of(self.new_groups or self))

    def unscaled(self) -> "Calibration":
        """Returns a calibration that corrects nothing, at the same level."""
        return Calibration(level=self.level)


def argmax(values: Tensor) -> Tensor:
    """Returns `argmax` over the last axis. Keras's own has operations that ONNX and LiteRT lack."""
    return ops.top_k(values, 1)[1][..., 0]


def fit_both_modes(
    fit: Callable[[HeldOut], Calibration], sampled: HeldOut, in_one_pass: HeldOut | None
) -> Calibration:
    """Calibrates the sampled outputs, and the one-pass outputs after matching their spread."""
    calibration = fit(sampled)
    if in_one_pass is None:
        return calibration
    of_one_pass, of_samples = (_disagreement(each) + 1e-12 for each in (in_one_pass, sampled))
    widening = float(np.clip(math.sqrt(of_samples / of_one_pass), *_WIDENING_BOUNDS))
    one_pass = replace(fit(in_one_pass.widened(widening)), widening=widening)
    return replace(calibration, one_pass=one_pass)


def _disagreement(held: HeldOut) -> float:
    """Returns the locations' variance, or for classes about twice the mutual information."""
    outputs = held.thinned().outputs
    if held.noise is not None:
        return float(outputs.var(axis=1).mean())
    weights = softmax(outputs.mean(axis=1), axis=-1)
    relative = outputs - (outputs * weights[:, None]).sum(axis=-1, keepdims=True)
    return float((weights * relative.var(axis=1)).sum(axis=-1).mean())
