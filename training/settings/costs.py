"""`--cost CLASS=N`."""

import math
from collections.abc import Iterable, Sequence

from keras_lbd.training.errors import UserError, suggest


def parse_costs(entries: Sequence[str]) -> dict[str, float]:
    """Gives what it costs to miss each class that is named."""
    costs = {}
    for entry in entries:
        name, _, number = entry.rpartition("=")
        try:
            cost = float(number)
        except ValueError:
            cost = math.nan
        if not (name and 0 < cost < math.inf):
            raise UserError(
                f"--cost takes CLASS=N with N above 0, such as fraud=20; got {entry!r}."
            )
        if (key := name.strip().lower()) in costs:
            raise UserError(f"--cost names the class {name!r} twice. Name it once.")
        costs[key] = cost
    return costs


def check_costs(entries: Sequence[str], class_names: Iterable[str]) -> None:
    """Refuses a cost for a class that no target has."""
    known = {name.lower(): name for name in class_names}
    for name in parse_costs(entries):
        if name not in known:
            raise UserError(
                f"There is no class {name!r} for --cost. {suggest(name, known.values())}"
            )


def costs_of(entries: Sequence[str], class_names: Sequence[str]) -> tuple[float, ...]:
    """Gives each class's cost, or nothing if none of these classes is named."""
    costs, keys = parse_costs(entries), [name.lower() for name in class_names]
    return tuple(costs.get(key, 1.0) for key in keys) if costs.keys() & set(keys) else ()
