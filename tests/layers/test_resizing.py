import numpy as np
import pytest
from PIL import Image

from keras_lbd.layers.resizing import AntialiasedResizing


@pytest.mark.parametrize("size", [(16, 12), (43, 64), (50, 7), (90, 130)])
def test_it_resizes_as_pillow_does(size):
    images = np.random.default_rng(0).uniform(0, 255, (2, 43, 64, 3)).astype("float32")
    found = np.asarray(AntialiasedResizing(*size)(images))
    for row, channel in np.ndindex(2, 3):
        plane = Image.fromarray(images[row, :, :, channel])
        expected = plane.resize(size[::-1], Image.Resampling.BILINEAR)
        np.testing.assert_allclose(found[row, :, :, channel], expected, atol=0.01)
