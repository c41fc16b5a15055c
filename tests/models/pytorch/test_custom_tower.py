"""The checks and warm starts of a user's own tower. The towers are the classes of this module."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

from shortlist_index.errors import InputError
from shortlist_models.two_tower.checkpoint import save_checkpoint
from shortlist_models.two_tower.export import check_custom_tower, export_towers
from shortlist_models.two_tower.launch import CHECKPOINT_FILE, TrainingJob, WarmStart
from shortlist_models.two_tower.loop import fit
from shortlist_models.two_tower.options import Hyperparameters, TrainOptions
from tests.models.logs import shop

QUICK = Hyperparameters(history_length=4)


class Tower(nn.Module):
    """It has buffers and an unused parameter, and it ignores the context."""

    def __init__(self, dim, length):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(dim, dim), nn.BatchNorm1d(dim))
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, history, mask, context):
        return self.finish(self.layers(history.sum(dim=1)), mask)

    def finish(self, users, mask):
        return users


def train(tower, folder=None, dataset=None):
    """The model and its number of steps. With `folder`, a warm start with no new events."""
    dataset, steps = dataset or shop(), []
    options = TrainOptions(epochs=2, dim=8, tower=tower and f"{__name__}:{tower}")
    warm_start = folder and WarmStart(folder, np.zeros(len(dataset.events), np.bool_), True)
    model = fit(TrainingJob(dataset, options, None, warm_start), lambda *s: steps.append(s), QUICK)
    return model, len(steps)


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda users, mask: users[:, :3], r"returned \[33, 3\], but must return .* \[33, 8\]"),
        (lambda users, mask: (users, mask), "returned a tuple"),
        (lambda users, mask: {}["key"], r"KeyError: 'key' \(.*test_custom_tower\.py, line"),
        (lambda users, mask: users.sigmoid().add_(1), "failed in the backward pass"),
        (lambda users, mask: users / mask.sum(1, keepdim=True), "NaN or infinity"),
        (lambda users, mask: users.cumsum(0), "another vector alone than in a batch"),
        (lambda users, mask: users if mask.sum() >= 0 else -users, "cannot be exported to ONNX"),
        (lambda users, mask: users + torch.zeros(len(mask), 1), "fails on a batch of 1"),
        (lambda users, mask: users + torch.onnx.is_in_onnx_export(), "differs from PyTorch"),
    ],
)
def test_a_fault_is_found_before_training(monkeypatch, finish, message):
    monkeypatch.setattr(Tower, "finish", staticmethod(finish))
    with pytest.raises(InputError, match=message):
        check_custom_tower(f"{__name__}:Tower", 8, 4, has_context=False)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing.py:Tower", "cannot be loaded: FileNotFoundError"),
        ("pathlib:Path", "no class Path that is a subclass of Module"),
        ("torch.nn:Conv1d", r"cannot be created as Conv1d\(dim, length\)"),
    ],
)
def test_what_is_no_tower_is_refused(path, message):
    with pytest.raises(InputError, match=message):
        check_custom_tower(path, 8, 4, has_context=False)


def test_a_tower_that_diverges_stops_training(monkeypatch):
    monkeypatch.setattr(Tower, "finish", lambda self, users, mask: users / 0)
    with pytest.raises(InputError, match="the loss became nan"):
        train("Tower")


def test_a_tower_may_ignore_the_context(tmp_path):
    dataset = shop()
    users = dataset.users.append_column("country", pa.array(["de", "fr"] * 40))
    model, _ = train("Tower", dataset=replace(dataset, users=users))
    export_towers(model, model.items.all_vectors(), tmp_path)  # It compares the file with PyTorch.
    assert not model.context_table.weights.any()


def test_a_warm_start_restores_weights_buffers_and_optimiser(tmp_path):
    save_checkpoint(train("Tower")[0], tmp_path)
    before = dict(np.load(tmp_path / CHECKPOINT_FILE))
    save_checkpoint(train("Tower", tmp_path)[0], tmp_path)
    after = dict(np.load(tmp_path / CHECKPOINT_FILE))
    assert before["users.module.layers.1.running_mean"].any()
    for name in [name for name in before if name.startswith("users.")]:
        np.testing.assert_equal(after[name], before[name])


@pytest.mark.parametrize("before", [None, "Tower"])
def test_a_changed_tower_is_trained_on_the_whole_log(tmp_path, before):
    model, step_count = train(before)
    if before == "Tower":  # The class has been edited since.
        model.users.module.unused = nn.Parameter(torch.zeros(3))
    save_checkpoint(model, tmp_path)
    assert train("Tower", tmp_path)[1] == step_count > 0
