"""Background rows for Shapley values, and a fast way to predict with some columns replaced."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops, tree

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.gates import ColumnGates
from keras_lbd.layers.graph import Step
from keras_lbd.layers.noise import Pass
from keras_lbd.models.engine.groups import GroupRouting
from keras_lbd.models.posthoc.calibration import Calibration

if TYPE_CHECKING:
    from keras_lbd.models.bayesian import BayesianModel

_ROWS, _ROWS_IF_WIDE, _WIDE_COLUMNS = 32, 8, 128
_MAX_SORTED_ROWS = 10_000
_FEATURE_BY_FEATURE = (BayesianDropout, ColumnGates, keras.layers.Normalization)


def make_background(features: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Returns synthetic background rows: each column's quantiles, shuffled separately.

    The columns are thus independent, and no training row is given away.

    Args:
        features: The training rows as the networks take them; `(rows, features)`.
        owners: The number of each feature's column.
    """
    features = np.asarray(features[:: len(features) // _MAX_SORTED_ROWS + 1], "float32")
    count = _ROWS if owners.max() < _WIDE_COLUMNS else _ROWS_IF_WIDE
    places = ((np.arange(count) + 0.5) / count * len(features)).astype(int)
    background, random = np.empty((count, len(owners)), "float32"), np.random.default_rng(0)
    for column in features_by_column(owners):
        cells = features[:, column]
        background[:, column] = cells[random.permutation(np.lexsort(cells.T[::-1])[places])]
    return background


def features_by_column(owners: np.ndarray) -> list[np.ndarray]:
    """Lists the positions of each column's features."""
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])


class ByColumn:
    """A network without dropout, as a function of a sum with one term for each column.

    An explanation takes many passes that differ in a few columns. An MLP's first layer is linear,
    so each column's term is computed once, and a pass costs only the later layers.

    Args:
        columns: The positions of each column's features.

    Attributes:
        width: The length of a term.
    """

    def __init__(
        self, network: "BayesianModel", columns: Sequence[np.ndarray], calibration: Calibration
    ) -> None:
        self._network, self._columns, self._calibration = network, columns, calibration
        self.runner, steps = network.runner, network.runner.graph.steps
        first = next(
            i for i, x in enumerate(steps) if not isinstance(x.operation, _FEATURE_BY_FEATURE)
        )
        self._dense = steps[first] if _starts_an_mlp(steps, first, network) else None
        self._before, self._after = (
            (steps[:first], steps[first + 1 :]) if self._dense else ([], steps)
        )
        features = sum(map(len, columns))
        self._kernel = (
            ops.convert_to_numpy(steps[first].operation.kernel) if self._dense else np.eye(features)
        )
        self.width = self._kernel.shape[1]

    def terms(self, features: np.ndarray) -> np.ndarray:
        """Returns `(rows, columns, width)`."""
        if self._dense:
            with Pass():
                values = self.runner.run(self._before, self.runner.graph.feed(features), False)
            features = ops.convert_to_numpy(values[id(self._dense.inputs[0])])
        each = [features[:, column] @ self._kernel[column] for column in self._columns]
        return np.stack(each, axis=1, dtype="float32")

    def answers(self, sums: np.ndarray) -> list[np.ndarray]:
        """Returns each output's calibrated probabilities or values, for sums of terms."""
        flat = sums.reshape(-1, self.width)
        if self._dense:
            layer = self._dense.operation
            flat = ops.add(flat, layer.bias) if layer.use_bias else ops.convert_to_tensor(flat)
            values = {id(self._dense.outputs): layer.activation(flat)}
        else:
            values = self.runner.graph.feed(flat)
        with Pass():
            outputs = self.runner.raw_outputs(self.runner.run(self._after, values, False))
        each = enumerate(zip(self._network.likelihood.parts(), tree.flatten(outputs), strict=True))
        means = (part.mean(raw / self._calibration.of(i).temperature) for i, (part, raw) in each)
        return [ops.convert_to_numpy(mean).reshape(*sums.shape[:-1], -1) for mean in means]


class ByColumnAndGroup(ByColumn):
    """A network for known groups and one for new groups, of which each row's id picks one.

    A term has both networks' terms, and last 1 if the column holds a known id.
    """

    def __init__(
        self, known: ByColumn, new: ByColumn, columns: Sequence[np.ndarray], routing: GroupRouting
    ) -> None:
        self._known, self._new, self._columns, self._routing = known, new, columns, routing
        self.width = known.width + new.width + 1

    def terms(self, features: np.ndarray) -> np.ndarray:
        of_id = np.abs(features * self._routing.known)
        is_known = np.stack([of_id[:, column].any(axis=1) for column in self._columns], axis=1)
        both = self._known.terms(features), self._new.terms(features * self._routing.visible)
        return np.concatenate([*both, is_known[..., None]], axis=-1, dtype="float32")

    def answers(self, sums: np.ndarray) -> list[np.ndarray]:
        known, new, is_known = np.split(sums, [self._known.width, self.width - 1], axis=-1)
        each = zip(self._known.answers(known), self._new.answers(new), strict=True)
        return [np.where(is_known > 0.5, *pair) for pair in each]


def networks_by_column(model: Any, columns: Sequence[np.ndarray]) -> list[ByColumn]:
    """Returns each of a model's members, split into one additive term for each column."""
    predictor, calibration = model.predictor, model.calibration
    known = [ByColumn(member, columns, calibration) for member in predictor.members]
    if not predictor.routing:
        return known
    new = [ByColumn(x, columns, calibration.for_new_groups()) for x in predictor.new_group_members]
    return [
        ByColumnAndGroup(x, new[i % len(new)], columns, predictor.routing)
        for i, x in enumerate(known)
    ]


def _starts_an_mlp(steps: Sequence[Step], first: int, network: Any) -> bool:
    """Returns whether that step is a dense layer that alone reads the inputs, and is no output."""
    made = [network.runner.graph.inputs, *(step.outputs for step in steps[:first])]
    is_chain = all(steps[i].inputs[0] is x for i, x in enumerate(made))
    later = {id(x) for step in steps[first + 1 :] for x in step.inputs}
    is_output = any(head.last is steps[first] for head in network.runner.heads)
    is_dense = type(steps[first].operation) is keras.layers.Dense
    return is_dense and is_chain and not is_output and not later & set(map(id, made))
