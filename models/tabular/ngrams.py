"""Hashed word and character n-grams, in TensorFlow operations that can be exported.

A text becomes a sparse TF-IDF vector over a million hash buckets. A model stores numbers for the
buckets that several training rows share, and never a word.
"""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from keras_lbd.models.posthoc.novelty import as_text, from_text

MAX_CHARACTERS = 10_000  # of a cell; the rest is not read

# Stored models depend on all of these.
_BUCKETS = 2**20  # the lower half is for words and their pairs, and the upper for characters
_CHARACTER_SPANS = (3, 4)
_MULTIPLIER, _PRIME = 1_000_003, 2**31 - 1
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_TOKEN = rf"([{_UNSPACED}]|[^\p{{L}}\p{{M}}\p{{N}} ])"  # each such character counts as a word

_CHUNK_ROWS = 256
_MAX_KNOWN = 100_000  # buckets


class NGrams(NamedTuple):
    """The distinct n-grams of some texts, with each one's row, bucket and number of occurrences."""

    rows: tf.Tensor
    buckets: tf.Tensor
    occurrences: tf.Tensor


def ngrams(texts: tf.Tensor) -> NGrams:
    """Hashes the words, the pairs of words, and the runs of three and four characters."""
    words = tf.strings.split(_normalised(texts))
    of_words = tf.strings.to_hash_bucket_fast(words.values, _PRIME)
    spaced = " " + tf.strings.reduce_join(words, axis=1, separator=" ") + " "
    characters = tf.strings.unicode_decode(spaced, "UTF-8")
    keys = [
        *_keys(of_words, words.value_rowids(), (1, 2), 0),
        *_keys(tf.cast(characters.values, "int64"), characters.value_rowids(), _CHARACTER_SPANS, 1),
    ]
    distinct, _, occurrences = tf.unique_with_counts(tf.concat(keys, axis=0))
    return NGrams(distinct // _BUCKETS, distinct % _BUCKETS, occurrences)


@dataclass(frozen=True)
class Buckets:
    """What training showed of the buckets that several rows share. Any other is unknown.

    Attributes:
        ids: The known buckets, in rising order.
        counts: How many rows have each.
        idf: Each one's inverse document frequency, and last that of an unknown one.
        effects: `(buckets + 1, targets)` weights of a linear model, with zeros last.
    """

    ids: np.ndarray
    counts: np.ndarray
    idf: np.ndarray
    effects: np.ndarray

    @classmethod
    def fit(cls, texts: Sequence[str], min_rows: int) -> Self:
        """Keeps the commonest buckets, of those that at least `min_rows` texts have."""
        ids, counts = _count(texts, min_rows)
        idf = 1 + np.log((1 + len(texts)) / (1 + np.append(counts, min(min_rows, len(texts)))))
        return cls(ids, counts, idf.astype("float16"), np.zeros((len(idf), 0), "float16"))

    def extended(self, texts: Sequence[str], min_rows: int) -> Self:
        """Returns buckets that also know these texts, and give every text the same features."""
        added, counts = _count(texts, min_rows)
        ids, places = np.unique(np.concatenate([self.ids, added]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([self.counts, counts])).astype("int32")
        old = np.full(len(ids) + 1, len(self.ids))
        old[places[: len(self.ids)]] = np.arange(len(self.ids))
        return replace(self, ids=ids, counts=counts, idf=self.idf[old], effects=self.effects[old])

    def with_effects(self, slopes: np.ndarray) -> Self:
        """Returns the same buckets with a linear model's `(buckets, targets)` weights."""
        return replace(self, effects=np.pad(slopes, ((0, 1), (0, 0))).astype("float16"))

    def to_text(self) -> str:
        """Serialises them for a model's config."""
        return as_text(**vars(self))

    @classmethod
    @lru_cache(maxsize=16)
    def from_text(cls, text: str) -> Self:
        """Restores them from the output of `to_text`."""
        return cls(**from_text(text))

    def features(self, texts: tf.Tensor, width: int, scale: float) -> tf.Tensor:
        """Returns the linear model's effects, and then the TF-IDF vector folded to that width."""

        def of_chunk(texts: tf.Tensor) -> tf.Tensor:
            (grams, places, values), count = self._weighted(texts), tf.size(texts, tf.int64)
            effects = tf.gather(self.effects.astype("float32"), places) * values[:, None]
            # With random signs, the n-grams that share a feature cancel out on average.
            signs = tf.cast(grams.buckets // width % 2 * 2 - 1, "float32")
            cells = grams.rows * width + grams.buckets % width
            folded = tf.math.unsorted_segment_sum(scale * values * signs, cells, count * width)
            parts = tf.math.unsorted_segment_sum(effects, grams.rows, count)
            return tf.concat([parts, tf.reshape(folded, (count, width))], axis=1)

        return in_chunks(of_chunk, texts, self.effects.shape[1] + width, _CHUNK_ROWS)

    def rarity(self, texts: tf.Tensor, min_rows: int = 0) -> tf.Tensor:
        """Returns the share of each TF-IDF vector that is rare or unknown, from 0 to 1.

        Args:
            min_rows: For training rows, the value that was given to `fit`. Each is then scored as
                if it had been left out.
        """
        others = np.append(self.counts - bool(min_rows), 0)
        rarities = 1 / np.where(others >= min_rows, 1 + others, 1).astype("float32")

        def of_chunk(texts: tf.Tensor) -> tf.Tensor:
            grams, places, values = self._weighted(texts)
            shares = tf.square(values) * tf.gather(rarities, places) / 2
            return tf.math.unsorted_segment_sum(shares, grams.rows, tf.size(texts))[:, None]

        return in_chunks(of_chunk, texts, 1, _CHUNK_ROWS)[:, 0]

    def matrix(self, texts: Sequence[str]) -> Any:
        """Returns the known part of the TF-IDF vectors, as a sparse `(texts, buckets)` array."""
        from scipy import sparse

        parts = []
        for chunk in _chunks(texts):
            grams, places, values = self._weighted(chunk)
            cells = grams.rows.numpy().astype("int32"), places.numpy()
            whole = sparse.csr_array((values.numpy(), cells), (len(chunk), len(self.idf)))
            parts.append(whole[:, :-1])
        return sparse.vstack(parts, "csr")

    def _weighted(self, texts: tf.Tensor) -> tuple[NGrams, tf.Tensor, tf.Tensor]:
        """Also returns each n-gram's place among `ids`, and its value in the TF-IDF vector.

        The words and the characters of a text each have the length 1.
        """
        grams = ngrams(texts)
        places = find(self.ids, grams.buckets)
        frequencies = 1 + tf.math.log(tf.cast(grams.occurrences, "float32"))
        values = frequencies * tf.gather(self.idf.astype("float32"), places)
        halves = 2 * grams.rows + grams.buckets // (_BUCKETS // 2)
        squares = tf.math.unsorted_segment_sum(tf.square(values), halves, 2 * tf.size(texts))
        return grams, places, values / tf.gather(tf.sqrt(squares), halves)


def find(known: np.ndarray, keys: tf.Tensor) -> tf.Tensor:
    """Returns each key's place in the sorted array `known`, or its length for any other key."""
    padded = tf.constant(np.append(known, keys.dtype.max), keys.dtype)
    places = tf.reshape(tf.searchsorted(padded, tf.reshape(keys, [-1])), tf.shape(keys))
    return tf.where(tf.gather(padded, places) == keys, places, len(known))


def in_chunks(
    function: Callable[[tf.Tensor], tf.Tensor], texts: tf.Tensor, width: int, size: int
) -> tf.Tensor:
    """Returns the function's `(texts, width)` features, a few rows at a time to bound memory."""
    count = tf.maximum(-(-tf.size(texts) // size), 1)
    parts = tf.TensorArray("float32", count, infer_shape=False, element_shape=(None, width))

    def add(index: tf.Tensor, parts: tf.TensorArray) -> Any:
        return index + 1, parts.write(index, function(texts[index * size : (index + 1) * size]))

    _, parts = tf.while_loop(lambda index, _: index < count, add, (0, parts), parallel_iterations=1)
    return tf.ensure_shape(parts.concat(), (None, width))


def shortened(texts: tf.Tensor) -> tf.Tensor:
    """Returns the part of each text that is read, with any bytes that are not UTF-8 replaced."""
    texts = tf.strings.substr(texts, 0, 4 * MAX_CHARACTERS)
    texts = tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")
    return tf.strings.substr(texts, 0, MAX_CHARACTERS, unit="UTF8_CHAR")


def _normalised(texts: tf.Tensor) -> tf.Tensor:
    """Removes letter case, accents and width, and puts spaces around every token."""
    codes = tf.strings.unicode_decode(tf.strings.lower(shortened(texts), "utf-8"), "UTF-8")
    accented, plain = _plain_letters()
    places = find(accented, codes.values)
    letters = tf.where(
        places < len(plain), tf.gather(np.append(plain, plain[:1]), places), codes.values
    )
    texts = tf.strings.unicode_encode(codes.with_values(letters), "UTF-8")
    texts = tf.strings.regex_replace(texts, r"[\x{300}-\x{36f}\x{3099}\x{309a}\p{Cf}]+", "")
    texts = tf.strings.regex_replace(texts, r"[\p{Z}\p{Cc}]+", " ")
    return tf.strings.regex_replace(texts, _TOKEN, r" \1 ")


@cache
def _plain_letters() -> tuple[np.ndarray, np.ndarray]:
    """Returns the characters that have an accent or a special width, and their plain forms."""
    pairs = []
    for code in (
        *range(0x530),
        *range(0x1E00, 0x2000),
        *range(0x3040, 0x3100),
        *range(0xFF00, 0xFFA0),
    ):
        # This version of Unicode is the same in every Python, so the features are too.
        parts = unicodedata.ucd_3_2_0.normalize("NFKD", chr(code))
        if ord(parts[0]) != code and all(map(unicodedata.combining, parts[1:])):
            pairs.append((code, ord(parts[0])))
    accented, plain = np.array(pairs, "int32").T
    return accented, plain


def _keys(units: tf.Tensor, rows: tf.Tensor, spans: Sequence[int], half: int) -> list[tf.Tensor]:
    """Returns `row * _BUCKETS + bucket` for every run of so many units within a row."""
    keys, hashes = [], tf.ones_like(units)
    for span in range(1, max(spans) + 1):
        following = units[span - 1 :]
        hashes = (hashes[: tf.size(following)] + following) * _MULTIPLIER % _PRIME
        if span in spans:
            first = rows[: tf.size(following)]
            own = (
                first * _BUCKETS
                + half * (_BUCKETS // 2)
                + hashes * hashes % _PRIME % (_BUCKETS // 2)
            )
            keys.append(tf.boolean_mask(own, first == rows[span - 1 :]))
    return keys


def _chunks(texts: Sequence[str]) -> Iterator[tf.Tensor]:
    for start in range(0, len(texts), _CHUNK_ROWS):
        yield tf.constant(texts[start : start + _CHUNK_ROWS], "string")


def _count(texts: Sequence[str], min_rows: int) -> tuple[np.ndarray, np.ndarray]:
    counts = np.zeros(_BUCKETS, "int32")
    for chunk in _chunks(texts):
        np.add.at(counts, ngrams(chunk).buckets.numpy(), np.int32(1))
    ids = np.flatnonzero(counts >= min_rows)
    ids = np.sort(ids[np.argsort(-counts[ids], kind="stable")[:_MAX_KNOWN]])
    return ids.astype("int32"), counts[ids]
