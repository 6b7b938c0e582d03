import os

from keras_lbd.training.comparison.workers import run_jobs


def test_an_error_or_a_crash_costs_one_job():
    jobs = ["1 / 0", "1", "__import__('os')._exit(3)", "2", "3"]
    outcomes = dict(run_jobs(eval, jobs, 2, os.getpid))
    assert outcomes.pop(jobs[0]) == "ZeroDivisionError: division by zero"
    assert "ended with code 3" in outcomes.pop(jobs[2])
    assert outcomes == {"1": None, "2": None, "3": None}
