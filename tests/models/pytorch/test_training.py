"""Training, warm starts and export of the built-in towers."""

import sys
from dataclasses import replace
from importlib import import_module
from unittest import mock

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
import torch

from shortlist_index.errors import DeviceError, ShortlistError
from shortlist_models.onnx.feeds import TOWER_FILE
from shortlist_models.onnx.item_tower import ItemTower
from shortlist_models.two_tower.checkpoint import save_checkpoint
from shortlist_models.two_tower.examples import WEEK_US
from shortlist_models.two_tower.export import ServedTower, check_export, export_towers
from shortlist_models.two_tower.launch import TrainingJob, WarmStart
from shortlist_models.two_tower.loop import EarlyStopping, fit
from shortlist_models.two_tower.model import Layout, TwoTowers
from shortlist_models.two_tower.options import Hyperparameters, TrainOptions
from tests.models.logs import TASTE, ignore_progress, make_dataset, make_events, shop

QUICK = Hyperparameters(history_length=4)


def fit_quickly(dataset, seed=0, epochs=3):
    model = fit(TrainingJob(dataset, TrainOptions(seed, epochs, dim=16)), ignore_progress, QUICK)
    return model.items.all_vectors(), scores_after(model, 0)


def scores_after(model, item):
    vectors = model.items.all_vectors()
    mask = np.array([[0, 0, 0, 1]], np.float32)
    return (
        vectors
        @ ServedTower.of(model).queries(
            {"history_vectors": vectors[[[item] * 4]], "history_mask": mask}
        )[0]
    )


def fine_tune(folder, dataset, new, in_time_order=True, hparams=QUICK, **options):
    job = TrainingJob(
        dataset, TrainOptions(**options), warm_start=WarmStart(folder, new, in_time_order)
    )
    return fit(job, ignore_progress, hparams)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("towers")
    model = fit(TrainingJob(shop(), TrainOptions(dim=16)), ignore_progress, Hyperparameters())
    save_checkpoint(model, folder)
    export_towers(model, vectors := model.items.all_vectors(), folder)
    return folder, vectors


def test_exported_tower_finds_each_users_taste(trained):
    folder, vectors = trained
    session = onnxruntime.InferenceSession(folder / TOWER_FILE)
    history = np.zeros((5, *session.get_inputs()[0].shape[1:]), np.float32)
    history[:4, -1] = vectors[:4]
    mask = history.any(axis=2).astype(np.float32)
    (queries,) = session.run(None, {"history_vectors": history, "history_mask": mask})
    np.testing.assert_allclose(np.linalg.norm([*queries, *vectors], axis=1), 1, rtol=1e-5)
    best = np.argsort(-queries[:4] @ vectors.T)[:, :8]
    assert (TASTE[best] == TASTE[:4, None]).all()


def test_item_with_no_events_lies_among_its_kind(trained):
    _, vectors = trained
    nearest = np.argsort(-vectors[40:] @ vectors[:40].T)[:, :10]
    assert (TASTE[nearest] == TASTE[40:, None]).all()


def test_the_item_tower_gives_the_vectors_that_training_gave(trained):
    folder, vectors = trained
    np.testing.assert_allclose(ItemTower(folder).embed(shop().items[40:]), vectors[40:], atol=1e-5)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"size": [2.0], "brand": ["new"]}, {"size": [2]}),
        ({"size": ["2"], "category": pa.nulls(1)}, {"size": [2]}),
        ({"size": ["big"], "category": pa.array(["C2"]).dictionary_encode()}, {"category": ["c2"]}),
        ({"size": [["a"]], "category": [["c2"]]}, {"category": ["c2"]}),
    ],
)
def test_the_item_tower_makes_do_with_other_columns(trained, given, meant):
    tower = ItemTower(trained[0])
    vector = tower.embed(pa.table(given))
    assert np.linalg.norm(vector) == pytest.approx(1)
    np.testing.assert_equal(vector, tower.embed(pa.table(meant)))


def test_an_item_with_nothing_to_go_on_gets_zeros(trained):
    tower = ItemTower(trained[0])
    assert tower.embed(pa.table({"id": ["a"]})).tolist() == [[0] * 16]
    vectors = tower.embed(pa.table({"category": [None, "c1", "unheard of"]}))
    assert vectors.any(axis=1).tolist() == [False, True, False]


def test_a_checkpoint_holds_whatever_the_order_and_number_of_items(trained, tmp_path):
    folder, vectors = trained
    dataset, new_items = shop(), pa.table({"id": ["x", "y"], "category": ["c1 novel"] * 2})
    items = pa.concat_tables([dataset.items, new_items], promote_options="default")[::-1]
    events = replace(dataset.events, item=45 - dataset.events.item)
    nothing = np.zeros(len(events), np.bool_)
    model = fine_tune(
        folder, replace(dataset, items=items, events=events), nothing, hparams=Hyperparameters()
    )
    found = model.items.all_vectors()[::-1]
    np.testing.assert_allclose(found[:44], vectors, atol=1e-6)
    assert TASTE[np.argmax(vectors @ found[44])] == 1

    save_checkpoint(model, tmp_path)
    with (
        np.load(folder / "checkpoint.npz") as before,
        np.load(tmp_path / "checkpoint.npz") as after,
    ):
        for name in [
            name for name in before if name.startswith(("users.", "trend.", "frequency."))
        ]:
            np.testing.assert_equal(after[name], before[name])


@pytest.mark.parametrize("in_time_order", [True, False])
def test_a_warm_start_learns_what_is_new(tmp_path, in_time_order):
    """Item 0 led to item 1, and weeks later it leads to item 2."""
    is_late = np.arange(3000) >= 1000
    item = np.column_stack([np.zeros(3000), np.where(is_late, 2, 1)]).ravel()
    time = np.column_stack([np.zeros(3000), np.where(is_late, 5, 1) * WEEK_US]).ravel()
    dataset = make_dataset(make_events(np.repeat(range(3000), 2), item, time), 9)
    held = time > WEEK_US
    first = fit(
        TrainingJob(dataset, TrainOptions(epochs=1, dim=16, batch_size=64), held),
        ignore_progress,
        QUICK,
    )
    save_checkpoint(first, tmp_path)
    before = scores_after(first, 0)
    after = scores_after(fine_tune(tmp_path, dataset, held, in_time_order, batch_size=64), 0)
    assert before[1] > before[2] < after[2] > after[3:].max()


@pytest.mark.parametrize("contradicts", [True, False])
def test_training_stops_early_only_if_the_held_out_events_rank_worse(contradicts):
    first = np.arange(2000) % 100
    is_held = np.arange(2000) >= 1500
    second = np.where(is_held & contradicts, first ^ 1, (first + 50) % 100)
    events = make_events(np.repeat(range(2000), 2), np.column_stack([first, second]).ravel())
    dataset = make_dataset(events, 100, pair=[f"p{row // 2}" for row in range(100)])
    held, steps = np.column_stack([np.zeros_like(is_held), is_held]).ravel(), []
    fit(TrainingJob(dataset, TrainOptions(dim=32), held), lambda *step: steps.append(step), QUICK)
    assert (len(steps) < steps[0][1]) == contradicts
    assert steps[-1][0] == steps[-1][1]


def test_validation_masks_each_users_own_history():
    random = np.random.default_rng(0)
    items = np.concatenate([random.permutation(60)[:6] for _ in range(50)])
    dataset = make_dataset(make_events(np.repeat(range(50), 6), items), 60)
    held = np.arange(300) % 6 == 5
    model = TwoTowers(dataset, Layout(16, (16,)), TrainOptions(), QUICK, held)
    model.logits = mock.Mock(wraps=model.logits)
    EarlyStopping(dataset, held, QUICK).has_worsened(model)
    examples, batch, candidates = model.logits.call_args.args
    masked = model.logits(examples, batch, candidates)[0].detach().numpy() < -1000
    for own, event in zip(masked, batch.event, strict=True):
        assert {*candidates[own]} == {*items[event - 5 : event]}


def test_mixed_precision_gives_nearly_the_same_loss_and_gradients():
    """On the CPU, which takes the same casts as a GPU."""
    results = []
    for is_mixed in (False, True):
        model = fit(TrainingJob(shop(), TrainOptions(epochs=1, dim=16)), ignore_progress, QUICK)
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            loss = model.loss(model.examples.batch(np.arange(99), 4), np.arange(44, dtype=np.int32))
        loss.backward()
        results.append([loss.item(), model.users.direct.weight.grad.norm().item()])
        model.step(1)
    assert results[0] != results[1] == pytest.approx(results[0], rel=0.05)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_is_refused_by_name_without_a_gpu():
    with pytest.raises(DeviceError, match="--device cuda needs an NVIDIA GPU"):
        fit(TrainingJob(shop(), TrainOptions(device="cuda")), ignore_progress, QUICK)


def test_check_refuses_a_file_that_differs_from_the_tower(trained):
    folder, vectors = trained
    other = fit(
        TrainingJob(shop(), TrainOptions(epochs=1, dim=16)), ignore_progress, Hyperparameters()
    )
    with pytest.raises(ShortlistError, match="differs from PyTorch"):
        check_export(other, vectors, folder / TOWER_FILE)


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


def test_trainer_never_loads_faiss():
    import_module("shortlist_models.two_tower.worker")
    assert "faiss" not in sys.modules
