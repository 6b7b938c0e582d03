import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest


def _stop(process):
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    else:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)


@pytest.fixture(scope="session")
def background(shell):
    """Starts a command in a folder, and stops it and its children afterwards."""
    # If pytest itself runs in a script's background, it ignores Ctrl-C, and so would its children.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    @contextmanager
    def start(folder, *command, **options):
        arguments = {"cwd": folder, "env": shell.environment(), "text": True} | options
        with subprocess.Popen(
            list(map(str, command)), start_new_session=True, **arguments
        ) as process:
            try:
                yield process
            finally:
                _stop(process)

    return start


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def page():
    """A page in a real Chromium that can reach only this machine."""
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    if not (chromium := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not on the PATH")
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.set_default_timeout(90_000)
        yield page
        browser.close()
