"""The hooks through which a run reports its progress."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from keras_lbd.training.data.dataset import Dataset


class Observer:
    """Receives a run's progress. This base class ignores it."""

    def loaded(self, dataset: Dataset) -> None:
        """Is called when the data has been read."""

    def noted(self, notes: Sequence[str]) -> None:
        """Is called with further decisions about the data."""

    def warn(self, warnings: Sequence[str]) -> None:
        """Is called with reasons why the result may mislead."""

    def planned(self, members: int, epochs: int, metrics: Sequence[str]) -> None:
        """Is called before training. `metrics` are those worth showing after each epoch."""

    def limited(self, deadline: float) -> None:
        """Is called before training, with the `time.monotonic()` at which the run should end."""

    def began(self, run_id: str) -> None:
        """Is called once the run is in the store, and can be resumed."""

    def stage(self, text: str) -> None:
        """Is called when a step other than training begins."""

    def epoch(self, member: int, epoch: int, logs: Mapping[str, float]) -> None:
        """Is called when an epoch ends. Members and epochs are counted from 0."""

    @contextmanager
    def counting(self, text: str, total: int) -> Iterator[Callable[[int], None]]:
        """Wraps a long step before training, and yields a function that reports its progress."""
        yield lambda done: None
