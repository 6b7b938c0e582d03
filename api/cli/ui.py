"""Starts MLflow's own server on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import mlflow

from keras_lbd.display import console
from keras_lbd.training.errors import UserError
from keras_lbd.training.tracking import database, store
from keras_lbd.training.tracking.delivery import is_server, store_address

HOST = "127.0.0.1"
_DEFAULT_PORTS = [port for port in range(5000, 5020) if port != store.SERVING_PORT]


def serve(port: int | None) -> None:
    """Serves the current store until interrupted."""
    latest = next(store.search_runs(store.connect(), ""), None)
    # Without the query, the UI opens on its GenAI view, which shows no runs.
    experiment = latest.info.experiment_id if latest else "0"
    page = f"/#/experiments/{experiment}/runs?workflowType=machine_learning"
    if is_server():
        console.results.print(
            f"Your runs are on a server already: {store_address().rstrip('/')}{page}",
            soft_wrap=True,
        )
        return
    port = _free_port(_DEFAULT_PORTS if port is None else [port])
    command = [sys.executable, "-m", "mlflow", "ui", "--workers", "1"]
    # By default a new experiment's files would go through this server, which runs do not use.
    root = (database.current_file() or Path.cwd() / "store").with_name(database.ARTIFACTS_FOLDER)
    command += ["--default-artifact-root", str(root)]
    command += ["--host", HOST, "--port", str(port), "--uvicorn-opts", "--log-level warning"]
    environment = os.environ | {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        # Not on the command line, where every user of the machine could read a password.
        "MLFLOW_BACKEND_STORE_URI": mlflow.get_tracking_uri(),
        "MLFLOW_REGISTRY_STORE_URI": mlflow.get_registry_uri(),
    }
    console.say(["Starting MLflow..."])
    if hasattr(signal, "SIGHUP"):  # so that closing the terminal stops the server too
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    server = subprocess.Popen(command, env=environment, stdout=sys.stderr, start_new_session=True)
    try:
        while server.poll() is None and not _is_up(port):
            time.sleep(0.2)
        if server.poll() is None:
            console.results.print(f"Open http://{HOST}:{port}{page}", soft_wrap=True)
            console.say(["Press Ctrl-C to stop."])
        server.wait()
        raise UserError("MLflow's server stopped. Its message is above.")
    except KeyboardInterrupt:
        pass
    finally:
        _stop(server)


def _free_port(ports: list[int]) -> int:
    for port in ports:
        with suppress(OSError), socket.create_server((HOST, port)):
            return port
    raise UserError(f"Port {ports[0]} is in use. Choose another with --port.")


def _is_up(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=2)
    with suppress(OSError), closing(connection):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _stop(server: subprocess.Popen[bytes]) -> None:
    """Stops the whole process group, because MLflow's command starts the server as a child."""
    with suppress(ProcessLookupError):
        if sys.platform == "win32":
            server.terminate()
        else:
            os.killpg(server.pid, signal.SIGTERM)
    server.wait()
