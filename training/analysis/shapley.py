"""Shapley values of a model's columns, and the sentences that report them.

Each logged MLflow model gets a copy of this file, so it must not import keras-lbd.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

MAX_REASONS = 100

_CHUNK_VALUES = 2**21  # rows x columns x units
_CHEAP_STEPS, _MAX_ORDERS = 24, 4  # with few columns, each background row gets several orders


class AdditiveNetwork(Protocol):
    """A network without dropout, as a function of a sum that has one term for each column."""

    width: int

    def terms(self, features: np.ndarray) -> np.ndarray:
        """Returns each column's term, as `(rows, columns, width)`."""

    def answers(self, sums: np.ndarray) -> list[np.ndarray]:
        """Returns each output's probabilities or values, for sums of terms."""


def shapley_values(
    networks: Sequence[AdditiveNetwork],
    features: np.ndarray,
    background: np.ndarray,
    classes: Sequence[np.ndarray | None],
) -> np.ndarray:
    """Returns `(outputs, rows, columns)`. A row's values add up to its answer, less the usual one.

    From each background row, the columns take the row's own values one at a time, in a random
    order and then in its reverse. That is exact for effects of one column or of two together.

    Args:
        networks: The members, whose answers are averaged.
        features: The encoded rows to explain.
        background: Encoded rows that stand for the training data.
        classes: For each output, the class whose probability is explained, or None for a number.
    """
    random, count = np.random.default_rng(0), networks[0].terms(background[:1]).shape[1]
    background = np.repeat(background, np.clip(_CHEAP_STEPS // count, 1, _MAX_ORDERS), axis=0)
    orders = [random.permutation(count) for _ in background]
    values = np.zeros((len(classes), len(features), count))
    usual = [network.terms(background) for network in networks]
    size = max(_CHUNK_VALUES // (count * networks[0].width), 1)
    for start in range(0, len(features), size):
        rows = slice(start, start + size)
        explained = [None if each is None else each[rows] for each in classes]
        for network, bases in zip(networks, usual, strict=True):
            terms = np.ascontiguousarray(network.terms(features[rows]).swapaxes(0, 1))
            for base, order in zip(bases, orders, strict=True):
                for path in (order, order[::-1]):
                    values[:, rows, path] += _marginal_contributions(
                        network, terms, base, path, explained
                    )
    return values / (2 * len(background) * len(networks))


def likeliest_class(probabilities: np.ndarray) -> np.ndarray:
    """Returns each row's class index. A single probability is that of class 1."""
    is_one_label = probabilities.shape[1] == 1
    return (probabilities[:, 0] > 0.5).astype(int) if is_one_label else probabilities.argmax(axis=1)


def reason_sentences(
    values: np.ndarray,
    count: int,
    describe_cell: Callable[[int, int], str],
    class_names: Sequence[Any],
    classes: np.ndarray | None,
) -> dict[str, np.ndarray]:
    """Returns `reason_1` to `reason_COUNT` for one output, from its `(rows, columns)` values.

    Args:
        describe_cell: From a row's and a column's number, gives text such as `area = 80`.
        classes: The class that is explained in each row, or None for a number.
    """
    reasons = {}
    for place, columns in enumerate(np.argsort(-np.abs(values), kind="stable").T[:count], start=1):
        sentences = []
        for row, column in enumerate(columns):
            change = values[row, column]
            verb = "raises" if change >= 0 else "lowers"
            what = "the prediction" if classes is None else f"P({class_names[classes[row]]})"
            size = f"{abs(change):.0f}" if abs(change) >= 100 else f"{abs(change):.2g}"
            sentences.append(f"{describe_cell(row, column)} {verb} {what} by {size}")
        reasons[f"reason_{place}"] = np.array(sentences, object)
    return reasons


def format_cell(column: Mapping[str, Any], value: float, text: Any) -> str:
    """Writes `name = value` from what the model read, so that every spelling gives the same words.

    Args:
        column: Its `name` and `display`, and for one with levels the `gap_code` of an empty cell.
        value: A number, days since 1970, hours since midnight, or the code of a level.
        text: The cell itself, which is shown where the value does not say what it held.
    """
    is_missing = np.isnan(value) or value == column.get("gap_code")
    shown = "missing" if is_missing else _DISPLAYS[column["display"]](value, text)
    return f"{column['name']} = {shown}"


def format_number(number: float) -> str:
    """Writes a number with five digits, or all its whole digits if it has more."""
    return f"{number:.0f}" if abs(number) >= 1e5 else f"{number:.5g}"


def _timestamp(seconds: float) -> str:
    return str(np.datetime64(round(seconds), "s")).replace("T", " ")


# A column's type names one of these, since the copy of this file cannot import the type.
_DISPLAYS: dict[str, Callable[[float, Any], str]] = {
    "number": lambda value, _: format_number(value),
    "boolean": lambda value, _: "false" if value else "true",  # true is the first level
    "date": lambda value, _: _timestamp(value * 86_400).removesuffix(" 00:00:00"),
    "time": lambda value, _: _timestamp(value * 3600).partition(" ")[2],
    "text": lambda _, text: " ".join(str(text).split()),
}


def _marginal_contributions(
    network: AdditiveNetwork,
    terms: np.ndarray,
    base: np.ndarray,
    path: np.ndarray,
    classes: Sequence[np.ndarray | None],
) -> np.ndarray:
    """Returns how far each step along the path moves each answer; `(outputs, rows, steps)`."""
    sums = np.empty((len(path) + 1, *terms.shape[1:]), "float32")
    sums[0] = base.sum(axis=0)
    for step, column in enumerate(path):
        np.add(sums[step], terms[column] - base[column], out=sums[step + 1])
    answers = map(_select_class, network.answers(sums), classes)
    return np.stack([np.diff(each, axis=0).T for each in answers])


def _select_class(answers: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    if classes is None:
        return answers[..., 0]
    if answers.shape[-1] == 1:  # the probability of yes
        return np.where(classes == 1, answers[..., 0], 1 - answers[..., 0])
    return answers[:, np.arange(len(classes)), classes]
