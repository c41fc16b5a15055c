"""Ratings, returns and values mean the same in a file, sent live, and in every later build."""

import numpy as np
import pytest

from shortlist.release import Release
from shortlist_index.errors import InputError
from shortlist_index.store.location import open_store
from tests.app.test_merge import Shop
from tests.shops import ids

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


@pytest.mark.parametrize("in_file", [0, 20, 40])
def test_a_rating_means_the_same_in_a_file_and_sent_live(shop, in_file):
    rng = np.random.default_rng(in_file)
    rows = [
        (
            "u",
            str(rng.choice([*"abcde"])),
            str(rng.choice(["rate", "rate", "rate", "buy"])),
            f"2024-02-01 10:{minute:02}:07",
            [None, 1, 3, 3.5, 5][rng.integers(5)],
        )
        for minute in range(40)
    ]
    expected = "".join(
        item
        for index, (_, item, kind, _, rating) in enumerate(rows)
        if kind == "buy"
        or rating is None
        or not any(later[1] == item and (later[4] or 5) < 3.5 for later in rows[index:])
    )
    files = {"items": ITEMS, "logs": [[OTHER, *rows[:in_file]]], "columns": COLUMNS}
    engine = shop.build("--rating-col", "rating", **files)
    send(engine, rows[in_file:])
    assert liked(engine) == expected
    assert ids(engine.retrieve(user="u")) == ["f"]
    assert liked(shop.releases("reindex")) == expected
    files["logs"] = [[OTHER, *rows]]
    assert liked(shop.build("--rating-col", "rating", **files)) == expected


def test_the_release_remembers_the_scale(shop):
    engine = shop.build(items=ITEMS)
    with pytest.raises(InputError, match=r"events\[0\].rating` is 6.*0 to 5"):
        engine.add_events([{"user": "u", "item": "a", "rating": 6}])
    engine = shop.build(items=ITEMS, logs=[[(*OTHER[:4], 9)]], columns=COLUMNS)
    engine.add_events(
        {"user": "u", "item": i, "rating": r} for i, r in zip("ab", (6, 7), strict=True)
    )
    assert liked(engine) == "b"
    assert liked(shop.build(items=ITEMS)) == "b"
    assert liked(shop.build("--min-rating", 6, items=ITEMS, logs=[])) == "ab"


def test_a_low_rating_makes_no_trend_and_takes_back_a_good_ones(shop):
    engine = shop.build(items=ITEMS, logs=[[OTHER]], columns=COLUMNS)
    for rating, kind, counts in [(1, "event", 0), (5, "event", 1), (2, "event", 0), (1, "buy", 1)]:
        engine.add_events([{"user": "u", "item": "b", "type": kind, "rating": rating}])
        assert (trend(engine, "b") > 1e-6) == counts


def test_a_live_rating_never_cancels_an_exported_purchase_of_that_day(shop):
    files = {
        "items": ITEMS,
        "logs": [[("u", "a", "2024-01-05")]],
        "columns": ("user", "item", "date"),
    }
    engine = shop.build(**files)
    engine.add_events([{"user": "u", "item": "a", "rating": 1, "time": "2024-01-05T18:00:00Z"}])
    assert liked(engine) == liked(shop.build(**files)) == "a"


def test_a_refund_takes_the_purchase_and_not_a_later_view(shop):
    kinds = ["view", "purchase", "view", "refund"]
    rows = [("u", "a", kind, f"2024-01-0{day} 10:00:01") for day, kind in enumerate(kinds, 1)]
    engine = shop.build(items=ITEMS, logs=[rows])
    assert (liked(engine), ids(engine.retrieve(user="u", sources=["again"]))) == ("aa", [])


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
