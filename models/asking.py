"""What a run asks of a model, beyond what users do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.engine.sampling import ONE_PASS_DRAWS
from keras_lbd.models.export.saved_model import DEFAULT_SAMPLES
from keras_lbd.models.likelihoods.base import Tensors
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.novelty import OodFeatures, judge
from keras_lbd.models.predictions import Familiarity
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.tabular.encoder import TableValues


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
    summaries = _ask(model, _three_answers, x, DEFAULT_SAMPLES, 0, None)
    fitted = model.calibration
    return Stages(*map(model._result, summaries, (fitted, fitted, fitted.unscaled())))


def sample_outputs(
    model: Predictor, x: Any, samples: int, seed: int, one_pass: bool = False
) -> list[np.ndarray]:
    """Gives a single network's uncalibrated raw outputs, each as `(rows, samples, ...)`."""
    method = _raw_in_one_pass if one_pass else _raw_samples
    return _ask(model, method, x, samples, seed, None)


def sketch(model: Predictor, x: Any) -> tuple[Any, np.ndarray]:
    """Gives a quick prediction that novelty has not humbled, and the last hidden features."""
    calibration = model.calibration.suited(one_pass=True)
    summary, hidden = _ask(model, _sketched, x, DEFAULT_SAMPLES, 0, None, calibration)
    return model._result(summary, calibration), hidden


def kept_positions(model: Predictor, x: Any) -> list[np.ndarray | None]:
    """Says, for each output with a padding mask, which of its positions are no padding."""
    kept = _ask(model, _kept, x, 1, 0, None)
    return [kept.get(str(index)) for index in range(len(model.likelihood.parts()))]


def rows_with_steps(model: Predictor, x: Any) -> np.ndarray:
    """Says of each row whether any of its outputs has a position that is no padding."""
    return _ask(model, _has_steps, x, 1, 0, None)


def signs_of(network: Predictor, x: Any, samples: int = DEFAULT_SAMPLES) -> tuple[OodFeatures, Any]:
    """Gives the signs and the gist of a network that has no novelty threshold yet."""
    return _ask(network, _inspected, x, samples, 0, None)


def inspect(model: Predictor, x: Any) -> Inspection:
    """Judges the rows without sampling a prediction. The model must have a novelty threshold."""
    verdict, gist, values = _ask(model, _inspected, x, DEFAULT_SAMPLES, 0, None)
    return Inspection(Familiarity(**verdict), gist, TableValues(*values) if values else None)


@contextmanager
def unhumbled(model: Predictor) -> Iterator[None]:
    """Makes the model answer as if it had no novelty threshold."""
    novelty, model.novelty = model.novelty, None
    try:
        yield
    finally:
        model.novelty = novelty


def _ask(model: Predictor, question: Callable[..., Any], *arguments: Any) -> Any:
    """Runs one of the functions below on every batch, as a graph that the model keeps."""
    return model._over_batches(MethodType(question, model), *arguments)


def _sketched(model: Predictor, x: Any, samples: Tensor, seed: Tensor, scales: Tensor) -> Any:
    batch = model._batch(x)
    if model._one_pass_obstacle():
        summary = model._summary(batch, samples, seed, scales)
    else:
        summary = model._summary(model._in_one_pass(batch, scales), ONE_PASS_DRAWS, seed, scales)
    signs = model._signs(batch, summary)[0]
    verdict = judge(model.novelty, signs, batch.table, None)[1] if model.novelty else {}
    return summary | verdict, signs.hidden[-1]


def _inspected(model: Predictor, x: Any, samples: Tensor, seed: Tensor, scales: Tensor) -> Any:
    batch = model._batch(x)
    summary = model._summary(batch, samples, seed, scales) if model._SCORES_ANOMALIES else {}
    signs, gist = model._signs(batch, summary)
    if model.novelty is None:
        return signs, gist
    values = tuple(batch.table.values) if batch.table else ()
    return judge(model.novelty, signs, batch.table, model._misfits(batch))[1], gist, values


def _three_answers(model: Predictor, x: Any, samples: Tensor, seed: Tensor, scales: Tensor) -> Any:
    batch = model._batch(x)
    kept = [each.replayed(samples, seed, i) for i, each in enumerate(batch.samplers)]
    calibrated, raw = (
        model._summary(replace(batch, samplers=kept), samples, seed, each)
        for each in (scales, model.likelihood.scales(Calibration()))
    )
    return model._judged(batch, calibrated, scales), calibrated, raw


def _raw_samples(
    model: Predictor, x: Any, samples: Tensor, seed: Tensor, scales: Tensor
) -> list[Tensor]:
    drawn = model._batch(x).samplers[0].stack(samples, seed)
    return [ops.moveaxis(outputs, 0, 1) for outputs in tree.flatten(drawn)]


def _raw_in_one_pass(
    model: Predictor, x: Any, samples: Tensor, seed: Tensor, scales: Tensor
) -> Any:
    drawn = model._in_one_pass(model._batch(x), scales).samplers[0].stack(ONE_PASS_DRAWS, seed)
    return [ops.moveaxis(outputs, 0, 1) for outputs in tree.flatten(drawn)]


def _kept(model: Predictor, x: Any, samples: Tensor, seed: Tensor, scales: Tensor) -> Tensors:
    kept = enumerate(model._batch(x).samplers[0].padding())
    return {str(index): ops.cast(each, "bool") for index, each in kept if each is not None}


def _has_steps(model: Predictor, x: Any, samples: Tensor, seed: Tensor, scales: Tensor) -> Tensor:
    kept, rows = _kept(model, x, samples, seed, scales), ops.shape(tree.flatten(x)[0])[0]
    if len(kept) < len(model.likelihood.parts()):
        return ops.ones((rows,), "bool")
    return ops.any(ops.concatenate([ops.reshape(k, (rows, -1)) for k in kept.values()], 1), 1)
