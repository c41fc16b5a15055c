"""The validation of writes, which turns request bodies into the journal's records."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from shortlist.api import writes as bodies
from shortlist.journal.records import Event, ItemWrite, UserWrite, Vector
from shortlist.release import ReleaseMetadata
from shortlist.retrieval.decode import as_id, as_vector
from shortlist.state.view import View
from shortlist_index import times
from shortlist_index.arrays import unit_length
from shortlist_index.errors import InputError
from shortlist_models.data.options import RatingScale

_EARLIEST = times.parse_time("1970-01-02")


def checked_events(events: Sequence[bodies.Event], now: int, scale: RatingScale) -> list[Event]:
    for index, event in enumerate(events):
        if event.rating is not None and not 0 <= event.rating <= scale.top:
            raise InputError(
                f"`events[{index}].rating` is {event.rating:g}, but the scale runs from 0 to "
                f"{scale.top:g}. To change the scale, build with --max-rating."
            )
    return [
        Event(
            stored_id(event.user),
            stored_id(event.item),
            _type_name(event.type),
            now if event.time is None else event_time(event.time, index, now),
            event.weight,
            None if event.id is None else stored_id(event.id),
            event.request_id and stored_id(event.request_id),
            event.position,
            event.propensity,
            event.rating,
            event.value,
        )
        for index, event in enumerate(events)
    ]


def checked_items(
    changes: bodies.ItemChanges, metadata: ReleaseMetadata, width: int
) -> list[ItemWrite]:
    writes = []
    for index, change in enumerate(changes.items):
        vector = None
        if change.vector is not None:
            try:
                values = as_vector(change.vector, width)
            except InputError as error:
                raise InputError(f"In `items[{index}]`, {error}") from None
            values = unit_length(values) if metadata.metric == "cosine" else values
            vector = Vector(values.tobytes(), metadata.space)
        fields = _checked_names(change.fields, f"items[{index}]")
        writes.append(ItemWrite(stored_id(change.id), changes.create or None, fields, vector))
    return writes


def check_items_exist(writes: Sequence[ItemWrite], view: View) -> None:
    rows = view.items.ids.rows([write.id for write in writes])
    exists = rows >= 0
    exists[exists] = view.items.filters.present.holds(rows[exists])
    if not exists.all():
        number = int(exists.argmin())
        raise InputError(
            f"`items[{number}]` names {writes[number].id!r}, which is no item, and `create` is "
            "false. Check the id, or put the item first."
        )


def checked_users(changes: Sequence[bodies.UserChange]) -> list[UserWrite]:
    return [
        UserWrite(
            stored_id(change.id),
            _checked_names(change.fields, f"users[{index}]"),
            *([*map(stored_id, ids)] for ids in (change.follow, change.unfollow, change.aliases)),
        )
        for index, change in enumerate(changes)
    ]


def stored_id(given: str | int) -> str:
    text = as_id(given)
    if not text or "\0" in text:
        raise InputError(f"The id {text[:40]!r} is empty, or holds a NUL character.")
    return text


def _checked_names(fields: dict[str, Any], place: str) -> dict[str, Any]:
    """The journal checks the values, since it knows what other workers have written."""
    for name in fields:
        if name == "id" or name.startswith("$") or "\0" in name:
            raise InputError(f"`{place}.fields` cannot hold {name!r}. Choose another name.")
    return fields


@lru_cache(256)
def _type_name(given: str) -> str:
    """An event type, normalised as the file reader does it."""
    name = unicodedata.normalize("NFKC", given).strip().lower()
    if not name or "\0" in name:
        raise InputError(f"The `type` {given!r} is blank, or holds a NUL character.")
    return name


def event_time(given: str | float, index: int, now: int) -> int:
    try:
        if isinstance(given, str):
            time = times.parse_time(given)
        else:  # Seconds, or else the first finer unit that gives a time before the year 5000.
            time = next(
                round(given * scale) for scale in (10**6, 10**3, 1, 1e-3) if given * scale < 1e17
            )
    except (ValueError, OverflowError, StopIteration):
        time = 0
    if not _EARLIEST <= time <= now + times.DAY:
        raise InputError(
            f"`events[{index}].time` is {given!r:.60}. It takes ISO 8601 or an epoch number, "
            "from 1970 to a day ahead."
        )
    return time
