"""The exposure log: each user's first answer in an experiment."""

import threading
from collections import deque
from itertools import islice
from typing import NamedTuple

from shortlist.experiments.assignment import Enrolment
from shortlist.journal.journal import Journal
from shortlist.journal.records import Exposure, pack
from shortlist.state.attributes import LiveIds
from shortlist.state.view import View
from shortlist_index import times
from shortlist_index.arrays import Rows

MAX_WAITING = 20_000
"""The size of the buffer. When it is full, a user's exposure is logged at their next request."""
MAX_REMEMBERED = 100_000
"""The size of each of two sets of logged users. The journal ignores a user who is logged again."""

_HEAD_ITEMS = 10
_ROWS_PER_COMMIT = 2000


class _Pending(NamedTuple):
    """An exposure that has not been written yet. Its rows become ids only when it is."""

    enrolment: Enrolment
    position: int
    time: int
    took_ms: float
    is_slow: bool
    ids: LiveIds
    head: list[int]


class ExposureLog:
    """A buffer of first exposures. Requests add to it, and another thread writes it out."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._flushing = journal, threading.Lock()
        self._waiting: deque[_Pending] = deque()
        self._recent, self._earlier = set[int](), set[int]()

    def note(
        self, enrolment: Enrolment, view: View, rows: Rows, took_ms: float, is_slow: bool
    ) -> None:
        key = hash((enrolment.experiment.design, enrolment.unit, enrolment.erased_position))
        if key in self._recent or key in self._earlier or len(self._waiting) >= MAX_WAITING:
            return
        if len(self._recent) >= MAX_REMEMBERED:
            self._recent, self._earlier = set(), self._recent
        self._recent.add(key)
        head = view.items.ids, rows[:_HEAD_ITEMS].tolist()
        self._waiting.append(
            _Pending(enrolment, view.position, times.now(), took_ms, is_slow, *head)
        )

    def flush(self) -> None:
        """If it raises JournalError, nothing is lost."""
        with self._flushing:
            left = len(self._waiting)
            while count := min(left, _ROWS_PER_COMMIT):
                self._journal.append_exposures(
                    [_as_entry(pending) for pending in islice(self._waiting.copy(), count)]
                )
                for _ in range(count):
                    self._waiting.popleft()
                left -= count


def _as_entry(pending: _Pending) -> tuple[Exposure, int]:
    (experiment, variant, unit, erased), position, time, took_ms, is_slow, ids, head = pending
    names = experiment.name, experiment.design, variant.name
    return Exposure(
        unit, *names, position, time, took_ms, int(is_slow), pack(ids.ids(head))
    ), erased
