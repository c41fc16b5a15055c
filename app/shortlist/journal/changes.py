"""The read that precedes each batch: what has changed, and what the batch's users have done."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import NamedTuple

from shortlist.journal.database import HEAD, Database, Row, Statement, marks, read_head, select_in
from shortlist.journal.records import (
    Head,
    StoredItem,
    StoredUser,
    unpack_item,
    unpack_user,
    user_digest,
)

RECENT_EVENTS = 20_000
"""How many of the latest positions count towards live trends."""
EVENTS_PER_READ = 500
"""The limit for one user. A longer history takes several reads, so it holds up nobody else."""
EVENTS_PER_SLICE = 125
"""How many events a read adds to the trends, of a large write that has not returned yet."""
LONG_HISTORY = 20_000
"""A history of this many events takes so long to read that it is read before it is asked for."""

_MAX_SAMPLES, _HITS_PER_LONG_HISTORY = 2000, 5
_MAX_LONG_HISTORIES, _MAX_EVENTS_READ_AHEAD = 3, 2_000_000

_ITEMS = "SELECT state FROM items WHERE position > ? ORDER BY position"
_RECENT = """SELECT position, user_id, item_id, type, time, weight, rating FROM events
    WHERE position > ? AND position <= ? ORDER BY position"""
_RECENT_TO_HEAD = f"""SELECT position, user_id, item_id, type, time, weight, rating FROM events
    WHERE position > ? AND position > (SELECT position - {RECENT_EVENTS} FROM head)
    ORDER BY position"""
_RETRACTED = "SELECT event FROM retracted WHERE position > ?"
_OWN_EVENTS = f"""SELECT * FROM (SELECT user_id, position, item_id, type, time, weight, rating
    FROM events WHERE user_id = ? AND position > ?
    ORDER BY position LIMIT {EVENTS_PER_READ}) AS own"""
_USERS_PER_STATEMENT = 64


class JournalPosition(NamedTuple):
    """How far a View has read the journal, and the users whose events it needs next."""

    absorbed: int
    """The position up to which the reader's release holds the journal."""
    applied: int
    """The position up to which the reader has items and erasures."""
    counted: int | None
    """The position up to which it has counted events as trends. None before its first read."""
    users: Collection[str]
    applied_for: Callable[[str], int]
    """Gives the position up to which the reader has one user's events."""


class Changes(NamedTuple):
    """What was written after a JournalPosition."""

    head: Head
    counted: int
    """The position at which `recent` ends. It lags the head only while a large write lasts."""
    items: list[StoredItem]
    recent: list[Row]
    """position, user, item, type, time, weight, rating"""
    retracted: list[int]
    """The positions of recent events that have been erased."""
    user_groups: Mapping[str, list[StoredUser]]
    """For each user of the batch who has a record: the owner's record, and its aliases'."""
    events: Mapping[str, list[Row]]
    """For those users and aliases: user, position, item, type, time, weight, rating."""


def read_tombstones(db: Database, identity: str, user_ids: Iterable[str]) -> dict[str, StoredUser]:
    """The records of those users who have ever been erased, by id."""
    id_of = {user_digest(identity, user_id): user_id for user_id in user_ids}
    rows = select_in(db, "SELECT state FROM people WHERE digest IN ({})", [*id_of])
    users = (unpack_user(state) for (state,) in rows)
    return {id_of[user.digest]: user for user in users if user.erased_position}


def read_long_histories(db: Database, since: int, until: int) -> list[str]:
    """Estimate from a sample of the positions, since a count would read every event."""
    span = range(since + 1, until + 1)
    samples = min(len(span) * _HITS_PER_LONG_HISTORY // LONG_HISTORY, _MAX_SAMPLES)
    positions = random.Random(0).sample(span, samples)
    rows = select_in(db, "SELECT user_id FROM events WHERE position IN ({})", positions)
    users, events = list[str](), 0
    for (user_id,), hits in Counter(rows).most_common(_MAX_LONG_HISTORIES):
        own = hits * len(span) // samples
        if hits >= _HITS_PER_LONG_HISTORY and events + own <= _MAX_EVENTS_READ_AHEAD:
            users, events = [*users, user_id], events + own
    return users


def read_changes(
    db: Database, identity: str, since: JournalPosition, required: int | None
) -> Changes:
    """`required` is the position that `recent` must reach, or None if the database is remote."""
    if required is None:
        return _read_at_once(db, identity, since)
    absorbed, applied, counted, users, applied_for = since
    head = read_head(db)
    if head.position == absorbed and not head.person_position:
        return Changes(head, absorbed, [], [], [], {}, {})

    if counted is None:
        counted, until = applied, head.position
    else:
        until = min(max(required, counted + EVENTS_PER_SLICE), head.position)
    # What is written after `head` may be read too, and is then read again the next time.
    digests = {user_digest(identity, user): user for user in users} if head.person_position else {}
    wanted = [
        (_ITEMS, (applied,)) if head.item_position > applied else None,
        (_RECENT, (max(counted, until - RECENT_EVENTS), until)) if until > counted else None,
        (_RETRACTED, (applied,)) if head.person_position > applied else None,
        _user_groups(digests) if digests else None,
    ]
    answers = iter(db.read([*filter(None, wanted), *_events(users, applied_for)]))
    results = [next(answers) if statement else [] for statement in wanted]
    return _as_changes(db, since, head, until, digests, [*results, *answers])


def _read_at_once(db: Database, identity: str, since: JournalPosition) -> Changes:
    """Read everything in one round trip. Checking the head first would take a second one."""
    digests = {user_digest(identity, user): user for user in since.users}
    newer = [(sql, (since.applied,)) for sql in (_ITEMS, _RECENT_TO_HEAD, _RETRACTED)]
    own = _events(since.users, since.applied_for)
    (head,), *results = db.read([(HEAD, ()), *newer, _user_groups(digests or [""]), *own])
    return _as_changes(db, since, Head(*head), head[0], digests, results)


def _as_changes(
    db: Database,
    since: JournalPosition,
    head: Head,
    counted: int,
    digests: Mapping[str, str],
    answers: list[list[Row]],
) -> Changes:
    """Users with aliases take one more read, for those aliases' events."""
    *_, users, applied_for = since
    items, recent, retracted, members, *results = answers
    groups = defaultdict(list)
    for digest, state in members:
        groups[digests[digest]].append(unpack_user(state))

    if others := {member.id for group in groups.values() for member in group if member.id} - {
        *users
    }:
        results += db.read(_events(others, applied_for))
    events = defaultdict(list)
    for rows in results:
        for row in rows:
            events[row[0]].append(row)
    states = [unpack_item(state) for (state,) in items]
    positions = [position for (position,) in retracted]
    return Changes(head, counted, states, recent, positions, groups, events)


def _user_groups(digests: Collection[str]) -> Statement:
    query = f"""SELECT asked.digest, member.state FROM people asked
        JOIN people member ON member.owner = asked.owner
        WHERE asked.digest IN ({marks(len(digests))})"""
    return query, [*digests]


def _events(users: Collection[str], applied_for: Callable[[str], int]) -> list[Statement]:
    pairs = [value for user in users for value in (user, applied_for(user))]
    step = 2 * _USERS_PER_STATEMENT
    chunks = (pairs[start : start + step] for start in range(0, len(pairs), step))
    return [(_own_events_of(len(chunk) // 2), chunk) for chunk in chunks]


@cache
def _own_events_of(count: int) -> str:
    return " UNION ALL ".join([_OWN_EVENTS] * count)
