"""Runs one training with its decisions, progress and results on show."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from keras_lbd.display import console
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.evaluation.metrics import format_number
from keras_lbd.training.observer import Observer
from keras_lbd.training.request import Request
from keras_lbd.training.run import train

if TYPE_CHECKING:
    from keras_lbd.training.reports.result import RunResult


def progress_bar(quiet: bool = False) -> Progress:
    """Returns a bar on stderr, with a note beside it."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=console.messages,
        disable=quiet,
    )


class ProgressDisplay(Observer):
    """Shows what was decided about the data, then moves a bar on for each member's epochs."""

    def __init__(self, quiet: bool = False, is_resumed: bool = False) -> None:
        self.run_id, self._is_resumed = "", is_resumed
        self._bar = progress_bar(quiet)
        self._member, self._unsaid = 0, ""
        self._doing, self._is_starting = "Training", False
        self._deadline, self._scores = math.inf, ""

    def loaded(self, dataset: Dataset) -> None:
        if not self._bar.disable:
            if dataset.spec.schema:
                console.messages.print(console.columns_table(dataset.spec.schema))
            console.say(dataset.notes)

    def noted(self, notes: Sequence[str]) -> None:
        console.say([] if self._bar.disable else notes)

    def warn(self, warnings: Sequence[str]) -> None:
        console.warn(warnings)

    def planned(self, members: int, epochs: int, metrics: Sequence[str]) -> None:
        self._members, self._epochs, self._metrics = members, epochs, metrics
        if not self._bar.tasks:
            self._task = self._bar.add_task("Compiling", note="")
            self._bar.start()
        self._bar.update(self._task, total=members * epochs, completed=0, note="")
        self._is_starting = True
        self._epoch_ends, self._epochs_taken = list[float](), dict[int, int]()

    def limited(self, deadline: float) -> None:
        self._deadline = deadline

    @contextmanager
    def counting(self, text: str, total: int) -> Iterator[Callable[[int], None]]:
        with progress_bar(self._bar.disable) as bar:
            yield partial(bar.advance, bar.add_task(text, total=total, note=""))

    def close(self) -> None:
        """Ends the bar, if it began."""
        if self._bar.tasks:
            self._bar.stop()

    def began(self, run_id: str) -> None:
        self.run_id = run_id
        if not self._bar.disable:
            console.say([f"{'Resuming' if self._is_resumed else 'Started'} run {run_id[:8]}."])

    def stage(self, text: str) -> None:
        self._say_last_epoch()
        if self._is_starting:  # it names the networks that were just planned
            self._doing, self._is_starting = text, False
            self._bar.update(self._task, description=text)
        else:
            total = self._members * self._epochs
            self._bar.update(self._task, completed=total, description=text, note=self._scores)

    def epoch(self, member: int, epoch: int, logs: Mapping[str, float]) -> None:
        shown = (name for name in self._metrics if name in logs)
        note = "  ".join(f"{name} {format_number(logs[name])}" for name in shown)
        fold = f" fold {member + 1} of {self._members}" if self._members > 1 else ""
        done = epoch + 1
        self._scores, note = note, note + self._time_left(member, done)
        completed = member * self._epochs + done
        self._bar.update(self._task, completed=completed, description=self._doing + fold, note=note)
        if member != self._member:  # the one before may have stopped early
            self._say_last_epoch()
        self._member = member
        self._unsaid = f"{self._doing}{fold}: epoch {done} of {self._epochs}  {note}"
        if self._members == 1 and done % max(self._epochs // 5, 1) == 0:
            self._say_last_epoch()

    def _time_left(self, member: int, done: int) -> str:
        """Estimates this stage's training, from the epochs that earlier members stopped after."""
        self._epoch_ends.append(now := time.monotonic())
        self._epochs_taken[member] = done
        if len(self._epoch_ends) < 2:  # the first includes compiling
            return ""
        earlier = [epochs for number, epochs in self._epochs_taken.items() if number != member]
        usual = fmean(earlier or [self._epochs])
        epochs = max(usual - done, 0) + usual * (self._members - member - 1)
        each = (now - self._epoch_ends[0]) / (len(self._epoch_ends) - 1)
        seconds = round(min(epochs * each, self._deadline - now))
        return f"  about {timedelta(seconds=seconds)} left" if seconds > 0 else ""

    def _say_last_epoch(self) -> None:
        """Prints the last epoch's metrics when output goes to a file, which gets no live bar."""
        if self._unsaid and not (self._bar.disable or console.messages.is_interactive):
            console.say([self._unsaid])
        self._unsaid = ""


def train_and_show(
    request: Request, quiet: bool = False, results_to: Console = console.results
) -> "RunResult":
    """Trains with the progress on show, and then prints the metrics, rates and warnings."""
    shown = ProgressDisplay(quiet, is_resumed=request.resume is not None)
    try:
        with closing(shown):
            result = train(request, shown)
    except KeyboardInterrupt:
        if run_id := shown.run_id[:8]:
            in_python = f"keras_lbd.train(data, resume={run_id!r})"
            command = f"lbd train --resume {run_id}" if request.frame is None else in_python
            console.say([f"Stopped. To carry on: {command}"])
        raise
    if not quiet:
        models = {result.config.dropout: result.metrics, **result.baselines}
        results_to.print(console.metrics_table(models, result.summary_metrics))
        if result.by_group:
            shown_for_all = (name for name in result.summary_metrics if name != "unfamiliar")
            results_to.print(console.metrics_table(result.by_group, list(shown_for_all)))
        console.say(result.evaluation.bounds)
        if explanation := result.evaluation.explanation:
            names = ", ".join(list(explanation["importance"])[:3])
            console.say([f"The columns that matter most: {names}."])
        rates = ", ".join(f"{layer} {rate.mean():.3f}" for layer, rate in result.rates.items())
        console.say([f"Mean dropout rates: {rates}."] if rates else [])
        console.say([result.pruning] if result.pruning else [])
    console.warn(result.warnings)
    return result
