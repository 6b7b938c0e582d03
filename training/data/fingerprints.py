"""Digests by which data can be told apart."""

import hashlib
from typing import Any

import numpy as np

from keras_lbd.training.dataset import Dataset, Inputs

TRAINING_TAG, TEST_TAG = "data.train", "data.test"  # which hold those rows' fingerprints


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


def data_tags(dataset: Dataset) -> dict[str, str]:
    """Tags by which runs on other data, or on another split of it, can be told apart."""
    train, test = dataset.train, dataset.test
    streamed = np.array(dataset.metadata.get("stream_digest", "")) if dataset.stream else None
    return {
        "task": dataset.task,
        TRAINING_TAG: fingerprint(train.x, train.y, train.groups, streamed, train.weights),
        TEST_TAG: fingerprint(test.x, test.y, test.weights),
    }
