"""Runs jobs in processes of their own, so that a crash costs one job."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, as_completed
from typing import Any

from pebble import ProcessExpired, ProcessPool

# A worker is used again, since starting TensorFlow is slow, but its old graphs pile up.
_JOBS_PER_WORKER = 6


_work: list[Callable[[Any], None]] = []  # in a worker, which gets it and its data only once


def run_jobs(
    work: Callable[[Any], None], jobs: Sequence[Any], processes: int, setup: Callable[[], None]
) -> Generator[tuple[Any, str | None]]:
    """Gives each job as it ends, with its error's text or None. Closing this stops them all."""
    pool = start_pool(work, setup, max(min(processes, len(jobs)), 1))
    try:
        pending: dict[Any, Any] = {pool.schedule(do_job, [job]): job for job in jobs}
        for future in as_completed(pending):
            yield pending[future], outcome(future)
    finally:
        pool.stop()
        pool.join()


def start_pool(work: Callable[[Any], None], setup: Callable[[], None], size: int) -> ProcessPool:
    """Makes a pool whose `do_job` calls `work`. It replaces a worker that dies."""
    context = multiprocessing.get_context("spawn")  # TensorFlow does not survive a fork
    return ProcessPool(size, _JOBS_PER_WORKER, _prepare, (work, setup, size), context)


def do_job(job: Any) -> str | None:
    """Runs in a worker, and returns an error as text, since not every error can be pickled."""
    try:
        _work[0](job)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def outcome(future: Future[str | None]) -> str | None:
    """Says why a finished job failed, or gives None."""
    if isinstance(error := future.exception(), ProcessExpired):
        return f"Its process ended with code {error.exitcode}. Was memory short?"
    return f"Its process could not start: {error}" if error else future.result()


def share_gpus() -> None:
    """Has this process take a GPU's memory as it needs it, and not all at the start."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _prepare(work: Callable[[Any], None], setup: Callable[[], None], processes: int) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if processes > 1:
        threads = max((os.cpu_count() or 1) // processes, 1)
        for name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"):
            os.environ.setdefault(name, str(threads))
    share_gpus()
    setup()
    _work.append(work)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
