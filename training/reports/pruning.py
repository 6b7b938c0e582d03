"""What a pruned run logs: the units left over time, and its size and speed before and after."""

import time
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine.data import rows_per_batch
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.ensemble import Model
from keras_lbd.models.pruning import Chain
from keras_lbd.training.evaluation.plots import units_over_time
from keras_lbd.training.libraries import own_random_state
from keras_lbd.training.recipes.base import Builder
from keras_lbd.training.tracking.writer import Writer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SECTION = "pruning/"
_TIMED_ROWS, _ROUNDS = 256, 3


class SearchLogger(keras.callbacks.Callback):
    """Logs each epoch of one member's search.

    Attributes:
        units: For each layer, its units left after each count of epochs.
    """

    def __init__(self, writer: Writer, prefix: str) -> None:
        super().__init__()
        self._writer, self._prefix = writer, prefix + _SECTION
        self.units: dict[str, dict[int, float]] = defaultdict(dict)

    def on_train_begin(self, logs: Any = None) -> None:
        for site in self.model.chain.sites:  # with what was logged before a resume
            logged = self._writer.logged.get(f"{self._prefix}units/{site.name}", {})
            self.units[site.name] = {0: site.units} | {step + 1: n for step, n in logged.items()}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for name, history in self.units.items():
            history[epoch + 1] = logs[f"units/{name}"]
        shown = (name for name in logs if not name.endswith(("kl", "loss")))
        self._writer.metrics({self._prefix + name: logs[name] for name in shown}, step=epoch)


def report_pruning(
    writer: Writer, build: Builder, features: Any, model: Model, logger: SearchLogger
) -> tuple[str, "Figure"]:
    """Logs the size and speed, beside those of the unpruned network that `build` makes.

    Returns:
        Both in words, and a figure of the units that were left after each epoch.
    """
    members: Any = getattr(model, "members", [model])
    with own_random_state():
        networks = {"before": build(), "after": members[0]}
    seconds = _seconds(networks, features)
    weights = {when: len(members) * network.count_params() for when, network in networks.items()}
    writer.metrics(
        {f"{_SECTION}weights_{when}": count for when, count in weights.items()}
        | {f"{_SECTION}seconds_per_row_{when}": len(members) * x for when, x in seconds.items()}
    )
    before, after = (
        "-".join(str(site.units) for site in Chain.of(x).sites) for x in networks.values()
    )
    words = (
        f"Pruned from {before} units to {after}, and from {weights['before']:,} weights to "
        f"{weights['after']:,}. Prediction takes {seconds['after'] / seconds['before']:.0%} of the "
        "time."
    )
    return words, units_over_time(logger.units)


def _seconds(networks: dict[str, BayesianModel], features: Any) -> dict[str, float]:
    """Times the samples for one row of a batch. The networks take turns, and the best counts."""
    x = features[: min(_TIMED_ROWS, rows_per_batch(16 * features[0].size))]
    seconds = dict.fromkeys(networks, np.inf)
    for _ in range(_ROUNDS):
        for when, network in networks.items():
            started = time.perf_counter()
            network.predictor.sample_outputs(x, DEFAULT_SAMPLES, seed=0)
            seconds[when] = min(seconds[when], (time.perf_counter() - started) / len(x))
    return seconds
