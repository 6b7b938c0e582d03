"""On the suite's tables: how many rows are flagged, what that costs, and changes of unit."""

from typing import Any

import numpy as np
from harness import print_table, results_of
from suite import TARGETS, config_of

from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.dataset import take

SPLITS = (0, 1)
FACTORS = (0.001, 12, 30, 1000)
_CHANGED_ROWS = 200


def measure(name: str, split: int) -> dict[str, Any]:
    """Trains with the default settings, and judges the test rows."""
    from keras_lbd.models.asking import predict_in_stages
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan

    config = config_of(name, split)
    dataset = load_dataset(config)
    plan = make_plan(config, dataset)
    model, _ = fit_model(plan)
    final, before, _ = predict_in_stages(model, dataset.test.x)
    metrics: Any = plan.task.metrics
    nll = [metrics.uncertainty_metrics(dataset.test.y, each)["nll"] for each in (final, before)]
    flagged = int(final.unfamiliar.sum())
    return {"rows": len(dataset.test), "flagged": flagged, "nll": nll} | changed_units(
        model, dataset
    )


def changed_units(model: Any, dataset: Any) -> dict[str, int]:
    """Multiplies one column at a time. A row is far if it leaves the range by its width."""
    from keras_lbd.models.asking import inspect

    x, far, named = take(dataset.test.x, slice(_CHANGED_ROWS)), 0, 0
    for name in (name for name, cells in x.items() if cells.dtype.kind == "f"):
        low, high = np.nanmin(dataset.train.x[name]), np.nanmax(dataset.train.x[name])
        for changed in (x[name] * factor for factor in FACTORS):
            is_far = np.abs(changed - (low + high) / 2) > 1.5 * (high - low)
            texts = inspect(model, x | {name: changed}).familiarity.unfamiliar_because[is_far]
            far, named = far + len(texts), named + sum(f"{name} = " in text for text in texts)
    return {"far": far, "named": named}


def main() -> None:
    jobs = [(name, split) for name in TARGETS for split in SPLITS]
    runs = results_of("novelty_tables", measure, jobs)
    results = {
        name: {
            key: np.sum([runs[name, split][key] for split in SPLITS], 0) for key in runs[name, 0]
        }
        for name in TARGETS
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


if __name__ == "__main__":
    main()
