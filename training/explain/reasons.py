"""The columns that moved each row's answer most, by their Shapley values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_lbd.models.by_column import ByColumn
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.dataset import Inputs, count_rows, take
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation.heads import heads_of
from keras_lbd.training.explain.columns import Columns

_CHUNK_VALUES = 2**21  # rows x columns x units
_CHEAP_STEPS, _MOST_ORDERS = 24, 4  # with few columns, each background row gets several orders


def reason_columns(
    model: Predictor, x: Inputs, predictions: Sequence[Any], count: int
) -> dict[str, np.ndarray]:
    """Gives `reason_1`, `reason_2`, ... for each output. They explain the likeliest class."""
    columns, heads = Columns(model), heads_of(model)
    answered = zip(heads, predictions, strict=True)
    classes = [_likeliest(each.mean) if head.class_names else None for head, each in answered]
    values, cells, found = shapley_values(model, columns, x, classes), columns.cells(x), {}
    for head, own, explained in zip(heads, values, classes, strict=True):
        for place, chosen in enumerate(np.argsort(-np.abs(own), kind="stable").T[:count], start=1):
            texts = []
            for row, column in enumerate(chosen):
                name, change = columns.names[column], own[row, column]
                what = (
                    "the prediction"
                    if explained is None
                    else f"P({head.class_names[explained[row]]})"
                )
                texts.append(f"{name} = {cells[name].text(row)} {_moves(what, change)}")
            found[head.named(f"reason_{place}")] = np.array(texts, object)
    return found


def shapley_values(
    model: Predictor, columns: Columns, x: Inputs, classes: Sequence[np.ndarray | None]
) -> np.ndarray:
    """Gives `(outputs, rows, columns)`. A row's values add up to its answer, less the usual one.

    From each background row, the columns take the row's own values one at a time, in a random
    order and then in its reverse. That is exact for effects of one column or of two together.

    Args:
        classes: For each output, the class whose probability is explained, or None for a number.
    """
    if (background := model._plain.background) is None:
        raise UserError(
            "This model keeps no usual values to explain its answers against. Train it again, or "
            "for a model of your own, call `calibrate`."
        )
    networks, random, count = columns.networks(), np.random.default_rng(0), len(columns.names)
    background = np.repeat(background, np.clip(_CHEAP_STEPS // count, 1, _MOST_ORDERS), axis=0)
    orders = [random.permutation(count) for _ in background]
    values = np.zeros((len(classes), count_rows(x), count))
    usual = [network.terms(background) for network in networks]
    size = max(_CHUNK_VALUES // (count * networks[0].width), 1)
    for start in range(0, count_rows(x), size):
        rows = slice(start, start + size)
        features = columns.features(take(x, rows))
        explained = [None if each is None else each[rows] for each in classes]
        for network, bases in zip(networks, usual, strict=True):
            terms = np.ascontiguousarray(network.terms(features).swapaxes(0, 1))
            for base, order in zip(bases, orders, strict=True):
                for path in (order, order[::-1]):
                    values[:, rows, path] += _changes(network, terms, base, path, explained)
    return values / (2 * len(background) * len(networks))


def _changes(
    network: ByColumn,
    terms: np.ndarray,
    base: np.ndarray,
    path: np.ndarray,
    classes: Sequence[np.ndarray | None],
) -> np.ndarray:
    """Gives how far each step along the path moves each answer; `(outputs, rows, steps)`."""
    sums = np.empty((len(path) + 1, *terms.shape[1:]), "float32")
    sums[0] = base.sum(axis=0)
    for step, column in enumerate(path):
        np.add(sums[step], terms[column] - base[column], out=sums[step + 1])
    answers = map(_of_class, network.answers(sums), classes)
    return np.stack([np.diff(each, axis=0).T for each in answers])


def _of_class(answers: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    if classes is None:
        return answers[..., 0]
    if answers.shape[-1] == 1:  # the probability of yes
        return np.where(classes == 1, answers[..., 0], 1 - answers[..., 0])
    return answers[:, np.arange(len(classes)), classes]


def _likeliest(probabilities: np.ndarray) -> np.ndarray:
    is_one_label = probabilities.shape[1] == 1
    return (probabilities[:, 0] > 0.5).astype(int) if is_one_label else probabilities.argmax(axis=1)


def _moves(what: str, change: float) -> str:
    size = f"{abs(change):.0f}" if abs(change) >= 100 else f"{abs(change):.2g}"
    return f"{'raises' if change >= 0 else 'lowers'} {what} by {size}"
