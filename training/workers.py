"""Runs jobs in other processes, to use more cores and so that a crash costs one job."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle

# A process is used again, since starting TensorFlow is slow, but its old graphs pile up.
_JOBS_PER_PROCESS = 6
_STOP_SECONDS = 3  # how long a process may take to end, before it is killed

_Result = TypeVar("_Result")
_second_process: ContextVar[Callable[[bytes], Any] | None] = ContextVar("second", default=None)


class Worker:
    """Calls `work` on one job at a time, in a process that it replaces when that dies.

    The standard library's pools cannot stop a running job, and lose all jobs when a process dies.

    Args:
        work: Takes a job. It is sent, with its data, only once to each process.
        setup: Is called in each new process, before `work` is loaded there.
    """

    def __init__(self, work: Callable[[Any], Any], setup: Callable[[], Any]) -> None:
        self._work, self._setup = work, setup
        self._process: Any = None
        self._jobs_done, self._is_killed = 0, False
        self.connection: Any = None  # readable once the job has ended, or the process has

    def submit(self, job: Any) -> None:
        """Starts a job. Its `result` must be taken before the next is submitted."""
        messages = [job]
        if not (self._process and self._process.is_alive()):
            self._start()
            messages = [self._setup, self._work, job]
        with suppress(ConnectionError):  # the process has died, which `result` will report
            for message in messages:
                self.connection.send(message)

    def result(self) -> Any:
        """Waits for the job, and returns or raises what `work` did.

        Raises:
            ChildProcessError: If the process died, or could not start.
        """
        try:
            value, error = self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(_STOP_SECONDS)
            code = self._process.exitcode
            self.stop()
            raise ChildProcessError(
                f"Its process ended with code {code}. Was memory short?"
            ) from None
        self._jobs_done += 1
        if error or self._jobs_done == _JOBS_PER_PROCESS:
            self.stop()
        if error:
            raise error
        return value

    def kill(self) -> None:
        """Ends the process, and any later one, from another thread than the one that uses it."""
        self._is_killed = True
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        """Ends the process, and any job that it is running."""
        if process := self._process:
            process.terminate()
            process.join(_STOP_SECONDS)
            process.kill()
            process.join()
            self.connection.close()
            self._process = None

    def _start(self) -> None:
        self.stop()
        context = multiprocessing.get_context("spawn")  # TensorFlow does not survive a fork
        self.connection, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        # Once only the process holds this end, its death ends the connection.
        with theirs, _ctrl_c_blocked():
            process.start()
            self._process, self._jobs_done = process, 0
        if self._is_killed:  # while it was starting
            process.kill()


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """A process inherits this, and so prints no traceback before it can ignore Ctrl-C itself."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # which would end the block
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)


@contextmanager
def second_process(setup: Callable[[], None]) -> Iterator[None]:
    """Has `in_background` use another process, for as long as the block lasts.

    A thread would gain nothing on such jobs, since they are Python code.
    """
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # it is killed in mid-job
    worker, jobs = Worker(partial(_call_pickled, scratch.name), setup), ThreadPoolExecutor(1)

    def call(job: bytes) -> Any:
        worker.submit(job)
        return worker.result()

    token = _second_process.set(lambda job: jobs.submit(call, job))
    try:
        yield
    finally:
        _second_process.reset(token)
        jobs.shutdown(wait=False, cancel_futures=True)
        worker.kill()
        jobs.shutdown()
        worker.stop()
        scratch.cleanup()


def has_second_process() -> bool:
    """Returns whether `in_background` would start its job at once."""
    return _second_process.get() is not None


def in_background(job: Callable[[], _Result]) -> Callable[[], _Result]:
    """Starts a job that only computes a value, and returns a function that waits for the value.

    Outside `second_process`, or if the job fails there, the function does the job itself.
    """
    if not (submit := _second_process.get()):
        return job
    future = submit(cloudpickle.dumps(job))

    def result() -> _Result:
        with suppress(OSError):  # which is also why a process cannot be started
            return future.result()
        return job()

    return result


def _call_pickled(scratch: str, job: bytes) -> Any:
    tempfile.tempdir = scratch
    try:
        return pickle.loads(job)()
    except Exception as error:  # not every error can be pickled, and some arise only here
        raise ChildProcessError(repr(error)) from None


def run_jobs(
    work: Callable[[Any], None], jobs: Sequence[Any], processes: int, setup: Callable[[], None]
) -> Generator[tuple[Any, str | None]]:
    """Yields each job as it ends, with its error's text or None. Closing this stops them all."""
    size = min(processes, len(jobs))
    workers = [training_worker(work, setup, size) for _ in range(size)]
    waiting, running = deque(jobs), dict[Worker, Any]()
    try:
        while waiting or running:
            for worker in workers:
                if waiting and worker not in running:
                    running[worker] = waiting.popleft()
                    worker.submit(running[worker])
            ready = wait([worker.connection for worker in running])
            for worker in [each for each in running if each.connection in ready]:
                try:
                    error = worker.result()
                except ChildProcessError as crash:
                    error = str(crash)
                yield running.pop(worker), error
    finally:
        for worker in workers:
            worker.stop()


def training_worker(work: Callable[[Any], None], setup: Callable[[], None], count: int) -> Worker:
    """Makes one of `count` workers that share a machine. A job's result is its error or None."""
    return Worker(partial(error_of, work), partial(_prepare, setup, count))


@contextmanager
def without_main_script(is_wanted: bool) -> Iterator[None]:
    """Keeps new processes from running the user's script again, which may have no main guard."""
    main = sys.modules["__main__"]
    if is_wanted:
        sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def usable_cores() -> int:
    """Returns how many cores this process may run on."""
    if sys.platform == "linux":  # a scheduler may allow a job only some of the machine's
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def share_gpus() -> None:
    """Has this process take a GPU's memory as it needs it, and not all at the start."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _serve(connection: Any) -> None:
    """Runs in a worker's process, until that is stopped."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # after Ctrl-C, the parent stops its workers
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the parent has gone
        # All is read first, so that the parent does not wait for the slow imports of the setup.
        setup, work, job = (connection.recv_bytes() for _ in range(3))
        try:
            pickle.loads(setup)()
            call = pickle.loads(work)
        except Exception as error:
            connection.send((None, ChildProcessError(f"Its process could not start: {error}")))
            return
        del work  # a second copy of the data
        while True:
            try:
                reply: tuple[Any, Exception | None] = call(pickle.loads(job)), None
            except Exception as error:
                reply = None, error
            connection.send(reply)
            job = connection.recv_bytes()


def error_of(work: Callable[[Any], None], job: Any) -> str | None:
    """Returns a job's error as text, since not every error can be pickled."""
    try:
        work(job)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _prepare(setup: Callable[[], None], processes: int) -> None:
    if processes > 1:
        threads = max(usable_cores() // processes, 1)
        for name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"):
            os.environ.setdefault(name, str(threads))
    share_gpus()
    setup()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
