"""The rules by which cells are read, which the exported graph applies too."""

import tomllib
from collections.abc import Sequence
from importlib import resources

import pandas as pd

_FILE = resources.files("keras_lbd") / "models/serving/spellings.toml"
SPELLINGS = tomllib.loads(_FILE.read_text(encoding="utf-8"))


def rewritten(texts: pd.Series, rules: Sequence[Sequence[str]]) -> pd.Series:
    """Applies pairs of a pattern and its replacement, in order."""
    for pattern, replacement in rules:
        texts = texts.str.replace(pattern, replacement, regex=True)
    return texts
