"""The API's records of one item, one user and the status, as read from a View."""

import random
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec
import numpy as np

from shortlist.api.errors import NotFoundError
from shortlist.api.reports import IndexStatus, JournalStatus, Latency, Status
from shortlist.api.schema import MAX_LIST
from shortlist.api.writes import ItemRecord, PastEvent, UserRecord
from shortlist.state.view import View
from shortlist_index.times import DAY, to_datetime


def item_record(view: View, item_id: str) -> ItemRecord:
    rows = view.items.ids.rows([item_id])
    if not view.items.is_present(rows.item()):
        raise NotFoundError(f"There is no item {item_id!r}.")
    (values,) = view.items.attributes.values(rows, view.items.attributes.readable())
    return ItemRecord(item_id, _fields(values), rows.item() not in view.items.vectors.waiting)


def user_record(view: View, user_id: str) -> UserRecord:
    user = view.users.find(user_id)
    if user.row < 0 and not (user.events or user.written or user.follows or user.aliases):
        raise NotFoundError(f"There is no user {user_id!r}.")
    names = [name for name in (*view.users.catalogue.fields, *user.written) if name != "id"]
    values = {name: view.users.value(user.row, user.written, name) for name in names}
    history = []
    if user.events:
        items, times, types, _ = user.events.take(np.arange(len(user.events.item))[-MAX_LIST:])
        known = iter(view.items.ids.ids(items[items >= 0].tolist()))
        unknown = iter(user.unknown_items[len(user.unknown_items) - int(np.sum(items < 0)) :])
        history = [
            # A log without times keeps its order in the first day of 1970.
            PastEvent(
                next(known if row >= 0 else unknown),
                view.users.types[code],
                None if 0 <= time < DAY else to_datetime(time),
            )
            for row, time, code in zip(items.tolist(), times.tolist(), types.tolist(), strict=True)
        ]
    return UserRecord(
        user.id or user_id, _fields(values), [*user.follows], [*user.aliases], history
    )


def _fields(values: Mapping[str, object]) -> dict[str, Any]:
    """The values in their JSON form, so that a time is the same text in process as over HTTP."""
    return msgspec.to_builtins(
        {name: value for name, value in values.items() if name != "id" and value is not None}
    )


def some_rows(size: int, count: int) -> list[int]:
    return random.sample(range(size), min(count, size))


def unmeasured(budget_ms: float) -> Latency:
    """The latency of an Engine that no server is measuring."""
    return Latency(0, None, None, budget_ms, True, None, 0, 0, None, {}, {}, {})


def status(view: View, load_error: str | None, latency: Latency) -> Status:
    release, items, placement = view.release, view.items, view.placement
    index, created = release.index, release.manifest.created
    recall = {point.k: point.recall for point in index.efforts.get(index.kind, [])}
    waiting = np.fromiter(items.vectors.waiting, np.int32)
    return Status(
        release=release.id,
        created=created,
        age_seconds=int((datetime.now(UTC) - created).total_seconds()),
        load_error=load_error,
        device=placement.search,
        placement=placement,
        index=IndexStatus(index.kind, index.recall_target, recall),
        quality=release.metadata.quality,
        items=items.filters.present.count,
        items_without_vector=int(items.filters.present.holds(waiting).sum()),
        users=len(release.users),
        journal=JournalStatus(view.position, view.absorbed, len(items.changed)),
        latency=latency,
    )
