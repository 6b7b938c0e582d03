"""Trains under `DataParallel` on JAX, as process `argv[2]` of two that meet at `argv[1]`."""

import sys

import jax
import keras
import numpy as np
import pytest
from exact_gradients import WEIGHTS, Tiny, noisy_model
from jax.experimental.multihost_utils import process_allgather

from keras_lbd.layers.noise import Training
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

distribution.auto_shard_dataset = False  # above, Keras split the batches; here, we split the rows
model = noisy_model(num_examples=None)
model.compile(steps_per_execution=1)
logger = MlflowLogger((X, Y), samples=2)
model.fit(X[process::2], Y[process::2], batch_size=8, epochs=2, verbose=0, callbacks=[logger])
assert model.num_examples == len(X)
with pytest.raises(ValueError, match="needs the TensorFlow backend"):
    model.export("exported")

keras.utils.set_random_seed(0)  # the same first weights in both
density = vae(3, latent=2, hidden=[4])
density.compile(steps_per_execution=1)
density.fit(X[process::2], batch_size=8, verbose=0)

layout = distribution.get_data_layout((100, 4)).backend_layout
ones = jax.make_array_from_process_local_data(layout, np.ones((50, 4), "float32"))
with Training():
    masks = process_allgather(model.network.layers[1](ones), tiled=True)
assert 0.35 < np.mean(masks[:50] == masks[50:]) < 0.7

np.savez(
    f"process_{process}.npz",
    weights=np.concatenate([weight.ravel() for weight in model.get_weights()]),
    x=X,
    anomaly_score=density.anomaly_score(X, samples=2),
    unmasked=model(X),
    sampled=model.predict_distribution(X, samples=1000).mean,
)
