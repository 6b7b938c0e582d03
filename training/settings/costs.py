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
        if (key := name.strip()) in costs:
            raise UserError(f"--cost names the class {name!r} twice. Name it once.")
        costs[key] = cost
    return costs


def check_costs(entries: Sequence[str], class_names: Iterable[str]) -> None:
    """Refuses a cost for a class that no target has."""
    known, named = list(class_names), set[str]()
    for name in parse_costs(entries):
        if (found := _find_class(name, known)) is None:
            key = name.lower()
            if alike := [repr(each) for each in known if each.lower() == key]:
                raise UserError(f"--cost {name} could mean {' or '.join(alike)}. Match the case.")
            raise UserError(f"There is no class {key!r} for --cost. {suggest(key, known)}")
        if found in named:
            raise UserError(f"--cost names the class {name!r} twice. Name it once.")
        named.add(found)


def costs_of(entries: Sequence[str], class_names: Sequence[str]) -> tuple[float, ...]:
    """Gives each class's cost, or nothing if none of these classes is named."""
    costs = {_find_class(name, class_names): cost for name, cost in parse_costs(entries).items()}
    return tuple(costs.get(name, 1.0) for name in class_names) if costs.keys() - {None} else ()


def _find_class(name: str, class_names: Sequence[str]) -> str | None:
    """Letter case counts only to tell two classes apart."""
    if name in class_names:
        return name
    alike = {each for each in class_names if each.lower() == name.lower()}
    return alike.pop() if len(alike) == 1 else None
