"""Keeps Ctrl-C out of the middle of a request to the store."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds the first Ctrl-C or SIGTERM back until the block has ended. A second gets through.

    An interrupted query leaves its cursor in the traceback, where it keeps SQLite's lock. The
    write that marks the run as killed would then wait for this very process, and time out.
    """
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    handlers: dict[int, Any] = {n: each for n in numbers if callable(each := signal.getsignal(n))}
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        if held:
            handlers[number](held.pop(), frame)
        else:
            held.append(number)

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])
