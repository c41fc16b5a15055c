"""Group commit: the writes that waited for one commit share the next."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from shortlist.journal.database import JournalError
from shortlist.journal.opening import Journal
from shortlist.journal.writing import Transaction

Result = TypeVar("Result")
_Waiting = tuple[Callable[[Transaction], Any], Future[Any]]


class Writer:
    """Safe to call from many threads. Whichever gets the connection commits for them all."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._waiting: deque[_Waiting] = deque()
        self._committing = threading.Lock()

    def write(self, change: Callable[[Transaction], Result]) -> Result:
        """Returns once the change is on disk. It is applied whole or not at all."""
        done: Future[Result] = Future()
        self._waiting.append((change, done))
        with self._committing:
            if not done.done():
                self._commit([self._waiting.popleft() for _ in range(len(self._waiting))])
        return done.result()

    def purge(self, thoroughly: bool = False) -> None:
        """Finish every erasure, a slice to a commit so that other writes go on between them."""
        while self.write(Transaction.purge):
            pass
        with self._committing:
            self._journal.db.scrub(thoroughly)

    def purge_if_unfinished(self) -> None:
        """A process may have died between a tombstone and the end of its purge."""
        with self._committing:
            is_unfinished = self._journal.db.run("SELECT 1 FROM people WHERE purging IS NOT NULL")
        if is_unfinished:
            self.purge()

    def close(self) -> None:
        with self._committing:
            self._journal.db.close()

    def _commit(self, group: list[_Waiting]) -> None:
        try:
            with self._journal.db.writing():
                transaction = Transaction(self._journal)
                results = [change(transaction) for change, _ in group]
                transaction.finish()
        except Exception as error:  # Raised again in each caller.
            for entry in group:
                if not isinstance(error, JournalError) and len(group) > 1:
                    self._commit([entry])  # One bad write fails alone.
                else:
                    entry[1].set_exception(error)
        else:
            for (_, done), result in zip(group, results, strict=True):
                done.set_result(result)
