"""Measures bounds on labelled rows, and says in words what can be promised and whether it held."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv

from keras_lbd.models.ensemble import Model
from keras_lbd.models.posthoc.risk import Bounds, Counts, RiskControl, boldest_accepting, p_values
from keras_lbd.models.predictions import accepted
from keras_lbd.training.config.bounds import BoundOptions
from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.errors import as_user_error
from keras_lbd.training.evaluation.heads import Head, heads_of, targets_of
from keras_lbd.training.evaluation.metrics import Weights, average, effective_rows

METRICS = ("accepted", "accepted_error", "caught", "false_alarms")

_SIGNIFICANCE, _ROUNDING = 0.05, 1e-12
_USEFUL_SHARE = 0.1  # of the rows; a bound that accepts fewer is not worth suggesting
_SUGGESTED_ERRORS = np.r_[1:10, 10:100:5, 100:500:10] / 1000
_CARD_ERRORS, _CARD_SHARE = (0.01, 0.02, 0.05, 0.1, 0.2), 0.5
_GROWTHS = 1.05 ** np.arange(1, 150)  # of the number of labels


@contextmanager
def with_bounds(model: Model, options: BoundOptions) -> Iterator[None]:
    """Makes the model keep to these bounds inside the block, beside any others of its own."""
    own = model.calibration
    if options:
        with as_user_error():
            own.check_risk_counts()
        heads = heads_of(model)
        classes = {head.name: head.class_names for head in heads}
        changed = options.applied(classes, [asdict(head.calibration.bounds) for head in heads])
        model.calibration = own.with_bounds([Bounds(**each) for each in changed])
    try:
        yield
    finally:
        model.calibration = own


def has_bounds(model: Model) -> bool:
    """Returns whether any of the model's outputs keeps to a bound."""
    return any(x.bounds.is_set for x in model.calibration.parts or [model.calibration])


def bound_options_of(model: Model) -> BoundOptions:
    """Returns the flags that would give a model these bounds."""
    if not has_bounds(model):
        return BoundOptions()
    bounds = {head: head.calibration.bounds for head in heads_of(model)}
    tolerances = [
        f"{head.name}=" * bool(head.name) + _amount(x).replace(",", "")
        for head, x in bounds.items()
        if x.tolerance
    ]
    recalls = {
        h.class_names[x.recall_class]: x.min_recall for h, x in bounds.items() if x.min_recall
    }
    first = next(iter(bounds.values()))
    return BoundOptions(first.max_error, tolerances, recalls, first.confidence)


def bound_metrics(
    y: np.ndarray, prediction: Any, bounds: Bounds, weights: Weights
) -> dict[str, float]:
    """Computes the metrics of one output's `accept` and `decision`, if it has bounds."""
    metrics, weights = {}, np.ones(len(y)) if weights is None else weights
    if bounds.max_error is not None:
        is_accepted = accepted(prediction, bounds)
        metrics["accepted"] = average(is_accepted, weights)
        if is_accepted.any():
            metrics["accepted_error"] = average(
                _are_wrong(y, prediction, bounds), weights * is_accepted
            )
        metrics["max_error_held"] = float(metrics.get("accepted_error", 0) <= bounds.max_error)
    if bounds.min_recall is not None:
        decisions, is_class = prediction.decision(), y == bounds.recall_class
        for name, rows in (("caught", is_class), ("false_alarms", ~is_class)):
            if rows.any():
                metrics[name] = average(decisions == bounds.recall_class, weights * rows)
        if is_class.any():
            metrics["min_recall_held"] = float(metrics["caught"] >= bounds.min_recall)
        if costs := prediction.calibration.costs:
            metrics["cost"] = average(np.array(costs)[y] * (decisions != y), weights)
    return metrics


def _are_wrong(y: np.ndarray, prediction: Any, bounds: Bounds) -> np.ndarray:
    if bounds.tolerance is None:
        return prediction.mean.argmax(axis=1) != y
    return np.abs(prediction.mean - y) > bounds.tolerance * (np.abs(y) if bounds.is_relative else 1)


# Whether a bound held.


class Verdicts(NamedTuple):
    """Sentences on the bounds: those that held or missed by chance, and those to warn of."""

    notes: list[str]
    warnings: list[str]


def verdicts(model: Model, metrics: Mapping[str, float], rows: Rows) -> Verdicts:
    """Says whether each of the model's bounds held on the scored rows."""
    said = Verdicts([], [])
    if not has_bounds(model):
        return said
    for head, y in zip(heads_of(model), targets_of(model, rows.y), strict=True):
        bounds, own = head.calibration.bounds, _of_head(head, metrics)
        if bounds.max_error is not None and "accepted_error" in own:
            count = own["accepted"] * effective_rows(len(rows), rows.weights)
            found = (
                f"{_share(own['accepted'])} of the rows are accepted, and "
                f"{_share(own['accepted_error'])} of those are {_wrong(bounds)}"
            )
            promise = f"at most {_bound(bounds.max_error)}"
            _add(said, head, found, promise, own["accepted_error"], bounds.max_error, count)
        elif bounds.max_error is not None:
            said.notes.append(_about(head, "No row is accepted."))
        if bounds.min_recall is not None and "caught" in own:
            is_class = y.ravel() == bounds.recall_class
            weights = None if rows.weights is None else rows.weights[is_class]
            count = effective_rows(int(is_class.sum()), weights)
            found, promise = _caught(head, own), f"at least {_bound(bounds.min_recall)}"
            _add(said, head, found, promise, 1 - own["caught"], 1 - bounds.min_recall, count)
        elif bounds.min_recall is not None:
            said.notes.append(_about(head, f"No row is of {_class(head)}, so none was missed."))
    return said


def _add(
    said: Verdicts, head: Head, found: str, promise: str, error: float, bound: float, rows: float
) -> None:
    promise += f", with {_bound(head.calibration.bounds.confidence)} confidence"
    if error <= bound + _ROUNDING:
        said.notes.append(_about(head, f"The bound held: {found} ({promise})."))
    elif _is_chance(error, bound, rows):
        text = f"The bound was missed, by no more than chance explains in {rows:,.0f} rows"
        said.notes.append(_about(head, f"{text}: {found} ({promise})."))
    else:
        text = (
            f"The bound did not hold: {found} ({promise}). These rows may differ from those that "
            "it was tested on. To test it anew on recent rows, use `lbd update --calibrate-only`."
        )
        said.warnings.append(_about(head, text))


def _is_chance(error: float, bound: float, rows: float) -> bool:
    """Returns whether so many rows could well show that error, if the bound is true."""
    return bool(p_values(1 - error, rows, 1 - bound) > _SIGNIFICANCE)


# What can be promised.


def unmet_bounds(model: Model) -> list[str]:
    """Warns of each bound that the held-out rows cannot show, and says what they can."""
    warnings = []
    for head in heads_of(model) if has_bounds(model) else ():
        for rows, control in _controls(head):
            bounds = control.bounds
            if bounds.max_error is not None and control.accept_threshold() == math.inf:
                text = f"--max-error {_bound(bounds.max_error)} cannot be promised{rows}, so"
                text += f" no {'such ' * bool(rows)}row is accepted. {_error_advice(head, control)}"
                warnings.append(_about(head, text))
            if bounds.min_recall is not None and not control.recall_threshold():
                text = f"--min-recall {_bound(bounds.min_recall)} can be promised{rows} only by"
                text += f" deciding {_class(head)} for every row. {_recall_advice(control)}"
                warnings.append(_about(head, text))
    return warnings


def _controls(head: Head) -> Iterator[tuple[str, RiskControl]]:
    """Yields the output's risk control, and that for new groups, each with words for its rows."""
    calibration = head.calibration
    if not calibration.bounds.is_set:
        return
    yield " for known groups" if calibration.new_groups else "", calibration.risk
    if calibration.new_groups:
        yield " for new groups", calibration.new_groups.risk


def _error_advice(head: Head, control: RiskControl) -> str:
    bounds, counts = control.bounds, control.error_counts()
    assert bounds.max_error is not None
    offers = []
    for error in _SUGGESTED_ERRORS[bounds.max_error < _SUGGESTED_ERRORS]:
        if (share := _accepted_share(control, max_error=error)) >= _USEFUL_SHARE:
            offers.append(f"--max-error {_bound(error)} would accept about {share:.0%} of the rows")
            break
    if bounds.tolerance is not None and (wider := _least_tolerance(control, _USEFUL_SHARE)):
        share = _accepted_share(replace(control, bounds=wider))
        offers.append(
            f"--tolerance {_amount(wider).replace(',', '')} would accept about {share:.0%}"
        )
    advice = f"{', and '.join(offers)}. " if offers else ""

    # The surest rows may be right by luck, so no fewer errors are assumed than the model expects.
    errors = counts.errors if counts.expected is None else np.fmax(counts.errors, counts.expected)
    is_useful = counts.shares >= _USEFUL_SHARE
    useful = Counts(*(x[is_useful] for x in (*counts[:2], errors, counts.rows)))
    if more := _more_labels(useful, bounds.max_error, control):
        return f"{advice}This bound would take about {more:,} more labelled rows."
    hint = " Try --likelihood heteroscedastic." if head.likelihood.kind == "gaussian" else ""
    return (
        f"{advice}Even on its surest rows the model errs on about {_share(useful.errors.min())}, "
        f"so more labels would help only by making a better model.{hint}"
    )


def _recall_advice(control: RiskControl) -> str:
    bounds, counts = control.bounds, control.miss_counts()
    assert bounds.min_recall is not None
    if not counts.rows.size:
        return "No held-out row is of that class. Label more of its rows."
    rows = counts.rows[0]
    highest = math.floor(100 * betaincinv(rows, 1, 1 - bounds.confidence))
    more = _more_labels(Counts(*(x[:1] for x in counts[:4])), 1 - bounds.min_recall, control)
    return (
        f"Its held-out rows count as {rows:,.0f}, which can show a recall of {highest}% at most."
        + (f" This bound would take at least {more:,} more labelled rows in all." * bool(more))
    )


def _more_labels(counts: Counts, bound: float, control: RiskControl) -> int | None:
    """Returns about how many more rows would show the bound at the same errors, if any would."""
    grown = p_values(counts.errors, _GROWTHS[:, None] * counts.rows, bound)
    passes = (grown <= 1 - control.bounds.confidence).any(axis=1)
    if not passes.any():
        return None
    return int(float(f"{math.ceil((_GROWTHS[passes.argmax()] - 1) * control.labelled_rows):.2g}"))


def _accepted_share(control: RiskControl, **changes: Any) -> float:
    """Returns the share of the held-out rows that the bounds would accept."""
    bounds, counts = replace(control.bounds, **changes), control.error_counts()
    assert bounds.max_error is not None
    index = boldest_accepting(counts, bounds.max_error, bounds.confidence)
    return 0.0 if index is None else float(counts.shares[index])


def _least_tolerance(control: RiskControl, share: float) -> Bounds | None:
    """Returns the bounds with about the least tolerance that accepts that share of the rows."""
    sizes = control.error_sizes()
    candidates = [replace(control.bounds, tolerance=float(f"{x:.2g}")) for x in sizes[sizes < 1e15]]
    low, high = -1, len(candidates)
    while high - low > 1:
        middle = (low + high) // 2
        is_enough = _accepted_share(replace(control, bounds=candidates[middle])) >= share
        low, high = (low, middle) if is_enough else (middle, high)
    return candidates[high] if high < len(candidates) else None


# What share can be automated, for the model card.


def automation(head: Head, y: np.ndarray, prediction: Any, weights: Weights) -> list[str]:
    """Says how many test rows one output answers within its bound, or else within a usual one."""
    if not head.calibration.risk_counts:
        return []
    own = head.calibration.bounds
    bounds = own if own.max_error is not None else _usual_bounds(head)
    metrics = bound_metrics(y, prediction, bounds, weights)
    assert bounds.max_error is not None
    count = effective_rows(len(y), weights)
    if "accepted_error" in metrics:
        flags = f"--max-error {_bound(bounds.max_error)}"
        flags += f" --tolerance {_amount(bounds).replace(',', '')}" if bounds.tolerance else ""
        share, error = metrics["accepted"], metrics["accepted_error"]
        promise = f"at most {_bound(bounds.max_error)} of such answers will be"
        marked = f"The column {head.named('accept')!r} marks those rows."
        said = [
            f"It can answer {f'{share:.0%}' if share > 0.1 else _share(share)} of the test rows by "
            f"itself, and {_share(error)} of those answers were {_wrong(bounds)}. "
            f"{_promised(promise, bounds, error, bounds.max_error, share * count)} "
            + (marked if bounds is own else f"To mark those rows, use {flags}.")
        ]
    else:
        said = [
            "It can answer no test row by itself with a promise that at most "
            f"{_bound(bounds.max_error)} of its answers are {_wrong(bounds)}."
        ]
    if bounds.min_recall is not None and "caught" in metrics:
        promise = f"it will catch at least {_bound(bounds.min_recall)}"
        missed = 1 - metrics["caught"], 1 - bounds.min_recall
        promise = _promised(promise, bounds, *missed, count * np.mean(y == bounds.recall_class))
        said.append(f"On the test rows, {_caught(head, metrics)}. {promise}")
    return [_about(head, each) for each in said]


def _promised(promise: str, bounds: Bounds, error: float, bound: float, rows: float) -> str:
    """Words a promise, and says so if the test rows went against it."""
    if error <= bound + _ROUNDING:
        return f"With {_bound(bounds.confidence)} confidence, {promise}."
    aim = f"The aim is that {promise}, and the test missed that"
    if _is_chance(error, bound, rows):
        return f"{aim}, though by no more than chance may explain."
    return f"{aim} by more than chance explains, so do not count on it."


def _usual_bounds(head: Head) -> Bounds:
    """Chooses, on held-out rows, the strictest usual bound that accepts half of them."""
    control = head.calibration.risk
    if not head.class_names:
        control = replace(control, bounds=replace(control.bounds, max_error=0.1))
        return _least_tolerance(control, 1 - 1e-6) or control.bounds
    shares = [min(_accepted_share(control, max_error=x), _CARD_SHARE) for x in _CARD_ERRORS]
    return replace(control.bounds, max_error=_CARD_ERRORS[np.argmax(shares) if any(shares) else -1])


# Words.


def _of_head(head: Head, metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: metrics[head.named(name)] for name in METRICS if head.named(name) in metrics}


def _about(head: Head, sentence: str) -> str:
    return f"For {head.name!r}: {sentence}" if head.name else sentence


def _class(head: Head) -> str:
    return repr(str(head.class_names[head.calibration.bounds.recall_class]))


def _caught(head: Head, metrics: Mapping[str, float]) -> str:
    text = f"the decision catches {_share(metrics['caught'])} of {_class(head)}"
    if "false_alarms" not in metrics:
        return text
    return f"{text}, with a false alarm on {_share(metrics['false_alarms'])} of the other rows"


def _wrong(bounds: Bounds) -> str:
    if bounds.tolerance is None:
        return "wrong"
    return f"off by more than {_amount(bounds)}"


def _amount(bounds: Bounds) -> str:
    amount = bounds.tolerance or 0
    return _bound(amount) if bounds.is_relative else f"{amount:,.12g}"


def _bound(share: float) -> str:
    return f"{100 * share:.10g}%"


def _share(share: float) -> str:
    return f"{share:.2%}" if 0 < share < 0.02 else f"{share:.1%}"
