"""Ratings, returns and values mean the same in a file, sent live, and in every later build."""

import pytest

from shortlist.release import Release
from shortlist_index.store.location import open_store
from tests.app.test_merge import Shop

ITEMS = {item: {} for item in "abcdef"}
COLUMNS = ("user", "item", "type", "time", "rating")
OTHER = ("other", "f", "rate", "2024-01-01 10:00:01", 4)


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


def liked(engine, user="u"):
    with engine.current([user]) as view:
        events = view.users.standing(view.users.find(user))
        return "".join(view.items.ids.ids(view.users.past(events, True).history.tolist()))


def send(engine, rows, columns=COLUMNS):
    engine.add_events(dict(zip(columns, row, strict=True)) for row in rows)


def trend(engine, item):
    with engine.current() as view:
        return view.trends.by_row[view.items.ids.rows([item]).item()]


def test_a_low_rating_makes_no_trend_and_takes_back_a_good_ones(shop):
    engine = shop.build(items=ITEMS, logs=[[OTHER]], columns=COLUMNS)
    for rating, kind, counts in [(1, "event", 0), (5, "event", 1), (2, "event", 0), (1, "buy", 1)]:
        engine.add_events([{"user": "u", "item": "b", "type": kind, "rating": rating}])
        assert (trend(engine, "b") > 1e-6) == counts


def test_values_and_returns_outlive_rebuilds_and_count_once(shop):
    columns = ("user", "item", "time", "qty", "price")
    days = [f"2024-01-0{day} 10:00:01" for day in (1, 2, 3)]
    log = [("u", "a", day, qty, 2.5) for day, qty in zip(days, (2, 4, -4), strict=True)]
    files = {"items": ITEMS, "logs": [log], "columns": columns}
    engine = shop.build("--value-col", "qty * price", **files)
    engine.add_events(
        [
            {"user": "u", "item": "a", "type": "refund", "time": days[2]},
            {"user": "u", "item": "b", "type": "purchase", "value": 7.25},
        ]
    )
    shop.build("--value-col", "qty * price", **files)
    assert liked(shop.releases("reindex")) == "ab"
    events = Release.open(open_store(shop.home).live_folder()).dataset().events
    assert events.value.tolist() == [5, 10, -10, 7.25]
