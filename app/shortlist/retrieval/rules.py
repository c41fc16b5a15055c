"""Page rules: boost, pin, cap and diversity. They choose among eligible items, and keep count."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from datetime import datetime

import numpy as np

from shortlist.retrieval.blend import PINNED, Ranked
from shortlist.retrieval.query import Query
from shortlist.retrieval.rules_boost import boosted
from shortlist.retrieval.rules_choice import choose
from shortlist.state.labels import LabelTable
from shortlist.state.view import View
from shortlist_index.arrays import Counts, Hits, Rows
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.catalogue.filters import MAX_VALUES
from shortlist_index.compiled import kernel

MOST_ROUNDS = 16
"""How many more times a cap may go to the sources, or once when the request is hurried."""

_NO_VECTORS = np.zeros((0, 0), np.float32)


def apply_rules(
    view: View, query: Query, ranked: Ranked, candidates_for: Callable[[Query], Ranked]
) -> Ranked:
    """From candidates, best first, to a page of min(k, eligible) items."""
    recipe = query.recipe
    if recipe.boost:
        ranked = boosted(view, query, ranked)
    page, positions = _pinned(view, query, ranked) if recipe.pin else (None, [])
    if recipe.cap or recipe.diversity:
        page = _chosen(view, query, page, ranked)
        if len(page.rows) < recipe.k and query.depth <= len(ranked.rows) < query.eligible.count:
            page = _from_deeper(view, query, page, float(ranked.scores[-1]), candidates_for)
    if page is None:
        return ranked
    if len(page.rows) < recipe.k:  # What a cap passed over comes last.
        page = _with_rest(view, page, ranked).at(slice(recipe.k))
    return page.at(_moved(len(page.rows), np.array(positions, np.int32))) if positions else page


def _pinned(view: View, query: Query, ranked: Ranked) -> tuple[Ranked | None, list[int]]:
    """The pins that apply, and their places from 0, rising. They score as the best candidate."""
    pins = [it for it in query.recipe.pin if it.position <= query.recipe.k]
    rows = view.items.ids.rows([str(it.id) for it in pins])
    places = np.array([it.position - 1 for it in pins], np.float32)
    rows, places = query.eligible.first(Hits(rows[rows >= 0], places[rows >= 0]), len(pins))
    if not len(rows):
        return None, []
    best = ranked.scores[0] if len(ranked.rows) else 0
    return ranked.beside(rows, best, PINNED), [*map(int, places.tolist())]


def _chosen(view: View, query: Query, page: Ranked | None, ranked: Ranked) -> Ranked:
    """The page so far, and after it as many of the candidates as the caps let in."""
    recipe, placed = query.recipe, 0 if page is None else len(page.rows)
    ranked = ranked if page is None else _with_rest(view, page, ranked)
    vectors = _NO_VECTORS
    if recipe.diversity and query.is_hurried:
        query.flag("degraded")
    elif recipe.diversity:
        vectors = view.items.vectors.take(ranked.rows)
    caps = _caps(view, query, ranked.rows)
    return ranked.at(choose(ranked.scores, placed, recipe.k, *caps, vectors, recipe.diversity))


def within_caps(view: View, query: Query, page: Rows, more: Rows) -> Rows:
    """The first of `more` that can all join the page."""
    rows = np.concatenate([page, more])
    scores, caps = np.zeros(len(rows), np.float32), _caps(view, query, rows)
    return rows[choose(scores, len(page), len(rows), *caps, _NO_VECTORS, 0)[len(page) :]]


def _caps(view: View, query: Query, rows: Rows) -> tuple[LabelTable, Counts]:
    labels, limits = np.zeros((len(rows), 0), np.int64), list[int]()
    for name, limit in query.recipe.cap.items():
        table = view.items.attributes.labels(name).take(rows)
        labels = np.hstack([labels, table]) if limits else table
        limits += [limit] * table.shape[1]
    return labels, np.array(limits, np.int32)


def _from_deeper(
    view: View, query: Query, page: Ranked, floor: float, candidates_for: Callable[[Query], Ranked]
) -> Ranked:
    """Ask the sources again for items that still fit, however far down the list they were."""
    for _ in range(1 if query.is_hurried else MOST_ROUNDS):
        eligible = _still_fitting(view, query, page.rows)
        if not eligible.count:
            return page
        deeper = dataclasses.replace(
            query, eligible=eligible, flags=[], found=None, has_probabilities=False
        )
        ranked = boosted(view, deeper, candidates_for(deeper))
        # Scores compare only within one list, and these items were below all of the first.
        scores = np.clip(ranked.scores, floor if query.has_probabilities else None, floor)
        page = _chosen(view, query, page, ranked.rescored(scores, "base"))
        if len(page.rows) == query.recipe.k or len(ranked.rows) < query.depth:
            return page
    if query.is_hurried:
        query.flag("degraded")
    return page


def _still_fitting(view: View, query: Query, page: Rows) -> Eligible:
    allowed = query.eligible.allowed
    for name, limit in query.recipe.cap.items():
        uses = Counter(
            it.isoformat() if isinstance(it, datetime) else it
            for value in view.items.attributes.take(name, page).drop_null().to_pylist()
            for it in ({*value} - {None} if isinstance(value, list) else [value])
        )
        full = sorted(value for value, count in uses.items() if count >= limit)
        allowed &= view.items.filters.allowed({name: {"$nin": full[: MAX_VALUES - 1]}})
    return Eligible(allowed, np.concatenate([query.eligible.blocked_rows(), page]))


def _with_rest(view: View, page: Ranked, ranked: Ranked) -> Ranked:
    """The page, and then the candidates that are not on it."""
    places = Hits(ranked.rows, np.arange(len(ranked.rows), dtype=np.float32))
    off_page = Eligible(view.items.filters.present, page.rows).first(places, len(ranked.rows))
    return page.followed_by(ranked.at(off_page.scores.astype(np.intp)))


@kernel
def _moved(count: int, positions: Rows) -> Rows:
    """The order that takes a page's first items to those positions, or else to its end."""
    order, pin, other = np.empty(count, np.int32), 0, len(positions)
    for place in range(count):
        if pin < len(positions) and (positions[pin] == place or other == count):
            order[place] = pin
            pin += 1
        else:
            order[place] = other
            other += 1
    return order
