"""Small logs for the tests of the models."""

import numpy as np
import pyarrow as pa

from shortlist_models.data.dataset import IMPRESSION, Dataset, Events


def make_events(user, item, time=None, shown=None):
    """Events in a log's order. `shown` marks the impressions."""
    order = np.lexsort((user,) if time is None else (time, user))
    return Events(
        user=np.array(user, np.int32)[order],
        item=np.array(item, np.int32)[order],
        time=None if time is None else np.array(time, np.int64)[order],
        type=np.array(np.zeros(len(user)) if shown is None else shown, np.uint8)[order],
        weight=np.ones(len(user), np.float32),
        type_names=("view", IMPRESSION),
    )


def make_dataset(events, item_count, **attributes):
    items = pa.table({"id": [f"i{row}" for row in range(item_count)], **attributes})
    users = pa.table({"id": [f"u{row}" for row in range(events.user.max(initial=0) + 1)]})
    return Dataset(items, users, events)


TASTE = np.arange(44) % 4
"""Of each item. The last four have no events."""


def ignore_progress(*step):
    pass


def shop():
    user = np.repeat(np.arange(80), 4)
    item = 4 * np.random.default_rng(0).integers(10, size=len(user)) + user % 4
    return make_dataset(
        make_events(user, item), 44, category=[f"c{taste}" for taste in TASTE], size=TASTE
    )


def pairs(dataset):
    """Each event's user id and item id."""
    users, items = dataset.users["id"].to_pylist(), dataset.items["id"].to_pylist()
    rows = zip(dataset.events.user, dataset.events.item, strict=True)
    return [(users[user], items[item]) for user, item in rows]
