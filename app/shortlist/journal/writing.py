"""Each kind of write, as statements inside a transaction."""

from collections.abc import Mapping, Sequence
from typing import Any

from shortlist.journal.database import Row, chunks, marks
from shortlist.journal.entries import (
    Event,
    Exposure,
    ItemState,
    ItemWrite,
    PersonState,
    PersonWrite,
    Written,
    pack,
    unpack_item,
    unpack_person,
)
from shortlist.journal.opening import Journal
from shortlist.journal.reading import RECENT_EVENTS
from shortlist_index import times
from shortlist_index.catalogue.filters import FieldKind
from shortlist_index.errors import InputError

MAX_EVENT_TYPES = 100
MAX_FOLLOWS = 10_000
MAX_ALIASES = 100

_ROWS_A_PURGE = 2000
_OWE_A_WIPE = "UPDATE head SET unwiped = unwiped + 1"


class Transaction:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._run = journal, journal.db.run
        self._position, self._item_position, self._person_position = journal.head()
        self._time = times.now()

    def finish(self) -> None:
        self._run(
            "UPDATE head SET position = ?, item_position = ?, person_position = ?",
            (self._position, self._item_position, self._person_position),
        )

    def skip_to(self, position: int) -> None:
        self._position = max(self._position, position)

    def add_events(self, events: Sequence[Event]) -> None:
        """One whose id has been seen is ignored."""
        known = {name for (name,) in self._run("SELECT name FROM event_types")}
        if new := {event.type for event in events} - known:
            if len(known) + len(new) > MAX_EVENT_TYPES:
                raise InputError(
                    f"`type` {min(new)!r} would pass the limit of {MAX_EVENT_TYPES} event types. "
                    "Send what was done, such as view or purchase, and not what it was done to."
                )
            self._insert("event_types", [(name,) for name in new], "DO NOTHING")
        rows = [(position, *event) for position, event in enumerate(events, self._position + 1)]
        self._insert("events", rows, "DO NOTHING")
        self._position += len(events)

    def put_items(self, writes: Sequence[ItemWrite]) -> None:
        position = self._item_position = self._next()
        states = {
            state.id: state
            for ids in chunks([write.id for write in writes])
            for (packed,) in self._run(
                f"SELECT state FROM items WHERE id IN ({marks(len(ids))})", ids
            )
            for state in [unpack_item(packed)]
        }
        for write in writes:
            present = Written(write.present, position, self._time)
            state = states.setdefault(write.id, ItemState(write.id, self._time, present))
            state.present = present
            state.fields |= self._written(write.fields, position)
            if write.vector:
                state.vector = write.vector
                state.vector.position = position
        rows = [(state.id, position, pack(state)) for state in states.values()]
        self._insert("items", rows, "(id) DO UPDATE SET " + _assignments("position", "state"))

    def put_people(self, writes: Sequence[PersonWrite]) -> None:
        position = self._person_position = self._next()
        for write in writes:
            owner, *aliases = self._group(write.id)
            owner.fields |= self._written(write.fields, position)
            for alias in write.aliases:
                if self._journal.digest(alias) not in {it.digest for it in (owner, *aliases)}:
                    aliases += self._adopt(owner, alias)
            unfollowed = set(write.unfollow)
            followed = dict.fromkeys([*owner.follows, *write.follow])
            owner.follows = [it for it in followed if it not in unfollowed]
            if len(owner.follows) > MAX_FOLLOWS or len(aliases) > MAX_ALIASES:
                raise InputError(
                    f"User {write.id!r} would pass the limit of {MAX_FOLLOWS:,} follows, or that "
                    f"of {MAX_ALIASES} aliases."
                )
            self._save([(it, None) for it in (owner, *aliases)])

    def add_exposures(self, exposures: Sequence[tuple[Exposure, int]]) -> None:
        """Each comes with its user's `erased_position`, and is dropped if that has moved on."""
        digests = [self._journal.digest(it.user) for it, _ in exposures]
        erased = {
            digest: unpack_person(state).erased_position
            for some in chunks(digests)
            for digest, state in self._run(
                f"SELECT digest, state FROM people WHERE digest IN ({marks(len(some))})", some
            )
        }
        pairs = zip(exposures, digests, strict=True)
        standing = [it for (it, position), key in pairs if erased.get(key, 0) == position]
        self._insert("exposures", standing, "DO NOTHING")

    def erase(self, user_id: str) -> None:
        """Leave tombstones, which hide the past at once. `purge` then removes it."""
        position = self._person_position = self._next()
        tombstones = [
            (PersonState(it.digest, it.digest, None, {}, [], position, self._time), it.id)
            for it in self._group(user_id)
        ]
        self._save(tombstones)
        ids = [it for _, it in tombstones]
        self._run(f"DELETE FROM exposures WHERE user_id IN ({marks(len(ids))})", ids)
        self._run(_OWE_A_WIPE)

    def purge(self) -> bool:
        """Delete some of the events behind tombstones. Returns whether there was any work."""
        for digest, user_id, state in self._run(
            "SELECT digest, purging, state FROM people WHERE purging IS NOT NULL LIMIT 1"
        ):
            erased = unpack_person(state).erased_position
            if deleted := self._delete_events("user_id = ? AND position < ?", user_id, erased):
                self._retract(deleted)
            else:
                self._run("UPDATE people SET purging = NULL WHERE digest = ?", (digest,))
            return True
        return False

    def expire(self, before: int, up_to: int) -> bool:
        """Delete some old events, up to a position, or else exposures. Returns whether any were."""
        deleted = self._delete_events("time < ? AND position <= ?", before, up_to) or self._run(
            f"""DELETE FROM exposures WHERE (design, user_id) IN (SELECT design, user_id
                FROM exposures WHERE time < ? LIMIT {_ROWS_A_PURGE}) RETURNING 1""",
            (before,),
        )
        if deleted:
            self._run(_OWE_A_WIPE)
        return bool(deleted)

    def note_wiped(self, owed: int) -> None:
        """Unless more has been deleted since that count was read."""
        self._run("UPDATE head SET unwiped = 0 WHERE unwiped = ?", (owed,))

    def _delete_events(self, condition: str, *parameters: Any) -> list[int]:
        some = f"SELECT position FROM events WHERE {condition} LIMIT {_ROWS_A_PURGE}"
        query = f"DELETE FROM events WHERE position IN ({some}) RETURNING position"
        return [it for (it,) in self._run(query, parameters)]

    def _retract(self, events: Sequence[int]) -> None:
        passed = self._position - RECENT_EVENTS
        self._run("DELETE FROM retracted WHERE event <= ?", (passed,))
        if recent := [it for it in events if it > passed]:
            position = self._person_position = self._next()
            self._insert("retracted", [(it, position) for it in recent], "DO NOTHING")

    def _next(self) -> int:
        self._position += 1
        return self._position

    def _written(
        self, fields: Mapping[str, tuple[Any, FieldKind]], position: int
    ) -> dict[str, Written]:
        return {
            name: Written(value, position, self._time, kind)
            for name, (value, kind) in fields.items()
        }

    def _group(self, user_id: str) -> list[PersonState]:
        """The user that an id stands for, and then that user's aliases."""
        digest = self._journal.digest(user_id)
        query = "SELECT state FROM people WHERE owner = (SELECT owner FROM people WHERE digest = ?)"
        group = [unpack_person(it) for (it,) in self._run(query, (digest,))]
        group = group or [PersonState(digest, digest)]
        next(it for it in group if it.digest == digest).id = user_id
        return sorted(group, key=lambda it: it.digest != it.owner)

    def _adopt(self, owner: PersonState, alias: str) -> list[PersonState]:
        adopted = self._group(alias)
        if adopted[0].id != alias:
            raise InputError(
                f"`aliases` names {alias!r}, which is an alias of another user already. "
                "Give a visitor a new id when a user logs out."
            )
        owner.fields = adopted[0].fields | owner.fields
        owner.follows += adopted[0].follows
        for member in adopted:
            member.owner, member.fields, member.follows = owner.digest, {}, []
        return adopted

    def _save(self, people: Sequence[tuple[PersonState, str | None]]) -> None:
        """Each with the id whose events are to be purged, if any."""
        rows = [(it.digest, it.owner, purging, pack(it)) for it, purging in people]
        unfinished = "purging = coalesce(excluded.purging, people.purging)"
        self._insert(
            "people", rows, f"(digest) DO UPDATE SET {_assignments('owner', 'state')}, {unfinished}"
        )

    def _insert(self, table: str, rows: Sequence[Row], on_conflict: str) -> None:
        """Many rows a statement: each statement gives up the GIL, and may wait to get it back."""
        for chunk in chunks(rows):
            values = marks(len(chunk), len(chunk[0]))
            flat = [value for row in chunk for value in row]
            self._run(f"INSERT INTO {table} VALUES {values} ON CONFLICT {on_conflict}", flat)


def _assignments(*columns: str) -> str:
    return ", ".join(f"{column} = excluded.{column}" for column in columns)
