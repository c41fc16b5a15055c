"""Each kind of write, as statements inside a transaction."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from msgspec.structs import replace

from shortlist.journal.changes import RECENT_EVENTS
from shortlist.journal.database import Database, Row, chunks, marks, read_head
from shortlist.journal.fields import (
    FieldTypes,
    ReleaseSchema,
    check_fields,
    current_types,
    read_written_types,
)
from shortlist.journal.records import (
    Event,
    Exposure,
    ItemWrite,
    StoredItem,
    StoredUser,
    UserWrite,
    WrittenValue,
    fingerprint,
    pack,
    unpack_item,
    unpack_user,
    user_digest,
    value_fingerprint,
)
from shortlist_index import times
from shortlist_index.catalogue.values import Subject, kind_of
from shortlist_index.errors import InputError

MAX_NEW_EVENT_TYPES = 100
"""Between two builds, of those that no release, preset or config knows."""
MAX_EVENT_TYPES = 5000
MAX_FOLLOWS = 10_000
MAX_ALIASES = 100

_ROWS_A_PURGE = 2000
_OWE_A_WIPE = "UPDATE head SET unwiped = unwiped + 1"


class Transaction:
    """The writes of one commit. Each takes the next positions."""

    def __init__(self, db: Database, identity: str) -> None:
        self._db, self._run, self._digest = db, db.run, partial(user_digest, identity)
        self._position, self._item_position, self._person_position = read_head(db)
        self._time = times.now()

    def finish(self) -> None:
        self._run(
            "UPDATE head SET position = ?, item_position = ?, person_position = ?",
            (self._position, self._item_position, self._person_position),
        )

    def skip_to(self, position: int) -> None:
        self._position = max(self._position, position)

    def add_events(self, events: Sequence[Event], received: int, released: ReleaseSchema) -> int:
        """Store those that are no retry, and return their number.

        `received` is the time that the server gave to the events that came with none.
        """
        self._admit_types({event.type for event in events}, released)
        events = self._without_deleted(self._without_erased(events, received), received)
        rows = [
            (position, *event, event.id and fingerprint(event.id, *event[:3]))
            for position, event in enumerate(events, self._position + 1)
        ]
        self._insert("events", rows, "DO NOTHING")
        stored = "SELECT count(*), max(position) FROM events WHERE position > ?"
        ((count, last),) = self._run(stored, (self._position,))
        self._position = last or self._position
        return count

    def put_items(self, writes: Sequence[ItemWrite], released: ReleaseSchema) -> None:
        """A write that says that its item is not present also clears every field."""
        position = self._item_position = self._next()
        types = self._settle_types("items", [write.fields for write in writes], released)
        packed = self._select("SELECT state FROM items WHERE id IN ({})", [w.id for w in writes])
        states = {state.id: state for state in (unpack_item(row[0]) for row in packed)}
        superseded: list[int] = []
        for write in writes:
            never_put = WrittenValue(None, position, self._time)
            state = states.setdefault(write.id, StoredItem(write.id, self._time, never_put))
            if write.present is not None:
                if (existed := state.present.value) not in (None, write.present):
                    superseded.append(value_fingerprint(write.id, "id", existed, "boolean"))
                state.present = WrittenValue(write.present, position, self._time)
            fields = dict.fromkeys(types) if write.present is False else write.fields
            superseded += self._overwrite(write.id, state.fields, fields, types)
            if write.vector:
                state.vector = write.vector
                state.vector.position = position
        rows = [(state.id, position, pack(state)) for state in states.values()]
        self._insert("items", rows, "(id) DO UPDATE SET " + _assignments("position", "state"))
        self._remember(superseded)

    def put_users(self, writes: Sequence[UserWrite], released: ReleaseSchema) -> None:
        self._person_position = self._next()
        types = self._settle_types("users", [write.fields for write in writes], released)
        superseded: list[int] = []
        for write in writes:
            owner, *aliases = self._group(write.id)
            owner.salt = owner.salt or secrets.token_hex(8)
            superseded += self._overwrite(owner.salt, owner.fields, write.fields, types)
            for alias in write.aliases:
                if self._digest(alias) not in {it.digest for it in (owner, *aliases)}:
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
        self._remember(superseded)

    def add_exposures(self, exposures: Sequence[tuple[Exposure, int]]) -> None:
        """Each comes with its user's `erased_position`, and is dropped if that has moved on."""
        erased = self._tombstones({exposure.user for exposure, _ in exposures})
        standing = [
            exposure
            for exposure, position in exposures
            if position == (erased[exposure.user].erased_position if exposure.user in erased else 0)
        ]
        self._insert("exposures", standing, "DO NOTHING")

    def erase(self, user_id: str) -> None:
        """Leave tombstones, which hide the past at once. `purge` then removes it."""
        position = self._person_position = self._next()
        tombstones = [
            (StoredUser(it.digest, it.digest, None, {}, [], position, self._time), it.id)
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
            tombstone = unpack_user(state)
            behind = "user_id = ? AND position < ?", (user_id, tombstone.erased_position)
            if deleted := self._delete_events(*behind, _start_of_new_history(tombstone)):
                self._retract(deleted)
            else:
                self._run("UPDATE people SET purging = NULL WHERE digest = ?", (digest,))
            return True
        return False

    def expire(self, before: int, up_to: int) -> bool:
        """Delete some old events, up to a position, or else exposures. Returns whether any were."""
        old = "time < ? AND position <= ?", (before, up_to)
        deleted = self._delete_events(*old, times.NEVER) or self._run(
            f"""DELETE FROM exposures WHERE (design, user_id) IN (SELECT design, user_id
                FROM exposures WHERE time < ? LIMIT {_ROWS_A_PURGE}) RETURNING 1""",
            (before,),
        )
        if deleted:
            self._run(_OWE_A_WIPE)
        return bool(deleted)

    def forget_superseded(self, before: int) -> None:
        self._run("DELETE FROM superseded WHERE time < ?", (before,))

    def note_wiped(self, owed: int) -> None:
        """Unless more has been deleted since that count was read."""
        self._run("UPDATE head SET unwiped = 0 WHERE unwiped = ?", (owed,))

    def _admit_types(self, names: set[str], released: ReleaseSchema) -> None:
        if not (unknown := {name for name in names if name not in released.event_types}):
            return
        first_written = dict[str, int](self._run("SELECT name, position FROM event_types"))
        if not (new := unknown - first_written.keys()):
            return
        since_build = sum(position > released.position for position in first_written.values())
        for count, limit, kind in (
            (since_build, MAX_NEW_EVENT_TYPES, "new event types between two builds"),
            (len(first_written), MAX_EVENT_TYPES, "event types"),
        ):
            if count + len(new) > limit:
                raise InputError(
                    f"`type` {min(new)!r} would pass the limit of {limit:,} {kind}. Send what was "
                    "done, such as view or purchase, and not what it was done to. A type that "
                    "[events] names in shortlist.toml always passes."
                )
        self._insert("event_types", [(name, self._position + 1) for name in new], "DO NOTHING")

    def _without_erased(self, events: Sequence[Event], received: int) -> Sequence[Event]:
        """An event that is dated before its user's erasure belongs to the past that was erased."""
        if not self._person_position:
            return events
        erased = self._tombstones({event.user for event in events if event.time != received})
        return [
            event
            for event in events
            if event.user not in erased or event.time >= _start_of_new_history(erased[event.user])
        ]

    def _without_deleted(self, events: Sequence[Event], received: int) -> Sequence[Event]:
        """Leave out the retries of events that an erasure or an expiry has deleted."""
        if not self._run("SELECT 1 FROM deleted_events LIMIT 1"):
            return events
        fingerprints = [_event_fingerprints(event, event.time != received) for event in events]
        query = "SELECT fingerprint FROM deleted_events WHERE fingerprint IN ({})"
        deleted = {found for (found,) in self._select(query, [*chain(*fingerprints)])}
        pairs = zip(events, fingerprints, strict=True)
        return [event for event, own in pairs if deleted.isdisjoint(own)]

    def _tombstones(self, user_ids: set[str]) -> dict[str, StoredUser]:
        """The records of those that have ever been erased."""
        id_of = {self._digest(user_id): user_id for user_id in user_ids}
        rows = self._select("SELECT state FROM people WHERE digest IN ({})", [*id_of])
        people = (unpack_user(state) for (state,) in rows)
        return {id_of[person.digest]: person for person in people if person.erased_position}

    def _delete_events(self, condition: str, values: Sequence[Any], dated_from: int) -> list[int]:
        """Keep the fingerprints of their ids, and of their times from `dated_from` on."""
        some = f"SELECT position FROM events WHERE {condition} LIMIT {_ROWS_A_PURGE}"
        query = f"""DELETE FROM events WHERE position IN ({some})
            RETURNING position, user_id, item_id, type, time, weight, event_id"""
        deleted = {position: Event(*event) for position, *event in self._run(query, values)}
        kept = (_event_fingerprints(event, event.time >= dated_from) for event in deleted.values())
        self._insert("deleted_events", [*zip(chain(*kept))], "DO NOTHING")
        return [*deleted]

    def _retract(self, events: Sequence[int]) -> None:
        passed = self._position - RECENT_EVENTS
        self._run("DELETE FROM retracted WHERE event <= ?", (passed,))
        if recent := [it for it in events if it > passed]:
            position = self._person_position = self._next()
            self._insert("retracted", [(it, position) for it in recent], "DO NOTHING")

    def _next(self) -> int:
        self._position += 1
        return self._position

    def _settle_types(
        self, subject: Subject, batch: Sequence[Mapping[str, Any]], released: ReleaseSchema
    ) -> FieldTypes:
        """Check the batch's values. Inside the transaction, no two workers can disagree."""
        before = current_types(subject, released, read_written_types(self._db))
        types = dict(before)
        for number, fields in enumerate(batch):
            check_fields(fields, types, f"{subject}[{number}]")
        changed = [(subject, *field, self._position) for field in types.items() - before.items()]
        update = _assignments("type", "position")
        self._insert("fields", changed, f"(subject, name) DO UPDATE SET {update}")
        return types

    def _overwrite(
        self, owner: str, stored: dict[str, WrittenValue], new: Mapping[str, Any], types: FieldTypes
    ) -> list[int]:
        """Returns the fingerprints of the written values that were replaced."""
        superseded = []
        for name, value in new.items():
            if name in types:  # Clearing a field that nothing has does nothing.
                kind = kind_of(types[name])
                if name in stored and stored[name].value != value:
                    superseded.append(value_fingerprint(owner, name, stored[name].value, kind))
                stored[name] = WrittenValue(
                    value, self._position, self._time, kind, is_checked=True
                )
        return superseded

    def _remember(self, superseded: list[int]) -> None:
        if superseded:
            row = self._position, self._time, pack(superseded)
            self._insert("superseded", [row], "DO NOTHING")

    def _group(self, user_id: str) -> list[StoredUser]:
        """The user that an id stands for, and then that user's aliases."""
        digest = self._digest(user_id)
        query = "SELECT state FROM people WHERE owner = (SELECT owner FROM people WHERE digest = ?)"
        group = [unpack_user(it) for (it,) in self._run(query, (digest,))]
        group = group or [StoredUser(digest, digest)]
        next(it for it in group if it.digest == digest).id = user_id
        return sorted(group, key=lambda it: it.digest != it.owner)

    def _adopt(self, owner: StoredUser, alias: str) -> list[StoredUser]:
        adopted = self._group(alias)
        if adopted[0].id != alias:
            raise InputError(
                f"`aliases` names {alias!r}, which is an alias of another user already. "
                "Give a visitor a new id when a user logs out."
            )
        for name, written in adopted[0].fields.items():  # To the owner, they are written now.
            owner.fields.setdefault(name, replace(written, position=self._position))
        owner.follows += adopted[0].follows
        for member in adopted:
            member.owner, member.fields, member.follows = owner.digest, {}, []
        return adopted

    def _save(self, people: Sequence[tuple[StoredUser, str | None]]) -> None:
        """Each with the id whose events are to be purged, if any."""
        rows = [(it.digest, it.owner, purging, pack(it)) for it, purging in people]
        unfinished = "purging = coalesce(excluded.purging, people.purging)"
        self._insert(
            "people", rows, f"(digest) DO UPDATE SET {_assignments('owner', 'state')}, {unfinished}"
        )

    def _select(self, query: str, keys: Sequence[Any]) -> Iterator[Row]:
        """Run a query whose {} stands for a list of keys."""
        for chunk in chunks(keys):
            yield from self._run(query.format(marks(len(chunk))), chunk)

    def _insert(self, table: str, rows: Sequence[Row], on_conflict: str) -> None:
        """Many rows a statement: each statement gives up the GIL, and may wait to get it back."""
        for chunk in chunks(rows):
            values = marks(len(chunk), len(chunk[0]))
            flat = [value for row in chunk for value in row]
            self._run(f"INSERT INTO {table} VALUES {values} ON CONFLICT {on_conflict}", flat)


def _event_fingerprints(event: Event, with_time: bool) -> list[int]:
    """Of what a retry repeats: the id or the time, each with the user, item and type."""
    keys = filter(None, (event.id, with_time and event.time))
    return [fingerprint(key, *event[:3]) for key in keys]


def _start_of_new_history(tombstone: StoredUser) -> int:
    """The second of the erasure counts as after it, since many clients send whole seconds."""
    return tombstone.erased_time // times.SECOND * times.SECOND


def _assignments(*columns: str) -> str:
    return ", ".join(f"{column} = excluded.{column}" for column in columns)
