"""Ranks strategies by a loss, and says whether the first is really ahead."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
from scipy import stats

from keras_lbd.training import pages
from keras_lbd.training.comparison.records import Record
from keras_lbd.training.data.dataset import TEST_TAG, TRAINING_TAG
from keras_lbd.training.evaluation.metrics import NLL, Headline
from keras_lbd.training.tasks import TASKS
from keras_lbd.training.tasks.base import Task
from keras_lbd.training.tracking.paths import without_folders

_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Difference:
    """A variant's loss minus the best variant's, paired by seed. It is NaN with too few seeds.

    Attributes:
        low, high: The 95% confidence interval of this one difference.
        p_value: Two-sided, and corrected by Holm's method over all pairs of strategies.
    """

    mean: float
    low: float
    high: float
    p_value: float

    @property
    def is_clear(self) -> bool:
        """Whether this variant is worse by more than chance explains."""
        return self.mean > 0 and self.p_value < _SIGNIFICANCE


@dataclass(frozen=True)
class Verdict:
    """The variants, ranked by mean loss, and each one's difference from the best."""

    ranking: list[str]
    differences: dict[str, Difference]
    metric: Headline = NLL

    @property
    def tied(self) -> list[str]:
        """The variants that cannot be told apart from the best."""
        return [name for name, difference in self.differences.items() if not difference.is_clear]

    @property
    def winner(self) -> str | None:
        """The strategy that beats every other, if there is one."""
        return self.ranking[0] if self.differences and not self.tied else None

    def sentence(self) -> str:
        """Returns the verdict in words."""
        best, label = self.ranking[0], f"test {self.metric.label}"
        better, extreme = ("lower", "lowest") if self.metric.sign > 0 else ("higher", "highest")
        leader = f"No winner: {best} has the {extreme} {label}"
        if not self.differences:
            return f"No verdict: {best} has no rival."
        if self.winner:
            return (
                f"{best} wins: its {label} is {better} than every rival's, after Holm correction."
            )
        if all(math.isnan(difference.low) for difference in self.differences.values()):
            return f"{leader}, but a verdict needs two seeds or more."
        beaten = [name for name in self.differences if name not in self.tied]
        return f"{leader}, but cannot be told apart from {_listed(self.tied)}." + (
            f" It beats {_listed(beaten)}." if beaten else ""
        )


def judge(scores: Mapping[str, Mapping[int, float]], metric: Headline = NLL) -> Verdict:
    """Tests the best variant against each other one. `scores` are by variant, then by seed."""
    losses = {
        name: {seed: metric.sign * score for seed, score in by_seed.items()}
        for name, by_seed in scores.items()
    }
    means = {name: np.mean(list(by_seed.values())) for name, by_seed in losses.items()}
    best, *rest = sorted(losses, key=lambda name: np.nan_to_num(means[name], nan=math.inf))
    tests = [_paired(losses[other], losses[best]) for other in rest]
    # The best was picked by looking, so any pair might have been the one that is tested.
    others = [_paired(losses[a], losses[b]) for a, b in combinations(rest, 2)]
    corrected = holm([test.p_value for test in (*tests, *others)])[: len(tests)]
    differences = {
        other: replace(test, p_value=p_value)
        for other, test, p_value in zip(rest, tests, corrected, strict=True)
    }
    return Verdict([best, *rest], differences, metric)


def holm(p_values: Sequence[float]) -> list[float]:
    """Applies Holm's step-down correction to the p-values."""
    order = np.argsort(p_values)
    stepped = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)].tolist()


def _paired(other: Mapping[int, float], best: Mapping[int, float]) -> Difference:
    gaps = np.array([other[seed] - best[seed] for seed in other if seed in best])
    if len(gaps) < 2 or not np.isfinite(gaps).all():
        return Difference(float(gaps.mean()) if len(gaps) else math.nan, math.nan, math.nan, 1.0)
    mean = float(gaps.mean())
    if np.ptp(gaps) == 0:
        return Difference(mean, mean, mean, float(mean == 0))
    test = stats.ttest_1samp(gaps, 0)  # which on the pairs' gaps is the paired test
    low, high = test.confidence_interval(1 - _SIGNIFICANCE)
    return Difference(mean, float(low), float(high), float(test.pvalue))


def _listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


@dataclass(frozen=True)
class Summary:
    """A comparison's result.

    `ranked` has each variant's runs, best first, and `records` all runs.
    """

    task: Task
    records: Sequence[Record]
    ranked: dict[str, list[Record]]
    verdict: Verdict
    notes: list[str]
    warnings: list[str]

    def statistics(self, name: str) -> dict[str, tuple[float, float]]:
        """Returns the mean and standard error over seeds of each of a variant's metrics."""
        runs = self.ranked[name]
        shared = [
            metric for metric in runs[0].metrics if all(metric in run.metrics for run in runs)
        ]
        return {metric: _mean_and_error([run.metrics[metric] for run in runs]) for metric in shared}

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Returns the table's headers and rows, as text."""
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
        """Returns the verdict and the table's first columns, for a run's description."""
        headers, rows = self.table()
        advice = (
            "To chart them, group this experiment's runs by the tag `compared_as`. The figures are "
            "in `report.html`, under Artifacts."
        )
        table = pages.table(headers[:5], [row[:5] for row in rows])
        return f"**{pages.plain(self.verdict.sentence())}**\n\n{table}\n\n{advice}"

    def to_json(self) -> dict[str, Any]:
        """Returns what `--json` prints."""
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
    if len(families) == 1:  # only rates are compared, so each one competes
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
    """Formats a mean and its error to the mean's fourth digit, with at most four decimals."""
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
