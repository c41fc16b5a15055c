"""The built-in user towers: their training paths against `forward`, and what attention learns."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from shortlist_index.times import DAY, SECOND
from shortlist_models.two_tower.attention import AttentionTower
from shortlist_models.two_tower.bag_sums import bag_sums, by_pytorch
from shortlist_models.two_tower.checkpoint import save_checkpoint
from shortlist_models.two_tower.examples import Examples
from shortlist_models.two_tower.export import ServedTower
from shortlist_models.two_tower.launch import TrainingJob, WarmStart
from shortlist_models.two_tower.loop import fit
from shortlist_models.two_tower.muon import Muon
from shortlist_models.two_tower.options import Hyperparameters, TrainOptions
from shortlist_models.two_tower.towers import Dropout, PoolingTower, gather
from tests.models.logs import ignore_progress, make_dataset, make_events

LENGTH = 8
QUICK = replace(Hyperparameters.of("attention"), history_length=LENGTH, window=LENGTH)


def random_batch(random, share):
    """Of a log with baskets, repeats, weights and users with no past."""
    users, items, days = (random.integers(count, size=300) for count in (25, 40, 20))
    events = make_events(users, items, (1 + days) * DAY)
    events = replace(events, weight=random.choice(np.float32([1, 3, 5]), 300))
    examples = Examples(events, 40, keeps_first=True)
    return examples.batch(np.flatnonzero(random.random(len(examples)) < share), LENGTH)


def test_the_pooled_towers_fast_encoding_equals_its_forward():
    tower, vectors = PoolingTower(8, (5,), QUICK).eval(), torch.randn(40, 8)
    batch = random_batch(np.random.default_rng(0), 1)
    plain = tower(gather(vectors, batch.history)[0], torch.tensor(batch.history_weights), None)
    torch.testing.assert_close(tower.encode(vectors, batch, None), plain)


@pytest.mark.parametrize("share", [1, 0.3, 0.03])
def test_attention_reads_each_example_as_forward_reads_its_part_of_the_row(share):
    """So no example sees its own future, or another user's events."""
    torch.manual_seed(0)
    batch, tower = random_batch(np.random.default_rng(1), share), AttentionTower(7, QUICK).eval()
    for parameter in tower.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    vectors, context = torch.randn(40, 7), torch.randn(len(batch.target), 7)
    packing = batch.packed()
    is_in_row = np.arange(LENGTH)[::-1] <= packing.latest[:, None] % LENGTH
    mask, gaps = torch.tensor(batch.history_weights * is_in_row), torch.tensor(batch.gaps)
    plain = tower(gather(vectors, batch.history)[0], mask, context, gaps)
    torch.testing.assert_close(tower.encode(vectors, batch, context), plain, atol=1e-4, rtol=1e-4)
    assert len(packing.source) <= 300 // LENGTH + 1


@pytest.mark.parametrize("window", [1, LENGTH])
def test_shuffling_keeps_every_example_and_a_window_needs_fewer_rows(window):
    examples = Examples(make_events(np.arange(4000) // 40, np.arange(4000) % 40), 40)
    order = examples.shuffled(np.arange(len(examples)), window, np.random.default_rng(0))
    assert sorted(order) == [*range(len(examples))] != order.tolist()
    assert (len(examples.batch(order[:80], LENGTH).packed().source) < 15) == (window > 1)


@pytest.mark.parametrize("cue", ["gap", "weight"])
def test_attention_learns_from_time_gaps_and_event_types_and_resumes(cue, tmp_path):
    """Items 0 and 1 lead to item 2, or to 3 if item 1 came a day later or was bought."""
    is_cued = np.arange(600) % 2
    gap, weight = (DAY, 1) if cue == "gap" else (SECOND, 4)
    item = np.column_stack([np.zeros(600), np.ones(600), 2 + is_cued]).ravel()
    gaps = np.column_stack([np.full(600, DAY), np.where(is_cued, gap, SECOND), np.full(600, DAY)])
    events = make_events(np.repeat(range(600), 3), item, gaps.cumsum(axis=1).ravel())
    events.weight[4::6] = weight
    dataset, options = make_dataset(events, 6), TrainOptions(dim=16, epochs=5, batch_size=128)
    save_checkpoint(
        fit(TrainingJob(dataset, replace(options, tower="attention")), ignore_progress, QUICK),
        tmp_path,
    )
    nothing_new = WarmStart(tmp_path, np.zeros(len(events), np.bool_), in_time_order=True)
    model = fit(TrainingJob(dataset, options, warm_start=nothing_new), ignore_progress, QUICK)

    vectors, (mask, seconds) = model.items.all_vectors(), np.zeros((2, 2, LENGTH), np.float32)
    mask[:, -2:], seconds[:, -1] = [[1, 1], [1, weight**0.5]], [1, gap / SECOND]
    history = vectors[[[0] * (LENGTH - 1) + [1]] * 2] * (mask > 0)[..., None]
    inputs = {"history_vectors": history, "history_mask": mask, "history_gaps": seconds}
    assert (ServedTower.of(model).queries(inputs) @ vectors[2:].T).argmax(axis=1).tolist() == [0, 1]


@pytest.mark.parametrize("shape", [(24, 8), (8, 24)])
def test_muon_takes_the_steps_of_pytorchs_own(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    optimisers = Muon([ours], 0.5), torch.optim.Muon([theirs], weight_decay=0.5)
    for gradient in torch.randn(4, *shape):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = 0.1
            optimiser.step()
    torch.testing.assert_close(ours, theirs, atol=0.005, rtol=0)


def test_bag_sums_and_their_gradients_are_those_of_pytorchs_own():
    torch.manual_seed(0)
    offsets, places = np.array([0, 3, 3, 7]), np.int32([2, 0, 2, 4, 1, 2, 0])
    vectors, weights = torch.randn(6, 5).requires_grad_(), torch.randn(7, 2).requires_grad_()
    results, direction = [], torch.randn(3, 2, 5)
    for function in (bag_sums, by_pytorch):
        sums = function(vectors, offsets, places, weights)
        results.append([sums, *torch.autograd.grad(sums, [vectors, weights], direction)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("rate", [0.15, 0.3])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    kept = Dropout(rate)(torch.ones(301, 333))
    assert [(kept == 0).float().mean(), kept.mean()] == pytest.approx([rate, 1], abs=0.01)
