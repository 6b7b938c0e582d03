import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image

from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.models import BayesianModel
from keras_lbd.models.export.portable import RUNTIMES
from keras_lbd.models.zoo.pretrained import Preparation, feature_extractor, packed, unpacked
from keras_lbd.training.data.images import decode

PHOTO = np.random.default_rng(0).integers(0, 256, (107, 160, 3), "uint8")


def pixel_extractor(shape):
    """Its features are the very pixels that the backbone sees."""
    backbone = keras.Sequential([keras.Input((12, 12, 3)), layers.Flatten()])
    return unpacked(packed(feature_extractor(backbone, Preparation((12, 12)), shape)))


def test_a_backbone_of_many_stages_gives_its_last_three():
    import keras_hub

    backbone = keras_hub.models.DINOV2Backbone(4, 11, 4, 1, 4, image_shape=(8, 8, 3))
    extractor = feature_extractor(backbone, Preparation((8, 8), 1 / 255), (8, 8, 3))
    last = [backbone.pyramid_outputs[f"stage{number}"] for number in (9, 10, 11)]
    x = np.float32(PHOTO[None, :8, :8])
    expected = np.hstack([np.mean(y, 1) for y in keras.Model(backbone.inputs[0], last)(x / 255)])
    np.testing.assert_allclose(extractor(x), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(12, 12, 3), (8, 6, 3), (30, 40, 3)])
@pytest.mark.parametrize("name", ["photo.png", "photo.jpg"])
def test_a_file_and_its_array_have_the_same_features(shape, name, tmp_path):
    Image.fromarray(PHOTO).save(file := tmp_path / name)
    extractor, read = pixel_extractor(shape), decode([file], shape, exact=True)
    differences = np.abs(extractor(np.asarray(Image.open(file))[None]) - extractor(read))
    assert differences.mean() < 0.02  # of a level, since a tie may be rounded either way


@pytest.mark.slow
def test_every_export_resizes_as_the_model_does(tmp_path):
    head = [layers.Rescaling(1 / 255), LearnableBernoulliDropout(), layers.Dense(3)]
    stack = [keras.Input((None, None, 3)), pixel_extractor((30, 40, 3)), *head]
    model, x = BayesianModel(keras.Sequential(stack)), np.float32(PHOTO[None])
    expected = model.predict_distribution(x).mean
    model.export(tmp_path / "saved")
    saved = tf.saved_model.load(tmp_path / "saved")
    np.testing.assert_allclose(saved.serve(x)["mean"], expected, atol=1e-4)
    for format, runtime in RUNTIMES.items():
        model.export(tmp_path / format, format)
        answers = runtime.run((tmp_path / format).read_bytes(), {"inputs": x})
        np.testing.assert_allclose(answers["mean"], expected, atol=1e-4)
