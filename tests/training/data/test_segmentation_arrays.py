import numpy as np
import pytest

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.arrays import labelled_rows
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.errors import UserError

X = np.random.default_rng(0).integers(0, 3, (20, 4, 5, 1), "uint8")
CODES = X[..., 0]


def load(y, test=None, **settings):
    return load_dataset(RunConfig("arrays", **settings), (X, y), test)


@pytest.mark.parametrize(
    ("labels", "ignore_label", "names", "ignored", "indices"),
    [
        ([0, 1, 2], None, ("0", "1", "2"), [], [0, 1, 2]),
        ([10, 2, 255], None, ("2", "10"), [255], [1, 0, -1]),
        ([-1.0, 0.0, 1.0], None, ("0", "1"), [-1], [-1, 0, 1]),
        ([0, 255, 255], None, ("0", "255"), [], [0, 1, 1]),
        ([False, True, True], None, ("0", "1"), [], [0, 1, 1]),
        ([0, 1, 255], 0, ("1", "255"), [0], [-1, 0, 1]),
    ],
)
def test_masks_become_class_indices(labels, ignore_label, names, ignored, indices):
    dataset = load(np.array(labels)[X], ignore_label=ignore_label)
    assert (dataset.task, dataset.class_names, len(dataset.test)) == ("segmentation", names, 4)
    assert dataset.spec.to_metadata()["ignore_label"] == ignored
    new = labelled_rows(X, np.array(labels)[CODES], names, ignored)
    for rows in (dataset.train, dataset.test, new):
        assert rows.y.dtype == "int16"
        np.testing.assert_array_equal(rows.y, np.array(indices)[rows.x[..., 0]])


@pytest.mark.parametrize(
    ("y", "settings", "message"),
    [
        (CODES, {"test": (X, CODES + 1)}, r"Only the test masks have the labels \[3\]"),
        (CODES, {"test": (X, CODES * 0 + 255)}, "Every pixel of the test masks"),
        (CODES, {"task": "regression"}, "Leave out --task"),
        (CODES / 2, {}, "fractions"),
        (CODES[:, :2], {}, r"shapes \(20, 4, 5, 1\) and \(20, 2, 5\)"),
        (X.repeat(3, axis=3), {}, "one whole number for each pixel"),
        (CODES % 2, {"ignore_label": 0}, "two classes or more"),
        (CODES[:, 0, 0], {"ignore_label": 0}, "is for masks"),
    ],
)
def test_mistakes(y, settings, message):
    with pytest.raises(UserError, match=message):
        load(y, **settings)
