"""The one call that precedes each batch: what has changed, and what these users have done."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import NamedTuple

from shortlist.journal.database import Row, Statement, marks
from shortlist.journal.entries import Head, ItemState, PersonState, unpack_item, unpack_person
from shortlist.journal.opening import HEAD, Journal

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


class Question(NamedTuple):
    absorbed: int
    """The position up to which the asker's release holds the journal."""
    known: int
    """The position up to which the asker has items and trends."""
    users: Collection[str]
    known_of: Callable[[str], int]
    """The position up to which it has a user's events."""


class Update(NamedTuple):
    head: Head
    items: list[ItemState]
    recent: list[Row]
    """position, user, item, type, time, weight"""
    retracted: list[int]
    """The positions of recent events that have been erased."""
    people: Mapping[str, list[PersonState]]
    """For each user asked about that has a record: its owner's, and all that owner's aliases'."""
    events: Mapping[str, list[Row]]
    """For those users and aliases: user, position, item, type, time, weight."""


def read(journal: Journal, question: Question) -> Update:
    if journal.db.is_remote:
        return _read_at_once(journal, question)
    absorbed, known, users, known_of = question
    head = journal.head()
    if head.position == known == absorbed and not head.person_position:
        return Update(head, [], [], [], {}, {})

    # What is written after `head` may be read too, and is then read again the next time.
    digests = {journal.digest(it): it for it in users} if head.person_position else {}
    recent_span = max(known, head.position - RECENT_EVENTS), head.position
    wanted = [
        (_ITEMS, (known,)) if head.item_position > known else None,
        (_RECENT, recent_span) if head.position > known else None,
        (_RETRACTED, (known,)) if head.person_position > known else None,
        _people(digests) if digests else None,
    ]
    answers = iter(journal.db.read([*filter(None, wanted), *_events(users, known_of)]))
    results = [next(answers) if it else [] for it in wanted]
    return _update(journal, question, head, digests, [*results, *answers])


def _read_at_once(journal: Journal, question: Question) -> Update:
    """Asking what has changed first would spare a few look-ups, and cost a second round trip."""
    digests = {journal.digest(it): it for it in question.users}
    since = [(sql, (question.known,)) for sql in (_ITEMS, _RECENT_TO_HEAD, _RETRACTED)]
    own = _events(question.users, question.known_of)
    (head,), *results = journal.db.read([(HEAD, ()), *since, _people(digests or [""]), *own])
    return _update(journal, question, Head(*head), digests, results)


def _update(
    journal: Journal,
    question: Question,
    head: Head,
    digests: Mapping[str, str],
    answers: list[list[Row]],
) -> Update:
    """Users with aliases take one more read, for those aliases' events."""
    _, _, users, known_of = question
    items, recent, retracted, members, *results = answers
    people = defaultdict(list)
    for digest, state in members:
        people[digests[digest]].append(unpack_person(state))

    if others := {it.id for group in people.values() for it in group if it.id} - {*users}:
        results += journal.db.read(_events(others, known_of))
    events = defaultdict(list)
    for rows in results:
        for row in rows:
            events[row[0]].append(row)
    states = [unpack_item(state) for (state,) in items]
    return Update(head, states, recent, [it for (it,) in retracted], people, events)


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
