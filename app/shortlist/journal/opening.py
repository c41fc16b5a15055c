"""Finding a home's journal, and making its tables."""

import hashlib
import os
import secrets
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from shortlist.journal.database import FORMAT, TABLES, Database, marks
from shortlist.journal.entries import Head, unpack_person
from shortlist.journal.sqlite import JOURNAL_FILE, Sqlite
from shortlist.schema import ERASED_PREFIX
from shortlist_index.errors import InputError

JOURNAL_URL = "SHORTLIST_JOURNAL"
HEAD = "SELECT position, item_position, person_position FROM head"

READ_PATIENCE_SECONDS = 0.5
WRITE_PATIENCE_SECONDS = 5
"""How long a request waits for a remote database that is silent. A write also waits its turn."""
_BUILD_PATIENCE_SECONDS = 60


class Journal:
    """One connection to it."""

    def __init__(self, home: Path, patience: float = _BUILD_PATIENCE_SECONDS) -> None:
        url = _shared_url()
        self.db: Database = connect(url, patience) if url else Sqlite(home / JOURNAL_FILE)
        if not self.db.is_set_up():
            if url:
                _refuse_to_abandon(home / JOURNAL_FILE)
            with self.db.writing():
                create_tables(self.db)
                first = "INSERT INTO head VALUES (1, ?, ?, 0, 0, 0, 0) ON CONFLICT DO NOTHING"
                self.db.run(first, (FORMAT, secrets.token_hex(16)))
        ((found, self.identity),) = self.db.run("SELECT format, identity FROM head")
        if found > FORMAT:
            raise InputError(
                f"The journal has format {found}, and this Shortlist reads formats up to "
                f"{FORMAT}. Upgrade Shortlist."
            )

    @staticmethod
    def exists(home: Path) -> bool:
        return bool(_shared_url()) or (home / JOURNAL_FILE).exists()

    def head(self) -> Head:
        return Head(*self.db.run(HEAD)[0])

    def not_erased(self, user_ids: Sequence[str], since: int) -> list[str]:
        """Those with no tombstone after that position."""
        user_ids = [it for it in user_ids if not it.startswith(ERASED_PREFIX)]
        if not user_ids or self.head().person_position <= since:
            return [*user_ids]
        digests = {self.digest(it): it for it in user_ids}
        query = f"SELECT state FROM people WHERE digest IN ({marks(len(digests))})"
        for (state,) in self.db.run(query, [*digests]):
            if (person := unpack_person(state)).erased_position > since:
                del digests[person.digest]
        return [*digests.values()]

    def active_users(self, since: int) -> list[str]:
        """Those with events after that position."""
        query = "SELECT DISTINCT user_id FROM events WHERE position > ? ORDER BY user_id"
        return [it for (it,) in self.db.run(query, (since,))]

    def digest(self, user_id: str) -> str:
        return digest(self.identity, user_id)


def connect(url: str, patience: float = _BUILD_PATIENCE_SECONDS) -> Database:
    if not url.startswith(("postgresql://", "postgres://")):
        raise InputError(f"The journal's URL, as in {JOURNAL_URL}, must start with postgresql://.")
    if not find_spec("psycopg"):
        raise InputError("A journal on PostgreSQL needs psycopg: pip install '.[postgres]'.")
    from shortlist.journal.postgres import Postgres

    return Postgres(url, patience)


def create_tables(db: Database) -> None:
    for statement in (*TABLES, *db.tuning):
        db.run(statement.format(**db.column_types))


def _shared_url() -> str:
    return os.environ.get(JOURNAL_URL, "").strip()


def _refuse_to_abandon(file: Path) -> None:
    """A new journal would silently drop the home's writes, and bring back erased users."""
    if file.exists():
        with closing(Sqlite(file)) as local:
            if local.is_set_up() and Head(*local.run(HEAD)[0]).position:
                raise InputError(
                    f"{JOURNAL_URL} names an empty database, and {file} holds writes. Unset it, "
                    "and run `shortlist journal copy URL` first."
                )


def digest(identity: str, user_id: str) -> str:
    return hashlib.blake2s(user_id.encode(), digest_size=16, key=identity.encode()).hexdigest()
