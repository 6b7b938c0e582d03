"""Loads the slow libraries without their noise."""

import gc
import os
import sys
import tempfile


def import_tensorflow() -> None:
    """Imports it in silence. Its oneDNN banner ignores the log level, and comes from C++."""
    if "tensorflow" in sys.modules:
        return
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        gc.disable()  # an import makes no garbage, only a great deal for the collector to search
        try:
            import keras  # noqa: F401
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            gc.freeze()
            gc.enable()
