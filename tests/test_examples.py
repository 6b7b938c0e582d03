import re
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def figures(shell, store, tmp_path):
    """Runs an example, and gives the figures that it prints."""

    def run(name):
        output = shell(tmp_path, sys.executable, EXAMPLES / name).stdout
        return {label: float(value) for label, value in re.findall(r"(?m)^(.+): ([\d.]+)$", output)}

    return run


def test_classifier(figures, tmp_path):
    printed = figures("classifier.py")
    assert printed["accuracy"] > 0.94
    assert printed["entropy when wrong"] > 2 * printed["entropy when right"]
    assert (tmp_path / "saved_model/saved_model.pb").exists()


def test_regressor(figures):
    printed = figures("regressor.py")
    assert 0.86 < printed["coverage"] < 0.97
    assert printed["std at 2.5"] > 2 * printed["std at 0"]


def test_fine_tune(figures):
    printed = figures("fine_tune.py")
    assert printed["accuracy"] > 0.95
    assert printed["mutual information when wrong"] > 2 * printed["mutual information when right"]


def test_table(figures):
    assert figures("table.py")["accuracy"] >= 0.9
