"""Makes a column from a model's outputs, as a `ServedColumn` describes it.

Each logged MLflow model gets a copy of this file, so it must not import keras-lbd.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np


def made(column: Mapping[str, Any], outputs: Mapping[str, Any]) -> np.ndarray:
    """Returns a value for each row, which may be a whole map or list."""
    values, labels = outputs[column["output"] or column["name"]], np.array(column["labels"])
    labels = labels.astype(object) if labels.dtype.kind == "U" else labels
    if column["part"] is not None:
        values = values[:, column["part"]]
    elif column["of_yes"]:
        values = values[..., 0]
    if column["of_yes"]:
        values = np.stack([1 - values, values], axis=-1)
    match column["form"]:
        case "likeliest":
            return labels[values.argmax(axis=-1)]
        case "highest":
            return values.max(axis=-1)
        case "label":
            return labels[values]
        case "set":
            texts = ["|".join(labels[row]) for row in values.reshape(-1, values.shape[-1])]
            return np.array(texts, object).reshape(values.shape[:-1])
        case "text":
            return np.vectorize(bytes.decode, [object])(values)
    return values if column["index"] is None else values[..., column["index"]]
