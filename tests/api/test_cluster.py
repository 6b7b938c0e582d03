"""`lbd compare --cluster` with a real Dask scheduler, Dask workers and MLflow server."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import distributed
import psutil
import pytest
import requests
from mlflow import MlflowClient

from keras_lbd.display.comparison import compare_and_show
from keras_lbd.training.comparison import cluster as cluster_module
from keras_lbd.training.comparison.cluster import Cluster
from keras_lbd.training.comparison.methods import parse_variants
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.request import Request
from keras_lbd.training.run import run

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="It sends POSIX signals"),
]

# Dask serves HTTP on all interfaces even without a dashboard, unless it is told where.
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def until(condition):
    for _ in range(1000):
        with suppress(requests.ConnectionError):
            if found := condition():
                return found
        time.sleep(0.2)
    pytest.fail("It never happened.")


@pytest.fixture(scope="module")
def mlflow_uri(tmp_path_factory, background, shell, empty_store):
    folder = tmp_path_factory.mktemp("server")
    shutil.copy(empty_store, folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    environment = shell.environment() | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with background(folder, *command, env=environment):
        until(lambda: requests.get(f"http://127.0.0.1:{port}/health").ok)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def dask(tmp_path, background, shell, port):
    """A scheduler, and a way to give it workers. Runs show their worker's name as their user."""
    address = f"tcp://127.0.0.1:{port}"
    with ExitStack() as stack:

        def start(*command, **variables):
            options = {"env": shell.environment() | variables}
            return stack.enter_context(background(tmp_path, "dask", *command, *LOOPBACK, **options))

        def add_workers(*names):
            workers = {n: start("worker", address, "--nthreads", 1, LOGNAME=n) for n in names}
            client.wait_for_workers(len(names), 300)
            return workers

        start("scheduler", "--port", port)
        client = stack.enter_context(distributed.Client(address, timeout=300))
        yield SimpleNamespace(address=address, client=client, add_workers=add_workers)


def test_a_comparison_survives_a_killed_worker(
    dask, mlflow_uri, tmp_path, background, shell, store
):
    workers, server = dask.add_workers("first", "second"), MlflowClient(mlflow_uri)
    experiment = server.create_experiment("cluster")
    children = partial(server.search_runs, [experiment], "tags.variant LIKE '%'")
    command = ["lbd", "compare", "diabetes", "--dropout", "lbd,mc", "--seeds", 1, "--epochs", 2]
    command += ["--folds", 1, "--experiment", "cluster", "--cluster", dask.address, "--json"]
    environment = shell.environment() | {"MLFLOW_TRACKING_URI": mlflow_uri}
    with background(tmp_path, *command, env=environment, stdout=subprocess.PIPE) as compare:
        until(lambda: compare.poll() is not None or children())
        victim = children()[0]
        os.killpg(workers.pop(victim.info.user_id).pid, signal.SIGKILL)
        result = json.loads(compare.communicate()[0])

    assert (compare.returncode, result["failed"]) == (0, [])
    assert server.get_run(result["run_id"]).info.status == "FINISHED"
    assert server.get_run(victim.info.run_id).info.status == "KILLED"
    others = [child for child in children() if child.info.run_id != victim.info.run_id]
    assert [(child.info.status, child.info.user_id) for child in others] == [
        ("FINISHED", *workers)
    ] * 2
    assert "model.keras" in [file.path for file in server.list_artifacts(others[0].info.run_id)]

    base = RunConfig("diabetes", epochs=2, folds=1, baselines=False)
    config = parse_variants("lbd,mc")[0].config(base, 0)
    remote = next(child for child in others if child.data.tags["variant"] == "lbd")
    local = run(make_plan(config, load_dataset(config)), servable=False)
    assert remote.data.metrics["test_nll"] == pytest.approx(local.metrics["nll"], rel=1e-5)


def test_jobs_are_kept_apart_and_can_be_stopped(dask, mlflow_uri, tmp_path, monkeypatch):
    workers = dask.add_workers("first", "second")
    with closing(Cluster(dask.address, mlflow_uri)) as cluster:
        crash = "import os; os._exit(3)"
        outcomes = dict(cluster.run_jobs(exec, ["1 / 0", crash, "1", "2"], dict))
        assert "ended with code 3" in outcomes.pop(crash)
        assert outcomes == {"1 / 0": "ZeroDivisionError: division by zero", "1": None, "2": None}

        # The work holds a megabyte, which must reach the worker that lacks it just once.
        dask.client.amm.stop()  # it would drop the copy of a worker that is idle for a moment
        assert len(list(cluster.run_jobs(bytes(10**6).count, range(12), dict))) == 12
        logs = dask.client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
        assert sum(each["total"] > 10**6 for log in logs.values() for each in log) == 1

        endless = "import os, time; os.mkdir(f'pid {os.getpid()}'); time.sleep(600)"
        with closing(cluster.run_jobs(exec, ["1", endless], dict)) as stopped:
            assert next(stopped) == ("1", None)
            pid = int(until(lambda: list(tmp_path.glob("pid *")))[0].name.split()[1])
        until(lambda: not psutil.pid_exists(pid))

        monkeypatch.setattr(cluster_module, "_REPLACEMENT_SECONDS", 0.1)
        for worker in workers.values():
            os.killpg(worker.pid, signal.SIGKILL)
        with pytest.raises(UserError, match="Every Dask worker has gone"):
            next(cluster.run_jobs(exec, ["1"], dict))


def test_an_unfit_cluster_is_refused(dask, mlflow_uri):
    with pytest.raises(UserError, match="has no workers"):
        Cluster(dask.address, mlflow_uri)
    dask.add_workers("only")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(UserError, match="No Dask scheduler answers"):
            Cluster(nobody, mlflow_uri)
        with pytest.raises(UserError, match="MLflow server does not answer the Dask workers"):
            Cluster(dask.address, f"http://{nobody}")
    dask.client.run(exec, "import sys; sys.path.clear()")
    with pytest.raises(UserError, match=r"lacks keras-lbd \S+ on tcp://127.0.0.1:\d+\. Install"):
        Cluster(dask.address, mlflow_uri)


def test_mistakes_on_this_machine_are_named(store, monkeypatch):
    def compare(jobs):
        compare_and_show(
            Request({}),
            [],
            Path("report"),
            seeds=1,
            shift=False,
            jobs=jobs,
            cluster="never reached",
        )

    with pytest.raises(UserError, match="Start `mlflow server`"):
        compare(1)
    with pytest.raises(UserError, match="Leave --jobs out"):
        compare(2)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(UserError, match=r"keras-lbd\[dask\]"):
        compare(1)
