"""A realistic mix of calls, made from the users, items and fields that a server is serving."""

import random
from collections import Counter
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec

from shortlist_load.api import Api

SAMPLE_SIZE = 10_000
HISTORY_LENGTH = 5
ITEMS_FOR_FILTERS = 40
MADE_UP_USER = "load-test-{}"
WRITER = "shortlist-load-test"

READ_SHARES = {"user": 60, "filtered": 20, "seed": 10, "cold": 10}
WRITE = "write"
KINDS = (*READ_SHARES, WRITE)


class Call(NamedTuple):
    """One request of the mix, with the kind that the report groups it under."""

    kind: str
    path: str
    body: dict[str, Any]


class Sample(msgspec.Struct):
    """The answer of /v1/sample."""

    users: list[str]
    items: list[str]


class Item(msgspec.Struct):
    """The part of an item that filters are made from."""

    fields: dict[str, Any]


def sample_calls(api: Api, k: int, write_share: float = 0) -> list[Call]:
    sample, rng = api.get(f"/v1/sample?count={SAMPLE_SIZE}", Sample), random.Random(0)
    filters = _filters(api, sample.items[:ITEMS_FOR_FILTERS])
    possible = {"filtered": filters, "seed": sample.items}
    shares = {kind: share for kind, share in READ_SHARES.items() if possible.get(kind, True)}

    def user_or_history() -> dict[str, Any]:
        if sample.users:
            return {"user": rng.choice(sample.users)}
        return {"history": rng.sample(sample.items, min(HISTORY_LENGTH, len(sample.items)))}

    def call(number: int) -> Call:
        if sample.items and rng.random() < write_share:
            # No trend or model learns from a weight of 0. Exploration would count an impression.
            event = {"user": WRITER, "item": rng.choice(sample.items), "type": "view", "weight": 0}
            return Call(WRITE, "/v1/events", {"events": [event]})
        (kind,) = rng.choices([*shares], [*shares.values()])
        query: dict[str, Any]
        match kind:
            case "user":
                query = user_or_history()
            case "filtered":
                query = user_or_history() | {"filter": rng.choice(filters)}
            case "seed":
                query = {"seed": rng.choice(sample.items)}
            case _:
                query = {"user": MADE_UP_USER.format(number)}
        return Call(kind, "/v1/retrieve", query | {"k": k})

    return [call(number) for number in range(SAMPLE_SIZE)]


def erase_writes(api: Api, write_share: float) -> None:
    if write_share:
        api.delete(f"/v1/users/{WRITER}")


def _filters(api: Api, item_ids: list[str]) -> list[dict[str, Any]]:
    """Make filters: an upper limit for each number, and a match for each value that items share."""
    items = [api.get(f"/v1/items/{quote(item_id, safe='')}", Item) for item_id in item_ids]
    values = Counter(
        (name, value)
        for item in items
        for name, held in item.fields.items()
        for value in (held if isinstance(held, list) else [held])
        if value is not None
    )
    limits = [{name: {"$lte": value}} for name, value in values if type(value) in (int, float)]
    return limits + [{name: value} for (name, value), count in values.items() if count > 1]
