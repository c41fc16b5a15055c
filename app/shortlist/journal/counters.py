"""Counters that the processes of one machine share in memory, beside an SQLite journal."""

import mmap
import threading
import weakref
from pathlib import Path
from time import monotonic_ns

from shortlist.journal.sqlite import cannot_open, flocked

COUNTERS_FILE = "journal.counters"

_OFFERED, _REQUIRED, _LAST_READ = range(3)
_BYTES = 24
_JUST_NOW_NS = 50_000_000


class SharedCounters:
    """How far the journal may have been written, and how far it must have been read.

    They are never synced to disk, since a reader's first read does not use them.
    """

    def __init__(self, path: Path) -> None:
        try:
            self._file = path.open("a+b", buffering=0)
            with flocked(self._file):
                self._file.write(bytes(max(_BYTES - path.stat().st_size, 0)))
            counters = mmap.mmap(self._file.fileno(), _BYTES)
        except OSError as error:
            raise cannot_open(path, error) from None
        # A write may still be using them while its journal is closed.
        weakref.finalize(self, self._file.close)
        self._values = memoryview(counters).cast("q")
        self._lock = threading.Lock()  # Threads share the file, and so its lock.

    @property
    def offered(self) -> int:
        """No commit has gone past this position."""
        return self._values[_OFFERED]

    @property
    def required(self) -> int:
        """No write that has returned goes past this position."""
        return self._values[_REQUIRED]

    @property
    def has_readers(self) -> bool:
        """Whether any process has read just now."""
        return 0 <= monotonic_ns() - self._values[_LAST_READ] < _JUST_NOW_NS

    def note_read(self) -> None:
        self._values[_LAST_READ] = monotonic_ns()

    def offer(self, position: int) -> None:
        """Call it inside the transaction. A crash may then cost a read, but hides no write."""
        self._values[_OFFERED] = position
        if position < self.required:  # The journal was reset, or restored from a backup.
            self._values[_REQUIRED] = position

    def require(self, position: int) -> None:
        """Call it after the commit, and before the write returns."""
        with self._lock, flocked(self._file):
            self._values[_REQUIRED] = max(position, self.required)
