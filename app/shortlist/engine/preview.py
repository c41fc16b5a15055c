"""What the console shows beside an answer: the whole request, its items, and the user's events."""

from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime
from time import perf_counter
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from shortlist.api.errors import NotFoundError
from shortlist.api.schema import MAX_LIST, Answer, Request
from shortlist.engine import records
from shortlist.engine.engine import Engine
from shortlist.engine.executor import Job
from shortlist.retrieval.pipeline import Stopwatch
from shortlist.state.recent_events import NO_EVENTS
from shortlist.state.users import User
from shortlist.state.view import View
from shortlist_index.arrays import Mask
from shortlist_index.catalogue.filters import FieldKind
from shortlist_index.errors import InputError
from shortlist_models.data.event_weights import type_weights

MAX_DESCRIBED = 100
"""The number of an answer's items whose fields a preview gives."""
MAX_FOUND = 8

_TITLE_WORDS = ("title", "headline", "name", "description")

FieldsById = dict[str, dict[str, Any]]


class Preview(Struct):
    """An explained answer, and what is needed to read it."""

    answer: Answer
    request: dict[str, Any]
    """With what its scenario, its variant and the defaults added."""
    intent: str
    """The one that answered, which is not the one asked for if that lacks its seed."""
    items: FieldsById
    """The items that the request or the start of the answer names."""


class HistoryLine(Struct):
    """One stored event of a user."""

    item: str
    title: str | None
    type: str
    time: datetime | None
    is_interest: bool
    """Whether the models take it as a sign of the user's taste. An impression is none."""


class History(Struct):
    """Some of a user's latest events, newest first."""

    lines: list[HistoryLine]
    earlier: int
    """How many more there are to list."""
    others: dict[str, int]
    """The number of events that are no interest, by type."""


def title_field(fields: Mapping[str, FieldKind]) -> str:
    """The text attribute whose name is most like a title's. Failing that, the id."""
    texts = sorted((name for name, kind in fields.items() if kind == "text"), key=len)
    return next((name for word in _TITLE_WORDS for name in texts if word in name.lower()), "id")


def preview(engine: Engine, request: Request) -> Preview:
    """What retrieve would answer, with no trace in the journal or the server's figures."""
    job = Job(msgspec.structs.replace(request, explain=True), perf_counter(), is_preview=True)
    (answered,) = engine.answer_slowly(job, Stopwatch()).answers
    answer = msgspec.json.decode(answered.body, type=Answer)
    query = answered.retrieval.query
    resolved = query.request
    seeds = resolved.seed if isinstance(resolved.seed, list) else [resolved.seed]
    named = [*seeds, *resolved.history][-MAX_DESCRIBED:]
    for item in answer.items[:MAX_DESCRIBED]:
        named += [item.id, *(item.because or [])]
    with engine.current() as view:
        items = _fields_of(view, map(str, named), view.items.attributes.readable())
    return Preview(answer, msgspec.to_builtins(resolved), query.intent.name, items)


def find_items(engine: Engine, text: str) -> list[tuple[str, dict[str, Any]]]:
    """The ids and fields of a search's first items. An exact id is found whatever stops a search.

    That may be a filter in `[defaults]`, or a release with no text index.
    """
    with engine.current() as view:
        found = _fields_of(view, [text], view.items.attributes.readable())
    try:
        searched = preview(engine, Request(query=text, k=MAX_FOUND))
        found |= {item.id: searched.items.get(item.id, {}) for item in searched.answer.items}
    except InputError:
        if not found:
            raise
    return [*found.items()]


def history(engine: Engine, user_id: str, count: int, with_others: bool) -> History | None:
    """The latest events that are interests, and perhaps the others. None for an unknown user."""
    with engine.current([user_id]) as view:
        try:
            events = records.user_record(view, user_id).history
        except NotFoundError:
            return None
        is_interest = _interests(view, view.users.find(user_id))[-MAX_LIST:].tolist()
        marked = [*zip(events, is_interest, strict=True)][::-1]
        listed = [(event, counts) for event, counts in marked if counts or with_others]
        title = title_field(view.items.attributes.fields)
        items = _fields_of(view, (event.item for event, _ in listed[:count]), [title])
    lines = [
        HistoryLine(
            event.item, items.get(event.item, {}).get(title), event.type, event.time, counts
        )
        for event, counts in listed[:count]
    ]
    others = Counter(event.type for event, counts in marked if not counts)
    return History(lines, len(listed) - len(lines), dict(others.most_common()))


def _interests(view: View, user: User) -> Mask:
    """Mark the events that are positive, on a known item, and not taken back."""
    events = user.events or NO_EVENTS
    weights = type_weights(view.users.types, view.config.events)[events.type]
    is_positive = (events.item >= 0) & (events.weight > 0) & (weights > 0)
    return is_positive & view.users.is_standing(events)


def _fields_of(view: View, item_ids: Iterable[str], names: list[str]) -> FieldsById:
    rows = np.unique(view.items.ids.known_rows([*item_ids]))
    rows = rows[view.items.filters.present.holds(rows)]
    values = view.items.attributes.values(rows, names)
    return dict(zip(view.items.ids.ids(rows.tolist()), values, strict=True))
