"""The Engine: the public methods. The executor, the journal and the watcher do their work."""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from time import perf_counter
from typing import Self, Unpack

import msgspec

from shortlist import arguments
from shortlist.api import schema
from shortlist.api.audience import Audience, AudienceRequest
from shortlist.api.insights import DEFAULT_DAYS, Insights
from shortlist.api.page import PageAnswer, PageRequest
from shortlist.api.reports import ExperimentReports, Latency, Status
from shortlist.api.schema import DEFAULT_BUDGET_MS, Answer, Request, parse
from shortlist.api.segment import AcceptedCalls, SegmentCalls
from shortlist.api.writes import (
    Accepted,
    AcceptedEvents,
    Events,
    ItemChanges,
    ItemRecord,
    UserChanges,
    UserRecord,
)
from shortlist.arguments import Id, to_json
from shortlist.engine import records, writes
from shortlist.engine.audience import AudienceSearch, seed_rows
from shortlist.engine.executor import (
    Answered,
    Done,
    Executor,
    HistoryPending,
    Job,
    Outcome,
    SlowPath,
)
from shortlist.engine.insights import BackgroundCount, read_insights
from shortlist.engine.segment import write_calls
from shortlist.engine.watcher import ReleaseWatcher
from shortlist.engine.yielding import yielding_to
from shortlist.experiments.exposure_log import ExposureLog
from shortlist.experiments.report import reports
from shortlist.gpu.device import Device, DeviceName, named_device
from shortlist.journal.attribution import Roles
from shortlist.journal.database import JournalError
from shortlist.journal.journal import READ_TIMEOUT_SECONDS, WRITE_TIMEOUT_SECONDS, Journal
from shortlist.journal.records import ItemWrite
from shortlist.retrieval.pipeline import Pipeline, Stopwatch
from shortlist.state.view import View
from shortlist_index import times
from shortlist_index.errors import InputError, ShortlistError

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.2
_SECONDS_BETWEEN_SLICES = 0.002
_BUSY_SECONDS = 0.1
_LARGE_WRITE = 500
_BATCH_SIZE = 64
"""Other threads get their turn between batches."""
_decode_items = msgspec.json.Decoder(list[schema.Item]).decode


class Engine:
    """The API of a home, in this process. It follows the live release and shortlist.toml.

    It is safe to call from threads, which take turns.
    """

    def __init__(self, home: Path, budget_ms: float, device: Device | None) -> None:
        self.home, self.budget_ms = home, float(budget_ms)
        self.watcher = ReleaseWatcher(home, device)
        self._executor = self.watcher.first()
        self._reader = Journal(home, READ_TIMEOUT_SECONDS)
        self._writer = Journal(home, WRITE_TIMEOUT_SECONDS)
        self.waits_for_network = self._reader.is_remote
        """If so, no method may be called on an event loop."""
        self._slow_path = SlowPath(home, device)
        self._exposures = ExposureLog(self._writer)
        self._reading, self._refreshing = threading.Lock(), threading.Lock()
        self._process = os.getpid()
        self._busy_until = 0.0

        self._closed = threading.Event()
        weakref.finalize(self, self._closed.set)
        watched = weakref.ref(self), self._writer, self._exposures, self._closed
        self._thread = threading.Thread(target=_watch, args=watched, daemon=True)
        self._thread.start()

    @property
    def pipeline(self) -> Pipeline:
        return self._executor.pipeline

    @property
    def view(self) -> View:
        return self._executor.view

    @classmethod
    def open(
        cls,
        home: str | Path,
        budget_ms: float = DEFAULT_BUDGET_MS,
        device: DeviceName | Device | None = "cpu",
    ) -> Self:
        """Load the live release of a home folder. The device `auto` is a GPU if there is one."""
        opened = named_device(device) if isinstance(device, str) else device
        engine = cls(Path(home).absolute(), budget_ms, opened)
        if device == "cuda":
            engine.view.require_gpu()
        return engine

    def close(self) -> None:
        """Stop following the home folder, and let go of its journal and release."""
        if self._closed.is_set() or self._process != os.getpid():
            return
        self._closed.set()
        self._thread.join()
        with self._reading:
            self._reader.close()
            del self._executor
        self._slow_path.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check_usable(self) -> None:
        if self._closed.is_set():
            raise ShortlistError("This Engine is closed. Open another.")
        if self._process != os.getpid():
            raise ShortlistError(
                "This Engine was opened before the process forked, and its threads and locks "
                "stayed behind. Open it, or first use the mounted app, in each worker."
            )

    def retrieve(self, **request: Unpack[arguments.Request]) -> Answer:
        """The best k items. It takes the fields of POST /v1/retrieve."""
        return self._answers(parse(to_json(request), Request))[0]

    def page(
        self, rows: Iterable[arguments.Request], **shared: Unpack[arguments.Request]
    ) -> PageAnswer:
        """An answer for each row, with no item in two. `shared` fields hold for every row."""
        return PageAnswer(self._answers(parse(to_json({**shared, "rows": [*rows]}), PageRequest)))

    def retrieve_batch(self, requests: Iterable[arguments.Request]) -> list[Answer]:
        """What `retrieve` gives for each, in order, for less work. A bad request raises."""
        checked, answers = list[Request](), list[Answer]()
        try:
            checked.extend(parse(to_json(request), Request) for request in requests)
        except InputError as error:
            raise InputError(f"In `requests[{len(checked)}]`: {error}") from None
        for start in range(0, len(checked), _BATCH_SIZE):
            for done in self._retrieve(checked[start : start + _BATCH_SIZE]):
                if isinstance(done, InputError):
                    raise InputError(f"In `requests[{len(answers)}]`: {done}")
                answers += done
        return answers

    def _answers(self, request: Request) -> list[Answer]:
        (done,) = self._retrieve([request])
        if isinstance(done, InputError):
            raise done
        return done

    def _retrieve(self, requests: list[Request]) -> Iterator[list[Answer] | InputError]:
        """For each request, its answer or those of its rows."""
        self.check_usable()
        jobs = [Job(request, perf_counter(), wants_json=False) for request in requests]
        for job, outcome in zip(jobs, self.answer(jobs, Stopwatch()), strict=True):
            while isinstance(outcome, HistoryPending):
                (outcome,) = self.answer([job], Stopwatch())
            yield outcome if isinstance(outcome, InputError) else [*map(_decoded, outcome.answers)]

    def answer(self, jobs: Sequence[Job], stopwatch: Stopwatch) -> list[Outcome]:
        """One batch, from parsed requests to encoded answers. A server calls this."""
        self._busy_until = perf_counter() + _BUSY_SECONDS
        with self._reading:
            return self._answer(self._executor, self._reader, jobs, stopwatch)

    def answer_slowly(self, job: Job, stopwatch: Stopwatch) -> Done:
        """For a costly request. It takes the slow path, so it holds up no call to `answer`."""
        outcome: Outcome = HistoryPending()
        with self._slow_path.borrowed(lambda: self._executor) as (executor, journal):
            while isinstance(outcome, HistoryPending):
                (outcome,) = self._answer(executor, journal, [job], stopwatch)
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def _answer(
        self, executor: Executor, journal: Journal, jobs: Sequence[Job], stopwatch: Stopwatch
    ) -> list[Outcome]:
        outcomes = executor.answer(journal, jobs, self.budget_ms, stopwatch)
        if not executor.view.config.running:
            return outcomes
        for done in (row for one in outcomes if isinstance(one, Done) for row in one.answers):
            if done.enrolment and not done.job.is_preview:
                ranked, took_ms = done.retrieval.ranked, 1000 * (perf_counter() - done.job.arrived)
                is_slow = took_ms > done.answer.budget_ms or "degraded" in ranked.flags
                view = done.pipeline.view
                self._exposures.note(done.enrolment, view, ranked.rows, took_ms, is_slow)
        return outcomes

    def audience(self, **request: Unpack[arguments.AudienceRequest]) -> Audience:
        """The likeliest users for the `seed` items. It takes the fields of POST /v1/audience."""
        return parse(self.find_audience(parse(to_json(request), AudienceRequest)), Audience)

    def find_audience(self, request: AudienceRequest) -> bytes:
        """The answer in JSON. It has a connection of its own, so it holds up no retrieve."""
        with self.current() as view:
            seeds = seed_rows(view, request)
        with Journal(self.home) as journal:
            return AudienceSearch(view, self._reading, journal).audience(seeds, request)

    def add_events(self, events: Iterable[arguments.Event]) -> AcceptedEvents:
        """Record what users did. It counts from the next request."""
        return self.write_events(parse(to_json({"events": [*events]}), Events))

    def put_items(self, items: Iterable[arguments.ItemChange], create: bool = True) -> Accepted:
        """Add items, or change their fields or vectors. Without `create`, each must exist."""
        body = to_json({"items": [*items], "create": create})
        return self.write_items(parse(body, ItemChanges))

    def put_users(self, users: Iterable[arguments.UserChange]) -> Accepted:
        """Change users' fields, follows and aliases."""
        return self.write_users(parse(to_json({"users": [*users]}), UserChanges))

    def write_events(self, body: Events, token_user: str | None = None) -> AcceptedEvents:
        """This and the next three take a body that has been parsed already."""
        self.check_usable()
        now = times.now()
        with self._yielding(len(body.events) > _LARGE_WRITE):
            events = writes.checked_events(body.events, now, self.view.schema.rating_scale)
            stored = self._writer.append_events(events, now, self.view.schema, token_user)
        return AcceptedEvents(stored, len(events) - stored)

    def write_items(self, body: ItemChanges) -> Accepted:
        self.check_usable()
        view = self.view
        items = writes.checked_items(body, view.release.metadata, view.items.width)
        if not body.create:
            with self.current() as current:
                writes.check_items_exist(items, current)
        with self._yielding(len(items) > _LARGE_WRITE):
            self._writer.put_items(items, view.schema)
        self._try_to_catch_up()  # So that an idle server re-indexes too.
        return Accepted(len(items))

    def write_users(self, body: UserChanges) -> Accepted:
        self.check_usable()
        users = writes.checked_users(body.users)
        self._exposures.flush()  # They decide which variant a login keeps.
        with self._yielding(len(users) > _LARGE_WRITE):
            self._writer.put_users(users, self.view.schema)
        return Accepted(len(users))

    def write_segment(self, body: SegmentCalls, id_prefix: str | None = None) -> AcceptedCalls:
        self.check_usable()
        self._exposures.flush()
        with self._yielding(len(body.batch or ()) > _LARGE_WRITE):
            return write_calls(self._writer, self.view.schema, body, id_prefix)

    def get_item(self, item_id: Id) -> ItemRecord:
        """An item's fields. Raises NotFoundError."""
        with self.current() as view:
            return records.item_record(view, str(item_id))

    def delete_item(self, item_id: Id) -> Accepted:
        """Its fields go too, so that a later put starts afresh."""
        self.check_usable()
        self._writer.put_items([ItemWrite(writes.stored_id(item_id), False, {})], self.view.schema)
        return Accepted(1)

    def get_user(self, user_id: Id) -> UserRecord:
        """A user's fields and history. Raises NotFoundError."""
        with self.current([str(user_id)]) as view:
            return records.user_record(view, str(user_id))

    def erase_user(self, user_id: Id) -> Accepted:
        """Erase a user's past, and keep it out of every release."""
        self.check_usable()
        self._writer.erase(writes.stored_id(user_id))
        return Accepted(1)

    def status(self, latency: Latency | None = None) -> Status:
        """What is being served. Latency is a server's to measure, so by default it counts none."""
        self._try_to_catch_up()
        latency = latency or records.unmeasured(self.budget_ms)
        with self._reading:
            return records.status(self.view, self.watcher.error, latency)

    def experiments(self) -> ExperimentReports:
        """A report on each experiment of shortlist.toml."""
        self.check_usable()
        self._exposures.flush()
        config = self.view.config
        return ExperimentReports(
            reports(self.home, config.experiments.values(), Roles(config.events))
        )

    def insights(self, days: int = DEFAULT_DAYS) -> Insights:
        """Each scenario's impressions, clicks, conversions and attributed value, by day."""
        self.check_usable()
        return read_insights(self.home, Roles(self.view.config.events), days)

    def sample(self, count: int = 10) -> schema.Sample:
        """Ids of the release that have not been deleted or erased since."""
        self.check_usable()
        if not 1 <= count <= schema.MAX_LIST:
            raise InputError(f"`count` takes 1 to {schema.MAX_LIST:,}, not {count}.")
        users = self.view.users.ids
        user_ids = users.ids(records.some_rows(len(users), count))
        with self._reading:
            items, kept = self.view.items, self._reader.not_erased(user_ids, self.view.absorbed)
            rows = filter(items.is_present, records.some_rows(len(items.ids), count))
            return schema.Sample(kept, items.ids.ids(rows))

    @contextmanager
    def current(self, user_ids: Sequence[str] = ()) -> Iterator[View]:
        """The View, up to date for these users, and for this thread alone."""
        self.check_usable()
        users = {*user_ids}
        while True:
            with self._reading:  # Let go between slices, so that others are answered meanwhile.
                view = self.view
                if not view.update(self._reader, users):
                    yield view
                    return

    def _yielding(self, is_long: bool = True) -> AbstractContextManager[None]:
        """For work that should yield to retrieves. That slows it, so only if there are any."""
        is_busy = is_long and perf_counter() < self._busy_until
        return yielding_to(self._reading) if is_busy else nullcontext()

    def _try_to_catch_up(self) -> None:
        with suppress(JournalError), self.current():
            pass

    def read_long_histories(self) -> None:
        """Read ahead for the users whose next request would otherwise wait for their history.

        It stops in time for the watcher's next turn, and then goes on from where it was.
        """
        until = perf_counter() + _WATCH_SECONDS
        for user_id in self.view.long_histories(self._writer):
            while perf_counter() < until and not self._closed.wait(_SECONDS_BETWEEN_SLICES):
                with self._reading:
                    if not self.view.update(self._reader, [user_id]):
                        break

    def refresh(self) -> None:
        """Take up a new release or config now. Otherwise that happens within a second."""
        with self._refreshing:
            if before := self.watcher.error:  # A refused config may be waiting for a write.
                self._try_to_catch_up()
            with self._yielding():
                executor = self.watcher.next(self._executor)
            if executor:
                with self._reading:  # The old one is let go outside the lock, as that takes long.
                    self._executor, executor = executor, self._executor
                self._slow_path.close()
            if self.watcher.error not in (None, before):
                logger.error(
                    "Still serving release %s: %s", self.view.release.id, self.watcher.error
                )


def _decoded(answered: Answered) -> Answer:
    answer = answered.answer
    if isinstance(answer.items, msgspec.Raw):
        answer.items = _decode_items(answer.items)
    return answer


def _watch(
    engine: "weakref.ref[Engine]", writer: Journal, exposures: ExposureLog, closed: threading.Event
) -> None:
    """It holds the engine only weakly, so that one which is dropped lets its release go."""

    def flush() -> None:
        with suppress(JournalError):  # They wait for the next turn.
            exposures.flush()

    atexit.register(flush)
    count = BackgroundCount(writer)
    with suppress(JournalError):
        writer.purge_if_unfinished()
    while not closed.wait(_WATCH_SECONDS):
        try:
            flush()
            if alive := engine():
                alive.refresh()
                with suppress(JournalError):
                    with alive._yielding():
                        count.step(alive.view.config.events, alive.view.position)
                    alive.read_long_histories()
        except Exception:  # The next release may be sound, so the thread must go on.
            logger.exception("Following the home folder failed.")
        alive = None
    flush()
    atexit.unregister(flush)
    writer.close()
