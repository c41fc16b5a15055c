"""The one reader: event logs, an items file and a users file in, a Dataset out."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from shortlist_index.catalogue.values import FieldType
from shortlist_index.errors import InputError
from shortlist_index.times import to_datetime
from shortlist_models.data.advice import on_result
from shortlist_models.data.dataset import Dataset, Events, no_events, with_ids
from shortlist_models.data.event_weights import EventWeight, event_weight, is_purchase, type_weights
from shortlist_models.data.log import Log
from shortlist_models.data.log_sort import BATCH_ROWS, LogSort
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.ratings import is_low
from shortlist_models.data.report import RatingReport, ReadReport
from shortlist_models.data.sheet import Sheet
from shortlist_models.data.sources import Source, is_database, log_sources, table_source
from shortlist_models.data.sql import first_line
from shortlist_models.data.tables import describe, read_table
from shortlist_models.data.values import MACROS

MEMORY_LIMIT = "3GB"
"""DuckDB spills to disk beyond this. The arrays that it fills take 21 bytes an event more."""
MAX_THREADS = 8
"""Each thread needs its own share of that memory."""
DATETIME_RANGE = (-62 * 10**15, 253 * 10**15)


@dataclass(frozen=True)
class Known:
    """The settings and field types that the home has before the files are read."""

    event_weights: Mapping[str, EventWeight] = field(default_factory=dict)
    """The `[events]` table."""
    item_types: Mapping[str, FieldType] = field(default_factory=dict)
    user_types: Mapping[str, FieldType] = field(default_factory=dict)
    written_items: Sequence[str] = ()
    """The log's events on these count even if the items file lacks them."""


def read_dataset(
    events: Sequence[str],
    items: str | Path | None,
    users: str | Path | None,
    options: ReadOptions,
    known: Known | None = None,
) -> tuple[Dataset, ReadReport]:
    """Read the files, or raise an InputError that names the place and the fix.

    `events` are paths, globs or URLs, and may be empty when `items` is given.
    """
    database = next(filter(is_database, events), None)
    item_source = _source_of(items, options.items_sql, "items", database)
    user_source = _source_of(users, options.users_sql, "users", database)
    if not events and item_source is None:
        raise InputError("There is nothing to read. Name an event log, or pass --items.")
    if options.item_fields and item_source:
        raise InputError("--item-fields is for a log with no items file. Drop it, or drop --items.")
    if item_source:
        options = replace(options, item_fields=())
    sources, known = log_sources(events, options.sql), known or Known()
    with _database() as (db, scratch):
        log = None
        if sources:
            log = Log(Sheet(db, scratch, "log", options), sources, known.event_weights)
        columns = log.columns if log else {}
        item_table, item_report = None, None
        user_table, user_report = pa.table({"id": pa.array([], pa.string())}), None
        if item_source:
            sheet, named = (
                Sheet(db, scratch, "items", options),
                columns.get("item", options.item_col),
            )
            item_table, item_report = read_table(
                sheet, item_source, "item", named, known.item_types
            )
        if user_source:
            sheet, named = (
                Sheet(db, scratch, "users", options),
                columns.get("user", options.user_col),
            )
            user_table, user_report = read_table(
                sheet, user_source, "user", named, known.user_types
            )
        if log:
            if item_table is not None:
                item_table = with_ids(item_table, pa.array(known.written_items, pa.string()))
            log.select(item_table, item_report.id_column if item_report else None, user_table)
            item_table = log.items(known.item_types) if item_table is None else item_table
            all_users = log.users(user_table)
            dataset = Dataset(item_table, all_users, LogSort(log).run())
            dataset = replace(dataset, sessions=log.sessions(), rating_scale=log.rating_scale)
        else:
            dataset = Dataset(item_table, user_table, no_events())
    listed_items = item_report.count if item_report else 0
    dataset = replace(dataset, listed_users=len(user_table), listed_items=listed_items)

    kept, skipped = dataset.events, dict(log.skipped) if log else {}
    listed_users = user_report or describe(user_table, None, {})
    types = dict(log.types.most_common()) if log else {}
    report = ReadReport(
        files=[source.name for source in sources],
        columns=columns,
        rows_read=sum(types.values()) + sum(skipped.values()),
        events=sum(types.values()),
        skipped=skipped,
        event_types=types,
        meanings={name: event_weight(name, known.event_weights) for name in types},
        time_span=_time_span(kept),
        repeat_share=_repeat_share(kept, known.event_weights),
        repeats_among="purchases" if any(map(is_purchase, types)) else "events",
        anonymous_sessions=max(0, int(kept.user[-1]) + 1 - len(dataset.users)) if log else 0,
        items=item_report or describe(dataset.items, None, {}),
        users=describe(dataset.users, listed_users.id_column, listed_users.skipped),
        advice=log.notes if log else [],
        ratings=_ratings(dataset),
    )
    report.advice.extend(on_result(dataset, report, known.event_weights))
    return dataset, report


def _source_of(
    place: str | Path | None, sql: str | None, noun: str, database: str | None
) -> Source | None:
    if sql and not (place := place or database):
        raise InputError(f"--{noun}-sql needs a database URL, in --{noun} or as the log.")
    return None if place is None else table_source(str(place), sql, f"--{noun}-sql")


@contextmanager
def _database() -> Iterator[tuple[duckdb.DuckDBPyConnection, Path]]:
    with TemporaryDirectory(prefix="shortlist-") as scratch:
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": f"{scratch}/spill",
            "threads": min(MAX_THREADS, os.cpu_count() or 1),
        }
        with duckdb.connect(config=config) as db:
            db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            db.execute(MACROS.read_text(encoding="utf-8"))
            try:
                yield db, Path(scratch)
            except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
                raise InputError(
                    f"Reading ran out of room: {first_line(error)} "
                    "Set TMPDIR to a disk with about three times the files' unpacked size free."
                ) from error


def _ratings(dataset: Dataset) -> RatingReport | None:
    scale, rating = dataset.rating_scale, dataset.events.rating
    if scale is None or rating is None:
        return None
    positive = int(np.count_nonzero(rating >= np.float32(scale.min_positive)))
    return RatingReport(scale, positive, int(np.count_nonzero(is_low(rating, scale))))


def _time_span(events: Events) -> tuple[datetime, datetime] | None:
    if events.time is None:
        return None
    first, last = np.clip([events.time.min(), events.time.max()], *DATETIME_RANGE).tolist()
    return to_datetime(first), to_datetime(last)


def _repeat_share(events: Events, event_weights: Mapping[str, EventWeight]) -> float:
    """Count a few users at a time, so that the sort needs little memory."""
    counts = np.array([*map(is_purchase, events.type_names)], np.bool_)
    counts = counts if counts.any() else type_weights(events.type_names, event_weights) > 0
    positive, repeats = counts[events.type] & (events.weight > 0), 0
    cuts = np.searchsorted(events.user, events.user[::BATCH_ROWS])
    for start, end in pairwise([*cuts, len(events)]):
        pairs = events.pairs(slice(start, end))
        pairs = np.sort(pairs[positive[start:end]])
        repeats += int(np.count_nonzero(pairs[1:] == pairs[:-1]))
    return repeats / max(1, int(np.count_nonzero(positive)))
