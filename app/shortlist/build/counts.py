"""What a release counts from its log: histories, neighbours, and the orders of the catalogue."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from shortlist.release import IMPRESSIONS_STEM, Histories
from shortlist_index import times
from shortlist_index.store.files import save_arrays
from shortlist_models.counts.neighbours import item_neighbours
from shortlist_models.counts.popularity import (
    TIMELESS,
    SortedScores,
    TrendClock,
    TrendCounts,
    popularity,
)
from shortlist_models.data.dataset import Events
from shortlist_models.data.event_weights import EventWeight, weighed
from shortlist_models.ranker.impressions import ImpressionCounts, impressions_of


def time_fields(items: pa.Table) -> tuple[str, ...]:
    return tuple(field.name for field in items.schema if pa.types.is_timestamp(field.type))


def write_counts(
    folder: Path,
    items: pa.Table,
    events: Events,
    user_count: int,
    event_weights: Mapping[str, EventWeight],
) -> TrendClock | None:
    """`items` and `events` are in the release's own rows."""
    histories = Histories(
        events.offsets(max(user_count, int(events.user.max(initial=-1)) + 1)),
        events.item,
        np.zeros(len(events), np.int64) if events.time is None else events.time,
        events.type.astype(np.uint16),
        events.weight,
    )
    save_arrays(folder / "histories", histories)

    events, count = weighed(events, event_weights), len(items)
    trends = TrendCounts.of(events, count)
    save_arrays(folder / "neighbours", item_neighbours(events, count))
    save_arrays(folder / "popular", SortedScores.of(popularity(events, count)))
    save_arrays(folder / "trending", SortedScores.of(trends.trend))
    np.save(folder / "priors.npy", trends.priors)
    if events.is_impression().any():
        save_arrays(
            folder / IMPRESSIONS_STEM, ImpressionCounts.of(_one_impression_each(events), count)
        )

    dates = [
        items[it].cast(pa.int64()).fill_null(times.NEVER).to_numpy() for it in time_fields(items)
    ]
    for number, dated in enumerate([*dates, trends.first_seen]):
        freshness = (trends.clock or TIMELESS).freshness(dated)
        save_arrays(folder / f"fresh.{number}", SortedScores.of(freshness))
    return trends.clock


def _one_impression_each(events: Events) -> Events:
    """Of a user's impressions of an item, keep the first that was clicked, or else the first."""
    shown = impressions_of(events)
    event = shown.event[np.argsort(~shown.clicked, kind="stable")]
    pairs = events.user[event].astype(np.int64) << 32 | events.item[event]
    is_kept = ~events.is_impression()
    is_kept[event[np.unique(pairs, return_index=True)[1]]] = True
    return events.where(is_kept)
