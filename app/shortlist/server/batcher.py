"""Dynamic batching and load shedding.

The requests that arrive while one batch runs form the next. No request waits for a batch to fill.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from msgspec import Struct

from shortlist.api.page import PageRequest
from shortlist.api.schema import Request
from shortlist.config import Config
from shortlist.engine import Engine, Job
from shortlist.engine.executor import Answered, Done, HistoryPending, Outcome
from shortlist.retrieval.pipeline import Stopwatch
from shortlist.server.metrics import Telemetry
from shortlist_index.errors import UnavailableError

COSTLY_WORK = 8000
"""Work is counted in items asked for. This much takes a millisecond or two."""
COSTLY_PAGE_WORK = 2 * COSTLY_WORK

_BATCH_WORK = 8000
_WORK_PER_REQUEST = 400
_SHORT_QUEUE = 20
"""A shorter queue ignores how long a request has waited, so a stall at low load sheds nothing."""
_ADMITTED_SHARE_OF_BUDGET = 0.5
_NO_PAGE = Request()


def work_of(request: Request, config: Config) -> int:
    """An estimate of a request's cost, in the units of COSTLY_WORK."""
    if isinstance(request, PageRequest):
        return sum(_work_of(row, config, request) for row in request.rows)
    return _work_of(request, config, _NO_PAGE)


def _work_of(request: Request, config: Config, page: Request) -> int:
    defaults = config.scenarios.get(request.scenario or page.scenario or "", config.defaults)
    explains = request.explain or page.explain or defaults.explain
    columns = len(request.fields or page.fields or defaults.fields) + 3 * bool(explains)
    k = request.k or page.k or max(defaults.k, 100 if config.running else 0)  # A variant's own.
    return _WORK_PER_REQUEST + k * (1 + 8 * columns) + 2 * defaults.rank


Reply = Callable[[bytes | Exception], None]
"""Takes the answer in JSON, or the error. It is called once, on the event loop."""


class _Queued(Struct):
    """A request that waits for a batch."""

    job: Job
    work: int
    reply: Reply


class _Finished(Struct):
    """A batch that has run, with an outcome for each of its requests."""

    batch: list[_Queued]
    outcomes: Sequence[Outcome | Exception]
    stopwatch: Stopwatch


class Batcher:
    """One worker's queue of retrieve requests, which it answers in batches.

    Batches run on the event loop, or on a thread if the journal is across a network.
    """

    def __init__(self, engine: Engine, telemetry: Telemetry) -> None:
        self._engine, self._telemetry = engine, telemetry
        self._waiting: deque[_Queued] = deque()
        self._work_waiting = 0
        self._seconds_per_work = 2e-7
        self._is_behind = False
        self._last_batch = 0.0, 0.0
        """When it started and finished."""
        self._thread = ThreadPoolExecutor(1) if engine.waits_for_network else None
        self._is_on_thread = False

    def sheds(self, arrived: float) -> bool:
        """Whether to refuse a request unparsed, because the queue would use up its budget."""
        ahead, budget = self._work_waiting * self._seconds_per_work, self._engine.budget_ms / 1000
        if len(self._waiting) < _SHORT_QUEUE and ahead < budget:
            return False
        if perf_counter() - arrived + ahead <= _ADMITTED_SHARE_OF_BUDGET * budget:
            return False
        self._telemetry.count("shed")
        return True

    def busy_seconds(self, now: float) -> float:
        """How long a request read now may have waited for the last batch."""
        started, finished = self._last_batch
        return now - started if now - finished < finished - started else 0

    def submit(self, job: Job, work: int, reply: Reply) -> None:
        if not self._waiting and not self._is_on_thread:
            asyncio.get_running_loop().call_soon(self._run)
        self._waiting.append(_Queued(job, work, reply))
        self._work_waiting += work

    def _run(self) -> None:
        # With a backlog this counts the loop's other work too, which the queue also waits for.
        started = self._last_batch[1] if self._is_behind else perf_counter()
        batch, work = list[_Queued](), 0
        while self._waiting and work < _BATCH_WORK:
            batch.append(self._waiting.popleft())
            work += batch[-1].work
        self._work_waiting -= work
        if self._thread:
            self._is_on_thread = True
            done = asyncio.get_running_loop().run_in_executor(self._thread, self._answer, batch)
            done.add_done_callback(lambda future: self._finish(future.result(), started, work))
        else:
            self._finish(self._answer(batch), started, work)

    def _finish(self, parts: list[_Finished], started: float, work: int) -> None:
        self._is_on_thread, self._is_behind = False, bool(self._waiting)
        try:
            for part in parts:
                self._deliver(part)
        finally:
            if self._is_behind:  # Only now, so that these answers leave before the next batch.
                asyncio.get_running_loop().call_soon(self._run)

        finished = perf_counter()
        self._last_batch = started, finished
        measured = min((finished - started) / work, 3 * self._seconds_per_work)
        self._seconds_per_work += 0.2 * work / _BATCH_WORK * (measured - self._seconds_per_work)

    def _answer(self, batch: list[_Queued]) -> list[_Finished]:
        jobs, stopwatch = [entry.job for entry in batch], Stopwatch()
        try:
            return [_Finished(batch, self._engine.answer(jobs, stopwatch), stopwatch)]
        except UnavailableError as error:
            return [_Finished(batch, [error] * len(batch), stopwatch)]
        except Exception as fault:  # A fault of ours: keep it to the request that meets it.
            if len(batch) == 1:
                return [_Finished(batch, [fault], stopwatch)]
        return [part for entry in batch for part in self._answer([entry])]

    def _deliver(self, part: _Finished) -> None:
        loop, answered = asyncio.get_running_loop(), list[Answered]()
        for entry, outcome in zip(part.batch, part.outcomes, strict=True):
            if isinstance(outcome, Done):
                answered += outcome.answers
                entry.reply(outcome.body)
            elif isinstance(outcome, HistoryPending):  # Others go first, between its slices.
                loop.call_later(0.001, self.submit, entry.job, entry.work, entry.reply)
            else:
                entry.reply(outcome)
        # Queued behind the answers, so that no caller waits for the counting.
        loop.call_soon(self._telemetry.record, answered, part.stopwatch.seconds)
