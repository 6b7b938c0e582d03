import multiprocessing
import os
import time
from functools import partial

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
