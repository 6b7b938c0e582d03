"""Data sets from tensorflow-datasets."""
