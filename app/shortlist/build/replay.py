"""Replay: a log's cases, sent as requests through the serving path of a release."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from shortlist.build.cases import DEPTH, Case, Log
from shortlist.build.holdout import rows_by_id
from shortlist.retrieval.pipeline import Pipeline
from shortlist.retrieval.query import Query
from shortlist.state.recent_events import UserHistory
from shortlist.state.view import View
from shortlist_index.arrays import Counts, Mask, Offsets, Rows
from shortlist_models.metrics import PerCase, ndcg, recall

_BATCH = 64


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


class Replay:
    """A View's pipeline, with the log's items and event types in that View's numbering."""

    def __init__(self, view: View, log: Log, is_fitting: bool = False) -> None:
        self.pipeline, self._events = Pipeline(view, is_fitting), log.dataset.events
        self.rows = rows_by_id(view.release.items, log.dataset.items["id"]).astype(np.int32)
        """The View's row for each of the log's, or -1."""
        self._types = np.array([*map(view.users.code_of, self._events.type_names)], np.uint16)

    def history(self, past: Offsets | slice) -> UserHistory:
        """Those events of the log, less any on items that the release doesn't know."""
        events = self._events
        rows = self.rows[events.item[past]]
        time = np.zeros(len(rows), np.int64) if events.time is None else events.time[past]
        history = UserHistory(rows, time, self._types[events.type[past]], events.weight[past])
        return history.take(rows >= 0) if (rows < 0).any() else history

    def batches(
        self, cases: Sequence[Case], sources: list[str] | None = None
    ) -> Iterator[tuple[Sequence[Case], list[Query]]]:
        decode = self.pipeline.decoder.decode
        for start in range(0, len(cases), _BATCH):
            batch, queries = cases[start : start + _BATCH], []
            for request, _, past, _ in batch:
                request = msgspec.structs.replace(request, sources=sources)
                queries.append(decode(request, events=None if past is None else self.history(past)))
            yield batch, queries

    def answers(self, cases: Sequence[Case], sources: list[str] | None = None) -> Replayed:
        batches = (self.pipeline.retrieve(queries) for _, queries in self.batches(cases, sources))
        return self.marked(cases, [found.ranked.rows for batch in batches for found in batch])

    def marked(self, cases: Sequence[Case], answers: Sequence[Rows]) -> Replayed:
        """A target that the release doesn't know counts as missed."""
        rows = np.full((len(cases), DEPTH), -1, np.int32)
        hits = np.zeros((len(cases), DEPTH), np.bool_)
        for index, (case, answer) in enumerate(zip(cases, answers, strict=True)):
            first = rows[index, : len(answer)] = answer[:DEPTH]
            hits[index, : len(first)] = self.is_target(first, case)
        return Replayed(rows, hits, np.array([len(case.targets) for case in cases], np.int32))

    def is_target(self, rows: Rows, case: Case) -> Mask:
        return np.asarray((self.rows[case.targets, None] == rows).any(axis=0))
