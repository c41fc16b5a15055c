"""The journal: everything that was written through the API, in the order that it was written."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from time import sleep
from typing import Any, Self, TypeVar

from shortlist.api.errors import AliasedTokenError
from shortlist.api.schema import ERASED_PREFIX
from shortlist.journal.attribution import Roles
from shortlist.journal.changes import (
    EVENTS_PER_SLICE,
    RECENT_EVENTS,
    Changes,
    JournalPosition,
    read_changes,
    read_long_histories,
    read_tombstones,
)
from shortlist.journal.counters import COUNTERS_FILE, SharedCounters
from shortlist.journal.database import JournalError, read_head
from shortlist.journal.fields import ReleaseSchema
from shortlist.journal.location import BUILD_TIMEOUT_SECONDS, journal_exists, open_database
from shortlist.journal.records import (
    Event,
    Exposure,
    Head,
    ItemWrite,
    Login,
    LoginRefusal,
    UserWrite,
)
from shortlist.journal.snapshot import Snapshot, read_snapshot
from shortlist.journal.transaction import Transaction
from shortlist_index import times

READ_TIMEOUT_SECONDS = 0.5
WRITE_TIMEOUT_SECONDS = 5
"""How long a request waits for a remote database that is silent. A write also waits its turn."""

_KEEP_SUPERSEDED = 90 * times.DAY
"""How long superseded values are remembered. No export is expected to be older than this."""

_SECONDS_PER_SLICE = 0.0025
"""How long a large write gives the readers to take in each slice of it."""

Result = TypeVar("Result")
_PendingWrite = tuple[Callable[[Transaction], Any], Future[Any]]


class Journal:
    """One connection to a home's journal.

    A write returns once it is on disk, and is applied whole or not at all. Many threads may write
    at once, and the writes that waited for one commit share the next. Reading is for one thread at
    a time, so a server reads and writes through separate Journals.
    """

    def __init__(self, home: Path, timeout: float = BUILD_TIMEOUT_SECONDS) -> None:
        self.db = open_database(home, timeout)
        ((self.identity,),) = self.db.run("SELECT identity FROM head")
        self.is_remote = self.db.is_remote
        self._counters = None if self.is_remote else SharedCounters(home / COUNTERS_FILE)
        self.last_written = 0
        """The journal's position after this connection's latest write."""
        self._pending: deque[_PendingWrite] = deque()
        self._committing = threading.Lock()

    def close(self) -> None:
        with self._committing:
            self.db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Writing

    def append_events(
        self,
        events: Sequence[Event],
        received: int,
        schema: ReleaseSchema,
        token_user: str | None = None,
    ) -> int:
        """Returns how many were stored. `received` is the time given to events without one.

        Raises AliasedTokenError if the user of the caller's token has become an alias.
        """

        def append(transaction: Transaction) -> int:
            if token_user is not None and transaction.is_alias(token_user):
                raise AliasedTokenError
            return transaction.add_events(events, received, schema)

        return self.write(append)

    def put_items(self, items: Sequence[ItemWrite], schema: ReleaseSchema) -> None:
        self.write(lambda transaction: transaction.put_items(items, schema))

    def put_users(self, users: Sequence[UserWrite], schema: ReleaseSchema) -> None:
        self.write(lambda transaction: transaction.put_users(users, schema))

    def add_logins(self, logins: Sequence[Login]) -> list[LoginRefusal | None]:
        return self.write(lambda transaction: [*map(transaction.add_login, logins)])

    def append_exposures(self, exposures: Sequence[tuple[Exposure, int]]) -> None:
        self.write(lambda transaction: transaction.add_exposures(exposures))

    def erase(self, user_id: str) -> None:
        self.write(lambda transaction: transaction.erase(user_id))
        self.purge()

    def write(self, change: Callable[[Transaction], Result]) -> Result:
        """Apply a change by group commit: one thread commits every change that is waiting."""
        done: Future[Result] = Future()
        self._pending.append((change, done))
        with self._committing:
            if not done.done():
                self._commit([self._pending.popleft() for _ in range(len(self._pending))])
        result = done.result()
        if self._counters:
            _require(self._counters, self.last_written)
        return result

    def _commit(self, group: list[_PendingWrite]) -> None:
        try:
            with self.db.writing():
                transaction = Transaction(self.db, self.identity)
                results = [change(transaction) for change, _ in group]
                position = transaction.finish()
                if self._counters:
                    self._counters.offer(position)
            self.last_written = position
        except Exception as error:  # Raised again in each caller.
            for change, done in group:
                if not isinstance(error, JournalError) and len(group) > 1:
                    self._commit([(change, done)])  # One bad write fails alone.
                else:
                    done.set_exception(error)
        else:
            for (_, done), result in zip(group, results, strict=True):
                done.set_result(result)

    # Reading

    def is_at(self, position: int) -> bool:
        """Whether it is known, with no query, that nothing was written after that position."""
        if self._counters is None:
            return False
        self._counters.note_read()
        return self._counters.offered <= position

    def head(self) -> Head:
        return read_head(self.db)

    def changes_since(self, position: JournalPosition) -> Changes:
        required = self._counters.required if self._counters else None
        return read_changes(self.db, self.identity, position, required)

    def long_histories(self, since: int, until: int) -> list[str]:
        """The few users with the most events between those positions, if they have very many."""
        with self._committing:
            return read_long_histories(self.db, since, until)

    def snapshot(self, with_history: bool = True) -> Snapshot:
        """Without history it holds only the items and the fields' types, which is quick."""
        return read_snapshot(self.db, self.identity, with_history)

    def active_users(self, since: int) -> list[str]:
        """The users who have events after that position."""
        query = "SELECT DISTINCT user_id FROM events WHERE position > ? ORDER BY user_id"
        return [user_id for (user_id,) in self.db.run(query, (since,))]

    def not_erased(self, user_ids: Sequence[str], since: int) -> list[str]:
        """Leave out the users who were erased after that position."""
        user_ids = [user_id for user_id in user_ids if not user_id.startswith(ERASED_PREFIX)]
        if not user_ids or self.head().person_position <= since:
            return user_ids
        erased = read_tombstones(self.db, self.identity, user_ids)
        hidden = {user_id for user_id, user in erased.items() if user.erased_position > since}
        return [user_id for user_id in user_ids if user_id not in hidden]

    # Maintenance

    def skip_to(self, position: int) -> None:
        """Move the head forward, as after a restore from a backup older than the live release."""
        if self.head().position < position:
            self.write(lambda transaction: transaction.skip_to(position))

    def purge(self, thoroughly: bool = False) -> None:
        """Delete erased users' events, in many small commits so that other writes can go on."""
        while self.write(Transaction.purge):
            pass
        with self._committing:
            self.db.scrub(thoroughly)

    def purge_if_unfinished(self) -> None:
        """Finish the purge of a process that died after it wrote a tombstone."""
        with self._committing:
            is_unfinished = self.db.run("SELECT 1 FROM people WHERE purging IS NOT NULL")
        if is_unfinished:
            self.purge()

    def expire_events(self, before: int, up_to: int) -> None:
        """Drop the events that are dated before a time, up to a position."""
        while self.write(lambda transaction: transaction.expire(before, up_to)):
            pass

    def count_events(self, roles: Roles, limit: int) -> int | None:
        """Add more events to the daily totals, and return the position that those have reached.

        If they are counted by other roles, it does nothing and returns None.
        """
        return self.write(lambda transaction: transaction.count_events(roles, limit))

    def count_again(self, roles: Roles) -> None:
        """Empty the daily totals, if they are counted by other roles."""
        self.write(lambda transaction: transaction.count_again(roles))

    def compact(self) -> None:
        """Forget old superseded values, and wipe what deletions left in the files' free space."""
        self.write(
            lambda transaction: transaction.forget_superseded(times.now() - _KEEP_SUPERSEDED)
        )
        # A wipe rewrites the whole file while writers wait, so it is done only when it is owed.
        ((owed,),) = self.db.run("SELECT unwiped FROM head")
        if owed:
            self.purge(thoroughly=True)
            self.write(lambda transaction: transaction.note_wiped(owed))


def _require(counters: SharedCounters, position: int) -> None:
    """Oblige readers to count the events up to there: a slice at a time, so that none stalls."""
    while 4 * EVENTS_PER_SLICE < position - counters.required <= RECENT_EVENTS:
        if not counters.has_readers:
            break
        counters.require(min(counters.required + EVENTS_PER_SLICE, position))
        sleep(_SECONDS_PER_SLICE)
    if position > counters.required:
        counters.require(position)


def take_snapshot(home: Path, with_history: bool = True) -> Snapshot:
    """A snapshot for a build. If the home has no journal it is empty, and none is created."""
    if not journal_exists(home):
        return Snapshot()
    with Journal(home) as journal:
        return journal.snapshot(with_history)
