"""The Engine: requests in and encoded answers out, in this process."""

import itertools
import secrets
import threading
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Self

import msgspec

from shortlist.config import read_config
from shortlist.device.lane import Device
from shortlist.release import Release
from shortlist.retrieval.blend import Ranked
from shortlist.retrieval.encode import encode_items
from shortlist.retrieval.pipeline import Stopwatch, retrieve
from shortlist.retrieval.query import Query, decode
from shortlist.schema import (
    DEFAULT_BUDGET_MS,
    Answer,
    Explanation,
    Plan,
    Request,
    encode_json,
    parse,
)
from shortlist.state.view import View
from shortlist_index.errors import InputError
from shortlist_index.store.releases import ReleaseStore

_decode_answer = msgspec.json.Decoder(Answer).decode


class Job(NamedTuple):
    request: Request
    arrived: float
    """By `perf_counter`."""


class Engine:
    def __init__(self, view: View, budget_ms: float = DEFAULT_BUDGET_MS) -> None:
        self.view = view
        self.budget_ms = budget_ms
        self._lock = threading.Lock()
        self._id_prefix = secrets.token_hex(8)
        self._served = itertools.count()

    @classmethod
    def open(
        cls, home: str | Path, budget_ms: float = DEFAULT_BUDGET_MS, device: Device | None = None
    ) -> Self:
        """Load the live release of a home folder."""
        release = Release.open(ReleaseStore(Path(home)).live_folder())
        engine = cls(View(release, read_config(Path(home)), device), budget_ms)
        engine._warm_up()
        return engine

    def retrieve(self, **fields: Any) -> Answer:
        """Takes the fields of POST /v1/retrieve."""
        job = Job(parse(encode_json(fields), Request), perf_counter())
        (answer,) = self.answer([job], Stopwatch())
        if isinstance(answer, InputError):
            raise answer
        return _decode_answer(answer)

    def answer(self, jobs: Sequence[Job], stopwatch: Stopwatch) -> list[bytes | InputError]:
        """The JSON answer to each job, or its error: one bad request fails alone."""
        with self._lock:
            view = self.view
            queries: dict[int, Query] = {}
            answers: dict[int, bytes | InputError] = {}
            for at, job in enumerate(jobs):
                try:
                    queries[at] = decode(view, job.request)
                except InputError as error:
                    answers[at] = error
            stopwatch.lap("decode")
            results = retrieve(view, list(queries.values()), stopwatch)
            for (at, query), ranked in zip(queries.items(), results, strict=True):
                why = _explain(query, stopwatch, len(jobs)) if query.recipe.explain else None
                try:
                    answers[at] = self._encode(view, query, ranked, jobs[at].arrived, why)
                except InputError as error:
                    answers[at] = error
            stopwatch.lap("encode")
        return [answers[at] for at in range(len(jobs))]

    def _warm_up(self) -> None:
        """Take each path once, since libraries set much up on first use."""
        view = self.view
        item = view.items.ids.ids([0])
        fields = [*view.items.catalogue.fields]
        has_fields = {"$or": [{name: {"$exists": True}} for name in fields]}
        user = view.users.ids.ids([0])[0] if len(view.users.ids) else None
        self.retrieve(user=user, history=item, fields=fields, explain=True)
        self.retrieve(seed=item, filter=has_fields | {"id": {"$ne": item[0]}})
        self.retrieve(sources=["related"], filter={"id": item[0]})

    def _encode(
        self, view: View, query: Query, ranked: Ranked, arrived: float, why: Explanation | None
    ) -> bytes:
        items: Any = encode_items(view, query, ranked)
        request_id = f"{self._id_prefix}-{next(self._served)}"
        took_ms = int((perf_counter() - arrived) * 1e6) / 1000
        return encode_json(
            Answer(items, request_id, view.release.id, query.flags, took_ms, self.budget_ms, why)
        )


def _explain(query: Query, stopwatch: Stopwatch, batch_size: int) -> Explanation:
    stages = {stage: round(1000 * seconds, 3) for stage, seconds in stopwatch.seconds.items()}
    found = query.found
    plan = Plan(found.plan, found.rounds, query.eligible.count) if found else None
    return Explanation(stages, batch_size, plan)
