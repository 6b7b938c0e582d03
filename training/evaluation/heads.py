"""A model's outputs, one at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_lbd.models.ensemble import Model
from keras_lbd.models.export.files import signature_names
from keras_lbd.models.likelihoods.categorical import ClassLikelihood
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.training.data.dataset import DataSpec


@dataclass(frozen=True, eq=False)
class Head:
    """One output of a model.

    Attributes:
        name: The target's name, or empty if the model has no other.
        served_name: What the name is in an export.
        class_names: The user's names, or the classes' numbers. It is empty for a number.
    """

    name: str
    served_name: str
    likelihood: Any
    calibration: Calibration
    class_names: tuple[Any, ...]

    def named(self, column: str) -> str:
        """Names one of its columns or metrics."""
        return f"{column}_{self.name}" if self.name else column

    def served(self, output: str) -> str:
        """Names one of its outputs in an export."""
        return f"{output}_{self.served_name}" if self.name else output

    def with_names(self, values: dict[str, Any]) -> dict[str, Any]:
        """Names each of the columns or metrics."""
        return {self.named(name): value for name, value in values.items()}


def heads_of(model: Model) -> list[Head]:
    """Lists the model's outputs, under the names that the user gave the targets."""
    likelihood, spec = model.likelihood, DataSpec.from_metadata(model.metadata)
    if len(likelihood.parts()) == 1:
        names = _class_names(likelihood, spec.class_names)
        return [Head("", "", likelihood, model.calibration, names)]
    served = signature_names(likelihood.names)
    targets = spec.targets or dict.fromkeys(served, ())
    each = zip(targets.items(), served.values(), likelihood.parts(), strict=True)
    return [
        Head(name, served_name, part, model.calibration.of(index), _class_names(part, classes))
        for index, ((name, classes), served_name, part) in enumerate(each)
    ]


def merged(by_head: Mapping[Head, Mapping[str, Any]]) -> dict[str, Any]:
    """Joins the outputs' named columns or metrics, in order, so that none replaces another.

    Targets `risk` and `risk_fire` may both want `probability_risk_fire`. The shorter target keeps
    the name. The other's gets its class if it is a probability, and otherwise `_2`.
    """
    wanted, taken = {name for values in by_head.values() for name in values}, set()
    names: dict[tuple[Head, str], str] = {}
    for head in sorted(by_head, key=lambda head: len(head.name)):
        for name in by_head[head]:
            free = name
            while free in taken or (free != name and free in wanted):
                free += f"_{head.class_names[-1]}" if free == head.named("probability") else "_2"
            taken.add(free)
            names[head, name] = free
    return {names[head, name]: x for head, values in by_head.items() for name, x in values.items()}


def targets_of(model: Model, y: np.ndarray) -> list[np.ndarray]:
    """Splits a data set's targets by output, with classes as whole numbers again."""
    each = zip(model.likelihood.parts(), model.likelihood.split(y), strict=True)
    return [
        values.astype(int) if isinstance(part, ClassLikelihood) else values for part, values in each
    ]


def _class_names(likelihood: Any, given: Any) -> tuple[Any, ...]:
    if not isinstance(likelihood, ClassLikelihood):
        return ()
    return tuple(given or range(max(likelihood.width, 2)))
