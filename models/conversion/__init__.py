"""Converts a Keras model into a copy with keras-lbd's dropout layers."""

from keras_lbd.models.conversion.converter import convert

__all__ = ["convert"]
