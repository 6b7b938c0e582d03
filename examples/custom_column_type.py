"""Adds a column type for colours such as #ff8800, then trains, predicts and serves with it."""

import numpy as np
import pandas as pd
import tensorflow as tf

import keras_lbd


@keras_lbd.register_column_type
class Colour(keras_lbd.ColumnType):
    """A colour in hexadecimal, which becomes its red, green and blue parts."""

    name = "colour"
    pattern = "#[0-9a-fA-F]{6}"
    expected = "colours such as #ff8800"

    def fit(self, texts):
        """Returns the mean of each part, by which the features are centred."""
        return {"mean": rgb(tf.constant(texts)).numpy().mean(axis=0).tolist()}

    def encode(self, texts, state):
        """Returns three features for each colour."""
        return 3 * (rgb(texts) - state["mean"])

    def measure(self, texts, state):
        """Returns the brightness, which novelty and drift then watch."""
        return tf.reduce_mean(rgb(texts), axis=1)


def rgb(texts):
    """Returns `(rows, 3)` values from 0 to 1."""
    codes = tf.cast(tf.io.decode_raw(tf.strings.lower(texts), "uint8", fixed_length=7), "float32")
    digits = codes[:, 1:] - tf.where(codes[:, 1:] >= ord("a"), ord("a") - 10.0, float(ord("0")))
    return (16 * digits[:, ::2] + digits[:, 1::2]) / 255


def paints(rows):
    """Returns a table of dark colours, nearly all different, which are warm or cool."""
    red, green, blue = np.random.default_rng(0).integers(0, 128, (3, rows))
    colours = [f"#{r:02x}{g:02x}{b:02x}" for r, g, b in zip(red, green, blue, strict=True)]
    return pd.DataFrame({"paint": colours, "tone": np.where(red > blue, "warm", "cool")})


if __name__ == "__main__":
    run = keras_lbd.train(paints(600), target="tone", epochs=10, folds=1)

    new_rows = pd.DataFrame({"paint": ["#702010", "#102070", "#ffffff"]})
    print(run.predict(new_rows)[["paint", "prediction", "confidence", "unfamiliar_because"]])

    # The SavedModel takes the raw strings, and needs neither this file nor keras-lbd.
    run.export("paints_model")
    served = tf.saved_model.load("paints_model").signatures["serving_default"]
    print(served(paint=tf.constant(new_rows["paint"]))["mean"].numpy())
