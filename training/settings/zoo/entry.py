"""What the registry knows of a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from keras_lbd.training.dataset import Dataset, TaskName
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.settings.needs import Model

if TYPE_CHECKING:
    from keras_lbd.models import BayesianModel

Builder = Callable[[], "BayesianModel"]  # makes a fresh, untrained model at each call
Settings = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    """What a plan has settled by the time its networks are made.

    Attributes:
        features: The training rows, as the networks take them.
        indicators: For each encoded feature of a table, whether it is only ever 0 or 1.
        steps: How many steps each network trains for.
        options: The settings that are arguments of the model's function.
    """

    features: Any
    indicators: list[bool]
    steps: int
    options: Settings

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row of the features."""
        return self.features.shape[1:]


@dataclass(frozen=True)
class ZooModel:
    """One model of the zoo.

    Attributes:
        tasks: The tasks that it can do.
        learns_from: The data that it needs, in words.
        defaults: Gives a value for each of its settings, and refuses data that it does not suit.
        builder: Gives what makes its networks, for a config with the defaults filled in.
        has: What it has that only some networks do.
        reads_pairs: Whether it reads a table as users and items.
        is_light: Whether its steps are so cheap that an epoch is padded to whole blocks of them.
        is_usual_for: Whether a data set gets this model when `--model` is not given.
    """

    name: str
    summary: str
    tasks: tuple[TaskName, ...]
    learns_from: str
    defaults: Callable[[RunConfig, Dataset], Settings]
    builder: Callable[[RunConfig, Dataset, Setup], Builder]
    has: tuple[Model, ...] = ()
    needs_labels: bool = True
    reads_pairs: bool = False
    is_light: bool = False
    is_usual_for: Callable[[Dataset], bool] = lambda dataset: False
