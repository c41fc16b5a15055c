"""Finding a home's journal, and making its tables."""

import hashlib
import secrets
from collections.abc import Sequence
from pathlib import Path

from shortlist.journal.database import FORMAT, TABLES, Database, marks
from shortlist.journal.entries import Head, unpack_person
from shortlist.journal.sqlite import JOURNAL_FILE, Sqlite
from shortlist.schema import ERASED_PREFIX
from shortlist_index.errors import InputError

_HEAD = "SELECT position, item_position, person_position FROM head"


class Journal:
    """One connection to it."""

    def __init__(self, home: Path) -> None:
        self.db: Database = Sqlite(home / JOURNAL_FILE)
        if not self.db.is_set_up():
            with self.db.writing():
                for table in TABLES:
                    self.db.run(table.format(**self.db.column_types))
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
        return (home / JOURNAL_FILE).exists()

    def head(self) -> Head:
        return Head(*self.db.run(_HEAD)[0])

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


def digest(identity: str, user_id: str) -> str:
    return hashlib.blake2s(user_id.encode(), digest_size=16, key=identity.encode()).hexdigest()
