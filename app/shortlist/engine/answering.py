"""From a batch of requests to their encoded answers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from shortlist.config import Recipe
from shortlist.experiments.assignment import Enrolment, enrol
from shortlist.experiments.log import ExposureLog
from shortlist.journal.opening import Journal
from shortlist.journal.reading import read
from shortlist.request_ids import new_request_id
from shortlist.retrieval.blend import Ranked
from shortlist.retrieval.encode import encode_items
from shortlist.retrieval.pipeline import Stopwatch, retrieve
from shortlist.retrieval.pressure import cut_to_budget
from shortlist.retrieval.query import Query, decode
from shortlist.schema import Answer, Explanation, Plan, Request, encode_json
from shortlist.state.view import View
from shortlist_index.errors import InputError

Outcome = bytes | InputError | None
"""A JSON answer or an error. None says to ask again: the user's long history is being read."""


@dataclass(slots=True)
class Job:
    request: Request
    arrived: float
    """By `perf_counter`."""
    may_degrade: bool = False
    is_preview: bool = False
    """Its user never sees the answer, so no experiment counts it."""

    # Set as it is answered, for telemetry.
    budget_ms: float = 0
    request_id: str = ""
    view: View | None = None
    query: Query | None = None
    ranked: Ranked | None = None
    enrolment: Enrolment | None = None


def catch_up(view: View, journal: Journal, user_ids: Sequence[str] = ()) -> None:
    """Bring the View up to date for these users, however many reads that takes."""
    while view.absorb(read(journal, view.question({*user_ids}))):
        pass


def answer(
    view: View, journal: Journal, jobs: Sequence[Job], budget_ms: float, stopwatch: Stopwatch
) -> list[Outcome]:
    """One bad request fails alone."""
    started = perf_counter()
    outcomes: list[Outcome] = [None] * len(jobs)
    recipes: dict[int, Recipe] = {}
    for at, job in enumerate(jobs):
        try:
            recipes[at] = view.config.recipe_for(job.request)
        except InputError as error:
            outcomes[at] = error
    unfinished = view.absorb(read(journal, view.question(_users_of(recipes.values()))))
    stopwatch.lap("journal")

    for own, share in _by_view(view, journal, jobs, recipes):
        waiting = unfinished
        if own is not view:
            waiting = own.absorb(read(journal, own.question(_users_of(share.values()))))
            stopwatch.lap("journal")
        queries: dict[int, Query] = {}
        for at, recipe in share.items():
            if waiting and str(recipe.user) in waiting:
                continue
            try:
                queries[at] = _decode(own, jobs[at], recipe, budget_ms, started)
            except InputError as error:
                outcomes[at] = error
        stopwatch.lap("decode")

        results = retrieve(own, [*queries.values()], stopwatch)
        for (at, query), ranked in zip(queries.items(), results, strict=True):
            why = _explain(query, stopwatch, len(jobs)) if query.recipe.explain else None
            try:
                outcomes[at] = _encode(own, jobs[at], query, ranked, why)
            except InputError as error:
                outcomes[at] = error
        stopwatch.lap("encode")
    return outcomes


def _by_view(
    view: View, journal: Journal, jobs: Sequence[Job], recipes: dict[int, Recipe]
) -> Iterable[tuple[View, dict[int, Recipe]]]:
    """Give users their variants, and share the batch out among the releases that those name."""
    if not view.config.running:
        return ((view, recipes),)
    shares: dict[View, dict[int, Recipe]] = defaultdict(dict)
    enrolments = enrol(view, journal, recipes)
    for at, recipe in recipes.items():
        enrolment = jobs[at].enrolment = enrolments.get(at)
        if enrolment:
            own = view.beside.get(enrolment.variant.release or "", view)
            shares[own][at] = view.config.recipe_for(jobs[at].request, enrolment.variant)
        else:
            shares[view][at] = recipe
    return shares.items()


def _decode(view: View, job: Job, recipe: Recipe, budget_ms: float, started: float) -> Query:
    query = job.query = decode(view, recipe)
    job.view, job.budget_ms = view, recipe.budget_ms or budget_ms
    if job.may_degrade:
        cut_to_budget(query, 1000 * (started - job.arrived) / job.budget_ms)
    return query


def _users_of(recipes: Iterable[Recipe]) -> set[str]:
    return {str(recipe.user) for recipe in recipes if recipe.user is not None}


def _encode(view: View, job: Job, query: Query, ranked: Ranked, why: Explanation | None) -> bytes:
    items: Any = encode_items(view, query, ranked)
    job.request_id, job.ranked = new_request_id(query.recipe.scenario), ranked
    took_ms = int((perf_counter() - job.arrived) * 1e6) / 1000
    body = Answer(items, job.request_id, view.release.id, query.flags, took_ms, job.budget_ms, why)
    if job.enrolment:
        body.experiment, body.variant = job.enrolment.experiment.name, job.enrolment.variant.name
    return encode_json(body)


def note_exposures(log: ExposureLog, jobs: Sequence[Job]) -> None:
    now = perf_counter()
    for job in jobs:
        if job.enrolment and job.view and job.query and job.ranked and not job.is_preview:
            took_ms = 1000 * (now - job.arrived)
            is_slow = took_ms > job.budget_ms or "degraded" in job.query.flags
            log.note(job.enrolment, job.view, job.ranked.rows, took_ms, is_slow)


def _explain(query: Query, stopwatch: Stopwatch, batch_size: int) -> Explanation:
    stages = {stage: round(1000 * seconds, 3) for stage, seconds in stopwatch.seconds.items()}
    found = query.found
    plan = Plan(found.plan, found.rounds, query.eligible.count) if found else None
    return Explanation(stages, batch_size, plan)
