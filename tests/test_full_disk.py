"""A write that fails part of the way says why, and leaves what was there before."""

from contextlib import contextmanager

import pandas as pd
import pytest

from keras_lbd.models import mlp_classifier
from keras_lbd.training.data.tables.writing import write_table
from keras_lbd.training.errors import UserError
from keras_lbd.training.trained import TrainedModel

resource = pytest.importorskip("resource", reason="Windows cannot limit the size of files")


@contextmanager
def room_for(size):
    """The system refuses to let any file grow past `size` bytes."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.parquet"])
def test_predictions(tmp_path, name):
    write_table([pd.DataFrame({"prediction": [1]})], tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="Free some disk space"), room_for(20_000):
        write_table([pd.DataFrame({"prediction": range(50_000)})], tmp_path / name)
    assert contents(tmp_path) == before


def test_exports(tmp_path):
    model = TrainedModel(mlp_classifier(4, 3, hidden=[8]))
    model.export(tmp_path / "old")
    before = contents(tmp_path)
    for folder in ("old", "new"):
        with pytest.raises(UserError, match="File too large"), room_for(20_000):
            model.export(tmp_path / folder)
        assert contents(tmp_path) == before
