"""Copies and backups of a journal. They keep its identity and positions, which releases name."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from shortlist.journal.database import KEYS, Database, Row, create_tables, insert, marks
from shortlist.journal.journal import Journal
from shortlist.journal.location import JOURNAL_URL, connect, journal_exists
from shortlist.journal.sqlite import JOURNAL_FILE, create_atomically
from shortlist_index.errors import InputError

_ROWS_PER_READ = 10_000


def copy_journal(home: Path, url: str) -> dict[str, int]:
    """Copy the home's journal in one transaction. Returns the number of rows in each table."""
    if not journal_exists(home):
        raise InputError(f"There is no journal in {home}. Name another folder with --home.")
    with Journal(home) as source, closing(connect(url)) as target:
        if target.is_set_up():
            raise InputError(
                "That database holds a journal already. Copy into an empty one, and set "
                f"{JOURNAL_URL} to it only afterwards."
            )
        with target.writing():
            head = source.head()
            counts = _copy_tables(source.db, target)
            if source.head() != head:
                raise InputError(
                    "The journal was written to meanwhile, so nothing was copied. "
                    "Stop its servers first."
                )
    return counts


def back_up_journal(home: Path, folder: Path) -> None:
    """Write the journal as it is at one moment to an SQLite file there. Writers need not wait."""
    if not journal_exists(home):
        return
    with Journal(home) as source:
        if source.is_remote:
            create_atomically(folder / JOURNAL_FILE, partial(_copy_in_transaction, source.db))
        else:
            source.db.run("VACUUM INTO ?", (str(folder / JOURNAL_FILE),))


def _copy_in_transaction(source: Database, target: Database) -> None:
    with target.writing():
        _copy_tables(source, target)


def _copy_tables(source: Database, target: Database) -> dict[str, int]:
    create_tables(target)
    counts = dict.fromkeys(KEYS, 0)
    with source.reading():
        for table in KEYS:
            for rows in _slices(source, table):
                insert(target, table, rows)
                counts[table] += len(rows)
    return counts


def _slices(db: Database, table: str) -> Iterator[list[Row]]:
    width, key = len(KEYS[table]), ", ".join(f"{table}.{column}" for column in KEYS[table])
    where, after = "", Row()
    while rows := db.run(
        f"SELECT {key}, * FROM {table} {where} ORDER BY {key} LIMIT {_ROWS_PER_READ}", after
    ):
        yield [row[width:] for row in rows]
        where, after = f"WHERE ({key}) > ({marks(width)})", rows[-1][:width]
