"""The executor: it takes a batch of requests through the journal, experiments and the pipeline."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from msgspec import Struct

from shortlist.api.request_ids import new_request_id
from shortlist.api.schema import Answer, Explanation, Plan, Request, encode_json
from shortlist.config import ResolvedRequest
from shortlist.experiments.assignment import Enrolment, enrol
from shortlist.gpu.device import Device
from shortlist.journal.journal import READ_TIMEOUT_SECONDS, Journal
from shortlist.retrieval.pipeline import Pipeline, Retrieval, Stopwatch
from shortlist.retrieval.query import Query
from shortlist.retrieval.sources.builtin import SearchProposal
from shortlist.state.view import View
from shortlist_index.errors import InputError


class Job(Struct, frozen=True):
    """A request as it arrived."""

    request: Request
    arrived: float
    """By `perf_counter`."""
    may_degrade: bool = False
    is_preview: bool = False
    """Its user never sees the answer, so no experiment counts it."""


class Answered(Struct, frozen=True):
    """A job's JSON answer, with what telemetry and experiments need to know of it."""

    body: bytes
    job: Job
    request_id: str
    budget_ms: float
    pipeline: Pipeline
    retrieval: Retrieval
    enrolment: Enrolment | None


class HistoryPending:
    """The user's long history is being read in slices, so the job must be submitted again."""


Outcome = Answered | InputError | HistoryPending


class _Assignment(NamedTuple):
    """How one job of a batch is to be answered."""

    place: int
    request: ResolvedRequest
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
        started, outcomes, assignments = perf_counter(), dict[int, Outcome](), []
        for index, job in enumerate(jobs):
            try:
                assignments.append(_Assignment(index, self.view.config.resolve(job.request)))
            except InputError as error:
                outcomes[index] = error
        pending_on_live = self.view.update(journal, _users_of(assignments))
        stopwatch.lap("journal")

        for pipeline, own in self._by_pipeline(journal, jobs, assignments):
            pending = pending_on_live
            if pipeline is not self.pipeline:
                pending = pipeline.view.update(journal, _users_of(own))
                stopwatch.lap("journal")
            decoded, queries = [], list[Query]()
            for assignment in own:
                index, request, _ = assignment
                waited_ms = 1000 * (started - jobs[index].arrived) * jobs[index].may_degrade
                if pending and str(request.user) in pending:
                    outcomes[index] = HistoryPending()
                    continue
                try:
                    spent = waited_ms / (request.budget_ms or budget_ms)
                    queries.append(pipeline.decoder.decode(request, spent))
                    decoded.append(assignment)
                except InputError as error:
                    outcomes[index] = error
            stopwatch.lap("decode")

            retrievals = pipeline.retrieve(queries, stopwatch)
            for (index, request, enrolment), retrieval in zip(decoded, retrievals, strict=True):
                why = _explain(retrieval, stopwatch, len(jobs)) if request.explain else None
                budget = request.budget_ms or budget_ms
                outcomes[index] = _encode(pipeline, jobs[index], budget, retrieval, enrolment, why)
            stopwatch.lap("encode")
        return [outcomes[index] for index in range(len(jobs))]

    def _by_pipeline(
        self, journal: Journal, jobs: Sequence[Job], assignments: list[_Assignment]
    ) -> Iterable[tuple[Pipeline, list[_Assignment]]]:
        """Give users their variants, and share the batch out among the releases that those name."""
        config = self.view.config
        if not config.running:
            return ((self.pipeline, assignments),)
        enrolments = enrol(
            self.view, journal, {index: request for index, request, _ in assignments}
        )
        shares: dict[Pipeline, list[_Assignment]] = defaultdict(list)
        for index, request, _ in assignments:
            pipeline = self.pipeline
            if enrolment := enrolments.get(index):
                pipeline = self.variants.get(enrolment.variant.release or "", pipeline)
                request = config.resolve(jobs[index].request, enrolment.variant)
            shares[pipeline].append(_Assignment(index, request, enrolment))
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


def _users_of(assignments: Iterable[_Assignment]) -> set[str]:
    return {str(request.user) for _, request, _ in assignments if request.user is not None}


def _encode(
    pipeline: Pipeline,
    job: Job,
    budget_ms: float,
    retrieval: Retrieval,
    enrolment: Enrolment | None,
    why: Explanation | None,
) -> Answered | InputError:
    query, _, ranked = retrieval
    try:
        items: Any = pipeline.encoder.encode(query, ranked)
    except InputError as error:
        return error
    request_id, flags = new_request_id(query.request.scenario), [*ranked.flags]
    took_ms = int((perf_counter() - job.arrived) * 1e6) / 1000
    answer = Answer(items, request_id, pipeline.view.release.id, flags, took_ms, budget_ms, why)
    if enrolment:
        answer.experiment, answer.variant = enrolment.experiment.name, enrolment.variant.name
    return Answered(encode_json(answer), job, request_id, budget_ms, pipeline, retrieval, enrolment)


def _explain(retrieval: Retrieval, stopwatch: Stopwatch, batch_size: int) -> Explanation:
    stages = {stage: round(1000 * seconds, 3) for stage, seconds in stopwatch.seconds.items()}
    search, plan = retrieval.proposals.get("ann"), None
    if isinstance(search, SearchProposal):
        plan = Plan(search.plan, search.rounds, retrieval.query.eligible.count)
    return Explanation(stages, batch_size, plan)
