"""A second View, so that a costly request holds up no batch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from shortlist.device.lane import Device
from shortlist.journal.opening import READ_PATIENCE_SECONDS, Journal
from shortlist.state.view import View


class Aside:
    """It is opened at first use, with a connection of its own, and lent to one thread at a time."""

    def __init__(self, home: Path, device: Device | None) -> None:
        self._home, self._device = home, device
        self._lock = threading.Lock()
        self._opened: tuple[View, Journal] | None = None

    @contextmanager
    def borrowed(self, live: Callable[[], View]) -> Iterator[tuple[View, Journal]]:
        """`live` is asked under the lock, so that a swap cannot slip in before its `forget`."""
        with self._lock:
            if self._opened is None:
                view, journal = live(), Journal(self._home, READ_PATIENCE_SECONDS)
                self._opened = self._twin(view, journal), journal
            yield self._opened

    def forget(self) -> None:
        with self._lock:
            self._opened = None

    def close(self) -> None:
        with self._lock:
            if self._opened:
                self._opened[1].db.close()
            self._opened = None

    def _twin(self, view: View, journal: Journal) -> View:
        twin = View(view.release, view.config, self._device, journal.identity)
        twin.beside = {name: self._twin(it, journal) for name, it in view.beside.items()}
        return twin
