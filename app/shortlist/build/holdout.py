"""Held-out events: choosing them, and replaying them as requests through the serving path."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.api.schema import Request, Scalar
from shortlist.release import Release
from shortlist.retrieval.pipeline import Pipeline
from shortlist.retrieval.query import Query
from shortlist.state.users import NO_EVENTS
from shortlist_index.arrays import Counts, Mask, Offsets, Rows
from shortlist_index.catalogue.catalogue import Catalogue
from shortlist_index.errors import InputError
from shortlist_models.blend.optimiser import Example
from shortlist_models.data.dataset import Dataset, Events
from shortlist_models.data.timeline import Split, hold_out
from shortlist_models.metrics import PerCase, ndcg, recall

DEPTH = 100
LEAST_CASES = 50
_ENOUGH_CASES_BY_TIME = 300
_MOST_CASES = 25_000
_BATCH = 64


class Case(NamedTuple):
    """One test case: a request with a user's past, and the ids of the new items they chose next."""

    request: Request
    targets: list[str]


class Replayed(NamedTuple):
    """The answers to some cases, with the targets marked."""

    rows: Rows
    """[cases, DEPTH], padded with -1."""
    hits: Mask
    relevant: Counts

    def ndcg_at_10(self) -> PerCase:
        return ndcg(self.hits[:, :10], self.relevant)

    def recall_at_100(self) -> PerCase:
        return recall(self.hits, self.relevant)


class Holdout(NamedTuple):
    """A split of a log into events to learn from and events to test on."""

    split: Split
    held: Mask
    cases: list[Case]


def without(dataset: Dataset, held: Mask) -> Dataset:
    return replace(dataset, events=dataset.events.where(~held))


def choose_holdout(dataset: Dataset, split: Split | None = None) -> Holdout | None:
    """Hold out the latest events if enough users also have earlier ones, or else each user's last.

    `dataset` must be weighted. Returns None if the log is too small to hold anything out.
    """
    tries: list[tuple[Split, int]] = [("last", LEAST_CASES)]
    if dataset.events.time is not None and split != "last":
        tries.insert(0, ("time", _ENOUGH_CASES_BY_TIME))
    for kind, least in tries:
        held = hold_out(dataset.events, len(dataset.items), kind)
        if len(cases := cases_of(dataset, held, _MOST_CASES)) >= least:
            return Holdout(kind, held, cases)
    return None


def holdout_after(dataset: Dataset, cut_off: int) -> Holdout:
    """Hold out the events after a time. `dataset` must be weighted."""
    if dataset.events.time is None:
        raise InputError("--trained-until needs --events with times.")
    held = dataset.events.time > cut_off
    cases = cases_of(dataset, held, _MOST_CASES)
    if len(cases) < LEAST_CASES:
        raise InputError(
            f"Only {len(cases)} users have events on both sides of --trained-until, and fitting "
            f"needs {LEAST_CASES}. Pass newer events, or drop the option for fixed weights."
        )
    return Holdout("time", held, cases)


def new_to(live: Release, dataset: Dataset) -> Mask:
    """Mark the events whose pair of user and item is not in the release's log.

    Anonymous sessions have no ids to compare, so theirs are new if they are later than its log.
    """
    events, known = dataset.events, live.histories
    is_named = events.user < len(dataset.users)
    user = rows_by_id(live.users, dataset.users["id"])[events.user[is_named]]
    item = rows_by_id(live.items, dataset.items["id"])[events.item[is_named]]
    new = np.ones(len(events), np.bool_)
    if events.time is not None and live.metadata.clock:
        new = events.time > live.metadata.clock.newest
    # An unknown user or item makes a negative pair, which matches none.
    new[is_named] = ~np.isin(
        user << 32 | item, (known.users() << 32 | known.item)[live.is_action()]
    )
    return new


def cases_of(dataset: Dataset, held: Mask, at_most: int, needs_past: bool = True) -> list[Case]:
    """A case for each user with positive events on both sides of the split, in a seeded order.

    Without `needs_past`, held-out events alone are enough.
    """
    events = dataset.events
    is_positive, is_seen = events.is_positive(), ~events.is_impression()
    users = np.unique(events.user[held & is_positive])
    if needs_past:
        users = np.intersect1d(users, events.user[~held & is_positive])
    item_ids, user_ids = (table["id"].combine_chunks() for table in (dataset.items, dataset.users))
    offsets, cases = events.offsets(int(users.max(initial=0)) + 1), []
    for user in np.random.default_rng(0).permutation(users).tolist():
        own = slice(offsets[user], offsets[user + 1])
        items, past, positive = events.item[own], ~held[own], is_positive[own]
        targets = np.setdiff1d(items[~past & positive], items[past & is_seen[own]])
        if len(targets):
            request = Request(
                user=user_ids[user].as_py() if user < len(user_ids) else None,
                history=item_ids.take(items[past & positive]).to_pylist(),
                exclude=item_ids.take(items[past & is_seen[own] & ~positive]).to_pylist(),
                context=context_of(events, own.start + int(np.argmax(~past & positive))),
                k=DEPTH,
            )
            cases.append(Case(request, item_ids.take(targets).to_pylist()))
        if len(cases) == at_most:
            break
    return cases


def replay(pipeline: Pipeline, cases: Sequence[Case], sources: list[str] | None = None) -> Replayed:
    """Answer each case. A target that the release doesn't know counts as missed."""
    rows, hits = np.full((len(cases), DEPTH), -1, np.int32), np.zeros((len(cases), DEPTH), np.bool_)
    for start, queries in _batches(pipeline, cases, sources):
        for case, (_, _, ranked) in enumerate(pipeline.retrieve(queries), start):
            rows[case, : len(ranked.rows)] = ranked.rows
            hits[case, : len(ranked.rows)] = _is_target(pipeline, ranked.rows, cases[case])
    return Replayed(rows, hits, np.array([len(case.targets) for case in cases], np.int32))


def examples_of(pipeline: Pipeline, cases: Sequence[Case]) -> list[Example]:
    """Training examples for the blend: the features of each case in which a target was proposed."""
    examples = []
    for start, decoded in _batches(pipeline, cases, None):
        queries = pipeline.tower.embed(decoded)
        proposed = zip(queries, pipeline.sources.propose(queries), strict=True)
        for case, (query, proposals) in enumerate(proposed, start):
            if pipeline.blender.suits_learned(query):
                rows, features = pipeline.blender.describe(query, proposals)
                if (taken := _is_target(pipeline, rows, cases[case])).any():
                    examples.append(Example(features, taken))
    return examples


def context_of(events: Events, event: int) -> dict[str, Scalar] | None:
    if events.context is None:
        return None
    (values,) = events.context.slice(event, 1).to_pylist()
    return {name: value for name, value in values.items() if isinstance(value, Scalar)}


def rows_by_id(catalogue: Catalogue, ids: pa.Array | pa.ChunkedArray) -> Offsets:
    """The catalogue's row for each id, or -1."""
    rows = pc.index_in(ids.cast(pa.large_string()), catalogue.column("id"))
    return rows.fill_null(-1).to_numpy().astype(np.int64)


def _batches(
    pipeline: Pipeline, cases: Sequence[Case], sources: list[str] | None
) -> Iterator[tuple[int, list[Query]]]:
    """A case carries its own history, so the release's is left out."""
    for start in range(0, len(cases), _BATCH):
        requests = [case.request for case in cases[start : start + _BATCH]]
        requests = [msgspec.structs.replace(request, sources=sources) for request in requests]
        yield start, [pipeline.decoder.decode(request, events=NO_EVENTS) for request in requests]


def _is_target(pipeline: Pipeline, rows: Rows, case: Case) -> Mask:
    return (rows[:, None] == pipeline.view.items.ids.rows(case.targets)).any(axis=1)
