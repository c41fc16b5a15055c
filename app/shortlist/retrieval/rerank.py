"""Re-ranking by page rules: boost, pin, cap and diversity.

Rules only choose among eligible items, and never shorten a page.
"""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from shortlist.retrieval.intents import CANDIDATES_PER_SOURCE
from shortlist.retrieval.query import Query
from shortlist.retrieval.ranked import BASE, BOOST, PINNED, Ranked
from shortlist.retrieval.selection import NO_VECTORS, move_pins, select
from shortlist.retrieval.sources.builtin import Ann
from shortlist.state.attributes import LabelTable
from shortlist.state.items import Items
from shortlist_index.arrays import Bits, Counts, Floats, Hits, Rows
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.catalogue.filters import MAX_VALUES
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.top_k import best_positions

MAX_ROUNDS = 16
"""How many more times a cap may go to the sources. A late request goes once."""

_CACHED_FILTERS = 16
_TINY = np.float32(1e-30)


class Page(NamedTuple):
    """A page while its items are being chosen."""

    query: Query
    candidates: Ranked
    """The first list, after any boosts."""
    chosen: Ranked | None = None
    """The pins, and then what the caps let in. None if no rule chooses."""
    pin_positions: Sequence[int] = ()
    next_query: Query | None = None
    """A query for items that still fit, if the caps have left the page short."""
    rounds: int = 0


class Reranker:
    """Applies each query's rules: `start`, then `extend` while a page is short, then `finish`."""

    def __init__(self, items: Items) -> None:
        self._items = items
        # A search caches its work on a filter under the bitmap, so the same one must come back.
        self._both = lru_cache(_CACHED_FILTERS)(operator.and_)

    def start(self, queries: Sequence[Query], ranked: Sequence[Ranked]) -> list[Page]:
        return [*map(self._start, queries, ranked)]

    def extend(self, page: Page, more: Ranked) -> Page:
        """`more` is what the sources gave for `page.next_query`."""
        query, first = page.query, page.candidates
        more, floor = self._boosted(query, more), float(first.scores[-1])
        # Scores compare only within one list, and these items were below all of the first.
        scores = np.clip(more.scores, floor if first.scale == "probability" else None, floor)
        chosen = self._chosen(query, page.chosen, more.rescored(scores, BASE))
        return self._with_next_query(page._replace(chosen=chosen, rounds=page.rounds + 1), more)

    def finish(self, pages: Sequence[Page]) -> list[Ranked]:
        return [*map(self._finish, pages)]

    def within_caps(self, query: Query, on_page: Rows, more: Rows) -> Rows:
        """The first of `more` that can all join the page."""
        rows = np.concatenate([on_page, more])
        scores, caps = np.zeros(len(rows), np.float32), self._caps(query, rows)
        return rows[select(scores, len(on_page), len(rows), *caps, NO_VECTORS, 0)[len(on_page) :]]

    def _start(self, query: Query, ranked: Ranked) -> Page:
        request, candidates = query.request, self._boosted(query, ranked)
        pins, positions = self._pins(query, candidates) if request.pin else (None, [])
        if not (request.cap or request.diversity):
            return Page(query, candidates, pins, positions)
        page = Page(query, candidates, self._chosen(query, pins, candidates), positions)
        has_more = len(candidates.rows) < query.eligible.count
        return self._with_next_query(page, candidates) if has_more else page

    def _with_next_query(self, page: Page, latest: Ranked) -> Page:
        """Decide whether to ask the sources again, given the list that they gave last."""
        query, chosen = page.query, page.chosen
        assert chosen
        next_query = None
        if len(chosen.rows) < query.request.k and len(latest.rows) >= query.depth:
            if page.rounds == (1 if query.is_late else MAX_ROUNDS):
                chosen = chosen.flagged("degraded") if query.is_late else chosen
            elif (eligible := self._still_fitting(query, chosen.rows)).count:
                next_query = replace(query, eligible=eligible)
        return page._replace(chosen=chosen, next_query=next_query)

    def _finish(self, page: Page) -> Ranked:
        k, chosen = page.query.request.k, page.chosen
        if chosen is None:
            return page.candidates.take(slice(k))
        if len(chosen.rows) < k:  # What a cap passed over comes last.
            chosen = self._with_rest(chosen, page.candidates).take(slice(k))
        if page.pin_positions:
            return chosen.take(move_pins(len(chosen.rows), np.array(page.pin_positions, np.int32)))
        return chosen

    def _boosted(self, query: Query, ranked: Ranked) -> Ranked:
        """Multiply the odds of the matching items, whatever a score stands for, and sort again."""
        if not query.request.boost:
            return ranked
        lifts = np.zeros(len(ranked.rows), np.float32)
        for boost, matching in zip(query.request.boost, query.boosted, strict=True):
            lifts = _lifted(lifts, ranked.rows, matching.bits, math.log(boost.by))
        if not np.count_nonzero(lifts):
            return ranked
        scores = ranked.scores
        match ranked.scale:
            case "probability":
                odds = scores * np.exp(lifts)
                keys = scores = odds / (odds + (1 - scores))
            case "log_odds":
                keys = scores = scores + lifts
            case "similarity":  # A model's scale is its own, so take that of the fixed blend.
                hundredth = scores[:CANDIDATES_PER_SOURCE][-1]
                spread = max(scores[0] - hundredth, 1e-3 * abs(scores[0]), _TINY)
                keys = scores = scores + lifts * np.float32(spread / Ann.fixed_weight[1])
            case "count":  # It is in proportion to the odds. Zeros can only pass one another.
                keys, scores = np.log(np.maximum(scores, _TINY)) + lifts, scores * np.exp(lifts)
        return ranked.rescored(scores, BOOST).take(best_positions(keys, len(keys)))

    def _pins(self, query: Query, ranked: Ranked) -> tuple[Ranked | None, list[int]]:
        """The pins that apply, scoring as the best candidate, and their positions from 0."""
        start = query.cursor.position if query.cursor else 0  # Positions run on through the pages.
        pins = [pin for pin in query.request.pin if 0 < pin.position - start <= query.request.k]
        rows = self._items.ids.rows([str(pin.id) for pin in pins])
        if not (applies := query.eligible.holds(rows)).any():
            return None, []
        positions = [pin.position - start - 1 for pin in compress(pins, applies)]
        best = ranked.scores[0] if len(ranked.rows) else 0
        return ranked.placed(rows[applies], best, PINNED), positions

    def _chosen(self, query: Query, page: Ranked | None, ranked: Ranked) -> Ranked:
        """The page so far, and after it as many of the candidates as the caps let in."""
        request, placed = query.request, 0 if page is None else len(page.rows)
        ranked = ranked if page is None else self._with_rest(page, ranked)
        vectors = NO_VECTORS
        if request.diversity and query.is_late:
            ranked = ranked.flagged("degraded")
        elif request.diversity:
            vectors = self._items.vectors.take(ranked.rows)
        caps = self._caps(query, ranked.rows)
        return ranked.take(
            select(ranked.scores, placed, request.k, *caps, vectors, request.diversity)
        )

    def _caps(self, query: Query, rows: Rows) -> tuple[LabelTable, Counts]:
        labels, limits = np.zeros((len(rows), 0), np.int64), list[int]()
        for name, limit in query.request.cap.items():
            table = self._items.attributes.labels(name).take(rows)
            labels = np.hstack([labels, table]) if limits else table
            limits += [limit] * table.shape[1]
        return labels, np.array(limits, np.int32)

    def _still_fitting(self, query: Query, on_page: Rows) -> Eligible:
        allowed, filters = query.eligible.allowed, self._items.filters
        for name, limit in query.request.cap.items():
            uses = Counter(
                value.isoformat() if isinstance(value, datetime) else value
                for cell in self._items.attributes.take(name, on_page).drop_null().to_pylist()
                for value in ({*cell} - {None} if isinstance(cell, list) else [cell])
            )
            full = sorted(value for value, count in uses.items() if count >= limit)
            fitting = filters.allowed({name: {"$nin": full[: MAX_VALUES - 1]}})
            allowed = fitting if allowed is filters.present else self._both(allowed, fitting)
        return Eligible(allowed, np.concatenate([query.eligible.blocked_rows(), on_page]))

    def _with_rest(self, page: Ranked, ranked: Ranked) -> Ranked:
        """The page, and then the candidates that are not on it."""
        numbered = Hits(ranked.rows, np.arange(len(ranked.rows), dtype=np.float32))
        off_page = Eligible(self._items.filters.present, page.rows).first(
            numbered, len(ranked.rows)
        )
        return page.followed_by(ranked.take(off_page.scores.astype(np.intp)))


@kernel
def _lifted(lifts: Floats, rows: Rows, matching: Bits, lift: float) -> Floats:
    """Log-odds to add. Their sum is held where float32 can take its exponential."""
    summed = np.empty(len(rows), np.float32)
    for position, row in enumerate(rows):
        is_match = (matching[row >> 6] >> np.uint64(row & 63)) & np.uint64(1)
        summed[position] = min(max(lifts[position] + (lift if is_match else 0), -30), 30)
    return summed
