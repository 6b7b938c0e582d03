"""Hands jobs to a Dask cluster. Needs the `dask` extra.

A Dask worker runs its tasks in threads, which would share their seeds and MLflow's active run, and
which nothing can stop. So a task only watches over a process that does the job.
"""

import multiprocessing
import pickle
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from multiprocessing.connection import wait
from typing import Any
from urllib.parse import urlsplit

import distributed
import requests

from keras_lbd.training import workers
from keras_lbd.training.errors import UserError

_ANSWER_SECONDS = 5
_REPLACEMENT_SECONDS = 60  # how long a cluster that has lost every worker may take to get one
_POLL_SECONDS = 0.5
_AGAIN = "then run the same command again to train what is missing"


class Cluster:
    """A connection to a scheduler whose workers are fit to train, and to log to `tracking_uri`."""

    def __init__(self, address: str, tracking_uri: str) -> None:
        if urlsplit(tracking_uri).scheme not in ("http", "https"):
            raise UserError(
                "A cluster's workers must log to one MLflow server, and the store in use is not "
                "a server. Start `mlflow server`, and set MLFLOW_TRACKING_URI=http://HOST:PORT."
            )
        self._address = address
        try:
            self._client = distributed.Client(
                address, timeout=_ANSWER_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise UserError(
                f"No Dask scheduler answers at {address!r}. Start `dask scheduler`, and give the "
                "address that it prints, such as tcp://127.0.0.1:8786."
            ) from error
        try:
            self._check_workers(tracking_uri)
        except BaseException:
            self.close()
            raise

    def run_jobs(
        self, work: Callable[[Any], None], jobs: Sequence[Any], setup: Callable[[], None]
    ) -> Generator[tuple[Any, str | None]]:
        """Works as `workers.run_jobs`. A job whose worker dies starts again on another."""
        name, submit = f"lbd-{uuid.uuid4().hex}", self._client.submit
        with warnings.catch_warnings():
            # Scattered data would be lost with its worker; a task's, the scheduler can send again.
            warnings.filterwarnings("ignore", "Sending large graph")
            pool = submit(_Pool, pickle.dumps(work), setup, key=f"data-{name}")
        pending = {
            submit(_Pool.run, pool, pickle.dumps(job), key=f"{name}-{i}", retries=1): job
            for i, job in enumerate(jobs)
        }
        try:
            while pending:
                future = self._next_done(list(pending))
                yield pending.pop(future), _outcome(future)
        except (OSError, CancelledError) as error:
            raise UserError(
                f"The Dask scheduler at {self._address} has gone. Restart it, {_AGAIN}."
            ) from error
        finally:
            with suppress(OSError, CancelledError):
                self._cancel([*pending, pool], name)

    def close(self) -> None:
        """Disconnects, and leaves the cluster running."""
        self._client.close()

    def _check_workers(self, tracking_uri: str) -> None:
        if not self._has_worker(_ANSWER_SECONDS):
            raise UserError(
                f"The Dask cluster has no workers. Start one with `dask worker {self._address}`."
            )
        ours = version("keras-lbd")
        found = self._client.run(version, "keras-lbd", on_error="return")
        try:
            found["its scheduler"] = self._client.run_on_scheduler(version, "keras-lbd")
        except ImportError as error:
            found["its scheduler"] = error
        if lacking := [where for where, theirs in found.items() if theirs != ours]:
            raise UserError(
                f"The Dask cluster lacks keras-lbd {ours} on {', '.join(lacking)}. Install that "
                "version there with its `dask` extra, and restart Dask from that environment."
            )
        reached = self._client.run(_can_reach, tracking_uri)
        if cut_off := [worker for worker, answered in reached.items() if not answered]:
            raise UserError(
                f"The MLflow server does not answer the Dask workers at {', '.join(cut_off)}. "
                "Start it, and give MLFLOW_TRACKING_URI a host name that they can reach."
            )

    def _has_worker(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            self._client.wait_for_workers(1, seconds)
            return True
        return False

    def _next_done(self, futures: list[distributed.Future]) -> distributed.Future:
        while not (done := next((future for future in futures if future.done()), None)):
            if not self._has_worker(_REPLACEMENT_SECONDS):
                raise UserError(f"Every Dask worker has gone. Start some, {_AGAIN}.")
            time.sleep(_POLL_SECONDS)
        return done

    def _cancel(self, futures: list[distributed.Future], name: str) -> None:
        """Waits until the jobs have stopped, so that none starts a run after ours are ended."""
        self._client.cancel(futures)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while any(self._client.run(_has_task, name).values()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


class _Pool:
    """The work with its data, and the processes that have loaded it.

    Dask keeps a copy on each worker until the command ends; the idle processes end with it. Work
    and jobs travel as bytes, so that only those processes import TensorFlow and MLflow.
    """

    def __init__(self, work: bytes, setup: Callable[[], None]) -> None:
        self._work, self._setup = work, setup
        self._idle: list[workers.Worker] = []

    def __sizeof__(self) -> int:
        return len(self._work)  # for Dask's accounts of memory and transfers

    def __reduce__(self) -> tuple[Any, ...]:
        return _Pool, (self._work, self._setup)

    def run(self, job: bytes) -> str | None:
        """Raises if the process dies, for Dask to try again: its machine may be shutting down."""
        host = distributed.get_worker()
        task = host.state.tasks[host.get_current_task()]
        multiprocessing.current_process().daemon = False  # a daemon may start no process
        try:
            worker = self._idle.pop()  # atomic, so no two of Dask's threads get the same one
        except IndexError:
            work = partial(_call, self._work)
            worker = workers.training_worker(work, self._setup, host.state.nthreads)
            weakref.finalize(self, worker.stop)
        worker.submit(job)
        while not wait([worker.connection], _POLL_SECONDS):
            if task.state == "cancelled" or host.status == distributed.Status.closing:
                worker.stop()
                raise ChildProcessError("It was stopped.")
        error = worker.result()
        self._idle.append(worker)
        return error


def _call(work: bytes, job: bytes) -> None:
    pickle.loads(work)(pickle.loads(job))


def _outcome(future: distributed.Future) -> str | None:
    if isinstance(error := future.exception(), distributed.KilledWorker):
        return "Every Dask worker that tried it died. Was memory short?"
    return str(error) if error else future.result()


def _has_task(name: str, dask_worker: distributed.Worker) -> bool:
    return any(str(key).startswith(name) for key in dask_worker.state.tasks)


def _can_reach(uri: str) -> bool:
    try:
        requests.head(uri, timeout=_ANSWER_SECONDS, allow_redirects=False)
    except requests.RequestException as error:
        return isinstance(error, requests.exceptions.SSLError)  # MLflow has its own TLS settings
    return True
