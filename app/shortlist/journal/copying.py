"""Moving a journal to another database, whole: releases know it by its identity and positions."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from shortlist.journal.database import KEYS, Database, Row, chunks, marks
from shortlist.journal.opening import JOURNAL_URL, Journal, connect, create_tables
from shortlist_index.errors import InputError

_ROWS_A_READ = 10_000


def copy_journal(home: Path, url: str) -> dict[str, int]:
    """In one transaction. Returns the number of rows in each table."""
    if not Journal.exists(home):
        raise InputError(f"There is no journal in {home}. Name another folder with --home.")
    source, counts = Journal(home), dict.fromkeys(KEYS, 0)
    with closing(source.db), closing(connect(url)) as target:
        if target.is_set_up():
            raise InputError(
                "That database holds a journal already. Copy into an empty one, and set "
                f"{JOURNAL_URL} to it only afterwards."
            )
        with target.writing():
            create_tables(target)
            with source.db.reading():
                head = source.head()
                for table in KEYS:
                    for rows in (it for some in _slices(source.db, table) for it in chunks(some)):
                        values = [value for row in rows for value in row]
                        insert = f"INSERT INTO {table} VALUES {marks(len(rows), len(rows[0]))}"
                        target.run(insert, values)
                        counts[table] += len(rows)
            if source.head() != head:
                raise InputError(
                    "The journal was written to meanwhile, so nothing was copied. "
                    "Stop its servers first."
                )
    return counts


def _slices(db: Database, table: str) -> Iterator[list[Row]]:
    width, key = len(KEYS[table]), ", ".join(f"{table}.{it}" for it in KEYS[table])
    where, after = "", Row()
    while rows := db.run(
        f"SELECT {key}, * FROM {table} {where} ORDER BY {key} LIMIT {_ROWS_A_READ}", after
    ):
        yield [row[width:] for row in rows]
        where, after = f"WHERE ({key}) > ({marks(width)})", rows[-1][:width]
