"""The requests and writes that `make bench` times, made to suit any catalogue."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from shortlist import Engine

Body = dict[str, Any]


class Shop(NamedTuple):
    dice: random.Random
    users: list[str]
    items: list[str]
    samples: list[Body]
    """Some items' fields."""
    label: str
    """The text attribute with the fewest values."""
    number: str | None

    def user(self, **more: Any) -> Body:
        return {"user": self.dice.choice(self.users), "k": 100, **more}

    def some(self, count: int) -> list[str]:
        return self.dice.choices(self.items, k=count)

    def value(self, name: str) -> Any:
        return self.dice.choice([it[name] for it in self.samples if name in it])


def shop_of(engine: Engine, dice: random.Random) -> Shop:
    sample = engine.sample(10_000)
    fields = [engine.get_item(it).fields for it in sample.items[:200]]
    texts = [name for name, it in fields[0].items() if isinstance(it, str)]
    numbers = [name for name, it in fields[0].items() if isinstance(it, float)]
    label = min(texts, key=lambda name: len({it.get(name) for it in fields}))
    return Shop(dice, sample.users, sample.items, fields, label, next(iter(numbers), None))


def scenarios(shop: Shop) -> str:
    label, value = (msgspec.json.encode(it).decode() for it in (shop.label, shop.value(shop.label)))
    return f"""
[defaults]
following = {label}
[scenarios.rules]
cap = {{ {label} = 10 }}
boost = [{{ filter = {{ {label} = {value} }}, by = 2 }}]
pin = [{{ id = {msgspec.json.encode(shop.items[0]).decode()}, position = 1 }}]
diversity = 0.2
[scenarios.explore]
explore = 0.1
"""


def requests(shop: Shop) -> dict[str, Callable[[], Body]]:
    user, label, number = shop.user, shop.label, shop.number
    one_label = {label: shop.value(label)}
    made: dict[str, Callable[[], Body]] = {
        f"k = {k:,}": partial(user, k=k) for k in (10, 100, 1000, 10_000)
    }
    for source in ("ann", "related", "popular", "trending", "fresh", "again"):
        made[f"`{source}` alone"] = partial(user, sources=[source])
    made |= {
        "unknown user": lambda: user(user="nobody"),
        "one seed": lambda: {"seed": shop.some(1), "k": 100},
        "10 seeds": lambda: user(seed=shop.some(10)),
        "history of 100": lambda: user(history=shop.some(100)),
        "history of 1,000": lambda: user(history=shop.some(1000)),
        "1,000 excluded": lambda: user(exclude=shop.some(1000)),
        "text filter, repeated": lambda: user(filter=one_label),
        "500 ids, new": lambda: user(filter={"id": {"$in": shop.some(500)}}),
    }
    if number:
        below = {number: {"$lte": shop.value(number)}}
        made["number filter, repeated"] = lambda: user(filter=below)
        made["number filter, new"] = lambda: user(
            filter={number: {"$lte": shop.value(number) + shop.dice.random()}}
        )
    return made | {
        "`fields`": lambda: user(fields=[*shop.samples[0]][:3]),
        "`explain`": lambda: user(explain=True),
        "four rules, k = 20": lambda: user(scenario="rules", k=20),
        "`explore`": lambda: user(scenario="explore"),
    }


def _events(count: int) -> Callable[[Shop], list[Body]]:
    return lambda shop: [{"user": shop.user()["user"], "item": it} for it in shop.some(count)]


def _items(count: int) -> Callable[[Shop], list[Body]]:
    return lambda shop: [
        {"id": it, "fields": {shop.label: shop.value(shop.label)}} for it in shop.some(count)
    ]


WRITES = {
    "write 1 event": ("POST", "events", "add_events", _events(1)),
    "write 100 events": ("POST", "events", "add_events", _events(100)),
    "write 1,000 events": ("POST", "events", "add_events", _events(1000)),
    "write 1 item": ("PUT", "items", "put_items", _items(1)),
    "write 100 items": ("PUT", "items", "put_items", _items(100)),
    "write 1 user": ("PUT", "users", "put_users", lambda it: [{"id": it.user()["user"]}]),
}
