"""Direct SQLite access to the journal: a baseline for writes, and a fast way to fill one."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from time import perf_counter, time_ns

from benchmarks.harness.workload import ITEM_PREFIX, USER_PREFIX, USERS
from shortlist.journal.attribution import Roles

JOURNAL = "journal.sqlite"
HEAVY_USER = "heavy"
HEAVY_ONE_IN = 20

_BY_USER = "SELECT sql FROM sqlite_master WHERE name = 'events_by_user'"
_FILL = f"""
    WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < :count)
    INSERT INTO events (position, user_id, item_id, type, time, weight)
    SELECT n,
        iif(n % {HEAVY_ONE_IN},
            '{USER_PREFIX}' || ((n - n / {HEAVY_ONE_IN}) % {USERS}), '{HEAVY_USER}'),
        '{ITEM_PREFIX}' || (n * 2654435761 % 4294967291 % :items),
        'view', :now - 1000 * (:count - n), 1
    FROM numbers"""


def fill(empty: Path, folder: Path, count: int, items: int) -> None:
    """Write a journal of `count` events. Users take turns, so each one's events are spread out."""
    with closing(_copy(empty, folder / JOURNAL)) as journal:
        (index,) = journal.execute(_BY_USER).fetchone()
        journal.executescript("PRAGMA journal_mode = OFF; DROP INDEX events_by_user")
        journal.execute(_FILL, {"count": count, "items": items, "now": time_ns() // 1000})
        journal.execute(index)
        journal.execute("UPDATE head SET position = ?", (count,))
        # Views add nothing to insights, and a server would have counted them as they came.
        journal.execute("INSERT INTO counted VALUES (1, ?, ?)", (count, Roles({}).signature))
        journal.execute("PRAGMA journal_mode = WAL")


def bare_seconds(empty: Path, path: Path, batches: Sequence[Sequence[dict[str, str]]]) -> float:
    """The time that SQLite alone takes to commit each batch durably, into the same table."""
    insert = """INSERT INTO events (user_id, item_id, type, time, weight, event_id, fingerprint)
        VALUES (:user, :item, 'event', 0, 1, :id, random()) ON CONFLICT DO NOTHING"""
    with closing(_copy(empty, path)) as journal:
        journal.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 8000"
        )
        started = perf_counter()
        for batch in batches:
            journal.execute("BEGIN")
            journal.executemany(insert, batch)
            journal.execute("COMMIT")
        return perf_counter() - started


def _copy(source: Path, target: Path) -> sqlite3.Connection:
    with closing(sqlite3.connect(source)) as original:
        original.execute("VACUUM INTO ?", (str(target),))
    return sqlite3.connect(target, isolation_level=None)
