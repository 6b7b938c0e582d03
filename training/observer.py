"""How a run tells whoever started it what is going on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from keras_lbd.training.data.dataset import Dataset


class Observer:
    """Is told how a run is getting on. This one shows nothing."""

    def loaded(self, dataset: Dataset) -> None:
        """The data has been read."""

    def noted(self, notes: Sequence[str]) -> None:
        """Something more was decided for this data."""

    def warn(self, warnings: Sequence[str]) -> None:
        """Something may make the result misleading."""

    def planned(self, members: int, epochs: int, metrics: Sequence[str]) -> None:
        """Training is about to begin. `metrics` are those worth showing after each epoch."""

    def began(self, run_id: str) -> None:
        """The run is in the store, and can be resumed from now on."""

    def stage(self, text: str) -> None:
        """A step other than training has begun."""

    def epoch(self, member: int, epoch: int, logs: Mapping[str, float]) -> None:
        """An epoch has ended; both counted from 0."""

    @contextmanager
    def counting(self, text: str, total: int) -> Iterator[Callable[[int], None]]:
        """A long step before training has begun. It says how much more is done as it goes."""
        yield lambda done: None
