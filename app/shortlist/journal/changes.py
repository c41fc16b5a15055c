"""The one call that precedes each batch: what has changed, and what these users have done."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import NamedTuple

from shortlist.journal.database import HEAD, Database, Row, Statement, marks, read_head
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
EVENTS_A_READ = 500
"""For one user. A longer history comes in slices, so that it holds up nobody else."""

_ITEMS = "SELECT state FROM items WHERE position > ? ORDER BY position"
_RECENT = """SELECT position, user_id, item_id, type, time, weight FROM events
    WHERE position > ? AND position <= ? ORDER BY position"""
_RECENT_TO_HEAD = f"""SELECT position, user_id, item_id, type, time, weight FROM events
    WHERE position > ? AND position > (SELECT position - {RECENT_EVENTS} FROM head)
    ORDER BY position"""
_RETRACTED = "SELECT event FROM retracted WHERE position > ?"
_OWN = f"""SELECT * FROM (SELECT user_id, position, item_id, type, time, weight FROM events
    WHERE user_id = ? AND position > ? ORDER BY position LIMIT {EVENTS_A_READ}) AS own"""
_USERS_A_STATEMENT = 64


class JournalPosition(NamedTuple):
    """How far a reader has read, and the users that it is about to answer."""

    absorbed: int
    """The position up to which the reader's release holds the journal."""
    known: int
    """The position up to which the reader has items and trends."""
    users: Collection[str]
    known_of: Callable[[str], int]
    """The position up to which it has a user's events."""


class Changes(NamedTuple):
    """What was written after a JournalPosition."""

    head: Head
    items: list[StoredItem]
    recent: list[Row]
    """position, user, item, type, time, weight"""
    retracted: list[int]
    """The positions of recent events that have been erased."""
    people: Mapping[str, list[StoredUser]]
    """For each user asked about that has a record: its owner's, and all that owner's aliases'."""
    events: Mapping[str, list[Row]]
    """For those users and aliases: user, position, item, type, time, weight."""


def read_changes(db: Database, identity: str, since: JournalPosition) -> Changes:
    if db.is_remote:
        return _read_at_once(db, identity, since)
    absorbed, known, users, known_of = since
    head = read_head(db)
    if head.position == known == absorbed and not head.person_position:
        return Changes(head, [], [], [], {}, {})

    # What is written after `head` may be read too, and is then read again the next time.
    digests = {user_digest(identity, user): user for user in users} if head.person_position else {}
    recent_span = max(known, head.position - RECENT_EVENTS), head.position
    wanted = [
        (_ITEMS, (known,)) if head.item_position > known else None,
        (_RECENT, recent_span) if head.position > known else None,
        (_RETRACTED, (known,)) if head.person_position > known else None,
        _people(digests) if digests else None,
    ]
    answers = iter(db.read([*filter(None, wanted), *_events(users, known_of)]))
    results = [next(answers) if it else [] for it in wanted]
    return _as_changes(db, since, head, digests, [*results, *answers])


def _read_at_once(db: Database, identity: str, since: JournalPosition) -> Changes:
    """Asking what has changed first would spare a few look-ups, and cost a second round trip."""
    digests = {user_digest(identity, user): user for user in since.users}
    newer = [(sql, (since.known,)) for sql in (_ITEMS, _RECENT_TO_HEAD, _RETRACTED)]
    own = _events(since.users, since.known_of)
    (head,), *results = db.read([(HEAD, ()), *newer, _people(digests or [""]), *own])
    return _as_changes(db, since, Head(*head), digests, results)


def _as_changes(
    db: Database,
    since: JournalPosition,
    head: Head,
    digests: Mapping[str, str],
    answers: list[list[Row]],
) -> Changes:
    """Users with aliases take one more read, for those aliases' events."""
    _, _, users, known_of = since
    items, recent, retracted, members, *results = answers
    people = defaultdict(list)
    for digest, state in members:
        people[digests[digest]].append(unpack_user(state))

    if others := {it.id for group in people.values() for it in group if it.id} - {*users}:
        results += db.read(_events(others, known_of))
    events = defaultdict(list)
    for rows in results:
        for row in rows:
            events[row[0]].append(row)
    states = [unpack_item(state) for (state,) in items]
    return Changes(head, states, recent, [it for (it,) in retracted], people, events)


def _people(digests: Collection[str]) -> Statement:
    query = f"""SELECT asked.digest, member.state FROM people asked
        JOIN people member ON member.owner = asked.owner
        WHERE asked.digest IN ({marks(len(digests))})"""
    return query, [*digests]


def _events(users: Collection[str], known_of: Callable[[str], int]) -> list[Statement]:
    pairs = [it for user in users for it in (user, known_of(user))]
    step = 2 * _USERS_A_STATEMENT
    chunks = (pairs[at : at + step] for at in range(0, len(pairs), step))
    return [(_own_events_of(len(chunk) // 2), chunk) for chunk in chunks]


@cache
def _own_events_of(count: int) -> str:
    return " UNION ALL ".join([_OWN] * count)
