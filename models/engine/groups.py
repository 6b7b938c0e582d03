"""Sends each row of a table to the networks for known groups, or to those for new ones.

A network that has learned each group's id, or can tell the groups apart by columns that are
constant within them, is sure of itself for a new group too, and wrong. So new groups have networks
of their own, which never saw an id and were calibrated on groups that they had not seen either.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops, tree

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.posthoc.calibration import Scales

NEW_GROUP = "new_group"  # the output that says which networks answered


@dataclass(frozen=True)
class GroupRouting:
    """Which features show a known id, and which of them the networks for new groups may read.

    Attributes:
        known: 1 for each feature that only a row with a learned id sets, and otherwise 0.
        visible: 1 for each feature that the networks for new groups take, and otherwise 0.
    """

    known: np.ndarray
    visible: np.ndarray

    def is_new(self, features: Tensor) -> Tensor:
        """Returns, for each row, whether its id is missing or was not learned."""
        return ops.equal(ops.sum(ops.abs(features * self.known), axis=1), 0)


def by_group(is_new: Tensor, for_new: Any, for_known: Any) -> Any:
    """Takes each row from one of two structures of tensors, whose first axis is the rows."""

    def choose(new: Tensor, known: Tensor) -> Tensor:
        return ops.where(ops.reshape(is_new, (-1, *[1] * (len(known.shape) - 1))), new, known)

    return tree.map_structure(choose, for_new, for_known)


def new_group_scales(scales: Any) -> Any:
    """Returns the scales for new groups, for one output or for each of several."""
    if isinstance(scales, Scales):
        return Scales(*scales.new_groups)
    return tuple(map(new_group_scales, scales))
