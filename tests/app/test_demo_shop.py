"""The demo shop's data is reproducible, and has the patterns that the demo relies on."""

import csv
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import correlation, mean

import pytest

from shortlist import demo
from shortlist.demo.shop import write_shop


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo") / "new" / "shop"
    write_shop(folder)
    return folder


@pytest.fixture(scope="module")
def items(folder):
    return {row["item_id"]: row for row in read_rows(folder / "items.csv")}


@pytest.fixture(scope="module")
def events(folder):
    return read_rows(folder / "events.csv")


@pytest.fixture(scope="module")
def viewed(items, events):
    """Each user's viewed items, oldest first."""
    viewed = defaultdict(list)
    for event in events:
        if event["event_type"] == "view":
            viewed[event["user_id"]].append(items[event["item_id"]])
    return viewed


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def taste(item):
    return item["tags"].split("|")[0]


def test_another_process_writes_the_same_shop(folder, tmp_path):
    script = "import pathlib, shortlist.demo.shop as shop; shop.write_shop(pathlib.Path())"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    for name in ["items.csv", "events.csv"]:
        assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()


def test_every_item_has_its_own_id_and_title(items):
    assert len({item["title"] for item in items.values()}) == len(items) == 600
    assert all(re.fullmatch(r"sku-\d{4}", item_id) for item_id in items)
    assert {item["in_stock"] for item in items.values()} == {"true", "false"}


def test_the_log_covers_90_days_in_order(events):
    times = [datetime.fromisoformat(event["timestamp"]) for event in events]
    assert times == sorted(times)
    assert (times[-1] - times[0]).days == 89
    assert 28_000 < len(events) < 34_000
    assert {event["user_id"] for event in events} == {f"u{n}" for n in range(1, 1501)}


def test_an_item_is_added_then_viewed_then_carted_then_bought(items, events):
    done = set()
    earlier_step = {"cart": "view", "purchase": "cart"}
    for user, item, step, time in (event.values() for event in events):
        assert items[item]["added"] <= time
        assert step == "view" or (user, item, earlier_step[step]) in done
        done.add((user, item, step))
    assert {step for _, _, step in done} == {"view", "cart", "purchase"}


@pytest.mark.parametrize(("user", "expected"), [("u1", "running"), ("u2", "baking")])
def test_an_example_shopper_has_one_clear_taste(viewed, user, expected):
    assert len(viewed[user]) >= 8
    assert {taste(item) for item in viewed[user]} == {expected}


def test_u1_likes_shoes_and_has_cheap_ones_left_to_see(items, viewed):
    assert any(item["category"] == "shoes" for item in viewed["u1"])
    unseen = [item for item in items.values() if item not in viewed["u1"]]
    shoes = [item for item in unseen if (item["category"], taste(item)) == ("shoes", "running")]
    assert sum(float(item["price"]) <= 80 for item in shoes) >= 5


def test_a_tenth_of_the_items_draw_a_quarter_of_the_events(events):
    best_sellers = Counter(event["item_id"] for event in events).most_common(60)
    assert sum(count for _, count in best_sellers) > len(events) / 4


def test_shoppers_keep_to_a_taste_a_brand_and_a_price_level(viewed):
    ends = [(history[0], history[-1]) for history in viewed.values() if len(history) > 8]
    alike = [(first, last) for first, last in ends if taste(first) == taste(last)]
    assert len(alike) / len(ends) > 0.6  # By chance, 0.1.
    assert mean(first["brand"] == last["brand"] for first, last in alike) > 0.4  # By chance, 0.33.
    is_cheap = [[bool(re.search("Basic|Everyday", i["title"])) for i in pair] for pair in ends]
    assert correlation(*zip(*is_cheap, strict=True)) > 0.15


def test_accessories_follow_their_main_product(items, events):
    journeys = sorted(events, key=lambda event: event["user_id"])
    after_buying_a_tent = Counter(
        items[following["item_id"]]["tags"].split("|")[1]
        for event, following in pairwise(journeys)
        if event["event_type"] == "purchase" and "|tent|" in items[event["item_id"]]["tags"]
    )
    assert set(after_buying_a_tent) <= {"sleeping bag", "camp lantern"}
    assert after_buying_a_tent.total() > 20


def test_the_packaged_release_is_under_three_megabytes():
    home = Path(demo.__file__).with_name("home")
    assert 0 < sum(path.stat().st_size for path in home.rglob("*") if path.is_file()) < 3_000_000
