"""Looks cells up among their columns' categories and missing markers, all columns at once."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_lbd.models.tabular.parsing import SPELLINGS, apply_rules

if TYPE_CHECKING:
    from keras_lbd.models.tabular.columns import ColumnEncoding

UNSEEN, MISSING = -1, -2  # the codes of cells that are none of a column's levels


class Vocabulary:
    """Maps each cell to the index of its level, whatever its padding or Unicode form.

    Letter case counts only among the levels of a column that `keeps_case`.
    """

    def __init__(self, columns: Sequence["ColumnEncoding"]) -> None:
        self._prefixes = [f"{index}:" for index in range(len(columns))]
        self._exact: dict[str, int] = {}
        self._cased: dict[str, int] = {}
        as_numbers: dict[str, set[int]] = defaultdict(set)
        for prefix, column in zip(self._prefixes, columns, strict=True):
            markers = set(map(_key, ["", *column.missing_words]))
            for key, code in _codes_of(column).items():
                is_cased = column.keeps_case and key not in markers
                (self._cased if is_cased else self._exact)[prefix + key] = code
                for spelling in _float_spellings(key):
                    as_numbers[prefix + spelling].add(code)
        self._as_numbers = {key: min(codes) for key, codes in as_numbers.items() if len(codes) == 1}
        self._letters = {char for key in (*self._exact, *self._cased) for char in key}

    def codes(self, cells: tf.Tensor) -> tf.Tensor:
        """Returns the codes of `(rows, columns)` cells, which must have been stripped."""
        distinct, places = tf.unique(tf.reshape(cells, [-1]))
        labels = apply_rules(distinct, [*SPELLINGS["spaces"], *SPELLINGS["label"]])
        keys = tf.strings.lower(labels, encoding="utf-8")
        keys, places = _to_nfd(keys, self._letters), tf.reshape(places, tf.shape(cells))
        codes = _look_up(self._exact, self._prefixes + tf.gather(keys, places))
        if self._cased:
            cased = self._prefixes + tf.gather(_to_nfd(labels, self._letters), places)
            codes = tf.where(codes == UNSEEN, _look_up(self._cased, cased), codes)
        if not self._as_numbers:
            return codes
        numbers = tf.gather(apply_rules(keys, SPELLINGS["label_as_number"]), places)
        return tf.where(
            codes == UNSEEN, _look_up(self._as_numbers, self._prefixes + numbers), codes
        )


def gap_code(column: "ColumnEncoding") -> int:
    """Returns the code of a missing cell."""
    return _codes_of(column)[""]


def _codes_of(column: "ColumnEncoding") -> dict[str, int]:
    """Returns the code of each spelling. Missing cells have a level if training had any."""
    codes: dict[str, int] = {}
    for code, level in enumerate(column.levels):
        for text in level:
            codes.setdefault(_key(text), code)  # of two spellings, the commoner comes first
    return codes | dict.fromkeys(map(_key, ["", *column.missing_words]), codes.get("", MISSING))


@cache
def _key(text: str) -> str:
    label = _apply_rules(_apply_rules(text.strip(SPELLINGS["padding"]), "spaces"), "label")
    return unicodedata.normalize("NFD", label)


def _apply_rules(text: str, rules: str) -> str:
    for pattern, replacement in SPELLINGS[rules]:
        text = re.sub(pattern, replacement, text)
    return text


def _float_spellings(key: str) -> set[str]:
    """Returns the spellings that a number has after a trip through float64 or float32."""
    if not re.fullmatch(r"-?[0-9]{1,30}(\.[0-9]+)?", key):
        return set()
    spellings, narrow = {_apply_rules(key, "label_as_number")}, np.float32(key)
    if not narrow.is_integer() and float(key) in (float(narrow), float(str(narrow))):
        spellings |= {str(narrow), str(float(narrow))}
    return spellings


def _look_up(table: Mapping[Any, int], keys: tf.Tensor) -> tf.Tensor:
    """Looks keys up with `tf.unique`, which numbers the known ones first and needs no resource."""
    joined = tf.concat([tf.constant(list(table), keys.dtype), tf.reshape(keys, [-1])], axis=0)
    places = tf.minimum(tf.unique(joined).idx[len(table) :], len(table))
    return tf.reshape(tf.gather(tf.constant([*table.values(), UNSEEN]), places), tf.shape(keys))


def _to_nfd(texts: tf.Tensor, letters: set[str]) -> tf.Tensor:
    """Returns Unicode's NFD, which TensorFlow lacks, for any text that is made of `letters`."""
    # Dashes are among the usual markers of a missing cell, and are no part of any other character.
    if all(char.isascii() or unicodedata.category(char) == "Pd" for char in letters):
        return texts
    known = {code: parts for code, parts in _decompositions().items() if letters.issuperset(parts)}
    codes = tf.strings.unicode_decode(texts, "UTF-8")
    found = _look_up({code: index + 1 for index, code in enumerate(known)}, codes.values)
    chars = tf.strings.unicode_encode(codes.values[:, None], "UTF-8")
    chars = tf.where(found > 0, tf.gather(["", *known.values()], tf.maximum(found, 0)), chars)
    texts = tf.strings.reduce_join(codes.with_values(chars), axis=1)

    # The accents on one letter go in the order of their combining classes.
    codes = tf.strings.unicode_decode(texts, "UTF-8")
    accents = {ord(char): rank for char in letters if (rank := unicodedata.combining(char))}
    ranks = tf.cast(tf.maximum(_look_up(accents, codes.values), 0), "int64")
    letter = tf.cumsum(tf.cast(ranks == 0, "int64")) + codes.value_rowids()
    ordered = tf.gather(codes.values, tf.argsort(256 * letter + ranks, stable=True))
    return tf.strings.unicode_encode(codes.with_values(ordered), "UTF-8")


@cache
def _decompositions() -> dict[int, str]:
    chars = map(chr, range(0x30000))  # no character on a later plane decomposes
    composed = (char for char in chars if not unicodedata.is_normalized("NFD", char))
    return {ord(char): unicodedata.normalize("NFD", char) for char in composed}
