import numpy as np
import pytest

from shortlist_models.counts.neighbours import (
    AFTER,
    BEFORE,
    MAX_NEIGHBOURS,
    POPULARITY_DAMPING,
    TOGETHER,
    WINDOWS,
    item_neighbours,
)
from shortlist_models.counts.popularity import TrendCounts, popularity
from tests.models.logs import make_events


def plain_scores(events, item_count):
    """[item, relation, neighbour]."""
    totals, users = np.zeros((item_count, 3, item_count)), np.zeros(item_count)
    for user in set(events.user):
        items = list(dict.fromkeys(events.item[(events.user == user) & events.is_positive()]))
        users[items] += 1
        for place, item in enumerate(items):
            for gap, later in enumerate(items[place + 1 :], start=1):
                totals[[item, later], [AFTER, BEFORE], [later, item]] += (gap <= WINDOWS[0]) / gap
                totals[[item, later], TOGETHER, [later, item]] += len(items) ** -0.5
    users = users.clip(min=1)
    return totals / np.sqrt(users[:, None, None]) / users ** np.array(POPULARITY_DAMPING)[:, None]


@pytest.mark.parametrize("seed", range(3))
def test_table_holds_each_items_best_neighbours_in_order(seed):
    user, item, kind = np.random.default_rng(seed).integers([10, 150, 5], size=(500, 3)).T
    events = make_events(user, item, shown=kind == 0)
    table = item_neighbours(events, 152)
    for entry, expected in enumerate(plain_scores(events, 152).reshape(-1, 152)):
        own = slice(*table.offsets[entry : entry + 2])
        best = np.sort(expected[expected > 0])[::-1][:MAX_NEIGHBOURS]
        np.testing.assert_allclose(table.scores[own], best, rtol=1e-5)
        np.testing.assert_allclose(expected[table.rows[own]], best, rtol=1e-5)


def test_the_order_of_a_baskets_lines_changes_nothing():
    random = np.random.default_rng(0)
    lines = random.integers([3, 300, 2], size=(600, 3))
    first, second = (item_neighbours(make_events(*random.permutation(lines).T), 300) for _ in "ab")
    np.testing.assert_equal(tuple(first), tuple(second))


def test_one_huge_basket_gives_every_item_a_bounded_list():
    same = np.zeros(50_000, int)
    counts = np.diff(item_neighbours(make_events(same, np.arange(50_000), same), 50_000).offsets)
    assert 20 <= counts.min() <= counts.max() <= MAX_NEIGHBOURS


def test_no_events_give_no_neighbours_and_no_popularity():
    assert item_neighbours(make_events([], [], []), 2).offsets.tolist() == [0] * 7
    assert popularity(make_events([], []), 2).tolist() == [0, 0]


def test_popularity_counts_users_and_ignores_impressions():
    events = make_events([0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 2], shown=[0, 0, 0, 0, 0, 1])
    assert popularity(events, 4).tolist() == [1, 2, 0, 0]


def test_without_times_an_item_is_as_fresh_as_it_is_late_in_its_users_histories():
    """Items 0, 1 and 2 are equally popular, but for a repeat. Item 3 has no events."""
    events = make_events([0, 0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 0, 1, 2])
    counts = TrendCounts.of(events, 4)
    quick, slow, freshness = counts.priors.T
    assert quick**4 == pytest.approx([1 / 4, 1 / 2, 1, 0])
    assert slow**4 == pytest.approx([2 ** (-2 / 6), 2 ** (-1 / 6), 1, 0])
    assert freshness == pytest.approx([-2 / 15, 0, 2 / 15, 0])
    assert not counts.trend.any()
