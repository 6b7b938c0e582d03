import keras
import numpy as np
import pytest

from keras_lbd.layers.graph import dropout_layers
from keras_lbd.layers.noise import Training
from keras_lbd.models import convnet, segmenter

RANDOM = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("error:No kernel")


@pytest.mark.parametrize("shape", [(9, 7), (40, 33, 3), (64,)])
def test_the_convnet_takes_any_size_and_drops_whole_channels(shape):
    model = convnet(shape, 3, hidden=(2, 5))
    assert model(RANDOM.random((2, *shape))).shape == (2, 3)
    layer = dropout_layers(model)[0]
    assert layer.rate.size == 5
    with Training():
        masked = np.asarray(layer(np.ones((50, *layer.input.shape[1:]), "float32")))
    assert np.ptp(masked, axis=(1, 2)).max() == 0 < np.ptp(masked)


def test_unlabelled_pixels_count_in_neither_the_loss_nor_the_metrics(tmp_path):
    x, y = RANDOM.random((4, 9, 7, 3)), RANDOM.choice([0, 1, 2, 255], (4, 9, 7)).astype("uint8")
    model = segmenter((9, 7, 3), 3, ignore_label=255, hidden=(2, 3, 4), num_examples=4)
    model.compile(metrics=["accuracy"], run_eagerly=True)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    labelled, logs = y != 255, model.evaluate(x, y, return_dict=True, verbose=0)
    probabilities, truth = np.asarray(model(x))[labelled], y[labelled]
    of_truth = probabilities[np.arange(len(truth)), truth]
    assert logs["nll"] == pytest.approx(-np.log(of_truth).sum() / 4, rel=1e-5)
    assert logs["accuracy"] == pytest.approx(np.mean(probabilities.argmax(1) == truth))
    with pytest.raises(ValueError, match="Received: 254"):
        model.fit(x, np.minimum(y, 254))
