import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

from shortlist_index.errors import InputError, ShortlistError
from shortlist_models.examples import WEEK_US
from shortlist_models.training.export import check_export
from shortlist_models.training.launch import TOWER_FILE, train_towers
from shortlist_models.training.loop import fit
from shortlist_models.training.options import TrainOptions
from shortlist_models.training.recipe import Recipe
from shortlist_models.training.towers import UserTower
from tests.models.logs import make_dataset, make_events

TASTE = np.arange(44) % 4
"""Of each item. The last four have no events."""


def ignore_progress(*step):
    pass


def shop():
    user = np.repeat(np.arange(80), 4)
    item = 4 * np.random.default_rng(0).integers(10, size=len(user)) + user % 4
    return make_dataset(make_events(user, item), 44, category=[f"c{taste}" for taste in TASTE])


def fit_quickly(dataset, seed=0, epochs=3):
    options = TrainOptions(seed=seed, epochs=epochs, dim=16)
    items, users = fit(dataset, options, ignore_progress, Recipe(history_length=4))
    vectors = items.all_vectors()
    with torch.no_grad():
        query = users(torch.from_numpy(vectors[[[0, 0, 0, 0]]]), torch.tensor([[0.0, 0, 0, 1]]))
    return vectors, vectors @ query[0].numpy()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, steps = tmp_path_factory.mktemp("towers"), []
    vectors = train_towers(shop(), TrainOptions(dim=16), folder, lambda *step: steps.append(step))
    return folder, vectors, steps


def test_exported_tower_finds_each_users_taste(trained):
    folder, vectors, _ = trained
    assert [path.name for path in folder.iterdir()] == [TOWER_FILE]
    session = onnxruntime.InferenceSession(folder / TOWER_FILE)
    history = np.zeros((5, *session.get_inputs()[0].shape[1:]), np.float32)
    history[:4, -1] = vectors[:4]
    mask = history.any(axis=2).astype(np.float32)
    (queries,) = session.run(None, {"history_vectors": history, "history_mask": mask})
    np.testing.assert_allclose(np.linalg.norm([*queries, *vectors], axis=1), 1, rtol=1e-5)
    best = np.argsort(-queries[:4] @ vectors.T)[:, :8]
    assert (TASTE[best] == TASTE[:4, None]).all()


def test_item_with_no_events_lies_among_its_kind(trained):
    _, vectors, _ = trained
    nearest = np.argsort(-vectors[40:] @ vectors[:40].T)[:, :10]
    assert (TASTE[nearest] == TASTE[40:, None]).all()


def test_progress_reaches_the_caller(trained):
    done, total, loss = zip(*trained[2], strict=True)
    assert list(done) == list(range(1, total[0] + 1))
    assert loss[-1] < loss[0]


def test_check_refuses_a_file_that_differs_from_the_tower(trained):
    folder, vectors, _ = trained
    with pytest.raises(ShortlistError, match="differs from PyTorch"):
        check_export(UserTower(16, Recipe()).eval(), vectors, folder / TOWER_FILE)


def test_the_seed_decides_the_result():
    np.testing.assert_equal(fit_quickly(shop(), seed=1), fit_quickly(shop(), seed=1))
    assert not np.allclose(fit_quickly(shop(), seed=1)[0], fit_quickly(shop(), seed=2)[0])


def test_this_weeks_favourite_outranks_an_older_and_bigger_one():
    is_recent = np.arange(400) < 150
    item = np.column_stack([np.zeros(400), np.where(is_recent, 1, 2)]).ravel()
    time = np.column_stack([np.zeros(400), np.where(is_recent, 9, 4) * WEEK_US]).ravel()
    dataset = make_dataset(make_events(np.repeat(range(400), 2), item, time), 3)
    _, scores = fit_quickly(dataset, epochs=40)
    assert scores[1] > scores[2]


@pytest.mark.parametrize(
    ("user", "item", "time"), [([0], [0], None), ([0, 0], [0, 0], None), ([0, 0], [0, 1], [5, 5])]
)
def test_a_tiny_log_still_trains(user, item, time):
    vectors, scores = fit_quickly(make_dataset(make_events(user, item, time), max(item) + 1))
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)
    assert np.isfinite(scores).all()


def test_a_log_of_impressions_is_refused(tmp_path):
    dataset = make_dataset(make_events([0], [0], shown=[1]), 1)
    with pytest.raises(InputError, match="no positive events"):
        train_towers(dataset, TrainOptions(), tmp_path, ignore_progress)


def test_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"onnxscript.*shortlist\[train\]"):
        train_towers(shop(), TrainOptions(), tmp_path, ignore_progress)


def test_trainer_dies_with_a_caller_that_never_loaded_torch(pytestconfig):
    caller = """
import os, pathlib, sys
from shortlist_models.training.launch import TrainOptions, train_towers
from tests.models.logs import make_dataset, make_events
dataset = make_dataset(make_events([0, 0], [0, 1]), 2)
die = lambda *step: os._exit(4 if "torch" in sys.modules else 3)
train_towers(dataset, TrainOptions(epochs=10**9), pathlib.Path("unused"), die)
"""
    # The trainer shares this stderr, so the call returns only when it has ended too.
    ended = subprocess.run(
        [sys.executable, "-c", caller], capture_output=True, timeout=120, cwd=pytestconfig.rootpath
    )
    assert (ended.returncode, ended.stderr) == (3, b"")


def test_trainer_never_loads_faiss():
    imports = "from shortlist_models.training import export, loop, worker"
    code = f"import sys; {imports}; sys.exit('faiss' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
