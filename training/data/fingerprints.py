"""Digests by which data can be told apart."""

import hashlib
from typing import Any

import numpy as np

from keras_lbd.training.data.dataset import Inputs


def fingerprint(*inputs: Inputs | None) -> str:
    """A digest of arrays and columns that changes whenever one of their values does."""
    digest = hashlib.sha256()
    for x in (x for x in inputs if x is not None):
        for name, values in _arrays_in(x).items():
            digest.update(f"{name}{values.shape}{values.dtype}".encode())
            is_text = values.dtype == object
            digest.update(repr(values.tolist()).encode() if is_text else values.tobytes())
    return digest.hexdigest()[:16]


def _arrays_in(x: Any) -> dict[str, np.ndarray]:
    if hasattr(x, "indptr"):  # sparse rows
        parts = {"shape": x.shape, "starts": x.indptr, "items": x.sorted_indices().indices}
        return {name: np.asarray(part, "int64") for name, part in parts.items()} | {"": x.data}
    return x if isinstance(x, dict) else {"": x}
