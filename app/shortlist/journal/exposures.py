"""Reading who was exposed to an experiment, and what they did next."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import msgspec

from shortlist.journal.database import Row, chunks, in_slices, marks
from shortlist.journal.journal import Journal
from shortlist.journal.records import unpack_user

_SOME_EXPOSURES = """SELECT user_id, variant, position, time, took_ms, is_slow FROM exposures
    WHERE design = ? AND user_id > ? ORDER BY user_id LIMIT 5000"""
_SOME_JOINED = """SELECT digest, state FROM people WHERE digest > ?
    AND (digest <> owner OR EXISTS (SELECT 1 FROM people member
        WHERE member.owner = people.digest AND member.digest <> member.owner))
    ORDER BY digest LIMIT 5000"""
_unpack_ids = msgspec.msgpack.Decoder(list[str]).decode


def first_exposed(journal: Journal, user_ids: Collection[str]) -> dict[tuple[str, str], int]:
    """The time of each id's first exposure, by experiment and id."""
    query = """SELECT experiment, user_id, min(time) FROM exposures WHERE user_id IN ({})
        GROUP BY experiment, user_id"""
    results = journal.db.read([(query.format(marks(len(it))), it) for it in chunks([*user_ids])])
    return {(name, user_id): time for rows in results for name, user_id, time in rows}


def exposures_to(journal: Journal, design: str) -> Iterator[Row]:
    """user, variant, position, time, took_ms, is_slow"""
    return in_slices(journal.db, _SOME_EXPOSURES, design)


def ids_of_joined_users(journal: Journal) -> dict[str, list[str]]:
    """For each id of a user who has aliases, all that user's ids."""
    by_owner = defaultdict(list)
    for _, state in in_slices(journal.db, _SOME_JOINED):
        if (person := unpack_user(state)).id:
            by_owner[person.owner].append(person.id)
    return {it: ids for ids in by_owner.values() for it in ids}


def count_events(journal: Journal, since: Sequence[tuple[int, str, int, int]]) -> Iterator[Row]:
    """From (key, user, position, time): key, type, request id, and their count after both."""
    for chunk in chunks(since):
        query = f"""WITH since (number, user_id, position, time) AS (VALUES {marks(len(chunk), 4)})
            SELECT number, type, request_id, count(*) FROM since
            JOIN events ON events.user_id = since.user_id
                AND events.position > since.position AND events.time >= since.time
            GROUP BY number, type, request_id"""
        yield from journal.db.run(query, [value for row in chunk for value in row])


def items_first_shown(journal: Journal, design: str, user_ids: Sequence[str]) -> set[str]:
    query = "SELECT head FROM exposures WHERE design = ? AND user_id IN ({})"
    return {
        item
        for chunk in chunks(user_ids)
        for (head,) in journal.db.run(query.format(marks(len(chunk))), [design, *chunk])
        for item in _unpack_ids(head)
    }
