"""Arrays as text, for a model's config."""

import base64
import io
from typing import Any

import numpy as np


def as_text(*arrays: Any, **named: Any) -> str:
    """Packs the arrays. Those without a name are called `arr_0`, `arr_1`, and so on."""
    packed = io.BytesIO()
    np.savez_compressed(packed, *arrays, **named)
    return base64.b64encode(packed.getvalue()).decode()


def from_text(text: str) -> dict[str, np.ndarray]:
    """Unpacks what `as_text` gave."""
    return dict(np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False))
