"""Insights credit each purchase to the last click, and always equal a recount of the journal."""

import json
import random
from collections import Counter, defaultdict
from datetime import UTC, datetime

import pytest

from shortlist import Client, Engine, InputError
from shortlist.api.insights import Totals
from shortlist.engine import insights
from shortlist.journal.journal import Journal
from shortlist_index import times
from tests.conftest import sqlite_only
from tests.servers import eventually, serving
from tests.shops import fan, import_release, post, put_users

pytestmark = pytest.mark.usefixtures("each_database")

DAY = 86_400
NOW = times.now() // times.SECOND - 60
ANSWER = "3289a6fe24482010.7"


@pytest.fixture
def home(tmp_path):
    home = import_release(tmp_path / "home", [*"abcde"], fan(5))
    (home / "shortlist.toml").write_text("[scenarios.home]\n[scenarios.cart]\n")
    return home


def event(user, item, kind, days_ago=0, scenario=None, **more):
    shown_by = {"request_id": f"{ANSWER}.{scenario}"} if scenario else {}
    time = NOW - round(days_ago * DAY)
    return {"user": user, "item": item, "type": kind, "time": time} | shown_by | more


def sold(engine):
    report = engine.insights()
    named = {own.scenario: own for own in report.scenarios} | {"rest": report.unattributed}
    return {name: (own.conversions, own.value) for name, own in named.items() if own.conversions}


def test_a_purchase_goes_to_the_last_click_on_its_item_within_seven_days(home):
    engine = Engine.open(home)
    post(
        engine,
        event("ana", "a", "click", 3, "home"),
        event("ana", "a", "click", 2, "cart"),
        event("ana", "a", "click", 1.5),  # Not in an answer.
        event("ana", "a", "purchase", 1, value=1),
        event("ana", "a", "click", 0, "home"),
        event("ana", "b", "click", 7, "home"),
        event("ana", "b", "purchase", value=10),
        event("ana", "c", "click", 7 + 1 / DAY, "home"),
        event("ana", "c", "purchase", value=100),
        event("bo", "b", "impression", 1, "home"),
        event("bo", "b", "purchase", value=1000),
    )
    assert sold(engine) == {"cart": (1, 1), "home": (1, 10), "rest": (2, 1100)}


def test_logins_late_events_refunds_and_erasures_change_what_was_counted(home):
    engine = Engine.open(home)
    order = event("ana", "a", "purchase", 1, value=80, id="order-1")
    post(engine, event("visitor", "a", "click", 3, "home"), order, order)
    assert sold(engine) == {"rest": (1, 80)}
    put_users(engine, {"id": "ana", "aliases": ["visitor"]})
    assert sold(engine) == {"home": (1, 80)}
    post(engine, event("visitor", "a", "click", 2, "cart"))
    assert sold(engine) == {"cart": (1, 80)}
    post(
        engine,
        event("ana", "a", "remove_from_cart", value=80),
        event("ana", "a", "refund", value=30),
    )
    assert sold(engine) == {"cart": (1, 50)}
    post(engine, event("ana", "a", "return"))
    assert sold(engine) == {"cart": (1, 0)} and engine.insights().scenarios[0].refunded == 80
    engine.erase_user("visitor")
    assert engine.insights().scenarios == []
    assert Journal(home).db.run("SELECT * FROM touchpoints") == []


def test_a_change_to_the_events_table_counts_the_past_again(home):
    engine = Engine.open(home)
    post(engine, event("ana", "a", "click", 2, "home"), event("ana", "a", "rent", 1, value=9))
    assert sold(engine) == {}
    (home / "shortlist.toml").write_text("[events]\nrent = 5")
    engine.refresh()
    assert sold(engine) == {"home": (1, 9)}


def recount(events, owners, first_day):
    """Each purchase looks through all its user's events. Money is in whole cents."""
    totals, by_pair = defaultdict(Counter), defaultdict(list)
    for row in sorted(events, key=lambda row: row["time"]):
        by_pair[owners.get(row["user"], row["user"]), row["item"]].append(row)
        if row["type"] in ("impression", "click"):
            totals[scenario_of(row), row["time"] // DAY][f"{row['type']}s"] += 1
    for rows in by_pair.values():
        purchases = []
        for row in rows:
            cents = round(100 * row.get("value", 0))
            if row["type"] == "purchase" and cents >= 0:
                clicks = [
                    scenario_of(click)
                    for click in rows
                    if click["type"] == "click" and scenario_of(click) != "rest"
                    if 0 <= row["time"] - click["time"] <= 7 * DAY
                ]
                key = ["rest", *clicks][-1], row["time"] // DAY
                totals[key].update(conversions=1, value=cents)
                purchases.append([key, cents])
            elif row["type"] in ("purchase", "refund"):
                left = [purchase for purchase in reversed(purchases) if purchase[1]]
                owed = abs(cents) if "value" in row else sum(cents for _, cents in left[:1])
                for purchase in left:
                    taken = min(owed, purchase[1])
                    purchase[1], owed = purchase[1] - taken, owed - taken
                    totals[purchase[0]].update(value=-taken, refunded=taken)
    return {key: +counts for key, counts in totals.items() if key[1] >= first_day}


def scenario_of(row):
    if not row.get("request_id", "").startswith(ANSWER):
        return "rest"
    return row["request_id"].removeprefix(ANSWER)[1:] or None


def in_cents(report):
    named = {own.scenario: own for own in report.scenarios} | {"rest": report.unattributed}
    scales = dict(zip(Totals.__struct_fields__, (1, 1, 1, 100, 100), strict=True))
    for own in named.values():
        for name in scales:
            assert getattr(own, name) == pytest.approx(sum(getattr(day, name) for day in own.days))
    return {
        (scenario, (day.day - times.EPOCH.date()).days): +Counter(
            {name: round(scale * getattr(day, name)) for name, scale in scales.items()}
        )
        for scenario, own in named.items()
        for day in own.days
    }


def random_event(rng, users):
    kind = rng.choice(["impression", "view", "click", "click", "purchase", "purchase", "refund"])
    row = event(rng.choice(users), rng.choice("ab"), kind, rng.randrange(1, 40) / 2)
    if rng.random() < 0.9:
        row["request_id"] = rng.choice([ANSWER, f"{ANSWER}.home", f"{ANSWER}.cart.2", "theirs"])
    if kind == "purchase" or rng.random() < 0.6:
        row["value"] = rng.choice([1, 1, 1, -1]) * rng.randrange(1, 9999) / 100
    return row | {"id": rng.getrandbits(60)}


@pytest.mark.parametrize("seed", range(3))
def test_insights_equal_a_plain_recount_whatever_is_written_in_any_order(home, seed, monkeypatch):
    monkeypatch.setattr(insights, "REPORT_SLICE", 7)
    rng, engine = random.Random(seed), Engine.open(home)
    events, owners, users = [], {}, [f"u{number}" for number in range(5)]
    for step in range(70):
        match rng.choice(["post"] * 7 + ["retry", "login", "login", "erase", "prune"]):
            case "post":
                events += (batch := [random_event(rng, users) for _ in range(rng.randint(1, 20))])
                post(engine, *batch)
            case "retry":
                post(engine, *rng.sample(events, min(len(events), 5)))
            case "login":
                user, alias = rng.sample(users, 2)
                if alias not in owners and (owner := owners.get(user, user)) != alias:
                    put_users(engine, {"id": user, "aliases": [alias]})
                    owners = {a: owner if o == alias else o for a, o in owners.items()}
                    owners[alias] = owner
                    users.append(f"visitor{step}")
            case "erase":
                engine.erase_user(user := rng.choice(users))
                erased = {own for own in users if owners.get(own, own) == owners.get(user, user)}
                events = [row for row in events if row["user"] not in erased]
                users = [own for own in users if own not in erased] + [f"x{step}", f"y{step}"]
            case "prune":
                before = NOW - rng.randrange(12, 20) * DAY
                Journal(home).expire_events(before * times.SECOND, times.NEVER)
                events = [row for row in events if row["time"] >= before]
        if rng.random() < 0.5:
            report = engine.insights(days := rng.choice([3, 30]))
            first_day = (report.end - times.EPOCH.date()).days - days + 1
            assert in_cents(report) == recount(events, owners, first_day)


@sqlite_only
def test_an_engine_counts_in_the_background_and_a_retrieve_writes_nothing(home, monkeypatch):
    monkeypatch.setattr(insights, "BACKGROUND_SLICE", 5)
    engine, journal = Engine.open(home), Journal(home)
    post(engine, *[event("ana", "a", "impression", 0, "home")] * 10)
    eventually(lambda: journal.db.run("SELECT impressions FROM daily_totals") == [(10,)])
    version = journal.db.run("PRAGMA data_version")
    engine.retrieve(user="ana", scenario="home")
    assert engine.insights().scenarios[0].impressions == 10
    assert journal.db.run("PRAGMA data_version") == version


@sqlite_only
def test_a_served_answer_is_credited_through_every_interface(home, cli):
    keys = {"SHORTLIST_ADMIN_KEY": "admin", "SHORTLIST_EVENTS_KEY": "events"}
    with serving(home, **keys) as server, Client(server.url, "admin") as client:
        started = datetime.now(UTC).date()
        answer = client.retrieve(user="ana", scenario="home")
        shown = {"user": "ana", "item": answer.items[0].id, "request_id": answer.request_id}
        kinds = "impression", "click", "purchase"
        client.add_events(shown | {"type": kind, "value": 19.99} for kind in kinds)
        (own,) = client.insights(7).scenarios
        assert (own.scenario, own.impressions, own.clicks, own.value) == ("home", 1, 1, 19.99)
        assert own.days[0].day >= started and Engine.open(home).insights(7).scenarios == [own]
        for interface in (client, Engine.open(home)):
            with pytest.raises(InputError, match="`days`"):
                interface.insights(0)
        headers = {"Authorization": "Bearer events"}
        assert server.get("/v1/insights", headers=headers).status_code == 403
    assert json.loads(cli("insights", "--home", home, "--json").out)["scenarios"][0]["clicks"] == 1
    lines = cli("insights", "--daily", "--home", home).out.splitlines()
    assert lines[1].split() == ["home", "1", "1", "1", "19.99", "0.00"]
