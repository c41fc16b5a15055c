"""The journal in a file of the home folder: nothing to start, and shared by all workers."""

import fcntl
import os
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from shortlist.journal.database import Database, JournalError, Row, Statement
from shortlist_index.store.disk import locked, move_durably

JOURNAL_FILE = "journal.sqlite"
SMALLEST_BYTES = 4096
"""One page. SQLite takes a shorter file for a new database."""

_BUSY_SECONDS = 10
_STEPS_BETWEEN_CALLS = 3000


class Sqlite:
    """The Database on SQLite, in WAL mode, with every commit synced to disk."""

    is_remote = False
    tuning: tuple[str, ...] = ()

    def __init__(self, path: Path) -> None:
        self.column_types = {"position_key": "INTEGER PRIMARY KEY", "bytes": "BLOB"}
        self._path = path
        try:
            # SQLite would open it for reading only, and every later write would fail.
            if path.exists() and not os.access(path, os.W_OK):
                raise PermissionError("it is read-only")
            # SQLite's own lock polls, and older versions race on checkpoints.
            self._lock = path.with_suffix(".lock").open("a")
            self._connection = sqlite3.connect(
                path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
        except (OSError, sqlite3.Error) as error:
            raise cannot_open(path, error) from None
        if self.run("PRAGMA journal_mode") != [("wal",)]:
            with flocked(self._lock):
                self.run("PRAGMA journal_mode = WAL")
        self.run("PRAGMA synchronous = FULL")  # Anything less can lose a commit with the power.
        self.run("PRAGMA fullfsync = ON")  # A plain fsync on macOS stops at the drive's cache.
        self.run("PRAGMA secure_delete = ON")
        self.run("PRAGMA journal_size_limit = 67108864")
        self.run("PRAGMA wal_autocheckpoint = 8000")

    def is_set_up(self) -> bool:
        return bool(self.run("SELECT 1 FROM sqlite_master WHERE name = 'head'"))

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        try:
            # A thread that works in turns has a profile hook, and can pause only at a Python call.
            call = (lambda: False) if sys.getprofile() else None
            self._connection.set_progress_handler(call, _STEPS_BETWEEN_CALLS)
            return self._connection.execute(sql, parameters).fetchall()
        except sqlite3.DatabaseError as error:
            raise JournalError(f"The journal {self._path.name} failed: {error}.") from error

    def read(self, statements: Sequence[Statement]) -> list[list[Row]]:
        if len(statements) < 2:
            return [self.run(*statement) for statement in statements]
        with self.reading():
            return [self.run(*statement) for statement in statements]

    @contextmanager
    def reading(self, begin: str = "BEGIN") -> Iterator[None]:
        self.run(begin)
        try:
            yield
            self.run("COMMIT")
        finally:
            if self._connection.in_transaction:
                self._connection.rollback()

    @contextmanager
    def writing(self) -> Iterator[None]:
        with flocked(self._lock), self.reading("BEGIN IMMEDIATE"):
            yield

    def scrub(self, thoroughly: bool) -> None:
        with flocked(self._lock):
            if thoroughly:  # A page that was split keeps old copies of its rows in its gaps.
                self.run("VACUUM")
            # A reader that holds the log back is reported in the result, and not as an error.
            ((is_blocked, *_),) = self.run("PRAGMA wal_checkpoint(TRUNCATE)")
        if is_blocked and thoroughly:
            raise JournalError(
                "The journal was not wiped, as a build or a backup is still reading it. Try again."
            )

    def close(self) -> None:
        with flocked(self._lock):  # The last connection to close runs a checkpoint.
            self._connection.close()
        self._lock.close()


@contextmanager
def flocked(file: IO[Any]) -> Iterator[None]:
    fcntl.flock(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)


def create_atomically(path: Path, fill: Callable[[Database], None]) -> None:
    """Make the file whole or not at all, unless another process makes it first."""
    try:
        with locked(path.with_suffix(".lock")):
            if path.exists():
                return
            with TemporaryDirectory(prefix=".new-", dir=path.parent) as scratch:
                with closing(Sqlite(draft := Path(scratch, path.name))) as db:
                    fill(db)
                move_durably(draft, path)
    except OSError as error:
        raise cannot_open(path, error) from None


def cannot_open(path: Path, error: Exception) -> JournalError:
    return JournalError(
        f"The journal {path} cannot be opened: {error}. This user must be able to write in the "
        'home folder. In Docker, mount it writable, with --user "$(id -u):$(id -g)".'
    )
