"""Ranks methods by a loss, and says whether the first is really ahead."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from keras_lbd.training import pages
from keras_lbd.training.comparison.methods import BASELINES
from keras_lbd.training.comparison.records import COSTS, Record
from keras_lbd.training.data.dataset import TEST_TAG, TRAINING_TAG
from keras_lbd.training.evaluation.metrics import NLL, Headline
from keras_lbd.training.tasks import TASKS
from keras_lbd.training.tasks.base import Task
from keras_lbd.training.tracking.paths import without_folders

SHIFT_METRICS = ("nll", "accuracy", "rmse", "ece", "coverage", "aurc")

Scores = Mapping[str, Mapping[int, float]]  # by variant, then by seed

_SIGNIFICANCE = 0.05
_SHIFTED_NLL = Headline("shifted_nll", "NLL")
_CORRECTIONS = ("nll_with_distance", "nll_without_distance", "nll_uncalibrated")
_CLEAN, _SHIFTED = "Test rows", "Shifted rows"


@dataclass(frozen=True)
class Difference:
    """A variant's loss minus the best variant's, paired by seed. It is NaN with too few seeds.

    Attributes:
        low, high: The 95% confidence interval of this one difference.
        p_value: Two-sided, and corrected by Holm's method over all pairs of methods.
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
        """The method that beats every other, if there is one."""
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


def judge(scores: Scores, metric: Headline = NLL) -> Verdict:
    """Tests the best variant against each other one."""
    return judge_together({metric: scores})[0]


def judge_together(scores: Mapping[Headline, Scores]) -> list[Verdict]:
    """Returns a verdict on each metric. Holm's correction runs over the pairs of all of them."""
    rankings, tests = {}, dict[tuple[Headline, str, str], Difference]()
    for metric, by_variant in scores.items():
        losses = {
            name: {seed: metric.sign * score for seed, score in by_seed.items()}
            for name, by_seed in by_variant.items()
        }
        means = {name: np.mean(list(by_seed.values())) for name, by_seed in losses.items()}
        rankings[metric] = sorted(losses, key=lambda x: np.nan_to_num(means[x], nan=math.inf))
        # The best was picked by looking, so any pair might have been the one that is tested.
        for better, worse in combinations(rankings[metric], 2):
            tests[metric, better, worse] = _paired(losses[worse], losses[better])
    corrected = zip(tests, holm([test.p_value for test in tests.values()]), strict=True)
    tests = {pair: replace(tests[pair], p_value=p_value) for pair, p_value in corrected}
    return [
        Verdict([best, *rest], {other: tests[metric, best, other] for other in rest}, metric)
        for metric, (best, *rest) in rankings.items()
    ]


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


class Table(NamedTuple):
    """One of a summary's tables, as text. Each row starts with a method's name."""

    title: str
    headers: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Summary:
    """A comparison's result.

    `ranked` has each variant's runs, best first on clean rows, and `records` all runs. `shifted` is
    the verdict on corrupted rows, if every run was scored on them.
    """

    task: Task
    records: Sequence[Record]
    ranked: dict[str, list[Record]]
    verdict: Verdict
    shifted: Verdict | None
    notes: list[str]
    warnings: list[str]

    @property
    def has_baselines(self) -> bool:
        """Whether any of the methods is no dropout strategy."""
        return any(map(_is_baseline, self.ranked))

    @property
    def winner(self) -> str | None:
        """The method that beats every other on clean rows, and on any shifted rows too."""
        winner = self.verdict.winner
        return winner if not self.shifted or self.shifted.winner == winner else None

    def sentences(self) -> list[str]:
        """Returns the verdict on clean rows, and any on shifted rows."""
        if not self.shifted:
            return [self.verdict.sentence()]
        return [
            f"Clean rows. {self.verdict.sentence()}",
            f"Shifted rows. {self.shifted.sentence()}",
        ]

    def statistics(self, name: str) -> dict[str, tuple[float, float]]:
        """Returns the mean and standard error over seeds of each of a variant's metrics."""
        runs = self.ranked[name]
        shared = [
            metric for metric in runs[0].metrics if all(metric in run.metrics for run in runs)
        ]
        return {metric: _mean_and_error([run.metrics[metric] for run in runs]) for metric in shared}

    def metrics(self) -> dict[str, list[str]]:
        """Names the metrics that were measured, under the title of their table."""
        clean = dict.fromkeys((*self.task.compared_metrics, *SHIFT_METRICS))
        shifted = [f"shifted_{name}" for name in (*SHIFT_METRICS, *_CORRECTIONS) if self.shifted]
        wanted = {
            _CLEAN: list(clean),
            _SHIFTED: shifted[: len(SHIFT_METRICS)],
            "NLL with and without corrections": [*_CORRECTIONS, *shifted[len(SHIFT_METRICS) :]],
            "Cost": list(COSTS),
        }
        measured = {metric for name in self.ranked for metric in self.statistics(name)}
        found = {title: [x for x in names if x in measured] for title, names in wanted.items()}
        return {title: names for title, names in found.items() if names}

    def tables(self) -> list[Table]:
        """Returns the rankings, what each correction adds, and the costs."""
        verdicts, tables = {_CLEAN: self.verdict, _SHIFTED: self.shifted}, []
        for title, metrics in self.metrics().items():
            verdict, rows = verdicts.get(title), []
            for rank, name in enumerate((verdict or self.verdict).ranking, start=1):
                values = self.statistics(name)
                cells = [
                    _cell(metric, *values[metric]) if metric in values else "" for metric in metrics
                ]
                if verdict:
                    seeds, gap = str(len(self.ranked[name])), _gap(verdict.differences.get(name))
                    rows.append([f"{rank}. {name}", seeds, cells[0], *gap, *cells[1:]])
                else:
                    rows.append([name, *cells])
            if verdict:
                metrics = ["seeds", metrics[0], "gap to best [95% CI]", "Holm p", *metrics[1:]]
            tables.append(Table(title, ["Method", *metrics], rows))
        return tables

    def by_strength(self, name: str, metric: str, kind: str | None = None) -> np.ndarray:
        """Returns `(seeds, strengths)` values from strength 0, by default averaged over kinds."""
        return np.array(
            [
                np.mean([run.shift[each][metric] for each in ([kind] if kind else run.shift)], 0)
                for run in self.ranked[name]
            ]
        )

    def in_markdown(self) -> str:
        """Returns the verdict and the rankings' first columns, for a run's description."""
        advice = (
            "To chart them, group this experiment's runs by the tag `compared_as`. The figures are "
            "in `report.html`, under Artifacts."
        )
        rankings = [
            f"**{pages.plain(sentence)}**\n\n{pages.table(headers[:5], [x[:5] for x in rows])}"
            for sentence, (_, headers, rows) in zip(self.sentences(), self.tables(), strict=False)
        ]
        return "\n\n".join([*rankings, advice])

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
        shift = self.shifted and {
            "winner": self.shifted.winner,
            "tied_with_best": self.shifted.tied,
            "ranking": self.shifted.ranking,
            "differences": {name: vars(gap) for name, gap in self.shifted.differences.items()},
            "nll_by_strength": {
                x: self.by_strength(x, "nll").mean(0).tolist() for x in self.ranked
            },
        }
        return {
            "winner": self.winner,
            "verdict": " ".join(self.sentences()),
            "tied_with_best": self.verdict.tied,
            "ranking": ranking,
            "shift": shift,
            "notes": self.notes,
            "warnings": self.warnings,
        }


def summarise(
    records: Sequence[Record], failures: Sequence[str] = (), notes: Sequence[str] = ()
) -> Summary:
    """Tunes fixed rates on validation rows, then judges what is left on test rows."""
    by_seed: dict[str, dict[int, Record]] = defaultdict(dict)
    for record in sorted(records, key=lambda record: record.run.info.start_time):
        by_seed[record.name][record.seed] = record
    variants = {name: [runs[seed] for seed in sorted(runs)] for name, runs in by_seed.items()}
    warnings = [*map(without_folders, failures), *_mismatches(records, variants)]
    task = TASKS[records[0].run.data.tags["task"]]
    chosen, tuning = _tune(variants, task.headline)
    kinds = {tuple(run.shift) for name in chosen for run in variants[name]}
    if len(kinds) > 1:
        warnings.append("Only some of these runs were scored under shift, so that is left out.")
    metrics = [task.headline, _SHIFTED_NLL] if len(kinds) == 1 and all(kinds) else [task.headline]
    verdict, *shifted = judge_together(
        {
            metric: {x: {run.seed: run.metrics[metric.name] for run in variants[x]} for x in chosen}
            for metric in metrics
        }
    )
    ranked = {name: variants[name] for name in verdict.ranking}
    notes = [*notes, *tuning, *_on_equal_terms(ranked, bool(shifted))]
    return Summary(task, records, ranked, verdict, next(iter(shifted), None), notes, warnings)


def _is_baseline(name: str) -> bool:
    return name.split()[0].partition(":")[0] in BASELINES


def _on_equal_terms(ranked: dict[str, list[Record]], is_shifted: bool) -> list[str]:
    """Says who leads if the distance term is given to all or none, where only some have it."""
    baselines = sorted(filter(_is_baseline, ranked))
    is_measured = all(_CORRECTIONS[0] in run.metrics for runs in ranked.values() for run in runs)
    if not (is_measured and 0 < len(baselines) < len(ranked)):
        return []

    def leaders(metric: str) -> str:
        def best(name: str) -> str:
            return min(ranked, key=lambda x: np.mean([run.metrics[name] for run in ranked[x]]))

        clean = best(metric)
        if not is_shifted:
            return clean
        if (shifted := best(f"shifted_{metric}")) == clean:
            return f"{clean}, on clean and on shifted rows"
        return f"{clean} on clean rows, and of {shifted} on shifted rows"

    return [
        f"The ranking has {_listed(baselines)} as published, without the distance term that the "
        f"others have. If all have it, the lowest NLL is that of {leaders(_CORRECTIONS[0])}. If "
        f"none has it, that of {leaders(_CORRECTIONS[1])}."
    ]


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
        warnings.append("The methods differ in their seeds. Each test uses the seeds both have.")
    if repeats := len(records) - sum(map(len, variants.values())):
        warnings.append(f"{repeats} run(s) repeat a method and seed. Only the newest counts.")
    return warnings


def _mean_and_error(values: list[float]) -> tuple[float, float]:
    error = stats.sem(values) if len(values) > 1 else math.nan
    return float(np.mean(values)), float(error)


def _cell(metric: str, mean: float, error: float) -> str:
    """Formats a mean and its error to the mean's fourth digit, with at most four decimals."""
    if metric == "networks":
        return f"{mean:g}"
    places = (
        int(np.clip(3 - np.floor(np.log10(abs(mean) or 1)), 0, 4)) if math.isfinite(mean) else 0
    )
    places += 3 * (0 < abs(mean) < 1e-3)
    if "nll" in metric and abs(mean) < 100:  # a target's units shift it, but not its differences
        places = max(places, 3)
    return f"{mean:,.{places}f}" + ("" if math.isnan(error) else f" ± {error:,.{places}f}")


def _gap(difference: Difference | None) -> list[str]:
    if difference is None or math.isnan(difference.mean):
        return ["", ""]
    if math.isnan(difference.low):
        return [f"{difference.mean:+.4f}", ""]
    interval = f"[{difference.low:+.4f}, {difference.high:+.4f}]"
    return [f"{difference.mean:+.4f} {interval}", f"{difference.p_value:.3f}"]
