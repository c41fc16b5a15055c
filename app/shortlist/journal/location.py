"""The location of a home's journal: a local file or PostgreSQL. A lost journal is an error."""

import os
import secrets
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path

from shortlist.journal.database import FORMAT, Database, JournalError, create_tables, read_head
from shortlist.journal.migrations import migrate
from shortlist.journal.sqlite import JOURNAL_FILE, SMALLEST_BYTES, Sqlite, create_atomically
from shortlist_index.errors import InputError

JOURNAL_URL = "SHORTLIST_JOURNAL"
BUILD_TIMEOUT_SECONDS = 60
_MIGRATION_SECONDS = 86_400

_MARKER = ".journal"
"""A file of the home that names the database of its journal, so that a loss is noticed."""
_SQLITE, _POSTGRES = "sqlite", "postgresql"


def journal_exists(home: Path) -> bool:
    """Whether the home has one, or should have."""
    return bool(_shared_url() or _marked(home)) or (home / JOURNAL_FILE).exists()


def open_database(home: Path, timeout: float) -> Database:
    """Connect to the home's journal, which is made or migrated if need be."""
    if cause := _cause_of_loss(home):
        raise _lost(cause)
    url = _shared_url()
    db = connect(url, timeout) if url else _open_file(home)
    if not db.is_set_up():
        _check_may_start_on_postgres(home)
        _set_up(db)
    ((found,),) = db.run("SELECT format FROM head")
    if found > FORMAT:
        raise InputError(
            f"The journal has format {found}, and this Shortlist reads formats up to "
            f"{FORMAT}. Upgrade Shortlist."
        )
    if found < FORMAT:
        with closing(connect(url, _MIGRATION_SECONDS) if url else _open_file(home)) as migrating:
            migrate(migrating)
    _mark(home, _POSTGRES if url else _SQLITE)
    return db


def connect(url: str, timeout: float = BUILD_TIMEOUT_SECONDS) -> Database:
    if not url.startswith(("postgresql://", "postgres://")):
        raise InputError(f"The journal's URL, as in {JOURNAL_URL}, must start with postgresql://.")
    if not find_spec("psycopg"):
        raise InputError("A journal on PostgreSQL needs psycopg: pip install '.[postgres]'.")
    from shortlist.journal.postgres import Postgres

    return Postgres(url, timeout)


def reset_journal(home: Path) -> None:
    """Let a home whose journal was lost start a new one. A sound journal is never touched."""
    if url := _shared_url():
        with closing(connect(url)) as db:
            is_lost = _marked(home) == _POSTGRES and not db.is_set_up()
    else:
        is_lost = _cause_of_loss(home) is not None
    if not is_lost:
        raise InputError(f"The journal of {home} is not lost, so it was left as it is.")
    if not url:  # Keep what remains, since some of it may be recoverable.
        suffix = secrets.token_hex(4)
        for name in (JOURNAL_FILE, f"{JOURNAL_FILE}-wal", f"{JOURNAL_FILE}-shm"):
            with suppress(FileNotFoundError):
                (home / name).rename(home / f"lost-{suffix}-{name}")
    (home / _MARKER).unlink(missing_ok=True)


def _shared_url() -> str:
    return os.environ.get(JOURNAL_URL, "").strip()


def _open_file(home: Path) -> Database:
    """A new file is created with its tables, so a file without them must be damaged."""
    file = home / JOURNAL_FILE
    if not file.exists():
        create_atomically(file, _set_up)
    return Sqlite(file)


def _set_up(db: Database) -> None:
    with db.writing():
        create_tables(db)
        first = "INSERT INTO head VALUES (1, ?, ?, 0, 0, 0, 0) ON CONFLICT DO NOTHING"
        db.run(first, (FORMAT, secrets.token_hex(16)))


def _marked(home: Path) -> str:
    return (home / _MARKER).read_text().strip() if (home / _MARKER).exists() else ""


def _mark(home: Path, database: str) -> None:
    if _marked(home) != database:
        with suppress(OSError):  # A replica's home may be read-only, and any disk may be full.
            (home / _MARKER).write_text(f"{database}\n")


def _cause_of_loss(home: Path) -> str | None:
    """Why the home's local journal counts as lost, or None if it does not."""
    file = home / JOURNAL_FILE
    if _shared_url():
        return None
    if _marked(home) == _POSTGRES:
        return f"This home's journal is on PostgreSQL, but {JOURNAL_URL} is not set"
    if not file.exists():
        return f"The journal {file} is missing" if _marked(home) else None
    return f"The journal {file} is empty" if file.stat().st_size < SMALLEST_BYTES else None


def _check_may_start_on_postgres(home: Path) -> None:
    file = home / JOURNAL_FILE
    if not _shared_url():
        raise JournalError(f"{file} is no journal. Restore it from a backup, or move it away.")
    if _marked(home) == _POSTGRES:
        raise _lost(f"{JOURNAL_URL} names an empty database, but this home has had a journal")
    if file.exists():
        with closing(Sqlite(file)) as local:
            if local.is_set_up() and read_head(local).position:
                raise InputError(
                    f"{JOURNAL_URL} names an empty database, and {file} holds writes. Unset it, "
                    "and run `shortlist journal copy URL` first."
                )


def _lost(cause: str) -> InputError:
    return InputError(
        f"{cause}. Without that journal, erased users and deleted items would come back. Restore "
        "it, or run `shortlist journal reset` to start afresh on purpose."
    )
