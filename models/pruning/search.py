"""Trains a network whose units each learn whether to stay."""

import math

import numpy as np
from keras import ops

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.noise import Tensor
from keras_lbd.layers.pruning import PruningMask
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.pruning.chain import Chain

_LOGIT_STEP = 0.15  # under Adam
_STIFFNESS = 10.0  # in nats, for the square of the log of the share over its aim
_SHRINKING_SHARE = 0.6  # of the steps; the others let the network settle
_LEAST_UNITS = 2


class Search(BayesianModel):
    """Shares `model`'s layers, with a pruning mask at each site in place of its dropout.

    The masks' gradient comes from the model's estimator. The KL term gives way to a penalty on the
    expected share of weights in use, above an aim that falls from 1 to `share`.

    Args:
        share: Of the weights, that should be left.
        steps: How long the search will train.
        learning_rate: Adam's, at the start.
    """

    def __init__(
        self, model: BayesianModel, share: float, steps: int, learning_rate: float
    ) -> None:
        chain = Chain.of(model)
        body, masks = list(chain.body), list[PruningMask]()
        for site in reversed(chain.sites):
            noise_shape = (None, *[1] * (site.rank - 2), None)
            gain = _LOGIT_STEP / learning_rate
            masks.insert(0, PruningMask(gain, rate_sharing="channel", noise_shape=noise_shape))
            body.insert(site.place, masks[0])
        # Ordinary dropout would reward spare units, which is what the search is against.
        body = [x for x in body if x in masks or not isinstance(x, BayesianDropout)]
        network = chain.network(body, list(chain.heads.values()))
        options = {"estimator": model.estimator, "num_examples": model.num_examples}
        super().__init__(network, model.likelihood, **options)  # type: ignore[arg-type]
        self.chain, self.share, self._steps = chain, share, steps

    @property
    def masks(self) -> list[PruningMask]:
        """One for each site."""
        return [layer for layer in self.network.layers if isinstance(layer, PruningMask)]

    def units_left(self) -> list[int]:
        """Counts the units of each site that are more likely kept than dropped."""
        return [int((mask.rate < 0.5).sum()) for mask in self.masks]

    def best_widths(self) -> list[int]:
        """Gives the widths, under one threshold for all logits, that come nearest to the share."""
        logits = [np.sort(ops.convert_to_numpy(mask.logits())) for mask in self.masks]
        thresholds = np.unique(np.concatenate(logits))
        widths = [
            np.maximum(len(own) - np.searchsorted(own, thresholds), min(_LEAST_UNITS, len(own)))
            for own in logits
        ]
        best = np.abs(self.chain.share(widths) - self.share).argmin()
        return [int(own[best]) for own in widths]

    def _kl(self) -> Tensor:
        done = ops.cast(self.optimizer.iterations, "float32") / (_SHRINKING_SHARE * self._steps)
        log_aim = math.log(self.share) * ops.minimum(done, 1.0)
        share = self.chain.share([ops.sum(mask.keep_probability()) for mask in self.masks])
        return _STIFFNESS * ops.square(ops.relu(ops.log(share) - log_aim)) * self.num_examples
