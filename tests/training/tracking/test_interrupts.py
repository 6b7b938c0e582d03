"""Ctrl-C may arrive at any moment of a write to the store."""

import signal
import sys
from contextlib import suppress

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.tracking.delivery import uninterrupted
from keras_lbd.training.tracking.runs import tracked


def interrupted_at(query):
    """Logs a metric, with a real Ctrl-C just after SQLite has begun that query."""
    queries = []

    def watch(frame, event, function):
        if event == "c_return" and function.__qualname__ == "Cursor.execute":
            queries.append(function)
            if len(queries) == query:
                signal.raise_signal(signal.SIGINT)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt), tracked(RunConfig(), (), {}, None) as writer:
        sys.setprofile(watch)
        try:
            writer.metrics({"loss": 1.0})
        finally:
            sys.setprofile(None)
    signal.signal(signal.SIGINT, usual)
    return writer.run_id, len(queries)


def test_the_run_is_marked_killed_whichever_query_is_interrupted(store):
    _, queries = interrupted_at(0)
    assert queries > 3
    for query in range(1, queries + 1):
        run = store.get_run(interrupted_at(query)[0])
        assert (run.info.status, run.data.metrics) == ("KILLED", {"loss": 1.0})


def test_a_second_signal_does_not_wait():
    reached = []
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt), uninterrupted():
        for number in (1, 2):
            signal.raise_signal(signal.SIGINT)
            reached.append(number)
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    assert reached == [1]
