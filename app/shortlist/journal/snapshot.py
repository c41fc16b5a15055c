"""The whole journal at one position, for a build to merge with its files."""

from dataclasses import dataclass, field

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.journal.database import Database, in_slices, read_head
from shortlist.journal.fields import WrittenType, read_written_types
from shortlist.journal.records import StoredItem, StoredUser, unpack_item, unpack_user, user_digest

EVENTS = pa.schema(
    {
        "position": pa.int64(),
        "user": pa.large_string(),
        "item": pa.large_string(),
        "type": pa.large_string(),
        "time": pa.int64(),
        "weight": pa.float32(),
        "id": pa.large_string(),
        "slot": pa.int32(),
        "propensity": pa.float32(),
        "rating": pa.float32(),
        "value": pa.float64(),
    }
)
_SOME_EVENTS = """SELECT position, user_id, item_id, type, time, weight, event_id, slot,
    propensity, rating, value FROM events WHERE position > ? ORDER BY position LIMIT 100000"""
_SOME_SUPERSEDED = """SELECT position, fingerprints FROM superseded
    WHERE position <= ? AND position > ? ORDER BY position LIMIT 1000"""


@dataclass(frozen=True)
class Snapshot:
    """Everything in the journal up to `position`. By default it is empty."""

    identity: str | None = None
    position: int = 0
    events: pa.Table = field(default_factory=EVENTS.empty_table)
    items: list[StoredItem] = field(default_factory=list)
    people: list[StoredUser] = field(default_factory=list)
    types: list[WrittenType] = field(default_factory=list)
    superseded: list[tuple[int, bytes]] = field(default_factory=list)
    """For each write that replaced written values: its position, and their packed fingerprints."""

    def digest(self, user_id: str) -> str:
        return user_digest(self.identity or "", user_id)

    def superseded_after(self, position: int) -> set[int]:
        batches = (packed for written, packed in self.superseded if written > position)
        return {value for packed in batches for value in msgspec.msgpack.decode(packed)}


def read_snapshot(db: Database, identity: str, with_history: bool) -> Snapshot:
    with db.reading():
        position, types = read_head(db).position, read_written_types(db)
        items = [unpack_item(state) for (state,) in db.run("SELECT state FROM items ORDER BY id")]
        if not with_history:
            return Snapshot(identity, position, items=items, types=types)
        people = [unpack_user(state) for (state,) in db.run("SELECT state FROM people")]
    # These never change, so each slice is a read of its own, and none blocks a checkpoint.
    superseded = [*in_slices(db, _SOME_SUPERSEDED, position, after=0)]
    slices, after = [EVENTS.empty_table()], 0
    while after < position and (rows := db.run(_SOME_EVENTS, (after,))):
        after = rows[-1][0]
        slices.append(pa.table([*map(list, zip(*rows, strict=True))], schema=EVENTS))
    events = pa.concat_tables(slices).filter(pc.field("position") <= position)
    return Snapshot(identity, position, events, items, people, types, superseded)
