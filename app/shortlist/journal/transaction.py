"""The journal's writes, each as the SQL statements that it runs inside a transaction."""

import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from msgspec.structs import replace

from shortlist.journal.attribution import Roles
from shortlist.journal.changes import RECENT_EVENTS, read_tombstones
from shortlist.journal.database import Database, insert, marks, read_head, select_in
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
    Login,
    LoginRefusal,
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
from shortlist.journal.totals import DailyTotals
from shortlist_index import times
from shortlist_index.catalogue.values import Subject, as_list, kind_of
from shortlist_index.errors import InputError

MAX_NEW_EVENT_TYPES = 100
"""Between two builds, of those that no release, preset or config knows."""
MAX_EVENT_TYPES = 5000
MAX_FOLLOWS = 10_000
MAX_ALIASES = 100

_ROWS_PER_PURGE = 2000
_COUNT_UNWIPED = "UPDATE head SET unwiped = unwiped + 1"


class Transaction:
    """The writes of one commit. Each takes the next positions."""

    def __init__(self, db: Database, identity: str) -> None:
        self._db, self._run, self._identity = db, db.run, identity
        self._digest = partial(user_digest, identity)
        self._position, self._item_position, self._person_position = read_head(db)
        self._time = times.now()
        self._totals = DailyTotals(db, identity)

    def finish(self) -> int:
        """Returns the journal's new position."""
        self._totals.save()
        self._run(
            "UPDATE head SET position = ?, item_position = ?, person_position = ?",
            (self._position, self._item_position, self._person_position),
        )
        return self._position

    def skip_to(self, position: int) -> None:
        self._position = max(self._position, position)

    def add_events(self, events: Sequence[Event], received: int, schema: ReleaseSchema) -> int:
        """Store the events that are not retries, and return their number.

        `received` is the time that the server gave to the events that came with none.
        """
        self._register_event_types({event.type for event in events}, schema)
        events = self._without_deleted(self._without_erased(events, received), received)
        rows = [
            (position, *event[:-2], event.id and fingerprint(event.id, *event[:3]), *event[-2:])
            for position, event in enumerate(events, self._position + 1)
        ]
        insert(self._db, "events", rows, "DO NOTHING")
        stored = "SELECT count(*), max(position) FROM events WHERE position > ?"
        ((count, last),) = self._run(stored, (self._position,))
        self._position = last or self._position
        return count

    def put_items(self, writes: Sequence[ItemWrite], schema: ReleaseSchema) -> None:
        """Merge each write into its item. A deletion also clears every field."""
        position = self._item_position = self._next_position()
        types = self._check_types("items", [write.fields for write in writes], schema)
        packed = select_in(
            self._db, "SELECT state FROM items WHERE id IN ({})", [write.id for write in writes]
        )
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
        insert(self._db, "items", rows, "(id) DO UPDATE SET " + _assignments("position", "state"))
        self._record_superseded(superseded)

    def put_users(self, writes: Sequence[UserWrite], schema: ReleaseSchema) -> None:
        self._person_position = self._next_position()
        types = self._check_types("users", [write.fields for write in writes], schema)
        self._record_superseded([*chain(*(self._change_user(write, types) for write in writes))])

    def is_alias(self, user_id: str) -> bool:
        return self._group(user_id)[0].digest != self._digest(user_id)

    def add_login(self, login: Login) -> LoginRefusal | None:
        """Add an alias, or say why not. A refusal leaves the rest of the transaction standing."""
        group, adopted = self._group(login.user), self._group(login.alias)
        if any(login.time < _start_of_new_history(member) for member in (*group, *adopted)):
            return "erased"
        if adopted[0].digest == group[0].digest:
            return None
        follows = {*group[0].follows, *adopted[0].follows}
        is_too_many = len(group) + len(adopted) - 1 > MAX_ALIASES or len(follows) > MAX_FOLLOWS
        if is_too_many or adopted[0].id != login.alias:
            return "alias_refused"
        self._person_position = self._next_position()
        self._change_user(UserWrite(login.user, {}, [], [], [login.alias]), {})
        return None

    def add_exposures(self, exposures: Sequence[tuple[Exposure, int]]) -> None:
        """Each comes with its user's `erased_position`, and is dropped after a newer erasure."""
        erased = read_tombstones(
            self._db, self._identity, {exposure.user for exposure, _ in exposures}
        )
        kept = [
            exposure
            for exposure, position in exposures
            if position == (erased[exposure.user].erased_position if exposure.user in erased else 0)
        ]
        insert(self._db, "exposures", kept, "DO NOTHING")

    def erase(self, user_id: str) -> None:
        """Leave tombstones, which hide the past at once. `purge` then removes it."""
        position = self._person_position = self._next_position()
        group = self._group(user_id)
        tombstones = [
            (StoredUser(user.digest, user.digest, None, {}, [], position, self._time), user.id)
            for user in group
        ]
        self._save(tombstones)
        self._totals.remove_user(group[0].digest)
        ids = [user.id for user in group]
        self._run(f"DELETE FROM exposures WHERE user_id IN ({marks(len(ids))})", ids)
        self._run(_COUNT_UNWIPED)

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
                FROM exposures WHERE time < ? LIMIT {_ROWS_PER_PURGE}) RETURNING 1""",
            (before,),
        )
        if deleted:
            self._run(_COUNT_UNWIPED)
        return bool(deleted)

    def count_events(self, roles: Roles, limit: int) -> int | None:
        return self._totals.count(roles, self._position, limit)

    def count_again(self, roles: Roles) -> None:
        self._totals.start_again(roles)

    def forget_superseded(self, before: int) -> None:
        self._run("DELETE FROM superseded WHERE time < ?", (before,))

    def note_wiped(self, owed: int) -> None:
        """Clear the count of unwiped deletions, unless it has grown since it was read."""
        self._run("UPDATE head SET unwiped = 0 WHERE unwiped = ?", (owed,))

    def _register_event_types(self, names: set[str], schema: ReleaseSchema) -> None:
        if not (unknown := {name for name in names if name not in schema.event_types}):
            return
        first_written = dict[str, int](self._run("SELECT name, position FROM event_types"))
        if not (new := unknown - first_written.keys()):
            return
        since_build = sum(position > schema.position for position in first_written.values())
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
        insert(self._db, "event_types", [(name, self._position + 1) for name in new], "DO NOTHING")

    def _without_erased(self, events: Sequence[Event], received: int) -> Sequence[Event]:
        """An event that is dated before its user's erasure belongs to the past that was erased."""
        if not self._person_position:
            return events
        erased = read_tombstones(
            self._db, self._identity, {event.user for event in events if event.time != received}
        )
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
        deleted = {found for (found,) in select_in(self._db, query, [*chain(*fingerprints)])}
        pairs = zip(events, fingerprints, strict=True)
        return [event for event, own in pairs if deleted.isdisjoint(own)]

    def _delete_events(self, condition: str, values: Sequence[Any], dated_from: int) -> list[int]:
        """Delete some matching events, and return their positions.

        Fingerprints stay behind so that retries are recognised: one for each event's id, and one
        for its time if that is `dated_from` or later.
        """
        some = f"SELECT position FROM events WHERE {condition} LIMIT {_ROWS_PER_PURGE}"
        query = f"""DELETE FROM events WHERE position IN ({some})
            RETURNING position, user_id, item_id, type, time, weight, event_id, request_id"""
        deleted = {position: Event(*event) for position, *event in self._run(query, values)}
        kept = (_event_fingerprints(event, event.time >= dated_from) for event in deleted.values())
        insert(self._db, "deleted_events", [*zip(chain(*kept))], "DO NOTHING")
        self._totals.remove(deleted)
        return [*deleted]

    def _retract(self, events: Sequence[int]) -> None:
        """Tell the workers to take these deleted events out of their live trends."""
        window_start = self._position - RECENT_EVENTS
        self._run("DELETE FROM retracted WHERE event <= ?", (window_start,))
        if recent := [event for event in events if event > window_start]:
            position = self._person_position = self._next_position()
            insert(self._db, "retracted", [(event, position) for event in recent], "DO NOTHING")

    def _next_position(self) -> int:
        self._position += 1
        return self._position

    def _check_types(
        self, subject: Subject, batch: Sequence[Mapping[str, Any]], schema: ReleaseSchema
    ) -> FieldTypes:
        """Check the batch's values. Inside the transaction, no two workers can disagree."""
        before = current_types(subject, schema, read_written_types(self._db))
        types = dict(before)
        for number, fields in enumerate(batch):
            check_fields(fields, types, f"{subject}[{number}]")
        changed = [(subject, *field, self._position) for field in types.items() - before.items()]
        update = _assignments("type", "position")
        insert(self._db, "fields", changed, f"(subject, name) DO UPDATE SET {update}")
        return types

    def _overwrite(
        self, owner: str, stored: dict[str, WrittenValue], new: Mapping[str, Any], types: FieldTypes
    ) -> list[int]:
        """Returns the fingerprints of the written values that were replaced."""
        superseded = []
        for name, value in new.items():
            if name in types:  # Clearing a field that nothing has does nothing.
                kind = kind_of(types[name])
                value = as_list(value) if kind == "list" else value
                if name in stored and stored[name].value != value:
                    superseded.append(value_fingerprint(owner, name, stored[name].value, kind))
                stored[name] = WrittenValue(
                    value, self._position, self._time, kind, is_checked=True
                )
        return superseded

    def _record_superseded(self, superseded: list[int]) -> None:
        if superseded:
            row = self._position, self._time, pack(superseded)
            insert(self._db, "superseded", [row], "DO NOTHING")

    def _group(self, user_id: str) -> list[StoredUser]:
        """The user that an id stands for, and then that user's aliases."""
        digest = self._digest(user_id)
        query = "SELECT state FROM people WHERE owner = (SELECT owner FROM people WHERE digest = ?)"
        group = [unpack_user(state) for (state,) in self._run(query, (digest,))]
        group = group or [StoredUser(digest, digest)]
        next(member for member in group if member.digest == digest).id = user_id
        return sorted(group, key=lambda member: member.digest != member.owner)

    def _change_user(self, write: UserWrite, types: FieldTypes) -> list[int]:
        """Returns the fingerprints of the written values that were replaced."""
        owner, *aliases = self._group(write.id)
        owner.salt = owner.salt or secrets.token_hex(8)
        superseded = self._overwrite(owner.salt, owner.fields, write.fields, types)
        for alias in write.aliases:
            if self._digest(alias) not in {member.digest for member in (owner, *aliases)}:
                aliases += self._add_alias(owner, alias)
        unfollowed = set(write.unfollow)
        followed = dict.fromkeys([*owner.follows, *write.follow])
        owner.follows = [name for name in followed if name not in unfollowed]
        if len(owner.follows) > MAX_FOLLOWS or len(aliases) > MAX_ALIASES:
            raise InputError(
                f"User {write.id!r} would pass the limit of {MAX_FOLLOWS:,} follows, or that "
                f"of {MAX_ALIASES} aliases."
            )
        self._save([(member, None) for member in (owner, *aliases)])
        return superseded

    def _add_alias(self, owner: StoredUser, alias: str) -> list[StoredUser]:
        adopted = self._group(alias)
        if adopted[0].id != alias:
            raise InputError(
                f"`aliases` names {alias!r}, which is an alias of another user already. "
                "Give a visitor a new id when a user logs out."
            )
        for name, written in adopted[0].fields.items():  # To the owner, they are written now.
            owner.fields.setdefault(name, replace(written, position=self._position))
        owner.follows += adopted[0].follows
        self._totals.join_users(owner.digest, adopted[0].digest)
        for member in adopted:
            member.owner, member.fields, member.follows = owner.digest, {}, []
        return adopted

    def _save(self, users: Sequence[tuple[StoredUser, str | None]]) -> None:
        """Store users. Each comes with the id whose events are to be purged, or None."""
        rows = [(user.digest, user.owner, purging, pack(user)) for user, purging in users]
        unfinished = "purging = coalesce(excluded.purging, people.purging)"
        insert(
            self._db,
            "people",
            rows,
            f"(digest) DO UPDATE SET {_assignments('owner', 'state')}, {unfinished}",
        )


def _event_fingerprints(event: Event, with_time: bool) -> list[int]:
    """Hashes that identify a retry: the id or the time, each with the user, item and type."""
    keys = filter(None, (event.id, with_time and event.time))
    return [fingerprint(key, *event[:3]) for key in keys]


def _start_of_new_history(tombstone: StoredUser) -> int:
    """The second of the erasure counts as after it, since many clients send whole seconds."""
    return tombstone.erased_time // times.SECOND * times.SECOND


def _assignments(*columns: str) -> str:
    return ", ".join(f"{column} = excluded.{column}" for column in columns)
