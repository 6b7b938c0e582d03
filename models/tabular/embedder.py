"""A frozen pretrained encoder that takes raw strings, and gives one vector for each.

Its tokenizer is written in TensorFlow's core operations. keras-hub's would need tensorflow-text
wherever a SavedModel is loaded.
"""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from keras_lbd.models.posthoc.novelty import as_text, from_text
from keras_lbd.models.tabular.ngrams import find, in_chunks, shortened

POOLING_MODES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens")

_HASHES = 2**62
_MAX_WORD = 100  # characters; BERT reads a longer word as unknown
_IDEOGRAPHS = (
    r"\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}\x{20000}-\x{2a6df}\x{2a700}-\x{2ceaf}"
    r"\x{2f800}-\x{2fa1f}"
)
_BATCH_ROWS = 16


class WordPiece:
    """BERT's tokenizer. It holds the hashes of its pieces, which are faster to look up.

    Args:
        hashes: Those of the pieces, in rising order.
        ids: Each one's token id, and last that of an unknown word.
        ends: The ids of the tokens that begin and end a text.
        longest: The most characters in a piece.
    """

    def __init__(
        self, hashes: Any, ids: Any, ends: Any, longest: Any, lowercase: Any, strip_accents: Any
    ) -> None:
        self.hashes, self.ids, self.ends, self.longest = hashes, ids, ends, int(longest)
        self.lowercase, self.strip_accents = bool(lowercase), bool(strip_accents)

    @classmethod
    def of(cls, vocabulary: Mapping[str, int], lowercase: bool, strip_accents: bool) -> Self:
        """Makes the tokenizer from each piece's token id."""
        hashes = tf.strings.to_hash_bucket_fast(list(vocabulary), _HASHES).numpy()
        order = np.argsort(hashes)
        ids = np.append(np.array(list(vocabulary.values()))[order], vocabulary["[UNK]"])
        ends, longest = (
            np.array([vocabulary["[CLS]"], vocabulary["[SEP]"]]),
            max(map(len, vocabulary)),
        )
        return cls(hashes[order], np.int32(ids), np.int32(ends), longest, lowercase, strip_accents)

    def tokens(self, texts: tf.Tensor, length: int) -> tf.RaggedTensor:
        """Returns each text's token ids. There are at most `length`, with the two at its ends."""
        words = tf.strings.split(self._normalised(texts))[:, : length - 2]
        distinct, places = tf.unique(words.values)
        pieces = words.with_values(tf.gather(self._pieces(distinct), places)).merge_dims(1, 2)
        first, last = (tf.fill((tf.size(texts), 1), token) for token in self.ends)
        return tf.concat([first, pieces[:, : length - 2], last], axis=1)

    def _normalised(self, texts: tf.Tensor) -> tf.Tensor:
        texts = tf.strings.regex_replace(shortened(texts), r"[\p{Z}\t\n\r]", " ")
        texts = tf.strings.regex_replace(texts, r"[\p{C}\x{fffd}]", "")
        if self.strip_accents:
            codes, (composed, parts) = tf.strings.unicode_decode(texts, "UTF-8"), _decompositions()
            places = find(composed, codes.values)
            letters = tf.strings.unicode_encode(codes.values[:, None], "UTF-8")
            letters = tf.where(places < len(parts), tf.gather([*parts, ""], places), letters)
            texts = tf.strings.reduce_join(codes.with_values(letters), axis=1)
            texts = tf.strings.regex_replace(texts, r"\p{Mn}", "")
        if self.lowercase:  # letter by letter, so that a word's last sigma is like any other
            texts = tf.strings.lower(tf.strings.regex_replace(texts, "\u03a3", "\u03c3"), "utf-8")
        return tf.strings.regex_replace(texts, rf"([[:punct:]\p{{P}}{_IDEOGRAPHS}])", r" \1 ")

    def _pieces(self, words: tf.Tensor) -> tf.RaggedTensor:
        """Cuts the longest known piece off every word, until all are used up."""
        lengths, count = tf.strings.length(words, unit="UTF8_CHAR"), tf.size(words)
        sizes, unknown = np.arange(1, self.longest + 1, dtype="int32"), len(self.hashes)

        def cut(starts: tf.Tensor, failed: tf.Tensor, found: tf.Tensor) -> Any:
            is_open = (starts < lengths) & ~failed
            rests = tf.strings.substr(words, starts, lengths - starts, unit="UTF8_CHAR")
            rests = tf.repeat(rests, len(sizes))
            tried = tf.tile(sizes, [count])
            heads = tf.strings.substr(rests, 0 * tried, tried, unit="UTF8_CHAR")
            heads = tf.where(starts > 0, "##", "")[:, None] + tf.reshape(heads, (-1, len(sizes)))
            places = find(self.hashes, tf.strings.to_hash_bucket_fast(heads, _HASHES))
            fits = (places < unknown) & (sizes <= (lengths - starts)[:, None]) & is_open[:, None]
            best = tf.reduce_max(tf.where(fits, sizes, 0), axis=1)
            piece = tf.reduce_max(tf.where(tf.equal(sizes, best[:, None]), places, -1), axis=1)
            found = tf.concat([found, piece[:, None]], axis=1)
            return starts + best, failed | (is_open & tf.equal(best, 0)), found

        _, failed, found = tf.while_loop(
            lambda starts, failed, _: tf.reduce_any((starts < lengths) & ~failed),
            cut,
            (0 * lengths, lengths > _MAX_WORD, tf.zeros((count, 0), "int32")),
            tuple(map(tf.TensorShape, ([None], [None], [None, None]))),
        )
        instead = tf.where(failed, unknown, -1)[:, None]
        found = tf.concat([instead, tf.where(failed[:, None], -1, found)], axis=1)
        places = tf.ragged.boolean_mask(found, found >= 0)
        return places.with_values(tf.gather(self.ids, places.values))


@keras.saving.register_keras_serializable("keras_lbd")
class TextEmbedder(keras.Model):
    """Tokenizes texts, runs a keras-hub backbone on them, and pools its outputs.

    Args:
        tokenizer: A `WordPiece`'s attributes, as `as_text` writes them.
        max_tokens: The rest of a longer text is not read.
        pooling: Some of `POOLING_MODES`, whose results stand side by side.
        normalize: Whether each embedding gets the length 1.
    """

    def __init__(
        self,
        network: keras.Model,
        tokenizer: str,
        max_tokens: int,
        pooling: Sequence[str],
        normalize: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.network, network.trainable = network, False
        self.max_tokens, self.pooling, self.normalize = max_tokens, tuple(pooling), normalize
        self.width = _by_token(network.output).shape[-1] * len(pooling)
        self._tokenizer_text, self._tokenizer = tokenizer, WordPiece(**from_text(tokenizer))
        self._memory = _Memory(self._embed_batch)
        self.built = True

    def embed(self, texts: tf.Tensor) -> tf.Tensor:
        """Returns `(texts, width)`, eagerly or in a graph."""
        if self._memory.embeddings:
            embeddings = tf.numpy_function(self.embedded, [texts], "float32")
            return tf.ensure_shape(embeddings, (None, self.width))
        # A batch is padded to its longest text, so texts of like length go together.
        distinct, places = tf.unique(texts)
        order = tf.argsort(tf.strings.length(distinct), stable=True)
        embeddings = in_chunks(
            self._memory.embed, tf.gather(distinct, order), self.width, _BATCH_ROWS
        )
        return tf.gather(embeddings, tf.gather(tf.math.invert_permutation(order), places))

    def embedded(
        self, texts: Sequence[str | bytes], advance: Callable[[int], None] = lambda done: None
    ) -> np.ndarray:
        """Returns the same as an array. `advance` is told how many texts each batch had."""
        keys = [
            text.decode(errors="replace") if isinstance(text, bytes) else text for text in texts
        ]
        known, found = self._memory.embeddings, dict[str, np.ndarray]()
        new = sorted({key for key in keys if key not in known}, key=lambda key: (len(key), key))
        for start in range(0, len(new), _BATCH_ROWS):
            batch = new[start : start + _BATCH_ROWS]
            found.update(zip(batch, self._memory.embed(tf.constant(batch)).numpy(), strict=True))
            advance(len(batch))
        rows = [known[key] if key in known else found[key] for key in keys]
        return np.array(rows, "float32").reshape(-1, self.width)

    def remember(self, embeddings: dict[str, np.ndarray]) -> None:
        """Makes it look these texts up, and no others. They are never stored with the model.

        While it remembers any, `embed` calls Python, and so cannot be exported.
        """
        self._memory.embeddings = embeddings

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "network": keras.saving.serialize_keras_object(self.network),
            "tokenizer": self._tokenizer_text,
            "max_tokens": self.max_tokens,
            "pooling": list(self.pooling),
            "normalize": self.normalize,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"network": keras.saving.deserialize_keras_object(config["network"])})

    def _embed_batch(self, texts: tf.Tensor) -> tf.Tensor:
        # The network cannot take a batch without rows.
        tokens = self._tokenizer.tokens(
            tf.concat([texts, [""]], 0)[: tf.maximum(tf.size(texts), 1)], self.max_tokens
        )
        ids, mask = tokens.to_tensor(), tf.ones_like(tokens).to_tensor()
        given = {"token_ids": ids, "padding_mask": mask, "segment_ids": 0 * ids}
        inputs = {name: given[name] for name in self.network.input}
        outputs = _by_token(self.network(inputs, training=False))
        weights = tf.cast(mask, "float32")[..., None]
        total, count = tf.reduce_sum(outputs * weights, 1), tf.reduce_sum(weights, 1)
        highest = tf.reduce_max(tf.where(weights > 0, outputs, -1e9), axis=1)
        each = (outputs[:, 0], highest, total / count, total / tf.sqrt(count))
        pooled = tf.concat([each[POOLING_MODES.index(mode)] for mode in self.pooling], axis=1)
        pooled = tf.math.l2_normalize(pooled, axis=1) if self.normalize else pooled
        return pooled[: tf.size(texts)]


class _Memory:
    """Holds the traced network and the embeddings to look up, where Keras does not track them."""

    def __init__(self, embed: Callable[[tf.Tensor], tf.Tensor]) -> None:
        self.embed = tf.function(embed, [tf.TensorSpec((None,), "string")], autograph=False)
        self.embeddings: dict[str, np.ndarray] = {}


def _by_token(outputs: Any) -> Any:
    return outputs["sequence_output"] if isinstance(outputs, dict) else outputs


@cache
def _decompositions() -> tuple[np.ndarray, list[str]]:
    """Returns the characters that Unicode's NFD changes, and their decomposed forms."""
    codes = [x for x in range(0x30000) if not unicodedata.is_normalized("NFD", chr(x))]
    return np.array(codes, "int32"), [unicodedata.normalize("NFD", chr(code)) for code in codes]


def tokenizer_text(vocabulary: Mapping[str, int], lowercase: bool, strip_accents: bool) -> str:
    """Returns a `TextEmbedder`'s `tokenizer`, from each piece's token id."""
    return as_text(**vars(WordPiece.of(vocabulary, lowercase, strip_accents)))
