"""Generated visits to the demo shop, so that the console's insights and experiments have figures.

The rates are made up, and say nothing of how well Shortlist sells. Each event has a weight of 0,
so it counts in the reports but moves no trend, and the demo's answers stay as the docs show them.
"""

import random
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from shortlist.api.request_ids import new_request_id
from shortlist.config import read_config
from shortlist.experiments.assignment import variant_of
from shortlist.journal.fields import ReleaseSchema
from shortlist.journal.journal import Journal
from shortlist.journal.records import Event, Exposure, pack
from shortlist.release import Release
from shortlist_index.store.location import open_store
from shortlist_index.times import DAY, SECOND
from shortlist_models.data.dataset import IMPRESSION
from shortlist_models.data.event_weights import PRESET_TYPES

SEED = 3
DAYS = 30
VISITS = 2000
SHOWN_ITEMS = 4
EXPERIMENT = "generated-traffic"
_LIFTS = {"control": 1.0, "focused": 1.5}
_UNPROMPTED_PURCHASE_RATE, _REFUND_RATE = 0.04, 0.06


class Habits(NamedTuple):
    """How visitors treat one scenario."""

    share_of_visits: float
    click_rate: float
    purchases_per_click: float
    highest_price: float = 400


HABITS = {
    "home": Habits(0.6, 0.08, 0.3),
    "product-page": Habits(0.2, 0.1, 0.25),
    "cart": Habits(0.1, 0.12, 0.5, highest_price=60),
    "buy-again": Habits(0.1, 0.15, 0.5, highest_price=25),
}


def write_traffic(home: Path, now: int) -> None:
    """Write the visits of the days up to `now` to the journal of a copy of the demo's home."""
    release = Release.open(open_store(home).live_folder())
    items, experiment = release.items.table(), read_config(home).experiments[EXPERIMENT]
    prices = dict(zip(items["id"].to_pylist(), items["price"].to_pylist(), strict=True))
    rng = random.Random(SEED)
    shelves = {
        scenario: sorted(item for item, price in prices.items() if price <= habits.highest_price)
        for scenario, habits in HABITS.items()
    }
    shares = [habits.share_of_visits for habits in HABITS.values()]
    events, exposures = list[Event](), []
    for number, scenario in enumerate(rng.choices([*HABITS], shares, k=VISITS)):
        user, habits = f"generated-visitor-{number}", HABITS[scenario]
        time = now - round(rng.uniform(60 * SECOND, (DAYS - 1) * DAY))
        shown = rng.sample(shelves[scenario], SHOWN_ITEMS)
        if scenario == experiment.scenario:
            variant, took_ms = variant_of(experiment, user).name, rng.lognormvariate(-1, 0.3)
            habits = habits._replace(click_rate=habits.click_rate * _LIFTS[variant])
            names = user, experiment.name, experiment.design, variant
            exposures.append((Exposure(*names, 0, time, took_ms, 0, pack(shown)), 0))
        impression = Event(user, "", IMPRESSION, time, 0, request_id=new_request_id(scenario))
        events += _visit(impression, {item: prices[item] for item in shown}, habits, rng)
    with Journal(home) as journal:
        journal.append_exposures(exposures)
        journal.append_events(events, now, ReleaseSchema(0, release.field_types, PRESET_TYPES))


def _visit(
    start: Event, prices: Mapping[str, float], habits: Habits, rng: random.Random
) -> Iterator[Event]:
    """The events of one answer. Each is `start`, with an item and a type of its own."""
    for slot, (item, price) in enumerate(prices.items(), 1):
        yield (impression := start._replace(item=item, slot=slot))
        chance = _UNPROMPTED_PURCHASE_RATE / len(prices)
        if rng.random() < habits.click_rate:
            yield impression._replace(type="click", time=start.time + 10 * SECOND)
            chance = habits.purchases_per_click
        if rng.random() < chance:
            yield Event(start.user, item, "purchase", start.time + 30 * SECOND, 0, value=price)
            if rng.random() < _REFUND_RATE:
                yield Event(start.user, item, "refund", start.time + 50 * SECOND, 0, value=price)
