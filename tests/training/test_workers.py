import multiprocessing
import os
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

from keras_lbd.training.workers import Worker, in_background, run_jobs, second_process


def test_an_error_or_a_crash_costs_one_job():
    jobs = ["1 / 0", "1", "__import__('os')._exit(3)", "2", "3"]
    outcomes = dict(run_jobs(eval, jobs, 2, os.getpid))
    assert outcomes.pop(jobs[0]) == "ZeroDivisionError: division by zero"
    assert "ended with code 3" in outcomes.pop(jobs[2])
    assert outcomes == {"1": None, "2": None, "3": None}


def test_closing_stops_the_running_jobs_and_starts_no_other(tmp_path):
    endless, later = "__import__('time').sleep(600)", f"open({str(tmp_path / 'late')!r}, 'w')"
    before = set(multiprocessing.active_children())
    outcomes = run_jobs(eval, [endless, "1", later], 2, os.getpid)
    assert next(outcomes) == ("1", None)
    outcomes.close()
    assert set(multiprocessing.active_children()) <= before
    assert not (tmp_path / "late").exists()


def test_a_setup_that_fails_is_reported_for_each_job():
    outcomes = dict(run_jobs(eval, ["1", "2"], 1, partial(int, "x")))
    assert ["could not start: invalid literal" in x for x in outcomes.values()] == [True, True]


def test_a_worker_returns_values_raises_errors_and_renews_its_process():
    worker, ids = Worker(eval, os.getpid), []
    try:
        for _ in range(7):
            worker.submit("__import__('os').getpid()")
            ids.append(worker.result())
        worker.submit("1 / 0")
        with pytest.raises(ZeroDivisionError):
            worker.result()
    finally:
        worker.stop()
    assert [each == ids[0] for each in ids] == [True] * 6 + [False]


def test_a_background_job_runs_in_the_second_process_or_else_in_this_one():
    here = os.getpid()
    assert in_background(os.getpid)() == here
    with second_process(setup=int):
        assert in_background(os.getpid)() != here
        assert in_background(lambda: os.getpid() == here or os._exit(1))() is True
        with pytest.raises(ZeroDivisionError):
            in_background(lambda: 1 / 0)()
        in_background(partial(time.sleep, 1000))  # leaving the block does not wait for it
    assert not multiprocessing.active_children()


def test_a_process_that_is_killed_while_it_starts_does_no_job():
    worker = Worker(eval, os.getpid)
    worker.kill()
    worker.submit("1")
    with pytest.raises(ChildProcessError):
        worker.result()


@pytest.mark.skipif(sys.platform == "win32", reason="It sends POSIX signals")
def test_ctrl_c_does_not_reach_a_process_that_is_still_starting():
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    worker, others = Worker(eval, os.getpid), set(multiprocessing.active_children())
    try:
        worker.submit("1")
        (process,) = set(multiprocessing.active_children()) - others
        os.kill(process.pid, signal.SIGINT)
        assert worker.result() == 1
    finally:
        worker.stop()
        signal.signal(signal.SIGINT, usual)


def test_a_job_that_fails_only_in_the_second_process_is_done_here_and_leaves_no_files():
    here = os.getpid()
    with second_process(setup=int):
        left = Path(in_background(tempfile.mkdtemp)())
        assert left.exists()
        assert in_background(lambda: 1 / (os.getpid() == here))() == 1
    assert not left.exists()
