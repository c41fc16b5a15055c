"""Decode: a request's ids become rows. From here until `encode` there are only arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shortlist.schema import MAX_ID_BYTES, Flag, Request, Scalar, Source
from shortlist.state.view import View
from shortlist_index.arrays import (
    LARGEST_VALUE,
    NO_ROWS,
    Floats,
    Rows,
    is_usable,
)
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.catalogue.ids import UNKNOWN
from shortlist_index.errors import InputError
from shortlist_index.vectors.planner import Found

_DEFAULT_SOURCES: tuple[Source, ...] = ("ann", "related", "popular")
_SIMILAR_ITEM_SOURCES: tuple[Source, ...] = ("ann", "related")


@dataclass(slots=True)
class Query:
    request: Request
    user_id: str | None
    user_row: int
    history: Rows
    """Oldest first."""
    seeds: Rows
    context: Mapping[str, Scalar]
    eligible: Eligible
    sources: tuple[Source, ...]
    flags: list[Flag]
    vector: Floats | None
    found: Found | None = None


def decode(view: View, request: Request) -> Query:
    """Raises InputError if the request does not suit this release."""
    user_id, user_row = None, UNKNOWN
    if request.user is not None:
        user_id = as_id(request.user)
        user_row = view.users.ids.rows([user_id]).item()
    history, blocked = view.users.past(user_row, request.exclude_seen)

    seeds = NO_ROWS
    if request.history or request.exclude or request.seed != []:
        added = _rows(view, request.history)
        seeds = _rows(view, request.seed if isinstance(request.seed, list) else [request.seed])
        history = np.concatenate([history, added])
        just_seen = added if request.exclude_seen is True else NO_ROWS
        blocked = np.concatenate([blocked, just_seen, seeds, _rows(view, request.exclude)])

    for name in request.fields:
        view.items.catalogue.column(name)
    sources = _SIMILAR_ITEM_SOURCES if len(seeds) and not len(history) else _DEFAULT_SOURCES
    query = Query(
        request,
        user_id,
        user_row,
        history,
        seeds,
        request.context,
        Eligible(view.items.allowed(request.filter), blocked),
        tuple(dict.fromkeys(request.sources)) if request.sources else sources,
        [],
        None if request.vector is None else as_vector(request.vector, view.items.width),
    )
    if request.context:
        view.release.tower.check(query)
    return query


def as_id(given: str | int) -> str:
    text = str(given)
    if len(text) > MAX_ID_BYTES // 4 and len(text.encode()) > MAX_ID_BYTES:
        raise InputError(f"The id {text[:20]!r}... is past the limit of {MAX_ID_BYTES} bytes.")
    return text


def as_vector(values: list[float], width: int) -> Floats:
    if len(values) != width:
        raise InputError(f"`vector` has {len(values)} values, but this release's have {width}.")
    vector = np.array(values)
    if not is_usable(vector):
        raise InputError(f"`vector` must hold finite values, of size at most {LARGEST_VALUE:g}.")
    return vector.astype(np.float32)


def _rows(view: View, ids: Sequence[str | int]) -> Rows:
    return view.items.ids.known_rows([as_id(it) for it in ids])
