"""Runs the examples in the docstrings, and insists that every public name has one."""

import doctest
import inspect
import pkgutil
from importlib import import_module
from pathlib import Path

import pytest

import keras_lbd

PACKAGES = ("keras_lbd", *(f"keras_lbd.{x}" for x in ("layers", "models", "sklearn", "training")))


def modules_with_examples():
    for found in pkgutil.walk_packages(keras_lbd.__path__, "keras_lbd."):
        source = Path(found.module_finder.find_spec(found.name).origin)
        if ">>> " in source.read_text(encoding="utf-8"):
            yield found.name


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_each_example_runs_by_itself(name, store):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for test in doctest.DocTestFinder().find(import_module(name), globs={"__name__": "example"}):
        runner.run(test)
    assert runner.tries
    assert not runner.failures


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_has_an_example(package):
    module = import_module(package)
    docstrings = {name: inspect.getdoc(getattr(module, name)) or "" for name in module.__all__}
    assert [name for name, text in docstrings.items() if ">>> " not in text] == []
