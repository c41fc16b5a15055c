"""The journal's queries for experiments: who was exposed, and what they did next."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec

from shortlist.journal.database import Row, chunks, in_slices, marks, select_in
from shortlist.journal.journal import Journal
from shortlist.journal.records import unpack_user

_SOME_EXPOSURES = """SELECT user_id, variant, position, time, took_ms, is_slow FROM exposures
    WHERE design = ? AND user_id > ? ORDER BY user_id LIMIT 5000"""
_SOME_JOINED = """SELECT digest, state FROM people WHERE digest > ?
    AND (digest <> owner OR EXISTS (SELECT 1 FROM people member
        WHERE member.owner = people.digest AND member.digest <> member.owner))
    ORDER BY digest LIMIT 5000"""
_unpack_ids = msgspec.msgpack.Decoder(list[str]).decode

Since = tuple[int, str, int, int]
"""A key of the caller's, a user, and the position and time of their exposure."""


class FirstAnswer(NamedTuple):
    """The columns of an Exposure that a report reads for every user."""

    user: str
    variant: str
    position: int
    time: int
    took_ms: float
    is_slow: int


def first_exposed(journal: Journal, user_ids: Collection[str]) -> dict[tuple[str, str], int]:
    """The time of each id's first exposure, by experiment and id."""
    query = """SELECT experiment, user_id, min(time) FROM exposures WHERE user_id IN ({})
        GROUP BY experiment, user_id"""
    results = journal.db.read(
        [(query.format(marks(len(chunk))), chunk) for chunk in chunks([*user_ids])]
    )
    return {(name, user_id): time for rows in results for name, user_id, time in rows}


def exposures_to(journal: Journal, design: str) -> list[FirstAnswer]:
    return [*map(FirstAnswer._make, in_slices(journal.db, _SOME_EXPOSURES, design))]


def ids_of_joined_users(journal: Journal) -> dict[str, list[str]]:
    """For each id of a user who has aliases, all that user's ids."""
    by_owner = defaultdict(list)
    for _, state in in_slices(journal.db, _SOME_JOINED):
        if (user := unpack_user(state)).id:
            by_owner[user.owner].append(user.id)
    return {user_id: ids for ids in by_owner.values() for user_id in ids}


def count_events(journal: Journal, since: Sequence[Since]) -> Iterator[Row]:
    """Count users' events after an exposure, as rows of (key, type, request id, count)."""
    query = "SELECT number, type, request_id, count(*) {} GROUP BY number, type, request_id"
    return _after_exposure(journal, query, since)


def events_of_types(
    journal: Journal, since: Sequence[Since], types: Collection[str]
) -> Iterator[Row]:
    """Users' events after an exposure, as rows of (key, item, position, time, type, value)."""
    query = f"""SELECT number, item_id, events.position, events.time, type, value {{}}
        WHERE type IN ({marks(len(types))})"""
    return _after_exposure(journal, query, since, *types)


def _after_exposure(
    journal: Journal, query: str, since: Sequence[Since], *parameters: str
) -> Iterator[Row]:
    """Run a query whose {} stands for the FROM clause."""
    joined = """FROM since JOIN events ON events.user_id = since.user_id
        AND events.position > since.position AND events.time >= since.time"""
    for chunk in chunks(since):
        given = f"WITH since (number, user_id, position, time) AS (VALUES {marks(len(chunk), 4)})"
        yield from journal.db.run(f"{given} {query.format(joined)}", [*chain(*chunk), *parameters])


def items_first_shown(journal: Journal, design: str, user_ids: Sequence[str]) -> set[str]:
    query = "SELECT head FROM exposures WHERE design = ? AND user_id IN ({})"
    rows = select_in(journal.db, query, user_ids, design)
    return {item for (head,) in rows for item in _unpack_ids(head)}
