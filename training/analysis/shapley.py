"""Shapley values of a model's columns, and the sentences that report them.

Each logged MLflow model gets a copy of this file, so it must not import keras-lbd.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

MAX_REASONS = 100

_CHUNK_VALUES = 2**21  # rows x columns x units
_CHEAP_STEPS, _MAX_ORDERS = 24, 4  # with few columns, each background row gets several orders

# In scripts without spaces, each character counts as a word.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf'[{_UNSPACED}]|[^{_UNSPACED}\s.,;:!?"()\u3001\u3002\uff01\uff0c\uff1f]+')
_MAX_CHARACTERS, _MAX_WORD_CHARACTERS, _MAX_SHOWN = 10_000, 40, 100
_MAX_TRIALS, _MAX_WORDS, _MIN_WORD_SHARE = 16, 4, 0.25  # the share is of the top word's effect
_TRIAL_ROWS = 32  # whose texts are encoded at a time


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


def telling_words(
    texts: Sequence[str], evidence: Callable[[np.ndarray, list[str]], np.ndarray]
) -> list[str]:
    """Returns, for each text, the few words whose removal would take away most of its effect.

    A long text's words are removed in groups, and then the groups that mattered are split again.

    Args:
        evidence: From the numbers of some texts, and a text to put in the place of each, gives how
            far the answer then lies in the direction to be explained.
    """
    texts = [text[:_MAX_CHARACTERS] for text in texts]
    suspects = [list(dict.fromkeys(map(str.lower, _WORD.findall(text)))) for text in texts]
    whole, pending = evidence(np.arange(len(texts)), texts), list(range(len(texts)))
    while pending := [row for row in pending if len(suspects[row]) > 1]:
        groups = {row: _in_groups(suspects[row]) for row in pending}
        rows = np.array([row for row in pending for _ in groups[row]])
        trials = [_without(texts[row], group) for row in pending for group in groups[row]]
        losses = whole[rows] - evidence(rows, trials)
        for row in pending:
            own = losses[rows == row]
            best = np.argsort(-own, kind="stable")[:_MAX_WORDS]
            kept = [i for i in best if own[i] > _MIN_WORD_SHARE * abs(own.max())] or best[:1]
            suspects[row] = [word for index in kept for word in groups[row][index]]
        pending = [row for row in pending if len(groups[row][0]) > 1]
    return list(map(_excerpt, texts, suspects))


def cells_to_show(
    networks: Sequence[AdditiveNetwork],
    values: np.ndarray,
    count: int,
    output: int,
    classes: np.ndarray | None,
    texts: Mapping[int, Any],
    encode: Callable[[np.ndarray, int, list[str]], np.ndarray],
) -> dict[tuple[int, int], str]:
    """Returns the words that mattered, by row and column, in each text that a reason will name.

    Args:
        values: One output's `(rows, columns)` Shapley values, of which `count` a row are named.
        output, classes: That output's number, and its class to explain in each row, if any.
        texts: The cells of each column of free text, by its number.
        encode: Returns the features of some rows, with other texts in one column.
    """

    def evidence(column: int, chosen: np.ndarray, at: np.ndarray, trials: list[str]) -> np.ndarray:
        rows = chosen[at]
        features = encode(rows, column, trials)
        answers = [x.answers(x.terms(features).sum(axis=1)[None])[output] for x in networks]
        own = _select_class(np.mean(answers, 0), None if classes is None else classes[rows])[0]
        if classes is not None:  # log-odds, since a probability near 1 hardly moves
            own = np.log(own + 1e-7) - np.log(np.maximum(1 - own, 0) + 1e-7)
        return own * np.where(values[rows, column] < 0, -1, 1)

    named, shown = np.argsort(-np.abs(values), kind="stable")[:, :count], {}
    for column, cells in texts.items():
        rows = np.flatnonzero((named == column).any(axis=1))
        for start in range(0, len(rows), _TRIAL_ROWS):
            chosen = rows[start : start + _TRIAL_ROWS]
            words = telling_words([cells[row] for row in chosen], partial(evidence, column, chosen))
            shown.update({(int(row), column): x for row, x in zip(chosen, words, strict=True)})
    return shown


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


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]} ..."


def _timestamp(seconds: float) -> str:
    return str(np.datetime64(round(seconds), "s")).replace("T", " ")


# A column's type names one of these, since the copy of this file cannot import the type.
_DISPLAYS: dict[str, Callable[[float, Any], str]] = {
    "number": lambda value, _: format_number(value),
    "boolean": lambda value, _: "false" if value else "true",  # true is the first level
    "date": lambda value, _: _timestamp(value * 86_400).removesuffix(" 00:00:00"),
    "time": lambda value, _: _timestamp(value * 3600).partition(" ")[2],
    "text": lambda _, text: _shortened(" ".join(str(text).split())),
    "words": lambda _, text: text,  # from `cells_to_show`
}


def _in_groups(words: list[str]) -> list[list[str]]:
    size = -(-len(words) // _MAX_TRIALS)
    return [words[start : start + size] for start in range(0, len(words), size)]


def _without(text: str, words: list[str]) -> str:
    return _WORD.sub(lambda found: "" if found[0].lower() in words else found[0], text)


def _excerpt(text: str, words: list[str]) -> str:
    """Quotes those words in their order, with an ellipsis for each run of others."""
    parts, left, end = [], set(words), 0
    for found in _WORD.finditer(text):
        if found[0].lower() in left:
            left.remove(found[0].lower())
            between = text[end : found.start()]
            parts += [
                " ... " if _WORD.search(between) else between[:2],
                found[0][:_MAX_WORD_CHARACTERS],
            ]
            end = found.end()
    parts.append(" ..." if _WORD.search(text[end:]) else text[end:][:_MAX_WORD_CHARACTERS])
    return '"' + " ".join("".join(parts).split()) + '"'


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
