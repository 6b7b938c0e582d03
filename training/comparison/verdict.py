"""Ranks strategies by a loss, and says whether the first is really ahead."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy import stats

from keras_lbd.training.evaluation.scores import NLL, Headline

_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Difference:
    """A rival's loss less the best's, paired by seed. NaN where the seeds are too few.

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
        """Whether the rival is worse by more than chance explains."""
        return self.mean > 0 and self.p_value < _SIGNIFICANCE


@dataclass(frozen=True)
class Verdict:
    """`ranking` begins with the lowest mean loss, and `differences` has all the others."""

    ranking: list[str]
    differences: dict[str, Difference]
    metric: Headline = NLL

    @property
    def tied(self) -> list[str]:
        """The rivals that cannot be told apart from the best."""
        return [name for name, difference in self.differences.items() if not difference.is_clear]

    @property
    def winner(self) -> str | None:
        """The strategy that beats every rival, if there is one."""
        return self.ranking[0] if self.differences and not self.tied else None

    def sentence(self) -> str:
        """The verdict in words."""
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
    """Paired t-tests of the best against each rival. `scores` are by strategy, then by seed."""
    losses = {
        name: {seed: metric.sign * score for seed, score in by_seed.items()}
        for name, by_seed in scores.items()
    }
    means = {name: np.mean(list(by_seed.values())) for name, by_seed in losses.items()}
    best, *rivals = sorted(losses, key=lambda name: np.nan_to_num(means[name], nan=math.inf))
    tests = [_paired(losses[rival], losses[best]) for rival in rivals]
    # The best was picked by looking, so any pair might have been the one that is tested.
    others = [_paired(losses[a], losses[b]) for a, b in combinations(rivals, 2)]
    corrected = holm([test.p_value for test in (*tests, *others)])[: len(tests)]
    differences = {
        rival: replace(test, p_value=p_value)
        for rival, test, p_value in zip(rivals, tests, corrected, strict=True)
    }
    return Verdict([best, *rivals], differences, metric)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down correction."""
    order = np.argsort(p_values)
    stepped = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)].tolist()


def _paired(rival: Mapping[int, float], best: Mapping[int, float]) -> Difference:
    gaps = np.array([rival[seed] - best[seed] for seed in rival if seed in best])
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
