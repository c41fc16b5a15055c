from dataclasses import replace

import numpy as np
import pytest

from shortlist_models.two_tower.examples import HEAVIEST_LABEL, PADDING, WEEK_US, Examples
from shortlist_models.two_tower.options import Hyperparameters, LogShape
from tests.models.logs import make_events


@pytest.mark.parametrize("seed", range(5))
def test_history_holds_only_the_users_earlier_positives(seed):
    user, item, time, kind = np.random.default_rng(seed).integers([6, 25, 8, 4], size=(120, 4)).T
    events = make_events(user, item, time * WEEK_US, shown=kind == 0)
    positives = events.where(events.is_positive())
    log = list(zip(positives.user, positives.item, positives.time // WEEK_US, strict=True))
    expected, weekly_users = [], set()
    for place, (user, item, week) in enumerate(log):
        past = [i for u, i, w in log if u == user and w < week]
        if past and not any((u, i) == (user, item) for u, i, _ in log[:place]):
            expected.append((([PADDING] * 6 + past)[-6:], item, 7 - week))
            weekly_users.add((7 - week, user))

    examples = Examples(events, 25)
    batch = examples.batch(np.arange(len(examples)), 6)
    parts = batch.history, batch.target, batch.weeks_ago
    assert sorted(zip(*(part.tolist() for part in parts), strict=True)) == sorted(expected)
    assert (batch.history_weights == (batch.history != PADDING)).all()
    counts = np.bincount([week for week, _ in weekly_users])
    assert np.trim_zeros(examples.weekly_users, "b").tolist() == counts.tolist()


def test_without_times_the_files_order_holds():
    examples = Examples(make_events([0, 0, 0], [2, 0, 1]), 3)
    batch = examples.batch(np.arange(2), 2)
    assert batch.history.tolist() == [[PADDING, 2], [2, 0]]
    assert batch.target.tolist() == [0, 1]


def test_a_label_weighs_as_its_strongest_event_but_cannot_swamp_the_others():
    events = make_events([0] * 8, [0, 1, 2, 3, 4, 5, 6, 1])
    events = replace(events, weight=np.float32([1, 1, 1, 1, 1, 1, 80_000, 5]))
    weight = Examples(events, 7).batch(np.arange(6), 1).weight
    assert weight / weight.min() == pytest.approx([5, 1, 1, 1, 1, HEAVIEST_LABEL])


@pytest.mark.parametrize("seed", range(3))
def test_own_items_are_the_users_whole_past_and_basket_but_the_target(seed):
    random = np.random.default_rng(seed)
    events = make_events(*random.integers([6, 25, 8], size=(120, 3)).T)
    examples = Examples(events, 25, keeps_first=True)
    batch = examples.batch(np.arange(len(examples)), 2)
    for count in (25, 9):  # The second call finds what the first has left behind.
        candidates = random.permutation(25)[:count].astype(np.int32)
        for is_own, event in zip(examples.own_items(batch, candidates), batch.event, strict=True):
            had = (events.user == events.user[event]) & (events.time <= events.time[event])
            expected = {*events.item[had]} - {events.item[event]}
            assert {*candidates[is_own > 0]} == expected & {*candidates}


@pytest.mark.parametrize(("each", "lines", "passes"), [(300, 1, 6), (300, 10, 1), (40, 10, 3)])
def test_long_histories_of_baskets_get_fewer_passes(each, lines, passes):
    event = np.arange(6000)
    examples = Examples(make_events(event // each, event % each, event // lines), each)
    assert Hyperparameters().step_count(1000, None, examples.shape) == 1000 * passes
    assert Hyperparameters().step_count(100, None, examples.shape) == 600
    assert Hyperparameters().step_count(1000, 9, examples.shape) == 9000


def test_only_long_histories_of_baskets_get_one_gentle_final_pass():
    schedule = Hyperparameters().final_schedule
    passes, lr_scale = schedule(LogShape(examples_per_user=260, examples_per_history=7))
    assert schedule(LogShape(50, 13)) == schedule(LogShape(260, 1)) == (2, 0.5)
    assert passes == 1 and lr_scale < 0.2
