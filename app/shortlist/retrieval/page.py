"""The rows of a page, and the cursor for the next one.

Each row is retrieved as if it excluded the items of the rows above it. The rows share what those
exclusions cannot change: one call to the user tower, and whatever is in their `Memo`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from shortlist.retrieval.cursors import MAX_ITEMS
from shortlist.retrieval.pipeline import Pipeline, Retrieval, Stopwatch
from shortlist.retrieval.query import Query
from shortlist_index.arrays import NO_ROWS, Rows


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
            pipeline.tower.embed(
                [row.query for row in rows if row.pipeline is pipeline], are_alike=True
            )
        )
        for pipeline in shown.rows_in
    }
    stopwatch.lap("tower")
    for pipeline, _ in rows:
        query = next(embedded[pipeline])
        if len(above := shown.rows_in[pipeline]):
            query = replace(query, eligible=query.eligible.without(above))
        retrievals += pipeline.retrieve_embedded([query], stopwatch)
        shown.add(pipeline, retrievals[-1].ranked.rows)
    return retrievals, shown


def next_cursor(pipeline: Pipeline, retrieval: Retrieval, on_page: Rows) -> str | None:
    """None at the end. `on_page` has the answer's items, and those of its page's other rows."""
    query, _, ranked = retrieval
    assert query.cursor
    rest = query.eligible.without(on_page)
    if len(ranked.rows) < query.request.k or not rest.count:
        return None
    if len(query.cursor.shown) + len(on_page) >= MAX_ITEMS:
        return None
    if not (query.match or pipeline.sources.allow_backfill(query.sources)):
        # Its one source, such as `again`, may have no more, however many items are eligible.
        (proposals,) = pipeline.sources.propose([replace(query, eligible=rest, limit=1)])
        if not len(proposals[query.sources[0]].rows):
            return None
    shown = pipeline.view.items.ids.ids(on_page.tolist())
    return query.cursor.after(len(ranked.rows), shown).text()
