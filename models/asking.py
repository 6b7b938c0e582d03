"""What a run asks of a model, beyond what users do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from keras import tree

from keras_lbd.models.inference.results import Familiarity
from keras_lbd.models.novelty.detector import Signs
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.serving.export import DEFAULT_SAMPLES
from keras_lbd.models.serving.table_encoder import TableValues


class Stages(NamedTuple):
    """A prediction as users get it, before unfamiliar rows were humbled, and before calibration."""

    final: Any
    calibrated: Any
    raw: Any


class Inspection(NamedTuple):
    """What one network shows of rows in one pass.

    Attributes:
        gist: Its class probabilities, predicted values or anomaly scores; `(rows, outputs)`.
        values: For a table, what its cells hold.
    """

    familiarity: Familiarity
    gist: np.ndarray
    values: TableValues | None


def input_shape_of(model: Predictor) -> tuple[int, ...]:
    """Gives the shape of one row, or `()` unless the model takes a single array."""
    specs = model._input_specs()
    if trained_on := model.metadata.get("image_shape"):  # by a model that takes any size
        return tuple(trained_on)
    return () if tree.is_nested(specs) else tuple(specs.shape[1:])


def predict_in_stages(model: Predictor, x: Any) -> Stages:
    """Gives `predict_distribution(x)` and its earlier stages, for the cost of one."""
    summaries = model._over_batches(model._three_answers, x, DEFAULT_SAMPLES, 0, None)
    fitted = model.calibration
    return Stages(*map(model._result, summaries, (fitted, fitted, fitted.unscaled())))


def sample_outputs(
    model: Predictor, x: Any, samples: int, seed: int, one_pass: bool = False
) -> list[np.ndarray]:
    """Gives a single network's uncalibrated raw outputs, each as `(rows, samples, ...)`."""
    method = model._raw_in_one_pass if one_pass else model._raw_samples
    return model._over_batches(method, x, samples, seed, None)


def sketch(model: Predictor, x: Any) -> tuple[Any, np.ndarray]:
    """Gives a quick prediction that novelty has not humbled, and the last hidden features."""
    calibration = model.calibration.suited(one_pass=True)
    summary, hidden = model._over_batches(model._sketched, x, DEFAULT_SAMPLES, 0, None, calibration)
    return model._result(summary, calibration), hidden


def kept_positions(model: Predictor, x: Any) -> list[np.ndarray | None]:
    """Says, for each output with a padding mask, which of its positions are no padding."""
    kept = model._over_batches(model._kept, x, 1, 0, None)
    return [kept.get(str(index)) for index in range(len(model.likelihood.parts()))]


def rows_with_steps(model: Predictor, x: Any) -> np.ndarray:
    """Says of each row whether any of its outputs has a position that is no padding."""
    return model._over_batches(model._has_steps, x, 1, 0, None)


def signs_of(network: Predictor, x: Any, samples: int = DEFAULT_SAMPLES) -> tuple[Signs, Any]:
    """Gives the signs and the gist of a network that has no novelty threshold yet."""
    return network._over_batches(network._inspected, x, samples, 0, None)


def inspect(model: Predictor, x: Any) -> Inspection:
    """Judges the rows without sampling a prediction. The model must have a novelty threshold."""
    verdict, gist, values = model._over_batches(model._inspected, x, DEFAULT_SAMPLES, 0, None)
    return Inspection(Familiarity(**verdict), gist, TableValues(*values) if values else None)


@contextmanager
def unhumbled(model: Predictor) -> Iterator[None]:
    """Makes the model answer as if it had no novelty threshold."""
    novelty, model.novelty = model.novelty, None
    try:
        yield
    finally:
        model.novelty = novelty
