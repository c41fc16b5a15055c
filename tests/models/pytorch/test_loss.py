"""The sampled softmax and its logQ correction, against plain NumPy."""

import numpy as np
import pytest
import torch

from shortlist_models.two_tower import loss
from shortlist_models.two_tower.export import ServedTower
from shortlist_models.two_tower.frequency import FrequencyEstimator
from shortlist_models.two_tower.model import Layout, TwoTowers
from shortlist_models.two_tower.options import Hyperparameters, TrainOptions
from shortlist_models.two_tower.table import SparseTable
from tests.models.logs import make_dataset, make_events


def model_and_batch(events, item_count):
    dataset = make_dataset(events, item_count)
    model = TwoTowers(
        dataset, Layout(8, (16, 4)), TrainOptions(), Hyperparameters(history_length=5)
    )
    model.users.eval()
    batch = model.examples.batch(np.arange(len(model.examples))[:32], 5)
    model.frequency = FrequencyEstimator.empty(4096)
    model.frequency.observe(model.keys[batch.target])
    return model, batch


def test_correction_lifts_the_rare_item_and_leaves_the_target():
    log_q = torch.tensor([0.8, 0.2, 0.5]).log()
    corrected = loss.correct_for_sampling(torch.zeros(1, 3), log_q, target=torch.tensor([2]))
    assert corrected[0].tolist() == pytest.approx([0.223, 1.609, 0], abs=1e-3)


def test_q_is_the_chance_of_either_draw_even_for_an_item_never_seen():
    share, random = np.array([0.7, 0.2, 0.1, 0, 0, 0]), np.random.default_rng(0)
    drawn = np.hstack(
        [random.choice(6, (20_000, 3), p=share), random.integers(6, size=(20_000, 2))]
    )
    observed = [(drawn == item).any(axis=1).mean() for item in range(6)]
    q = loss.log_inclusion(torch.from_numpy(share), 3, 2, 6).exp()
    assert q.tolist() == pytest.approx(observed, abs=0.015)


def test_two_users_with_one_target_are_not_each_others_negatives():
    model, batch = model_and_batch(make_events([0, 0, 1, 1], [1, 0, 2, 0]), 3)
    assert batch.target.tolist() == [0, 0]
    assert model.loss(batch, np.empty(0, np.int32)).item() == 0


@pytest.mark.parametrize("seed", range(3))
def test_loss_is_a_corrected_softmax_over_the_served_scores(seed):
    random = np.random.default_rng(seed)
    events = make_events(random.integers(12, size=80), random.integers(60, size=80))
    model, batch = model_and_batch(events, 60)
    batch = batch._replace(weight=random.random(32, np.float32))
    uniform = random.integers(60, size=10, dtype=np.int32)

    vectors, mask = torch.from_numpy(model.items.all_vectors()), torch.tensor(batch.history >= 0)
    queries = ServedTower.of(model)(vectors[batch.history] * mask[:, :, None], mask.float())
    weights = (queries @ vectors.T / Hyperparameters().temperature).exp().detach().numpy()
    share = np.bincount(batch.target, minlength=60) / len(batch.target)
    q = 1 - (1 - share) ** len(batch.target) * (1 - 1 / 60) ** 10
    expected = []
    for weight, event, target in zip(weights, batch.event, batch.target, strict=True):
        history = events.item[:event][events.user[:event] == events.user[event]]
        negatives = list({*batch.target, *uniform} - {*history, target})
        expected.append(np.log1p((weight / q)[negatives].sum() / weight[target]))
    assert model.loss(batch, uniform).item() == pytest.approx(
        np.average(expected, weights=batch.weight), rel=1e-4
    )


def test_a_step_moves_only_the_rows_that_it_used():
    table = SparseTable(torch.ones(5, 2))
    table.look_up(torch.tensor([1, 3])).sum().backward()
    table.step(rate=0.1, weight_decay=0.5)
    assert table.weights[:, 0].tolist() == pytest.approx([1, 0.85, 1, 0.85, 1])
