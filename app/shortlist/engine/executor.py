"""The executor: it takes a batch of requests through the journal, experiments and the pipeline."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from time import perf_counter
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import astuple, replace

from shortlist.api.page import PageAnswer, PageRequest
from shortlist.api.request_ids import new_request_id
from shortlist.api.schema import MAX_ANSWER_BYTES, Answer, Explanation, Plan, Request, encode_json
from shortlist.config import Config, ResolvedRequest
from shortlist.experiments.assignment import Enrolment, enrol
from shortlist.gpu.device import Device
from shortlist.journal.journal import READ_TIMEOUT_SECONDS, Journal
from shortlist.retrieval.encode import too_large
from shortlist.retrieval.memo import new_memo
from shortlist.retrieval.page import PageRow, next_cursor, retrieve_page
from shortlist.retrieval.pipeline import Pipeline, Retrieval, Stopwatch
from shortlist.retrieval.sources.builtin import SearchProposal
from shortlist.state.view import View
from shortlist_index.arrays import Rows
from shortlist_index.errors import InputError

_NULL: Any = Raw(b"null")
"""An answer leaves out a None, but the end of paging must be said."""


class Job(Struct, frozen=True):
    """A request, or a page of them, as it arrived."""

    request: Request
    arrived: float
    """By `perf_counter`."""
    may_degrade: bool = False
    is_preview: bool = False
    """Its user never sees the answer, so no experiment counts it."""
    wants_json: bool = True
    """If not, its answer is left as objects, for a caller in this process."""


class Answered(Struct, frozen=True):
    """A job's answer, with what telemetry and experiments need to know of it."""

    body: bytes
    """In JSON, if the job wants that."""
    answer: Answer
    job: Job
    pipeline: Pipeline
    retrieval: Retrieval
    enrolment: Enrolment | None

    @property
    def answers(self) -> "Sequence[Answered]":
        return (self,)


class AnsweredPage(Struct, frozen=True):
    """A page's answer. Telemetry and experiments count each of its rows as an answer."""

    body: bytes
    answers: Sequence[Answered]


class HistoryPending:
    """The user's long history is being read in slices, so the job must be submitted again."""


_PENDING = HistoryPending()

Done = Answered | AnsweredPage
Outcome = Done | InputError | HistoryPending


class _Assignment(Struct, frozen=True):
    """How one job of a batch, or one row of a page, is to be answered."""

    place: int
    given: Request
    request: ResolvedRequest
    row: Request | None = None
    """What a row lays over its page's fields, which are `given`."""
    enrolment: Enrolment | None = None


class Executor:
    """The live release's pipeline, and those of the releases that experiments serve beside it.

    It is for one thread at a time.
    """

    def __init__(self, pipeline: Pipeline, variants: Mapping[str, Pipeline]) -> None:
        self.pipeline, self.variants, self.view = pipeline, variants, pipeline.view

    def answer(
        self, journal: Journal, jobs: Sequence[Job], budget_ms: float, stopwatch: Stopwatch
    ) -> list[Outcome]:
        """One bad request fails alone. `budget_ms` is for the requests that have none."""
        started, config, assignments, pages = perf_counter(), self.view.config, [], {}
        outcomes: list[Outcome] = [_PENDING] * len(jobs)
        for index, job in enumerate(jobs):
            try:
                if isinstance(job.request, PageRequest):
                    pages[index] = _rows_of(job.request, config, budget_ms)
                else:
                    assignments.append(_Assignment(index, job.request, config.resolve(job.request)))
            except InputError as error:
                outcomes[index] = error
        users = _users_of(chain(assignments, *pages.values()))
        pending_on_live = self.view.update(journal, users)
        stopwatch.lap("journal")

        for index, rows in pages.items():
            try:
                outcomes[index] = self._answer_page(
                    journal, jobs[index], rows, pending_on_live, stopwatch, len(jobs)
                )
            except InputError as error:
                outcomes[index] = error

        for pipeline, own in self._by_pipeline(journal, assignments) if assignments else ():
            pending = pending_on_live
            if pipeline is not self.pipeline:
                pending = pipeline.view.update(journal, _users_of(own))
                stopwatch.lap("journal")
            decoded, queries = [], []
            for assignment in own:
                job, request = jobs[assignment.place], assignment.request
                if pending and str(request.user) in pending:
                    continue
                budget = request.budget_ms or budget_ms
                spent = 1000 * (started - job.arrived) / budget if job.may_degrade else 0
                try:
                    queries.append(pipeline.decoder.decode(request, spent))
                    decoded.append((assignment, job, budget))
                except InputError as error:
                    outcomes[assignment.place] = error
            stopwatch.lap("decode")

            retrievals = pipeline.retrieve(queries, stopwatch)
            for (assignment, job, budget), retrieval in zip(decoded, retrievals, strict=True):
                why = None
                if assignment.request.explain:
                    why = _explain(retrieval, stopwatch, len(jobs))
                outcomes[assignment.place] = _encode(
                    pipeline, job, budget, retrieval, assignment.enrolment, why
                )
            stopwatch.lap("encode")
        return outcomes

    def _answer_page(
        self,
        journal: Journal,
        job: Job,
        assignments: list[_Assignment],
        pending_on_live: Collection[str],
        stopwatch: Stopwatch,
        batch_size: int,
    ) -> AnsweredPage | HistoryPending:
        """Raises InputError for the whole page if any row is bad."""
        budget_ms = assignments[0].request.budget_ms
        assert budget_ms
        spent = 1000 * (perf_counter() - job.arrived) * job.may_degrade / budget_ms
        decoded, enrolments = dict[int, PageRow](), dict[int, Enrolment | None]()
        for pipeline, own in self._by_pipeline(journal, assignments):
            pending = pending_on_live
            if pipeline is not self.pipeline:
                pending = pipeline.view.update(journal, _users_of(own))
                stopwatch.lap("journal")
            if pending and not _users_of(own).isdisjoint(pending):
                return _PENDING
            memo = new_memo()
            for place, _, request, _, enrolments[place] in map(astuple, own):
                try:
                    query = pipeline.decoder.decode(request, spent, memo=memo)
                except InputError as error:
                    raise _in_row(place, error) from None
                decoded[place] = PageRow(pipeline, query)
            stopwatch.lap("decode")

        rows = [decoded[place] for place in range(len(decoded))]
        answers, size = list[Answered](), 0
        retrievals, shown = retrieve_page(rows, stopwatch)
        for place, retrieval in enumerate(retrievals):
            pipeline, query = rows[place]
            why = _explain(retrieval, stopwatch, batch_size) if query.request.explain else None
            enrolment, on_page = enrolments[place], shown.rows_in[pipeline]
            answered = _encode(pipeline, job, budget_ms, retrieval, enrolment, why, on_page)
            if isinstance(answered, InputError):
                raise _in_row(place, answered)
            items = answered.answer.items
            if isinstance(items, Raw) and (size := size + len(items)) > MAX_ANSWER_BYTES:
                raise too_large()
            answers.append(answered)
        body = encode_json(PageAnswer([row.answer for row in answers])) if job.wants_json else b""
        stopwatch.lap("encode")
        return AnsweredPage(body, answers)

    def _by_pipeline(
        self, journal: Journal, assignments: list[_Assignment]
    ) -> Iterable[tuple[Pipeline, list[_Assignment]]]:
        """Give users their variants, and share the batch out among the releases that those name."""
        config = self.view.config
        if not config.running:
            return ((self.pipeline, assignments),)
        enrolments = enrol(self.view, journal, {each.place: each.request for each in assignments})
        shares: dict[Pipeline, list[_Assignment]] = defaultdict(list)
        for index, given, request, row, _ in map(astuple, assignments):
            pipeline = self.pipeline
            if enrolment := enrolments.get(index):
                pipeline = self.variants.get(enrolment.variant.release or "", pipeline)
                request = config.resolve(given, enrolment.variant)
                request = request if row is None else request.overlaid(row)
            shares[pipeline].append(_Assignment(index, given, request, row, enrolment))
        return shares.items()


class SlowPath:
    """A second Executor with a connection of its own, so that a costly request holds up no batch.

    It is opened at first use, and lent to one thread at a time.
    """

    def __init__(self, home: Path, device: Device | None) -> None:
        self._home, self._device = home, device
        self._lock = threading.Lock()
        self._opened: tuple[Executor, Journal] | None = None

    @contextmanager
    def borrowed(self, live: Callable[[], Executor]) -> Iterator[tuple[Executor, Journal]]:
        """`live` is asked under the lock, so that a swap cannot slip in before its `close`."""
        with self._lock:
            if self._opened is None:
                original, journal = live(), Journal(self._home, READ_TIMEOUT_SECONDS)
                variants = original.variants.items()
                copies = {name: self._copy(pipeline, journal) for name, pipeline in variants}
                self._opened = Executor(self._copy(original.pipeline, journal), copies), journal
            yield self._opened

    def close(self) -> None:
        """The next use opens it again."""
        with self._lock:
            if self._opened:
                self._opened[1].close()
            self._opened = None

    def _copy(self, pipeline: Pipeline, journal: Journal) -> Pipeline:
        view = pipeline.view
        return Pipeline(View(view.release, view.config, self._device, journal.identity))


def _rows_of(page: PageRequest, config: Config, budget_ms: float) -> list[_Assignment]:
    """Each row over the page's fields, over the row's scenario. All have the page's budget."""
    shared = Request(**dict(zip(Request.__struct_fields__, astuple(page), strict=False)))
    shared.budget_ms = config.resolve(shared).budget_ms or budget_ms
    assignments = []
    for place, row in enumerate(page.rows):
        given = shared if row.scenario is None else replace(shared, scenario=row.scenario)
        try:
            if row.budget_ms is not None:
                raise InputError("A page has one budget. Give `budget_ms` beside `rows`.")
            assignments.append(_Assignment(place, given, config.resolve(given).overlaid(row), row))
        except InputError as error:
            raise _in_row(place, error) from None
    return assignments


def _in_row(place: int, error: InputError) -> InputError:
    """It keeps its type, which decides its HTTP status."""
    return type(error)(f"In `rows[{place}]`: {error}")


def _users_of(assignments: Iterable[_Assignment]) -> set[str]:
    return {str(each.request.user) for each in assignments if each.request.user is not None}


def _encode(
    pipeline: Pipeline,
    job: Job,
    budget_ms: float,
    retrieval: Retrieval,
    enrolment: Enrolment | None,
    why: Explanation | None,
    on_page: Rows | None = None,
) -> Answered | InputError:
    """`on_page` is given for a row of a page, which gets no body of its own."""
    (query, _, ranked), encoder = retrieval, pipeline.encoder
    try:
        items: Any = (encoder.encode if job.wants_json else encoder.objects)(query, ranked)
    except InputError as error:
        return error
    request_id, flags = new_request_id(query.request.scenario), [*ranked.flags]
    took_ms = int((perf_counter() - job.arrived) * 1e6) / 1000
    answer = Answer(items, request_id, pipeline.view.release.id, flags, took_ms, budget_ms, why)
    if enrolment:
        answer.experiment, answer.variant = enrolment.experiment.name, enrolment.variant.name
    if query.cursor:
        shown = ranked.rows if on_page is None else on_page
        end = _NULL if job.wants_json else None
        answer.cursor = next_cursor(pipeline, retrieval, shown) or end
    body = encode_json(answer) if job.wants_json and on_page is None else b""
    return Answered(body, answer, job, pipeline, retrieval, enrolment)


def _explain(retrieval: Retrieval, stopwatch: Stopwatch, batch_size: int) -> Explanation:
    stages = {stage: round(1000 * seconds, 3) for stage, seconds in stopwatch.seconds.items()}
    search, plan = retrieval.proposals.get("ann"), None
    if isinstance(search, SearchProposal):
        plan = Plan(search.plan, search.rounds, retrieval.query.eligible.count)
    return Explanation(stages, batch_size, plan)
