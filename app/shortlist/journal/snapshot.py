"""The whole journal at one position, for a build to fold in."""

from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from shortlist.journal.entries import ItemState, PersonState, unpack_item, unpack_person
from shortlist.journal.opening import Journal, digest

EVENTS = pa.schema(
    {
        "position": pa.int64(),
        "user": pa.large_string(),
        "item": pa.large_string(),
        "type": pa.large_string(),
        "time": pa.int64(),
        "weight": pa.float32(),
        "request_id": pa.large_string(),
        "slot": pa.int32(),
        "propensity": pa.float32(),
    }
)
_SOME_EVENTS = """SELECT position, user_id, item_id, type, time, weight, request_id, slot,
    propensity FROM events WHERE position > ? ORDER BY position LIMIT 100000"""


@dataclass(frozen=True)
class Snapshot:
    identity: str | None = None
    position: int = 0
    events: pa.Table = field(default_factory=EVENTS.empty_table)
    items: list[ItemState] = field(default_factory=list)
    people: list[PersonState] = field(default_factory=list)

    def digest(self, user_id: str) -> str:
        return digest(self.identity or "", user_id)


def take_snapshot(home: Path) -> Snapshot:
    if not Journal.exists(home):
        return Snapshot()
    journal = Journal(home)
    with closing(journal.db) as db:
        with db.reading():
            position = journal.head().position
            items = [unpack_item(it) for (it,) in db.run("SELECT state FROM items ORDER BY id")]
            people = [unpack_person(it) for (it,) in db.run("SELECT state FROM people")]
        # Events never change, so each slice is a read of its own, and none blocks a checkpoint.
        slices, after = [EVENTS.empty_table()], 0
        while after < position and (rows := db.run(_SOME_EVENTS, (after,))):
            after = rows[-1][0]
            slices.append(pa.table([*map(list, zip(*rows, strict=True))], schema=EVENTS))
    events = pa.concat_tables(slices)
    return Snapshot(
        journal.identity, position, events.filter(pc.field("position") <= position), items, people
    )
