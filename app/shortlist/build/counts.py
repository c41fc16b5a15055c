"""What a release counts from its log: histories, neighbours, and the orders of the catalogue."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from shortlist.release import Histories
from shortlist_index import times
from shortlist_index.store.files import save_arrays
from shortlist_models.cooccurrence import item_neighbours
from shortlist_models.data.dataset import Events
from shortlist_models.meanings import Meaning, weighed
from shortlist_models.popularity import TIMELESS, Clock, Ordering, first_seen, popularity, trend
from shortlist_models.ranking.impressions import Showings


def time_fields(items: pa.Table) -> tuple[str, ...]:
    return tuple(field.name for field in items.schema if pa.types.is_timestamp(field.type))


def write_counts(
    folder: Path, items: pa.Table, events: Events, user_count: int, meanings: Mapping[str, Meaning]
) -> Clock | None:
    """`items` and `events` are in the release's own rows."""
    histories = Histories(
        events.offsets(max(user_count, int(events.user.max(initial=-1)) + 1)),
        events.item,
        np.zeros(len(events), np.int64) if events.time is None else events.time,
        events.type.astype(np.uint16),
        events.weight,
    )
    save_arrays(folder / "histories", histories)

    events, count = weighed(events, meanings), len(items)
    measured = None
    if events.time is not None and len(events):
        measured = Clock.of(events.time)
    elif not len(events):  # Live events will have times.
        measured = TIMELESS._replace(newest=times.now() // times.DAY * times.DAY)
    clock = measured or TIMELESS
    save_arrays(folder / "neighbours", item_neighbours(events, count))
    save_arrays(folder / "popular", Ordering.of(popularity(events, count)))
    save_arrays(folder / "trending", Ordering.of(trend(events, count, clock)))
    if events.is_impression().any():
        save_arrays(folder / "showings", Showings.of(events, count))

    dates = [
        items[it].cast(pa.int64()).fill_null(times.NEVER).to_numpy() for it in time_fields(items)
    ]
    freshness = [clock.freshness(it) for it in [*dates, first_seen(events, count)]]
    for at, scores in enumerate(freshness):
        save_arrays(folder / f"fresh.{at}", Ordering.of(scores))
    trends = [trend(events, count, clock, slower) for slower in (1 / 3, 6)]
    stacked = np.stack([*trends, freshness[-1]], axis=1)
    priors = stacked / stacked.max(axis=0, initial=1e-30)
    np.save(folder / "priors.npy", priors.astype(np.float32) ** 0.25)
    return measured
