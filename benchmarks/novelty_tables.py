"""On a table: how many test rows are flagged, what that costs, and changes of unit."""

from typing import Any

import numpy as np
from harness import print_table

from keras_lbd.training.data.dataset import take

FACTORS = (0.001, 12, 30, 1000)
_CHANGED_ROWS = 200


def judged(model: Any, dataset: Any, metrics: Any) -> dict[str, Any]:
    """Counts the flagged rows, and gives the NLL with humbler answers and without."""

    final, before, _ = model.predictor.predict_in_stages(dataset.test.x)
    nll = [metrics.uncertainty_metrics(dataset.test.y, each)["nll"] for each in (final, before)]
    counts = {"rows": len(dataset.test), "flagged": int(final.unfamiliar.sum())}
    return counts | {"nll": nll} | changed_units(model, dataset)


def changed_units(model: Any, dataset: Any) -> dict[str, int]:
    """Multiplies one column at a time. A row is far if it leaves the range by its width."""

    x, far, named = take(dataset.test.x, slice(_CHANGED_ROWS)), 0, 0
    for name in (name for name, cells in x.items() if cells.dtype.kind == "f"):
        low, high = np.nanmin(dataset.train.x[name]), np.nanmax(dataset.train.x[name])
        for changed in (x[name] * factor for factor in FACTORS):
            is_far = np.abs(changed - (low + high) / 2) > 1.5 * (high - low)
            texts = model.predictor.novelty_scores(
                x | {name: changed}
            ).familiarity.unfamiliar_because[is_far]
            far, named = far + len(texts), named + sum(f"{name} = " in text for text in texts)
    return {"far": far, "named": named}


def print_novelty(runs: dict[str, list[dict[str, Any]]]) -> None:
    """Takes what `judged` gave for each table's splits."""
    results = {
        name: {key: np.sum([run[key] for run in splits], 0) for key in splits[0]}
        for name, splits in runs.items()
    }
    rows = [
        [
            name,
            run["rows"],
            f"{run['flagged'] / run['rows']:.1%}",
            f"{run['nll'][0] / run['nll'][1] - 1:+.2%}",
            f"{run['named'] / run['far']:.1%}",
        ]
        for name, run in results.items()
    ]
    total = {key: sum(run[key] for run in results.values()) for key in ("rows", "flagged")}
    rows.append(["pooled", total["rows"], f"{total['flagged'] / total['rows']:.1%}", "", ""])
    print_table(["Table", "Test rows", "Flagged", "Change in NLL", "Far rows named"], rows)
