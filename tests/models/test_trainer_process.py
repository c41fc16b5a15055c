"""The trainer as a process of its own."""

import subprocess
import sys

import pytest

from shortlist_index.errors import InputError
from shortlist_models.two_tower.launch import TrainingJob, train_towers
from shortlist_models.two_tower.options import TrainOptions
from tests.models.logs import ignore_progress, make_dataset, make_events, shop


@pytest.mark.long
def test_the_tests_that_import_pytorch_pass_in_a_process_without_faiss(pytestconfig):
    assert "torch" not in sys.modules
    command = [sys.executable, "-m", "pytest", "-q", "tests/models/pytorch"]
    assert subprocess.run(command, cwd=pytestconfig.rootpath).returncode == 0


def test_progress_reaches_the_caller(tmp_path):
    steps = []
    train_towers(
        TrainingJob(shop(), TrainOptions(dim=16)), tmp_path, lambda *step: steps.append(step)
    )
    done, total, loss = zip(*steps, strict=True)
    assert list(done) == list(range(1, total[0] + 1))
    assert loss[-1] < loss[0]


def test_a_log_of_impressions_is_refused(tmp_path):
    dataset = make_dataset(make_events([0], [0], shown=[1]), 1)
    with pytest.raises(InputError, match="no positive events"):
        train_towers(TrainingJob(dataset, TrainOptions()), tmp_path, ignore_progress)


def test_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"onnxscript.*\[train\]"):
        train_towers(TrainingJob(shop(), TrainOptions()), tmp_path, ignore_progress)


def test_trainer_dies_with_a_caller_that_never_loaded_torch(pytestconfig):
    caller = """
import os, pathlib, sys
from shortlist_models.two_tower.launch import TrainingJob, TrainOptions, train_towers
from tests.models.logs import make_dataset, make_events
dataset = make_dataset(make_events([0, 0], [0, 1]), 2)
die = lambda *step: os._exit(4 if "torch" in sys.modules else 3)
train_towers(TrainingJob(dataset, TrainOptions(epochs=10**9)), pathlib.Path("unused"), die)
"""
    # The trainer shares this stderr, so the call returns only when it has ended too.
    ended = subprocess.run(
        [sys.executable, "-c", caller], capture_output=True, timeout=120, cwd=pytestconfig.rootpath
    )
    assert (ended.returncode, ended.stderr) == (3, b"")
