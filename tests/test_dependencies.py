"""What an install brings, the bounds on it, and the guard against its deprecations."""

import tomllib
import warnings
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
GROUPS = [
    PROJECT["project"]["dependencies"],
    *PROJECT["project"]["optional-dependencies"].values(),
    *PROJECT["dependency-groups"].values(),
]
REQUIREMENTS = {x for group in GROUPS for x in group if isinstance(x, str) and "keras-lbd" not in x}


@pytest.mark.parametrize("text", sorted(REQUIREMENTS))
def test_a_dependency_is_bounded_below_a_release_that_may_break_it(text):
    bounds = {each.operator: Version(each.version) for each in Requirement(text).specifier}
    assert bounds[">="].major > 0 or bounds["<"].major == 0  # a 0.x breaks at any minor version
    assert "<" in bounds


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_an_install_without_tensorflow_has_the_bounds_of_the_full_one(backend):
    groups, extras = PROJECT["dependency-groups"], PROJECT["project"]["optional-dependencies"]
    assert groups[backend] == [{"include-group": "core"}, *extras[backend]]
    assert set(groups["core"]) < set(PROJECT["project"]["dependencies"])


def test_a_plain_uv_run_installs_no_group_and_so_no_extra():
    assert PROJECT["tool"]["uv"]["default-groups"] == []


@pytest.mark.parametrize(("platform", "has_cuda"), [("linux", True), ("darwin", False)])
def test_the_gpu_extra_adds_cuda_to_the_same_tensorflow_on_linux(platform, has_cuda):
    (cuda,) = map(Requirement, PROJECT["project"]["optional-dependencies"]["gpu"])
    (plain,) = (x for x in map(Requirement, GROUPS[0]) if x.name == "tensorflow")
    assert (cuda.name, cuda.extras, cuda.specifier) == (plain.name, {"and-cuda"}, plain.specifier)
    assert cuda.marker.evaluate({"sys_platform": platform}) == has_cuda


@pytest.mark.parametrize("category", [DeprecationWarning, PendingDeprecationWarning, FutureWarning])
def test_a_deprecation_that_our_own_call_causes_is_an_error(category):
    with pytest.raises(category):
        warnings.warn_explicit("going", category, "run.py", 1, module="keras_lbd.training.run")
