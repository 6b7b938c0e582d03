"""The ranked table and the verdict, which the terminal and the report both show."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from keras_lbd.training.comparison.records import Record
from keras_lbd.training.comparison.verdict import Difference, Verdict, judge
from keras_lbd.training.data.fingerprints import TEST_TAG, TRAINING_TAG
from keras_lbd.training.evaluation.scores import Headline
from keras_lbd.training.pages import markdown
from keras_lbd.training.tasks import TASKS
from keras_lbd.training.tasks.base import Task
from keras_lbd.training.tracking.paths import without_folders


@dataclass(frozen=True)
class Summary:
    """`ranked` has each competing variant's runs, best first; `records` has every run."""

    task: Task
    records: Sequence[Record]
    ranked: dict[str, list[Record]]
    verdict: Verdict
    notes: list[str]
    warnings: list[str]

    def statistics(self, name: str) -> dict[str, tuple[float, float]]:
        """A variant's mean and standard error over seeds, for each metric of all its runs."""
        runs = self.ranked[name]
        shared = [
            metric for metric in runs[0].metrics if all(metric in run.metrics for run in runs)
        ]
        return {metric: _mean_and_error([run.metrics[metric] for run in runs]) for metric in shared}

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Headers and rows, as text."""
        statistics = {name: self.statistics(name) for name in self.ranked}
        shown = (*self.task.compared_metrics, "seconds")
        metrics = [m for m in shown if any(m in row for row in statistics.values())]
        rows = []
        for rank, (name, values) in enumerate(statistics.items(), start=1):
            first, *others = (_with_error(*values[m]) if m in values else "" for m in metrics)
            gap = _gap(self.verdict.differences.get(name))
            rows.append([f"{rank}. {name}", str(len(self.ranked[name])), first, *gap, *others])
        headers = ["Strategy", "seeds", metrics[0], "gap to best [95% CI]", "Holm p", *metrics[1:]]
        return headers, rows

    def in_markdown(self) -> str:
        """Gives the verdict and the table's first columns, for a run's description."""
        headers, rows = self.table()
        advice = (
            "To chart them, group this experiment's runs by the tag `compared_as`. The figures are "
            "in `report.html`, under Artifacts."
        )
        table = markdown.table(headers[:5], [row[:5] for row in rows])
        return f"**{markdown.plain(self.verdict.sentence())}**\n\n{table}\n\n{advice}"

    def to_json(self) -> dict[str, Any]:
        """For `--json`."""
        ranking = [
            {
                "name": name,
                "run_ids": [record.run.info.run_id for record in runs],
                "metrics": {
                    m: {"mean": mean, "se": se} for m, (mean, se) in self.statistics(name).items()
                },
                "difference": (gap := self.verdict.differences.get(name)) and vars(gap),
            }
            for name, runs in self.ranked.items()
        ]
        return {
            "winner": self.verdict.winner,
            "verdict": self.verdict.sentence(),
            "tied_with_best": self.verdict.tied,
            "ranking": ranking,
            "notes": self.notes,
            "warnings": self.warnings,
        }


def summarise(records: Sequence[Record], failures: Sequence[str] = ()) -> Summary:
    """Tunes fixed rates on validation rows, then judges what is left on test rows."""
    by_seed: dict[str, dict[int, Record]] = defaultdict(dict)
    for record in sorted(records, key=lambda record: record.run.info.start_time):
        by_seed[record.name][record.seed] = record
    variants = {name: [runs[seed] for seed in sorted(runs)] for name, runs in by_seed.items()}
    warnings = [*map(without_folders, failures), *_mismatches(records, variants)]
    task = TASKS[records[0].run.data.tags["task"]]
    metric = task.headline
    chosen, notes = _tune(variants, metric)
    verdict = judge(
        {name: {run.seed: run.metrics[metric.name] for run in variants[name]} for name in chosen},
        metric,
    )
    ranked = {name: variants[name] for name in verdict.ranking}
    return Summary(task, records, ranked, verdict, notes, warnings)


def _tune(variants: dict[str, list[Record]], metric: Headline) -> tuple[list[str], list[str]]:
    families: dict[str, dict[str, float]] = defaultdict(dict)
    for name in sorted(variants):
        runs = variants[name]
        families[runs[0].family][name] = float(
            np.mean([x.run.data.metrics[f"held_out_{metric.name}"] for x in runs])
        )
    if len(families) == 1:  # only rates are compared, so they are the rivals
        return list(variants), []
    chosen, notes = [], []
    for losses in families.values():
        chosen.append(min(losses, key=lambda name: metric.sign * losses[name]))
        if len(losses) > 1:
            tried = ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items())
            notes.append(
                f"{chosen[-1]} was chosen by its {metric.label} on validation rows: {tried}."
            )
    return chosen, notes


def _mismatches(records: Sequence[Record], variants: dict[str, list[Record]]) -> list[str]:
    warnings = []
    for tag, rows in ((TRAINING_TAG, "training"), (TEST_TAG, "test")):
        if len({record.run.data.tags[tag] for record in records}) > 1:
            warnings.append(
                f"These runs differ in their {rows} rows (other data, or another split), so the "
                "ranking is not a fair comparison. Use `lbd compare` for one."
            )
    if len({tuple(run.seed for run in runs) for runs in variants.values()}) > 1:
        warnings.append("The strategies differ in their seeds. Each test uses the seeds both have.")
    if repeats := len(records) - sum(map(len, variants.values())):
        warnings.append(f"{repeats} run(s) repeat a strategy and seed. Only the newest counts.")
    return warnings


def _mean_and_error(values: list[float]) -> tuple[float, float]:
    error = stats.sem(values) if len(values) > 1 else math.nan
    return float(np.mean(values)), float(error)


def _with_error(mean: float, error: float) -> str:
    """Both to the decimal place of the mean's fourth digit, and at most four."""
    places = (
        int(np.clip(3 - np.floor(np.log10(abs(mean) or 1)), 0, 4)) if math.isfinite(mean) else 0
    )
    places += 3 * (0 < abs(mean) < 1e-3)
    return f"{mean:,.{places}f}" + ("" if math.isnan(error) else f" ± {error:,.{places}f}")


def _gap(difference: Difference | None) -> list[str]:
    if difference is None or math.isnan(difference.mean):
        return ["", ""]
    if math.isnan(difference.low):
        return [f"{difference.mean:+.4f}", ""]
    interval = f"[{difference.low:+.4f}, {difference.high:+.4f}]"
    return [f"{difference.mean:+.4f} {interval}", f"{difference.p_value:.3f}"]
