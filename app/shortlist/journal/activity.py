"""The journal's queries for audiences: every user's record, and what all have done lately."""

from collections.abc import Iterator

from shortlist.journal.database import Row
from shortlist.journal.journal import Journal
from shortlist.journal.records import StoredUser, unpack_user
from shortlist_models.data.dataset import IMPRESSION

_ROWS_PER_READ = 250
"""Few, so that the caller can often give way to requests."""
_SOME_USERS = (
    f"SELECT digest, state FROM people WHERE digest > ? ORDER BY digest LIMIT {_ROWS_PER_READ}"
)


def stored_users(journal: Journal) -> Iterator[list[StoredUser]]:
    """In slices."""
    after = ""
    while rows := journal.db.run(_SOME_USERS, (after,)):
        yield [unpack_user(state) for _, state in rows]
        after = rows[-1][0]


def actions(journal: Journal, after: int, up_to: int) -> Iterator[list[Row]]:
    """The events between two positions, less impressions, in slices.

    A row is (position, user, item, type, time, weight, rating).
    """
    query = f"""SELECT position, user_id, item_id, type, time, weight, rating FROM events
        WHERE position > ? AND position <= ? AND type <> ?
        ORDER BY position LIMIT {_ROWS_PER_READ}"""
    while rows := journal.db.run(query, (after, up_to, IMPRESSION)):
        yield rows
        after = rows[-1][0]
