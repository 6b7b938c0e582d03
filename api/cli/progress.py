"""Shows a run's progress."""

from collections.abc import Mapping

from rich.progress import Progress

from keras_lbd.cli import console, tables
from keras_lbd.training.run import Observer

_SHOWN = ("val_nll", "val_accuracy", "val_rmse", "val_negative_bound", "val_ndcg_at_100")


class ProgressShown(Observer):
    """Moves a bar on by one for each epoch of each member."""

    def __init__(self, bar: Progress, members: int, epochs: int, is_resumed: bool) -> None:
        self.run_id, self._is_resumed = "", is_resumed
        self._bar, self._members, self._epochs = bar, members, epochs
        self._task = bar.add_task("Compiling", total=members * epochs, note="")

    def began(self, run_id: str) -> None:
        self.run_id = run_id
        if not self._bar.disable:
            console.say([f"{'Resuming' if self._is_resumed else 'Started'} run {run_id[:8]}."])

    def stage(self, text: str) -> None:
        self._bar.update(self._task, description=text)

    def epoch(self, member: int, epoch: int, logs: Mapping[str, float]) -> None:
        shown = (name for name in _SHOWN if name in logs)
        note = "  ".join(f"{name} {tables.figure(logs[name])}" for name in shown)
        fold = f" fold {member + 1} of {self._members}" if self._members > 1 else ""
        done = epoch + 1
        completed = member * self._epochs + done
        self._bar.update(self._task, completed=completed, description=f"Training{fold}", note=note)
        # A log file gets no live bar, so it gets a line now and then.
        interval = self._epochs if self._members > 1 else max(self._epochs // 5, 1)
        if not (self._bar.disable or console.messages.is_interactive) and done % interval == 0:
            console.say([f"Training{fold}: epoch {done} of {self._epochs}  {note}"])
