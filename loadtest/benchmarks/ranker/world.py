"""Simulated users, with known tastes and a known position bias.

A user looks at each position with the probability in ATTENTION. Whether they then click depends on
how well the item's vector suits their taste, and on its quality, which only clicks can reveal.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from benchmarks.harness.workload import numbered
from shortlist_index.arrays import unit_length
from shortlist_index.times import DAY, now

PAGE = 10
ATTENTION = np.arange(1, PAGE + 1) ** -0.7
DAYS, HELD_DAYS = 30, 9
NEW_ITEMS_A_DAY = 5

_WIDTH, _TOPICS = 12, 8
_SECONDS_TO_CLICK = 20

Numbers = NDArray[np.float64]
Integers = NDArray[np.int64]


class World:
    """A simulated shop. Its log covers 30 days, and ends 30 days before today.

    Items that arrive later are numbered after the first `items`.
    """

    def __init__(self, users: int, items: int, seed: int) -> None:
        self.random = random = np.random.default_rng(seed)
        self.users, self.items, count = users, items, items + DAYS * NEW_ITEMS_A_DAY
        topics = random.normal(size=(_TOPICS, _WIDTH))

        def near(topic: Integers) -> NDArray[np.float32]:
            points = topics[topic] + 0.6 * random.normal(size=(len(topic), _WIDTH))
            return unit_length(points.astype(np.float32))

        self.topic = random.integers(_TOPICS, size=count)
        self.vectors, self.tastes = near(self.topic), near(random.integers(_TOPICS, size=users))
        self.quality = random.normal(size=count)
        self.start = now() // DAY * DAY - 2 * DAYS * DAY

    def appeal(self, user: Integers, item: Integers) -> Numbers:
        """The probability of a click, given that the user looks. `item` is [users, items]."""
        fit = np.einsum("ud,uid->ui", self.tastes[user], self.vectors[item])
        return 1 / (1 + np.exp(3.5 - 2.5 * fit - 0.8 * self.quality[item]))

    def clicks(self, user: Integers, item: Integers) -> NDArray[np.bool_]:
        return self.random.random(item.shape) < ATTENTION * self.appeal(user, item)

    def write(self, folder: Path, visits: int) -> list[Any]:
        """Write the files, and return the options of `import` that name them.

        The pages of the log were chosen by taste and by chance, and ordered mostly by what the
        shop wished to push. So an item's clicks say as much of its position as of its quality.
        """
        random, rows = self.random, np.arange(self.items)
        user = random.integers(self.users, size=visits)
        fit = self.tastes[user] @ self.vectors[rows].T
        item = np.argpartition(-2 * fit - random.gumbel(size=fit.shape), PAGE)[:, :PAGE]
        push = random.normal(size=self.items)[item] + 0.4 * random.normal(size=item.shape)
        item = np.take_along_axis(item, push.argsort(axis=1), axis=1)
        time = self.start + random.integers(DAYS * DAY, size=visits)
        paths = [folder / name for name in ("items.parquet", "vectors.npy", "events.parquet")]
        items = {"id": numbered("i", rows), "topic": numbered("t", self.topic[rows])}
        pq.write_table(pa.table(items), paths[0])
        np.save(paths[1], self.vectors[rows])
        pq.write_table(events_of(user, item, self.clicks(user, item), time), paths[2])
        cut_off = np.datetime64(self.start + (DAYS - HELD_DAYS) * DAY, "us")
        files = ["--items", paths[0], "--vectors", paths[1], "--events", paths[2]]
        return [*files, "--trained-until", str(cut_off)]


def events_of(
    user: Integers, item: Integers, clicked: NDArray[np.bool_], time: Integers
) -> pa.Table:
    """The impressions of [pages, PAGE] items, and then their clicks, as the API names them."""
    indices = np.concatenate([np.arange(item.size), np.flatnonzero(clicked)])
    page, slot = np.divmod(indices, PAGE)
    is_click = np.arange(len(indices)) >= item.size
    return pa.table(
        {
            "user": numbered("u", user[page]),
            "item": numbered("i", item[page, slot]),
            "type": np.where(is_click, "click", "impression"),
            "time": time[page] // 10**6 + is_click * _SECONDS_TO_CLICK,
            "position": pa.array(slot + 1, mask=is_click),
        }
    )
