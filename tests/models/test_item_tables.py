"""The basket table, the content index and the repeat rates, against plain loops."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from shortlist_models.counts import content
from shortlist_models.counts.baskets import basket_neighbours, is_in_basket
from shortlist_models.counts.content import ContentIndex
from shortlist_models.counts.repeats import repeat_rates
from tests.models.logs import make_events

MINUTE = 60_000_000
ITEMS = 15


def random_events(seed):
    user, item, hour, minute = (
        np.random.default_rng(seed).integers([8, ITEMS, 5, 3], size=(200, 4)).T
    )
    return make_events(user, item, (60 * hour + 10 * minute) * MINUTE)


@pytest.mark.parametrize("seed", range(4))
def test_baskets_are_visits_and_sessions(seed):
    events, named_users, baskets = random_events(seed), 6, defaultdict(set)
    for user, item, time in zip(events.user, events.item, events.time, strict=True):
        baskets[user, time // (60 * MINUTE) if user < named_users else None].add(item)
    pairs, mass = np.zeros((ITEMS, ITEMS)), np.zeros(ITEMS)
    for basket in map(list, baskets.values()):
        pairs[np.ix_(basket, basket)] += len(basket) ** -0.5
        mass[basket] += len(basket) ** -0.5
    mass += 3 * mass.sum() / sum(map(len, baskets.values()))
    expected = pairs * (1 - np.eye(ITEMS)) / mass[:, None] * (mass / mass.max()) ** -0.3

    in_basket = is_in_basket(events, {}, named_users)
    offsets, rows, scores = basket_neighbours(events, in_basket, ITEMS, named_users, None)
    found = np.zeros((ITEMS, ITEMS))
    found[np.repeat(np.arange(ITEMS), np.diff(offsets)), rows] = scores
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        (("view", "cart", "purchase"), [False, True, True]),
        (("view", "event", "purchase"), [False, True, True]),
        (("view", "click", "impression"), [True, True, False]),
    ],
)
def test_views_make_baskets_only_in_a_log_of_nothing_else(types, expected):
    events = make_events([0] * 3, [0, 1, 2], [0] * 3)
    events = replace(events, type=np.uint8([0, 1, 2]), type_names=types)
    assert is_in_basket(events, {}, 1).tolist() == expected
    assert not is_in_basket(replace(events, time=None), {}, 1).any()
    assert is_in_basket(replace(events, time=None), {}, 0).tolist() == expected


@pytest.mark.parametrize("seed", range(4))
def test_a_repeat_rate_compares_an_item_with_the_rest_of_its_users_items(seed):
    events, instants, owned = random_events(seed), defaultdict(set), defaultdict(set)
    for user, item, time in zip(events.user, events.item, events.time, strict=True):
        instants[user, time].add(item)
    observed, expected = np.zeros((2, ITEMS))
    for (user, _), items in instants.items():
        repeats = [*items & owned[user]]
        observed[repeats] += 1
        expected[[*owned[user]]] += len(repeats) / max(len(owned[user]), 1)
        owned[user] |= items
    rates = np.log((observed + 3) / (expected + 3))
    assert repeat_rates(events, ITEMS, None) == pytest.approx(rates, abs=1e-5)


def test_content_cosines_are_those_of_tf_idf_and_a_token_lists_its_most_popular(monkeypatch):
    monkeypatch.setattr(content, "MAX_POSTINGS", 5)
    counts = np.random.default_rng(0).poisson(0.4, size=(40, 12))
    titles = [" ".join(f"w{word}" for word in np.repeat(range(12), own)) for own in counts]
    tfidf = counts * np.log(41 / np.count_nonzero(counts, axis=0))
    tfidf /= np.linalg.norm(tfidf, axis=1, keepdims=True).clip(1e-9)

    items = pa.table({"id": [*map(str, range(40))], "title": titles})
    index = ContentIndex.of(items, popularity=np.arange(40, dtype=np.float32))
    cosines = index.cosines(np.arange(42, dtype=np.int32), np.int32([3, 7]))
    assert cosines == pytest.approx([*tfidf @ tfidf[[3, 7]].mean(axis=0), 0, 0], abs=1e-5)
    listed = sorted(
        own.tolist() for own in np.split(index.postings.rows, index.postings.offsets[1:-1])
    )
    assert listed == sorted(np.flatnonzero(word)[::-1][:5].tolist() for word in counts.T)
