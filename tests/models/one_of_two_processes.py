"""Trains under `DataParallel` on JAX, as process `argv[2]` of two that meet at `argv[1]`."""

import sys

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
from exact_gradients import WEIGHTS, Tiny, noisy_model
from jax.experimental.multihost_utils import process_allgather

from keras_lbd.layers.passes import Training
from keras_lbd.models import vae
from keras_lbd.training import MlflowLogger

address, process = sys.argv[1], int(sys.argv[2])
# Keras's own `initialize` would listen on every interface, and look for a cloud's metadata server.
jax.distributed.initialize(
    address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
distribution = keras.distribution.DataParallel()
keras.distribution.set_distribution(distribution)
X = np.random.default_rng(0).random((32, 3), "float32")
Y = np.arange(32) % 2

Tiny("disarm").assert_unbiased(WEIGHTS, copies=2000, draws=100, within=0.02)

model = noisy_model()
model.compile()
data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(16)
logger = MlflowLogger((X, Y), samples=2)
model.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=[logger])
with pytest.raises(ValueError, match="needs the TensorFlow backend"):
    model.export("exported")

layout = distribution.get_data_layout((100, 4)).backend_layout
ones = jax.make_array_from_process_local_data(layout, np.ones((50, 4), "float32"))
with Training():
    masks = process_allgather(model.network.layers[1](ones), tiled=True)
assert 0.35 < np.mean(masks[:50] == masks[50:]) < 0.7

distribution.auto_shard_dataset = False
keras.utils.set_random_seed(0)  # MLflow has drawn from `random` on the chief alone
autoencoder = vae(3, latent=2, hidden=[4])
autoencoder.compile()
autoencoder.fit(X[process::2], batch_size=8, verbose=0)
assert autoencoder.num_examples == len(X)

np.savez(
    f"process_{process}.npz",
    weights=np.concatenate([w.ravel() for m in (model, autoencoder) for w in m.get_weights()]),
    x=X,
    unmasked=model(X),
    sampled=model.predict_distribution(X, samples=1000).mean,
    anomaly_score=autoencoder.anomaly_score(X, samples=2),
)
