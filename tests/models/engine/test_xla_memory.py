import threading

import numpy as np
import pytest
import tensorflow as tf

from keras_lbd.models import mlp_regressor
from keras_lbd.models.backend import xla_memory


def doubled():
    return tf.function(lambda x: 2 * x, jit_compile=True)


def test_the_cache_is_found_and_what_it_held_is_compiled_again():
    function = doubled()
    function(tf.ones(2))
    assert xla_memory.empty_cache()
    assert not xla_memory.empty_cache()
    assert function(tf.ones(2)).numpy().tolist() == [2, 2]


def test_the_cache_stays_while_another_thread_is_inside_tensorflow(monkeypatch):
    monkeypatch.setattr(xla_memory, "_cached_steps", xla_memory._MAX_CACHED_STEPS)
    doubled()(tf.ones(2))
    entered, done = threading.Event(), threading.Event()
    wait = tf.function(lambda: tf.py_function(lambda: entered.set() or done.wait(), [], tf.bool))
    (thread := threading.Thread(target=wait)).start()
    entered.wait()
    xla_memory.make_room_for_a_step()
    done.set()
    thread.join()
    assert xla_memory.empty_cache()


@pytest.mark.slow
def test_a_compiled_fit_frees_earlier_steps_and_keeps_few_frames(monkeypatch):
    emptied, stacks = [], []
    monkeypatch.setattr(xla_memory, "_cached_steps", xla_memory._MAX_CACHED_STEPS)
    monkeypatch.setattr(xla_memory, "_another_thread_may_use_xla", lambda: False)
    monkeypatch.setattr(xla_memory, "empty_cache", lambda: emptied.append(True))
    model = mlp_regressor(2, hidden=(), dropout="mc", entropy_weight=1)
    nll = model.likelihood.nll

    def recording_nll(*arguments):
        stacks.append([frame.filename for frame in tf.constant(0).op.traceback])
        return nll(*arguments)

    monkeypatch.setattr(model.likelihood, "nll", recording_nll)
    model.compile("sgd", jit_compile=True)
    for _ in range(2):
        model.fit(np.ones((4, 2)), np.arange(4.0), verbose=0)
    assert emptied == [True]
    assert __file__ in stacks[-1]
    assert not any("/keras/src/" in file for file in stacks[-1])
