"""Runs jobs in processes of their own, so that a crash costs one job."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

# A worker is used again, since starting TensorFlow is slow, but its old graphs pile up.
_JOBS_PER_WORKER = 6


def run_jobs(
    work: Callable[[Any], None], jobs: Sequence[Any], processes: int, setup: Callable[[], None]
) -> Generator[tuple[Any, str | None]]:
    """Each job as it ends, with its error's text or None. Closing the iterator stops them all."""
    waiting = deque(jobs)
    busy: dict[Any, Worker] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < processes:
                worker = Worker(work, setup, processes)
                worker.give(waiting.popleft())
                busy[worker.pipe] = worker
            for pipe in wait(list(busy)):
                worker = busy[pipe]
                job, error = worker.job, worker.outcome()
                if waiting and error is None and worker.is_fresh:
                    worker.give(waiting.popleft())
                else:
                    busy.pop(pipe).stop()
                yield job, error
    finally:
        for worker in busy.values():
            worker.stop()


class Worker:
    """A process that calls `work` on each job it is given; one of `processes` on this machine."""

    def __init__(self, work: Callable[[Any], None], setup: Callable[[], None], processes: int):
        threads = max((os.cpu_count() or 1) // processes, 1) if processes > 1 else None
        context = multiprocessing.get_context("spawn")  # TensorFlow does not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=_serve, args=(theirs, work, setup, threads), daemon=True
        )
        self.process.start()
        theirs.close()
        self._jobs_given = 0

    @property
    def is_fresh(self) -> bool:
        return self._jobs_given < _JOBS_PER_WORKER

    def give(self, job: Any) -> None:
        self.job = job
        self._jobs_given += 1
        with suppress(OSError):  # it has died, as `outcome` will tell
            self.pipe.send(job)

    def outcome(self) -> str | None:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            return f"Its process ended with code {self.process.exitcode}. Was memory short?"

    def stop(self) -> None:
        self.process.terminate()
        self.process.join()
        self.pipe.close()


def _serve(
    pipe: Connection, work: Callable[[Any], None], setup: Callable[[], None], threads: int | None
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C stops
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if threads:
        for name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"):
            os.environ.setdefault(name, str(threads))
    setup()
    while True:
        try:
            job = pipe.recv()
        except EOFError:  # nobody holds this worker any more
            return
        try:
            work(job)
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {error}")
        else:
            pipe.send(None)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
