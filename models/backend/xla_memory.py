"""Keeps TensorFlow from holding on to memory for every training step that XLA has compiled.

It does so in two ways, each of about 15 MB for a small network. Its cache of compiled programs
never evicts one, and it never frees its copy of the Python stack of each compiled operation.
TensorFlow has no public remedy for either.
"""

import sys
import threading
from traceback import walk_stack

import tensorflow as tf
from tensorflow.python.util.tf_stack import StackTraceFilter

_MAX_CACHED_STEPS = 3
_LIBRARIES = ("tensorflow", "keras", "keras_lbd")
# TensorFlow drops the three innermost frames after filtering, and crashes if that leaves none.
# These modules give every operation in a `fit` at least five.
_KEPT_FRAMES = {
    "tensorflow.python.util.tf_stack",
    "tensorflow.python.framework.ops",
    "keras_lbd.models.bayesian",
}
# The cache is a resource of the CPU device, which finds it by its name and a hash of its C++ type:
# `Hash64(typeid(DeviceCompiler<xla::LocalExecutable, xla::LocalClient>).name())`.
_CACHE = {
    "device": "/job:localhost/replica:0/task:0/device:CPU:0",
    "container": "localhost",
    "name": "xla_device_compiler",
    "hash_code": 0x6B406BD7CBE180FF,
}

_cached_steps = 0


class WithoutLibraryFrames(StackTraceFilter):
    """A context in which traced operations remember few frames but those of the user's code."""

    def get_filtered_filenames(self) -> set[str]:
        names = {name for name in list(sys.modules) if name.partition(".")[0] in _LIBRARIES}
        # A lazy module would load itself if it were asked for an attribute that it lacks.
        modules = (getattr(sys.modules.get(name), "__dict__", {}) for name in names - _KEPT_FRAMES)
        files = {file for module in modules if (file := module.get("__file__"))}
        return files | set(self.parent.get_filtered_filenames())


def make_room_for_a_step() -> None:
    """Empties XLA's cache if it holds a few steps. Those still in use are compiled again."""
    global _cached_steps
    # A program that is running would be freed too.
    if _cached_steps >= _MAX_CACHED_STEPS and not _another_thread_may_use_xla():
        _cached_steps = 0
        empty_cache()
    _cached_steps += 1


def empty_cache() -> bool:
    """Frees all that XLA has compiled for the CPU, and returns whether there was a cache."""
    handle = tf.make_tensor_proto(0)
    handle.Clear()
    handle.dtype = tf.resource.as_datatype_enum
    handle.resource_handle_val.add(**_CACHE)
    try:
        with tf.device(_CACHE["device"]):
            resource = tf.io.parse_tensor(handle.SerializeToString(), tf.resource)
            tf.raw_ops.DestroyResourceOp(resource=resource, ignore_lookup_error=False)
    except tf.errors.OpError:
        return False
    return True


def _another_thread_may_use_xla() -> bool:
    return any(
        str(frame.f_globals.get("__name__")).partition(".")[0] in ("tensorflow", "keras")
        for thread, innermost in sys._current_frames().items()  # noqa: SLF001
        if thread != threading.get_ident()
        for frame, _ in walk_stack(innermost)
    )
