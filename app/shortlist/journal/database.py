"""The journal's tables, and the interface to a database. SQLite and PostgreSQL share all SQL."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from shortlist.journal.records import Head
from shortlist_index.errors import UnavailableError

FORMAT = 3
HEAD = "SELECT position, item_position, person_position FROM head"

_ROWS_PER_STATEMENT = 500
Entry = TypeVar("Entry")
Row = tuple[Any, ...]
Statement = tuple[str, Sequence[Any]]
"""SQL with ? for each parameter, and the parameters."""

# Every write takes the next positions from `head`, so positions become visible in order.
TABLES = (
    """CREATE TABLE IF NOT EXISTS head (
        only_row INTEGER PRIMARY KEY, format INTEGER NOT NULL, identity TEXT NOT NULL,
        position BIGINT NOT NULL, item_position BIGINT NOT NULL,
        person_position BIGINT NOT NULL, unwiped BIGINT NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS events (
        position {position_key}, user_id TEXT NOT NULL, item_id TEXT NOT NULL, type TEXT NOT NULL,
        time BIGINT NOT NULL, weight DOUBLE PRECISION NOT NULL,
        event_id TEXT, request_id TEXT, slot INTEGER, propensity DOUBLE PRECISION,
        fingerprint BIGINT, rating DOUBLE PRECISION, value DOUBLE PRECISION)""",
    # A covering index, so that a user's history is read from a page or two.
    """CREATE INDEX IF NOT EXISTS events_by_user
        ON events (user_id, position, item_id, type, time, weight, rating)""",
    # By a hash of the id, user, item and type. An index of all four would slow writes by a tenth.
    """CREATE UNIQUE INDEX IF NOT EXISTS events_by_fingerprint ON events (fingerprint)
        WHERE fingerprint IS NOT NULL""",
    # Events that were erased or expired, by a hash, so that a late retry is still recognised.
    "CREATE TABLE IF NOT EXISTS deleted_events (fingerprint {position_key})",
    # Recent events that an erasure took, and that workers may be counting as trends.
    "CREATE TABLE IF NOT EXISTS retracted (event BIGINT PRIMARY KEY, position BIGINT NOT NULL)",
    "CREATE INDEX IF NOT EXISTS retracted_by_position ON retracted (position)",
    # The types that no release, preset or config knew when they were first written.
    "CREATE TABLE IF NOT EXISTS event_types (name TEXT PRIMARY KEY, position BIGINT NOT NULL)",
    """CREATE TABLE IF NOT EXISTS fields (
        subject TEXT NOT NULL, name TEXT NOT NULL, type TEXT NOT NULL, position BIGINT NOT NULL,
        PRIMARY KEY (subject, name))""",
    # Hashes of the written values that each later write replaced. A stale export may echo them.
    """CREATE TABLE IF NOT EXISTS superseded (
        position {position_key}, time BIGINT NOT NULL, fingerprints {bytes} NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS items (
        id TEXT PRIMARY KEY, position BIGINT NOT NULL, state {bytes} NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS items_by_position ON items (position)",
    # Keyed by a digest, so that the row of an erased user can stay without their id.
    """CREATE TABLE IF NOT EXISTS people (
        digest TEXT PRIMARY KEY, owner TEXT NOT NULL, purging TEXT, state {bytes} NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS people_by_owner ON people (owner)",
    "CREATE INDEX IF NOT EXISTS people_purging ON people (digest) WHERE purging IS NOT NULL",
    # An exposure takes no position, since no View reads it.
    """CREATE TABLE IF NOT EXISTS exposures (
        user_id TEXT NOT NULL, experiment TEXT NOT NULL, design TEXT NOT NULL,
        variant TEXT NOT NULL, position BIGINT NOT NULL, time BIGINT NOT NULL,
        took_ms DOUBLE PRECISION NOT NULL, is_slow INTEGER NOT NULL, head {bytes} NOT NULL,
        PRIMARY KEY (design, user_id))""",
    "CREATE INDEX IF NOT EXISTS exposures_by_user ON exposures (user_id)",
    # The last three are derived from `events`, up to the position in `counted`, for insights.
    """CREATE TABLE IF NOT EXISTS counted (
        only_row INTEGER PRIMARY KEY, position BIGINT NOT NULL, roles TEXT NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS daily_totals (
        day BIGINT NOT NULL, scenario TEXT NOT NULL, impressions BIGINT NOT NULL,
        clicks BIGINT NOT NULL, conversions BIGINT NOT NULL, value DOUBLE PRECISION NOT NULL,
        refunded DOUBLE PRECISION NOT NULL, PRIMARY KEY (day, scenario))""",
    # Clicks, purchases and refunds, by the digest of the user whom their id belongs to.
    """CREATE TABLE IF NOT EXISTS touchpoints (
        position {position_key}, owner TEXT NOT NULL, item_id TEXT NOT NULL, time BIGINT NOT NULL,
        role TEXT NOT NULL, scenario TEXT, value DOUBLE PRECISION)""",
    "CREATE INDEX IF NOT EXISTS touchpoints_by_owner ON touchpoints (owner, item_id, time)",
)
KEYS = {
    "head": ["only_row"],
    "events": ["position"],
    "retracted": ["event"],
    "deleted_events": ["fingerprint"],
    "event_types": ["name"],
    "fields": ["subject", "name"],
    "superseded": ["position"],
    "items": ["id"],
    "people": ["digest"],
    "exposures": ["design", "user_id"],
    "counted": ["only_row"],
    "daily_totals": ["day", "scenario"],
    "touchpoints": ["position"],
}
"""The primary key of every table."""


class JournalError(UnavailableError):
    """The journal cannot be read or written just now. A failed write is never applied in part."""


class Database(Protocol):
    """A connection to a database, for one thread at a time. Each method may raise JournalError."""

    column_types: dict[str, str]
    tuning: tuple[str, ...]
    """Statements to run once the tables are made."""
    is_remote: bool
    """Whether each call is a round trip over a network."""

    def is_set_up(self) -> bool:
        """Whether the table `head` exists."""

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]: ...

    def read(self, statements: Sequence[Statement]) -> list[list[Row]]:
        """Run them on one snapshot, in one round trip."""

    def reading(self) -> AbstractContextManager[None]:
        """A snapshot for many calls to `run`."""

    def writing(self) -> AbstractContextManager[None]:
        """A transaction that excludes every other writer, and is on disk once it ends."""

    def scrub(self, thoroughly: bool) -> None:
        """Overwrite what deleted rows left in logs and, if thorough, in the files' free space."""

    def close(self) -> None: ...


def read_head(db: Database) -> Head:
    return Head(*db.run(HEAD)[0])


def create_tables(db: Database) -> None:
    for statement in (*TABLES, *db.tuning):
        db.run(statement.format(**db.column_types))


def in_slices(db: Database, query: str, *parameters: Any, after: Any = "") -> Iterator[Row]:
    """Page through a query by its first column, which the last parameter must bound.

    Each page is a read of its own, so that none blocks a checkpoint.
    """
    while rows := db.run(query, (*parameters, after)):
        yield from rows
        after = rows[-1][0]


def select_in(db: Database, query: str, keys: Sequence[Any], *parameters: Any) -> Iterator[Row]:
    """Run a query whose {} stands for a list of keys. Other parameters come before that list."""
    for chunk in chunks(keys):
        yield from db.run(query.format(marks(len(chunk))), [*parameters, *chunk])


def insert(db: Database, table: str, rows: Sequence[Row], on_conflict: str = "") -> None:
    """Insert many rows with each statement, since each gives up the GIL and must win it back."""
    clause = on_conflict and f"ON CONFLICT {on_conflict}"
    for chunk in chunks(rows):
        values = [value for row in chunk for value in row]
        db.run(f"INSERT INTO {table} VALUES {marks(len(chunk), len(chunk[0]))} {clause}", values)


def marks(count: int, width: int = 0) -> str:
    """SQL placeholders: `?,?` for a list, or `(?,?),(?,?)` for rows of that width."""
    return ",".join([f"({marks(width)})" if width else "?"] * count)


def chunks(entries: Sequence[Entry]) -> Iterator[Sequence[Entry]]:
    """Split a list into parts that each fit one statement."""
    return (
        entries[start : start + _ROWS_PER_STATEMENT]
        for start in range(0, len(entries), _ROWS_PER_STATEMENT)
    )
