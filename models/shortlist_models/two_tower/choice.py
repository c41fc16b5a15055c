"""The choice between the two built-in user towers, from the shape of a log."""

from typing import NamedTuple

import numpy as np

from shortlist_models.data.dataset import Events
from shortlist_models.data.timeline import starts_instant, starts_user
from shortlist_models.two_tower.options import BuiltInTower

LEAST_INSTANTS = 300_000
LEAST_PER_USER = 30
LEAST_PER_ITEM = 50


class Choice(NamedTuple):
    tower: BuiltInTower
    reason: str


def choose_tower(events: Events) -> Choice:
    """Attention costs more to train and to serve. It repays that only on long, dense sequences.

    A basket counts as one step of a sequence, since its lines have no order.
    """
    positives = events.where(events.is_positive())
    steps = int(starts_instant(positives).sum())
    per_user = steps / max(int(starts_user(positives).sum()), 1)
    per_item = steps / max(len(np.bincount(positives.item).nonzero()[0]), 1)
    for count, least, unit in (
        (per_user, LEAST_PER_USER, "for each user"),
        (per_item, LEAST_PER_ITEM, "for each item"),
        (steps, LEAST_INSTANTS, "in all"),
    ):
        if count < least:
            found = f"{int(count):,} events or baskets {unit}"
            return Choice("pooled", f"the log has {found}, and attention needs {least:,}")
    return Choice("attention", f"users have {per_user:,.0f} events or baskets in order, on average")
