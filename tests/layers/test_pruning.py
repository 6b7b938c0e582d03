import keras
import numpy as np

from keras_lbd.layers.pruning import KeptFeatures


def test_tensorflow_gets_no_int32_variable_which_xla_on_a_gpu_cannot_read():
    layer = KeptFeatures(2)
    layer.set_weights([np.int32([3, 1])])  # as older files hold them
    assert np.asarray(layer(np.float32([[10, 11, 12, 13]]))).tolist() == [[13, 11]]
    assert layer.positions.dtype == "int64" or keras.backend.backend() != "tensorflow"
