"""The rows of a page. Each is retrieved as if it excluded the items of the rows above it.

They share what those exclusions cannot change, such as one call to the user tower.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from shortlist.retrieval.pipeline import Pipeline, Retrieval, Stopwatch
from shortlist.retrieval.query import Query
from shortlist_index.arrays import NO_ROWS, Rows
from shortlist_index.catalogue.eligibility import Eligible


class PageRow(NamedTuple):
    """One row of a page. An experiment may give it to another release than its neighbours'."""

    pipeline: Pipeline
    query: Query


class Shown:
    """The items on a page so far, in the numbering of each release that serves it."""

    def __init__(self, rows: Sequence[PageRow]) -> None:
        self.rows_in: dict[Pipeline, Rows] = {row.pipeline: NO_ROWS for row in rows}

    def add(self, pipeline: Pipeline, rows: Rows) -> None:
        for other, earlier in self.rows_in.items():
            added = rows
            if other is not pipeline:
                added = other.view.items.ids.known_rows(pipeline.view.items.ids.ids(rows.tolist()))
            self.rows_in[other] = np.concatenate([earlier, added])


def retrieve_page(rows: Sequence[PageRow], stopwatch: Stopwatch) -> tuple[list[Retrieval], Shown]:
    shown, retrievals = Shown(rows), []
    embedded = {
        pipeline: iter(
            pipeline.tower.embed([row.query for row in rows if row.pipeline is pipeline])
        )
        for pipeline in shown.rows_in
    }
    stopwatch.lap("tower")
    for pipeline, _ in rows:
        query = next(embedded[pipeline])
        blocked = np.concatenate([query.eligible.blocked_rows(), shown.rows_in[pipeline]])
        query = replace(query, eligible=Eligible(query.eligible.allowed, blocked))
        retrievals += pipeline.retrieve_embedded([query], stopwatch)
        shown.add(pipeline, retrievals[-1].ranked.rows)
    return retrievals, shown
