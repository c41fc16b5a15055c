"""Segment's calls, as events and aliases.

A sender drops a whole batch that gets a 4xx, so a call that cannot be used is skipped and counted.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import msgspec

from shortlist.api import writes as bodies
from shortlist.api.schema import MAX_LIST
from shortlist.api.segment import AcceptedCalls, SegmentCall, SegmentCalls, SkipReason
from shortlist.engine.writes import checked_events, event_time, stored_id
from shortlist.journal.fields import ReleaseSchema
from shortlist.journal.journal import Journal
from shortlist.journal.records import Event, Login
from shortlist_index import times
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import IMPRESSION

_LISTS = ("product list viewed", "product list filtered", "viewed product category")
"""Their products were only shown, and must not count as interest."""
_REVIEW = re.compile(r"\b(review(ed)?|rated|rating)\b", re.IGNORECASE)
_ID_NAMES = ("product_id", "productId", "sku")
_TOTAL_NAMES = ("revenue", "value", "total")
_TYPES = {field.name: field.type for field in msgspec.structs.fields(bodies.Event)}


def write_calls(
    journal: Journal, schema: ReleaseSchema, body: SegmentCalls, id_prefix: str | None
) -> AcceptedCalls:
    """A call with no `messageId` gets one from `id_prefix`, if there is that."""
    now, skipped = times.now(), Counter[SkipReason]()
    tracks, logins = list[list[Event]](), list[Login]()
    for line, given in enumerate([body] if body.batch is None else body.batch):
        try:
            call = given if given is body else msgspec.convert(given, SegmentCall)
            call.message_id = call.message_id or (id_prefix and f"{id_prefix}{line}")
            if isinstance(result := _translated(call, now, schema), list):
                tracks.append(result)
            elif isinstance(result, Login):
                logins.append(result)
            else:
                skipped[result] += 1
        except (msgspec.ValidationError, InputError):
            skipped["invalid"] += 1

    refusals = journal.add_logins(logins) if logins else []
    skipped.update(filter(None, refusals))
    stored, sent = _append(journal, schema, tracks, now, skipped)
    return AcceptedCalls(
        stored,
        sent - stored,
        aliases=refusals.count(None),
        skipped=skipped.total(),
        skipped_for=dict(skipped),
    )


def _append(
    journal: Journal,
    schema: ReleaseSchema,
    tracks: list[list[Event]],
    now: int,
    skipped: Counter[SkipReason],
) -> tuple[int, int]:
    """Returns how many events were stored, and how many the journal took, with the retries.

    Each type that the release does not know is written apart, since the journal may refuse it.
    """
    groups = defaultdict(list)
    for events in tracks:
        groups[None if events[0].type in schema.event_types else events[0].type].append(events)
    stored = sent = 0
    for group in groups.values():
        events = [*chain(*group)]
        try:
            for start in range(0, len(events), MAX_LIST):
                stored += journal.append_events(events[start : start + MAX_LIST], now, schema)
            sent += len(events)
        except InputError:
            skipped["too_many_types"] += len(group)
    return stored, sent


def _translated(
    call: SegmentCall, now: int, schema: ReleaseSchema
) -> list[Event] | Login | SkipReason:
    kind = call.type or ("track" if call.event else "alias" if call.previous_id else "identify")
    user, time = _first(call.user_id, call.anonymous_id), call.timestamp or call.original_timestamp
    if kind == "track":
        events = [
            msgspec.convert({"user": user, "time": time} | fields, bodies.Event)
            for fields in _lines(call)
        ]
        return checked_events(events, now, schema.rating_scale) or "no_product"
    alias = _first(call.previous_id, call.anonymous_id)
    if kind not in ("identify", "alias") or _first(call.user_id) is None or alias is None:
        return "invalid" if kind == "alias" else "other_call"
    assert user is not None
    return Login(stored_id(user), stored_id(alias), event_time(time, 0, now) if time else now)


def _lines(call: SegmentCall) -> Iterator[dict[str, Any]]:
    """The fields of an event for each product."""
    properties = call.properties or {}
    listed = properties.get("products")
    products = [
        (product, item)
        for product in (listed if isinstance(listed, list) and listed else [properties])
        if isinstance(product, dict)
        if (item := _item_of(product, is_listed=product is not properties)) is not None
    ]
    is_list = (call.event or "").strip().lower() in _LISTS
    is_review = bool(_REVIEW.search(call.event or ""))  # Any other's is the product's average.
    repeats = Counter[str]()
    for product, item in products:
        # Two sizes of one product are two lines, and the second must not pass for a retry.
        repeats[str(item)] += 1
        suffix = f"/{repeats[str(item)]}" if repeats[str(item)] > 1 else ""
        fields = {
            "item": item,
            "type": IMPRESSION if is_list else call.event,
            "id": f"{call.message_id}{suffix}" if call.message_id else None,
            "value": None if is_list else _value(product, properties if len(products) == 1 else {}),
        }
        for name in ("request_id", "position", "propensity", *["rating"] * is_review):
            fields[name] = _fitting(product.get(name, properties.get(name)), name)
        yield fields


def _item_of(product: Mapping[str, Any], is_listed: bool) -> Any:
    """The first version of the spec says `id`, which outside a list may be anything's."""
    return _first(*map(product.get, _ID_NAMES), product.get("id") if is_listed else None)


def _value(product: Mapping[str, Any], order: Mapping[str, Any]) -> float | None:
    """The price times the quantity, or else the total of an order that has no other line."""
    price, quantity = (_fitting(product.get(name), "value") for name in ("price", "quantity"))
    if price is None:
        return _fitting(_first(*map(order.get, _TOTAL_NAMES)), "value")
    return _fitting(price * (1 if quantity is None else quantity), "value")


def _fitting(given: Any, name: str) -> Any:
    """A property as that field of an event, or None if it does not fit. "4.5" is a number."""
    if given is None:
        return None
    try:
        return msgspec.convert(given, _TYPES[name], strict=False)
    except msgspec.ValidationError:
        return None


def _first(*values: Any) -> Any:
    """Senders write a missing id as null, or as an empty string."""
    return next((value for value in values if value not in (None, "")), None)
