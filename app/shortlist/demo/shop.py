"""A generated shop, with patterns that a reader can recognise in the recommendations.

Each shopper has one or two tastes, a price level and a favourite brand. Some items are far more
popular than others, and accessories follow the product that they go with. Supplies are bought
again every few weeks.
"""

import csv
import random
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import product
from pathlib import Path
from typing import NamedTuple

SEED = 7
SHOPPERS = 1500
DAYS = 90
FIRST_DAY = datetime(2026, 10, 1, tzinfo=UTC)


class Kind(NamedTuple):
    """A kind of product, which each of its taste's brands makes at every price level."""

    taste: str
    name: str
    category: str
    usual_price: int
    accessory_of: str | None = None


KINDS = [
    Kind("running", "trail running shoes", "shoes", 90),
    Kind("running", "hydration vest", "bags", 60, "trail running shoes"),
    Kind("running", "road running shoes", "shoes", 75),
    Kind("running", "running socks", "clothing", 14, "road running shoes"),
    Kind("running", "running shorts", "clothing", 30, "road running shoes"),
    Kind("baking", "stand mixer", "appliances", 240),
    Kind("baking", "mixing bowl", "kitchen", 25, "stand mixer"),
    Kind("baking", "cake tin", "kitchen", 16, "stand mixer"),
    Kind("baking", "bread oven", "kitchen", 95),
    Kind("baking", "proofing basket", "kitchen", 18, "bread oven"),
    Kind("coffee", "espresso machine", "appliances", 320),
    Kind("coffee", "milk jug", "kitchen", 15, "espresso machine"),
    Kind("coffee", "espresso beans", "groceries", 13, "espresso machine"),
    Kind("coffee", "pour-over brewer", "kitchen", 32),
    Kind("coffee", "coffee filters", "groceries", 6, "pour-over brewer"),
    Kind("gardening", "raised garden bed", "garden", 85),
    Kind("gardening", "vegetable seeds", "garden", 7, "raised garden bed"),
    Kind("gardening", "watering can", "garden", 20, "raised garden bed"),
    Kind("gardening", "pruning shears", "tools", 28),
    Kind("gardening", "garden gloves", "clothing", 12, "pruning shears"),
    Kind("camping", "tent", "outdoors", 210),
    Kind("camping", "sleeping bag", "outdoors", 110, "tent"),
    Kind("camping", "camp lantern", "outdoors", 26, "tent"),
    Kind("camping", "hiking boots", "shoes", 120),
    Kind("camping", "trekking poles", "outdoors", 50, "hiking boots"),
    Kind("cycling", "gravel bike", "bikes", 950),
    Kind("cycling", "bike helmet", "bikes", 65, "gravel bike"),
    Kind("cycling", "bike lights", "electronics", 30, "gravel bike"),
    Kind("cycling", "cycling shoes", "shoes", 105),
    Kind("cycling", "pedal cleats", "bikes", 18, "cycling shoes"),
    Kind("photography", "mirrorless camera", "electronics", 780),
    Kind("photography", "portrait lens", "electronics", 340, "mirrorless camera"),
    Kind("photography", "camera bag", "bags", 55, "mirrorless camera"),
    Kind("photography", "instant camera", "electronics", 85),
    Kind("photography", "instant film", "electronics", 15, "instant camera"),
    Kind("music", "acoustic guitar", "instruments", 260),
    Kind("music", "guitar strings", "instruments", 9, "acoustic guitar"),
    Kind("music", "guitar case", "bags", 60, "acoustic guitar"),
    Kind("music", "digital piano", "instruments", 480),
    Kind("music", "sustain pedal", "instruments", 24, "digital piano"),
    Kind("painting", "watercolour set", "art", 36),
    Kind("painting", "watercolour paper", "art", 14, "watercolour set"),
    Kind("painting", "paint brushes", "art", 18, "watercolour set"),
    Kind("painting", "easel", "art", 70),
    Kind("painting", "stretched canvas", "art", 16, "easel"),
    Kind("woodworking", "cordless drill", "tools", 110),
    Kind("woodworking", "drill bits", "tools", 20, "cordless drill"),
    Kind("woodworking", "wood screws", "tools", 8, "cordless drill"),
    Kind("woodworking", "chisel set", "tools", 48),
    Kind("woodworking", "sharpening stone", "tools", 30, "chisel set"),
]
BRANDS = {
    "running": ("Fellstride", "Pacewick", "Loperun"),
    "baking": ("Crumbwell", "Ovenlark", "Whiskmoor"),
    "coffee": ("Beanmere", "Driplark", "Roastwick"),
    "gardening": ("Loamly", "Sproutmere", "Hedgewick"),
    "camping": ("Tarnpeak", "Emberpine", "Mossridge"),
    "cycling": ("Spokewell", "Gravelark", "Cogmoor"),
    "photography": ("Lumenwick", "Focalmere", "Shutterfell"),
    "music": ("Fretmoor", "Chordwell", "Tonelark"),
    "painting": ("Ochremere", "Tintwick", "Huefell"),
    "woodworking": ("Kerfwell", "Tenonry", "Grainmoor"),
}
SUPPLIES = {
    *("running socks", "espresso beans", "coffee filters", "vegetable seeds", "instant film"),
    *("guitar strings", "watercolour paper", "stretched canvas", "wood screws"),
}
PRICE_LEVELS = {"Basic": 0.6, "Everyday": 0.85, "Plus": 1.2, "Pro": 1.8}


class Item(NamedTuple):
    """One product of the shop."""

    kind: Kind
    brand: str
    level: str
    id: str
    price: float
    in_stock: bool
    added: datetime
    appeal: float


class Shopper(NamedTuple):
    """A user, with the preferences that generate their events."""

    id: str
    brands: dict[str, str]  # Their favourite brand, for each of their tastes.
    level: str
    visits: int
    wanders: bool = True


class Event(NamedTuple):
    """One row of events.csv."""

    time: datetime
    user_id: str
    item_id: str
    type: str


Shelves = dict[Kind, list[Item]]

# The examples ask about these two, so each sticks to one taste.
EXAMPLE_SHOPPERS = [
    Shopper("u1", {"running": "Fellstride"}, "Everyday", visits=4, wanders=False),
    Shopper("u2", {"baking": "Crumbwell"}, "Plus", visits=4, wanders=False),
]


def write_shop(folder: Path) -> None:
    """Write the shop's items.csv and events.csv into folder, the same on every call."""
    rng = random.Random(SEED)
    items = _items(rng)
    shelves = {kind: [item for item in items if item.kind is kind] for kind in KINDS}
    events = [
        event
        for shopper in _shoppers(rng)
        for _ in range(shopper.visits)
        for event in _visit(shopper, shelves, rng)
    ]
    supplies = {item.id for item in items if item.kind.name in SUPPLIES}
    bought = [event for event in events if event.type == "purchase" and event.item_id in supplies]
    events = sorted([*events, *(event for first in bought for event in _reorders(first, rng))])
    folder.mkdir(parents=True, exist_ok=True)
    _write_csv(
        folder / "items.csv",
        ["item_id", "title", "category", "brand", "price", "in_stock", "tags", "added"],
        map(_item_row, items),
    )
    _write_csv(
        folder / "events.csv",
        ["user_id", "item_id", "event_type", "timestamp"],
        ([event.user_id, event.item_id, event.type, event.time.isoformat()] for event in events),
    )


def _items(rng: random.Random) -> list[Item]:
    variants = [
        (kind, brand, level)
        for kind in KINDS
        for brand, level in product(BRANDS[kind.taste], PRICE_LEVELS)
    ]
    rng.shuffle(variants)  # So that an id says nothing about its item.
    return [
        Item(
            kind,
            brand,
            level,
            id=f"sku-{number:04}",
            price=round(kind.usual_price * PRICE_LEVELS[level] * rng.uniform(0.9, 1.1)) - 0.01,
            in_stock=rng.random() < 0.93,
            added=FIRST_DAY + timedelta(days=rng.randrange(-720, DAYS)),
            appeal=rng.lognormvariate(0, 0.8),
        )
        for number, (kind, brand, level) in enumerate(variants, start=1)
    ]


def _shoppers(rng: random.Random) -> Iterator[Shopper]:
    yield from EXAMPLE_SHOPPERS
    for number in range(len(EXAMPLE_SHOPPERS) + 1, SHOPPERS + 1):
        tastes = rng.sample(list(BRANDS), k=rng.choice([1, 1, 2]))
        yield Shopper(
            id=f"u{number}",
            brands={taste: rng.choice(BRANDS[taste]) for taste in tastes},
            level=rng.choice(list(PRICE_LEVELS)),
            visits=1 + round(rng.gammavariate(2, 1.65)),
        )


def _visit(shopper: Shopper, shelves: Shelves, rng: random.Random) -> Iterator[Event]:
    """Compare a few items of one kind, perhaps buy the last, then do so for its accessories."""
    time = FIRST_DAY + timedelta(days=rng.randrange(DAYS), minutes=rng.randrange(7 * 60, 22 * 60))
    tastes = BRANDS if shopper.wanders and rng.random() < 0.05 else shopper.brands
    kinds = [kind for kind in KINDS if kind.taste in tastes]
    to_browse = rng.choices(kinds, [1 if kind.accessory_of else 4 for kind in kinds])
    while to_browse:
        kind = to_browse.pop()
        on_sale = [item for item in shelves[kind] if item.added <= time]
        preference = [_preference(shopper, item) for item in on_sale]
        compared = list(dict.fromkeys(rng.choices(on_sale, preference, k=rng.randint(1, 4))))
        checkout = rng.choice([[], [], ["cart"], ["cart", "purchase"], ["cart", "purchase"]])
        steps = [(item, "view") for item in compared] + [(compared[-1], step) for step in checkout]
        for item, event_type in steps:
            time += timedelta(seconds=rng.randint(10, 180))
            yield Event(time, shopper.id, item.id, event_type)
        if checkout:
            to_browse += [other for other in KINDS if other.accessory_of == kind.name]


def _reorders(purchase: Event, rng: random.Random) -> Iterator[Event]:
    time, end = purchase.time, FIRST_DAY + timedelta(days=DAYS - 1)
    while rng.random() < 0.75 and (time := time + timedelta(days=rng.randint(14, 28))) < end:
        yield purchase._replace(time=time)


def _preference(shopper: Shopper, item: Item) -> float:
    loyalty = 4 if item.brand == shopper.brands.get(item.kind.taste) else 1
    cheaper, dearer = sorted([PRICE_LEVELS[item.level], PRICE_LEVELS[shopper.level]])
    return item.appeal * loyalty * (cheaper / dearer) ** 3


def _item_row(item: Item) -> list[str]:
    return [
        item.id,
        f"{item.brand} {item.level} {item.kind.name}",
        item.kind.category,
        item.brand,
        f"{item.price:.2f}",
        "true" if item.in_stock else "false",
        f"{item.kind.taste}|{item.kind.name}|{item.level.lower()}",
        item.added.isoformat(),
    ]


def _write_csv(path: Path, header: list[str], rows: Iterable[list[str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
