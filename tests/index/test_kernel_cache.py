"""Compiled code is kept between runs, but never past a change, and never at the cost of a start."""

import os
import subprocess
import sys

import pytest

KERNELS = """
from shortlist_index.kernels.compiler import kernel, lazy_kernel
from shortlist_probe import inner

@kernel
def eager(number: int) -> int:
    return inner.scaled(number)

@lazy_kernel
def lazy(number: int) -> int:
    return inner.scaled(number)

print(eager(1), lazy(1), len(eager.stats.cache_hits) + len(lazy.stats.cache_hits))
"""
INNER = """
from shortlist_index.kernels.compiler import kernel
from shortlist_probe.constants import FACTOR

@kernel
def scaled(number: int) -> int:
    return FACTOR * number
"""


@pytest.fixture
def package(tmp_path):
    (package := tmp_path / "shortlist_probe").mkdir()
    sources = {"__init__": "", "kernels": KERNELS, "inner": INNER, "constants": "FACTOR = 2"}
    for name, text in sources.items():
        (package / f"{name}.py").write_text(text)
    return package


def run(package, **environment):
    """What the two kernels return, and how many of them came from the cache."""
    command = [sys.executable, "-B", "-c", "import shortlist_probe.kernels"]
    environment = os.environ | {"NUMBA_CACHE_DIR": ""} | environment
    return subprocess.check_output(command, cwd=package.parent, env=environment, text=True).split()


def test_the_cache_follows_a_change_in_another_file(package):
    assert [run(package), run(package)] == [["2", "2", "0"], ["2", "2", "2"]]
    kept = len([*package.glob("__pycache__/*")])
    (package / "constants.py").write_text("FACTOR = 3")
    assert run(package) == ["3", "3", "0"]
    assert len([*package.glob("__pycache__/*")]) == kept


def test_a_start_says_that_it_compiles_and_an_unrelated_change_compiles_nothing(package, capfd):
    run(package)
    assert "Compiling kernels for this processor" in capfd.readouterr().err
    (package / "constants.py").write_text("FACTOR = 2\nUNUSED = 3")
    assert (run(package), capfd.readouterr().err) == (["2", "2", "2"], "")


def test_with_nowhere_to_write_kernels_are_compiled_without_a_cache(package):
    (blocked := package / "__pycache__").touch()  # A file, since permissions do not stop root.
    assert run(package, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)) == ["2", "2", "0"]
