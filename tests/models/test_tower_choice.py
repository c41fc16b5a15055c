"""Which user tower a log gets by default."""

import numpy as np
import pytest

from shortlist_models.two_tower.choice import choose_tower
from tests.models.logs import make_events


@pytest.mark.parametrize(
    ("users", "each", "items", "basket", "tower", "reason"),
    [
        (3000, 120, 2000, 1, "attention", "120 events"),
        (3000, 120, 2000, 10, "pooled", "12 events or baskets for each user"),
        (3000, 120, 36_000, 1, "pooled", "10 events or baskets for each item"),
        (300, 120, 200, 1, "pooled", "36,000 events or baskets in all"),
    ],
)
def test_attention_is_for_long_dense_sequences(users, each, items, basket, tower, reason):
    event = np.arange(users * each)
    choice = choose_tower(make_events(event // each, event % items, event // basket))
    assert choice.tower == tower
    assert reason in choice.reason
