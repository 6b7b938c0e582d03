"""`--prune`: the first epochs search for the units to keep, and the others train those."""

import math
import random
from dataclasses import replace
from typing import Any

import keras

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.pruning.cutting import cut
from keras_lbd.models.pruning.search import Search
from keras_lbd.training.fit.checkpoints import Checkpoint, DivergedError
from keras_lbd.training.fit.plan import Plan
from keras_lbd.training.fit.worker import Worker

_SEARCH_SHARE = 0.5  # of the epochs
_ADAM_RATE = 2e-3  # for a run with another optimizer; the masks' steps need Adam


class Pruner:
    """Prunes each member on its own rows, to the widths that the first one found.

    Attributes:
        epochs: How many the search takes.
        rest: The plan for the epochs that are left.
    """

    def __init__(self, plan: Plan) -> None:
        config, total = plan.config, plan.config.epochs or 1
        self.epochs = math.ceil(total * _SEARCH_SHARE)
        self.rest = replace(plan, config=replace(config, epochs=max(total - self.epochs, 1)))
        rate = config.learning_rate if config.optimizer == "adam" else _ADAM_RATE
        searching = {"optimizer": "adam", "learning_rate": rate, "keep_best": False}
        self._plan = replace(plan, config=replace(config, epochs=self.epochs, **searching))  # type: ignore[arg-type]
        self._worker = Worker(self._plan, self._search(plan.build()))
        self._widths: list[int] = []

    def pruned(
        self, member: BayesianModel, number: int, callbacks: list[Any], checkpoint: Checkpoint
    ) -> tuple[BayesianModel, BayesianModel]:
        """Gives the small network, and a copy of it."""
        search = self._search(member)
        try:
            self._worker.train(search, number, [_UnitsLeft(), *callbacks], checkpoint)
        except DivergedError as error:
            error.last_good = None  # a search cannot be stored
            raise
        self._widths = self._widths or search.best_widths()
        random.seed(f"{self._plan.config.seed} {number}")  # whatever was drawn during the search
        return cut(member, search, self._widths), cut(member, search, self._widths)

    def _search(self, model: BayesianModel) -> Search:
        config = self._plan.config
        return Search(model, 1 - (config.prune or 0), self._plan.steps, config.learning_rate or 1)


class _UnitsLeft(keras.callbacks.Callback):
    """Adds each site's units, and the share of the weights, to an epoch's logs."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        chain, units = self.model.chain, self.model.units_left()
        logs.update({f"units/{site.name}": n for site, n in zip(chain.sites, units, strict=True)})
        logs["weights_share"] = chain.share(units)
