"""Nightly files meet live writes: one rule for events, items and users."""

import csv
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from shortlist import Client
from shortlist.api.errors import NotFoundError
from shortlist.engine import Engine
from shortlist_index import times
from shortlist_index.errors import InputError
from tests.conftest import run_cli
from tests.servers import serving
from tests.shops import fan, ids, post, put_items, put_users

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
OLD = ("old", "a", "view", "2024-01-01 10:11:12")
ITEMS = {"a": {"price": 10}, "b": {"price": 11}, "c": {"price": 12}}
LOG_COLUMNS = ("user_id", "item_id", "event_type", "timestamp", "order")


def now():
    return datetime.now(UTC)


class Shop:
    """A home whose nightly job imports CSV exports."""

    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"

    def save(self, name, rows):
        with (self.folder / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, dict.fromkeys(key for row in rows for key in row))
            writer.writeheader()
            writer.writerows(rows)
        return self.folder / name

    def run(self, *options, items=ITEMS, logs=([OLD],), users=None, columns=LOG_COLUMNS):
        np.save(self.folder / "vectors.npy", fan(len(items)))
        files = ["--vectors", self.folder / "vectors.npy"]
        for option, table in (("items", items), ("users", users)):
            if table:
                rows = [{"id": id, **fields} for id, fields in table.items()]
                files += [f"--{option}", self.save(f"{option}.csv", rows)]
        for number, log in enumerate(logs):
            rows = [dict(zip(columns, event, strict=False)) for event in log]
            files += ["--events", self.save(f"events-{number}.csv", rows)]
        return run_cli("import", *files, *options, "--home", self.home)

    def build(self, *options, **files):
        result = self.run(*options, **files)
        assert result.status == 0, result.err
        return Engine.open(self.home)

    def releases(self, *arguments):
        result = run_cli("releases", *arguments, "--home", self.home)
        assert result.status == 0, result.err
        return Engine.open(self.home)


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


def values(engine, name="price"):
    return {item.id: item.fields[name] for item in engine.retrieve(fields=[name]).items}


def history(engine, user):
    try:
        return [event.item for event in engine.get_user(user).history]
    except NotFoundError:
        return []


def put_price(engine, item, price):
    put_items(engine, {"id": item, "fields": {"price": price}})


def priced(**prices):
    return ITEMS | {item: {"price": price} for item, price in prices.items()}


# Which of two values is newer


@pytest.mark.parametrize("is_dated", [False, True])
@pytest.mark.parametrize("is_reindexed", [False, True])
def test_a_stale_export_revives_no_item_and_no_price(shop, is_dated, is_reindexed):
    engine = shop.build()
    put_price(engine, "n", 5)
    put_price(engine, "b", 20.5)
    export, options = priced(n=5, b=20.5), ["--as-of", now().isoformat()] * is_dated
    engine.delete_item("n")
    put_price(engine, "b", 99.5)
    if is_reindexed:
        shop.releases("reindex")
    for _ in range(2):
        assert values(shop.build(*options, items=export)) == {"a": 10, "b": 99.5, "c": 12}


def test_a_changed_value_wins_once_its_echo_has_passed(shop):
    engine = shop.build()
    put_price(engine, "b", 20)
    put_price(engine, "b", 30)
    assert values(shop.build(items=priced(b=30)))["b"] == 30
    assert values(shop.build(items=priced(b=20)))["b"] == 20


def test_a_dated_export_loses_to_a_later_write_even_where_it_changed(shop):
    engine, exported = shop.build(), now()
    put_price(engine, "b", 99)
    assert values(shop.build("--as-of", exported.isoformat(), items=priced(b=50)))["b"] == 99
    assert values(shop.build("--as-of", "now", items=priced(b=50)))["b"] == 50


def test_a_file_says_nothing_of_the_items_and_columns_that_it_lacks(shop):
    engine = shop.build()
    put_items(engine, {"id": "n", "fields": {"price": 5}}, {"id": "a", "fields": {"stock": 0}})
    engine = shop.build("--as-of", "now")
    assert (values(engine)["n"], values(engine, "stock")["a"]) == (5, 0)


def test_only_a_put_or_a_later_file_brings_a_deleted_item_back(shop):
    shop.build().delete_item("c")
    without = {id: ITEMS[id] for id in "ab"}
    assert [sorted(values(shop.build(items=items))) for items in (without, ITEMS)] == [
        ["a", "b"]
    ] * 2
    assert values(shop.build("--as-of", "now"))["c"] == values(shop.build())["c"] == 12


def test_an_export_that_echoes_a_deletion_drops_no_item_that_was_put_again(shop):
    engine = shop.build()
    engine.delete_item("c")
    put_price(engine, "c", 7)
    assert values(shop.build(items={id: ITEMS[id] for id in "ab"}))["c"] == 7


def test_an_item_that_only_a_write_keeps_has_the_fields_that_it_had(shop):
    engine, exported = shop.build(), now()
    put_items(engine, {"id": "c", "fields": {"stock": 1}})
    without = {id: ITEMS[id] for id in "ab"}
    engine = shop.build("--as-of", exported.isoformat(), items=without)
    assert engine.get_item("c").fields == {"price": 12, "stock": 1}
    assert "c" not in values(shop.build("--as-of", "now", items=without))


def test_a_users_file_follows_the_same_rule(shop):
    def country(**options):
        return shop.build(users={"old": options}).get_user("old").fields["country"]

    assert country(country="pt") == "pt"
    for written in ("es", "fr"):
        put_users(Engine.open(shop.home), {"id": "old", "fields": {"country": written}})
    assert [country(country=code) for code in ("es", "es", "de", "de")] == ["fr", "fr", "de", "de"]
    assert shop.releases("reindex").get_user("old").fields == {"country": "de"}


def test_a_login_keeps_the_fields_that_a_release_holds_for_the_visitor(shop):
    put_users(shop.build(), {"id": "visitor", "fields": {"country": "pt"}})
    engine = shop.releases("reindex")
    put_users(engine, {"id": "member", "aliases": ["visitor"]})
    assert engine.get_user("member").fields == {"country": "pt"}


def test_an_update_creates_no_item_and_keeps_none_that_the_file_dropped(shop):
    engine = shop.build()
    with pytest.raises(InputError, match=r"items\[1\].*'bb'.*create"):
        engine.put_items([{"id": id, "fields": {"price": 1}} for id in ("a", "bb")], create=False)
    assert values(engine) == {"a": 10, "b": 11, "c": 12}
    shop.build("--no-promote", "--name", "v2", items={id: ITEMS[id] for id in "ab"})
    engine.put_items([{"id": id, "fields": {"price": 1}} for id in "ac"], create=False)
    assert values(engine) == {"a": 1, "b": 11, "c": 1}
    assert values(shop.releases("promote", "v2")) == {"a": 1, "b": 11}
    assert values(shop.releases("reindex")) == {"a": 1, "b": 11}


# What an erasure covers


@pytest.mark.parametrize("ahead", [9 * HOUR, 25 * HOUR, 30 * DAY, None])
@pytest.mark.parametrize("was_held", [False, True])
def test_nothing_from_before_an_erasure_returns(shop, monkeypatch, ahead, was_held):
    row = ("u", "b", "view", f"{now() + ahead:%F %T}") if ahead else ("u", "b", "view")
    logs = [[OLD[: len(row)], row]]
    shop.build(logs=logs if was_held else [[OLD]]).erase_user("u")
    if not was_held:
        assert history(shop.build(logs=logs), "u") == []
    later = times.now() + 60 * times.DAY
    monkeypatch.setattr(times, "now", lambda: later)
    assert history(shop.releases("reindex"), "u") == history(shop.build(logs=logs), "u") == []


def test_a_customer_who_comes_back_gets_a_new_history(shop, monkeypatch):
    engine = shop.build()
    engine.erase_user("old")
    post(engine, {"user": "old", "item": "b", "type": "view", "time": f"{now():%F %T}"})
    logs = [[OLD, ("old", "b", "view", f"{now():%F %T}")]]
    assert (
        history(shop.build(logs=logs), "old") == history(shop.releases("reindex"), "old") == ["b"]
    )
    logs[0].append(("old", "a", "view", f"{now() + 3 * DAY:%F %T}"))
    later = times.now() + 4 * times.DAY
    monkeypatch.setattr(times, "now", lambda: later)
    assert history(shop.build(logs=logs), "old") == ["b", "a"]


@pytest.mark.parametrize(
    "event",
    [{"id": "order-1"}, {"time": "2024-01-01"}, {"time": f"{now() + 9 * HOUR:%F %T}"}],
    ids=["with an id", "with an old time", "from a clock that is ahead"],
)
def test_a_retry_after_an_erasure_stays_erased(shop, event):
    engine, event = shop.build(), {"user": "u", "item": "a", **event}
    post(engine, event)
    engine.erase_user("u")
    if "time" in event:  # As behind a proxy, which gives each call ids of its own.
        event["id"] = "generated-2"
    answer = engine.add_events([event, {"user": "u", "item": "b"}])
    assert history(engine, "u") == history(shop.build(), "u") == ["b"]
    assert (answer.accepted, answer.duplicates) == (1, 1)


# What identifies an event


def test_a_retry_has_the_same_id_user_item_and_type(shop):
    engine = shop.build()
    order = [{"user": "u", "item": item, "type": "purchase", "id": "order-17"} for item in "abc"]
    others = [order[0] | {"user": "v"}, order[0] | {"type": "refund"}]
    answers = [engine.add_events(events) for events in (order, order + others)]
    assert (history(engine, "u"), history(engine, "v")) == ([*"abca"], ["a"])
    assert [(answer.accepted, answer.duplicates) for answer in answers] == [(3, 0), (2, 3)]


def test_a_retry_counts_once_after_its_event_was_pruned(shop):
    event = {"user": "u", "item": "a", "id": "order-1"}
    post(shop.build(), event)
    for command in (["reindex"], ["reindex"], ["prune", "--events-older-than", "0s"]):
        engine = shop.releases(*command)
    post(engine, event, ("u", "a"))
    assert history(engine, "u") == history(shop.releases("reindex"), "u") == ["a", "a"]


@pytest.mark.parametrize(
    ("pattern", "shift"),
    [("%F %T", 0), ("%F %T", 3), ("%F %T", -3), ("%F %H:%M", 0), ("%F", 0), ("%F %T.%f", 0.2)],
)
def test_an_export_of_live_purchases_counts_each_once(shop, pattern, shift):
    engine = shop.build()
    post(engine, ("u", "b", "purchase"), ("u", "c", "purchase"), ("u", "c", "purchase"))
    bought = engine.get_user("u").history[0].time + timedelta(seconds=shift)
    old = (*OLD[:3], format(datetime.fromisoformat(OLD[3]), pattern))
    logs = [[old, *[("u", item, "purchase", format(bought, pattern)) for item in "bccc"]]]
    engine = shop.build(logs=logs)
    assert (
        sorted(history(engine, "u")) == sorted(history(shop.releases("reindex"), "u")) == [*"bccc"]
    )
    post(engine, ("u", "b", "refund"))
    assert ids(shop.build(logs=logs).retrieve(user="u", sources=["again"])) == ["c"]


@pytest.mark.parametrize(("pattern", "hours"), [("%F %T", 9), ("%F %H:%M", -3.5), ("%F", 13)])
def test_an_export_in_local_time_counts_each_once(shop, pattern, hours):
    events = [(f"u{n}", "b", "purchase", now() - n * timedelta(minutes=97)) for n in range(30)]
    keys = ("user", "item", "type", "time")
    post(shop.build(), *[dict(zip(keys, event, strict=True)) for event in events])
    log = [(*event[:3], format(event[3] + hours * HOUR, pattern)) for event in events]
    engine = shop.build(logs=[log])
    assert [history(engine, user) for user, *_ in events] == [["b"]] * 30


@pytest.mark.parametrize("columns", [LOG_COLUMNS[:3], (*LOG_COLUMNS[:2], "note", "timestamp")])
def test_an_export_with_no_times_or_no_types_counts_a_live_purchase_once(shop, columns):
    engine = shop.build()
    post(engine, ("u", "b", "view"), ("u", "b", "purchase"))
    logs = [[OLD, ("u", "b", "purchase", f"{now():%F %T}")]]
    engine = shop.build(logs=logs, columns=columns)
    assert sorted(event.type for event in engine.get_user("u").history) == ["purchase", "view"]


def test_events_that_only_look_alike_stay_apart(shop):
    post(shop.build(), ("u", "b", "purchase"))
    alike = [
        ("u", "b", "purchase", f"{now() - timedelta(seconds=30):%F %T}"),
        ("u", "b", "purchase", f"{now() - HOUR:%F %T}"),
        ("u", "b", "view", f"{now():%F %T}"),
    ]
    assert history(shop.build(logs=[[OLD, *alike]]), "u") == ["b"] * 4


def test_exports_that_overlap_count_each_event_once(shop):
    first, second, third = (
        ("u", item, "view", f"2024-02-0{n} 10:11:12") for n, item in enumerate("abc", 1)
    )
    coarse = [(*event[:3], event[3][:10]) for event in (second, third)]
    logs = [[first, second, second], [second, third], coarse]
    assert "also in another file (3)" in " ".join(shop.run(logs=logs).err.split())
    events = Engine.open(shop.home).get_user("u").history
    assert [(event.item, event.time.second) for event in events] == [(item, 12) for item in "abbc"]


def test_ids_match_events_whatever_their_times(shop):
    engine = shop.build()
    post(
        engine,
        *[{"user": "u", "item": item, "type": "buy", "id": f"order-{item}"} for item in "ab"],
    )
    late, same = f"{now() - 5 * HOUR:%F %T}", f"{now():%F %T}"
    first = [("u", "a", "buy", late, "order-a"), ("u", "b", "buy", same, "another-order")]
    second = [("u", "a", "buy", OLD[3], "order-a")]
    engine = shop.build("--event-id-col", "order", logs=[first, second])
    assert sorted(history(engine, "u")) == [*"abb"]


def test_the_ids_that_the_client_makes_up_keep_no_events_apart(shop):
    shop.build()
    with serving(shop.home) as server, Client(server.url) as client:
        client.add_events([{"user": "u", "item": "a", "type": "buy"}])
    logs = [[("u", "a", "buy", f"{Engine.open(shop.home).get_user('u').history[0].time:%F %T}", 1)]]
    assert history(shop.build("--event-id-col", "order", logs=logs), "u") == ["a"]


# Events wait for their items


@pytest.mark.parametrize("is_pruned", [False, True])
def test_an_event_on_an_unknown_item_counts_from_its_put(shop, is_pruned):
    post(shop.build(), ("u", "n", "purchase"))
    shop.build()
    engine = shop.build()
    assert sorted(ids(engine.retrieve())) == [*"abc"]
    if is_pruned:
        shop.releases("prune", "--events-older-than", "0s")
    put_items(engine, {"id": "n"})
    for life in (engine, shop.releases("reindex")):
        assert ids(life.retrieve(user="u", sources=["again"])) == ["n"]
    assert "n" in values(shop.build())


def test_a_logs_events_on_an_item_that_was_only_put_count(shop):
    put_price(shop.build(), "n", 5)
    assert history(shop.build(logs=[[OLD, ("old", "n", *OLD[2:])]]), "old") == ["a", "n"]


def test_an_item_that_one_file_lacked_keeps_its_events(shop):
    shop.build()
    assert sorted(values(shop.build(items={id: ITEMS[id] for id in "bc"}, logs=()))) == [*"bc"]
    assert history(shop.build(logs=()), "old") == ["a"]


# A field keeps its type

TAGGED = {
    "a": {"sale_price": 3.5, "tags": "new|red", "zip": "AB1"},
    "b": {"sale_price": "", "tags": "red", "zip": "1.50"},
}


def test_a_field_keeps_its_type_whatever_tonights_file_looks_like(shop):
    engine = shop.build(items=TAGGED)
    put_items(engine, {"id": "b", "fields": {"sale_price": 4.5, "tags": ["recalled"]}})
    tonight = TAGGED | {"a": {"sale_price": "", "tags": "new", "zip": "20"}}
    shop.build(items={id: {"zip": fields["zip"]} for id, fields in tonight.items()})
    engine = shop.build(items=tonight)
    assert engine.get_item("a").fields == {"tags": ["new"], "zip": "20"}
    assert engine.get_item("b").fields == {"sale_price": 4.5, "tags": ["recalled"], "zip": "1.50"}
    assert ids(engine.retrieve(filter={"tags": {"$ne": "recalled"}})) == ["a"]


def test_a_column_that_was_always_empty_has_no_type_yet(shop):
    empty = {id: {"sale_price": "", "ends": ""} for id in "ab"}
    engine = shop.build(items=empty)
    assert ids(engine.retrieve(filter={"sale_price": {"$exists": True}})) == []
    put_items(engine, {"id": "b", "fields": {"sale_price": 4.5}})
    tonight = empty | {"a": {"sale_price": "", "ends": "2030-01-01"}}
    for life in (engine, shop.releases("reindex"), shop.build(items=tonight)):
        assert ids(life.retrieve(filter={"sale_price": {"$lt": 5}})) == ["b"]
    assert ids(life.retrieve(filter={"ends": {"$gt": "2029-12-31"}})) == ["a"]


@pytest.mark.parametrize(
    ("name", "cell", "type", "expected"),
    [("sale_price", "ask", "text", "ask"), ("zip", "x|y", "list", ["x", "y"])],
)
def test_a_type_changes_only_on_purpose(shop, name, cell, type, expected):
    shop.build(items=TAGGED)
    tonight = {id: fields | {name: cell} for id, fields in TAGGED.items()}
    result = shop.run(items=tonight)
    assert (result.status, f"--field-type {name}={type}" in result.err) == (2, True)
    assert (
        values(shop.build("--field-type", f"{name}={type}", items=tonight), name)["a"] == expected
    )
    assert values(shop.build(items=tonight), name)["a"] == expected


def test_written_values_follow_a_change_of_type_or_stop_the_build(shop):
    put_items(shop.build(), {"id": "a", "fields": {"size": 5, "code": "XL"}})
    result = shop.run("--field-type", "code=number")
    assert (result.status, "'XL'" in result.err, "'a'" in result.err) == (2, True, True)
    assert "no field 'sise'" in shop.run("--field-type", "sise=text").err
    engine = shop.build("--field-type", "size=text")
    put_items(engine, {"id": "b", "fields": {"size": "M"}})
    for life in (engine, shop.build()):
        assert values(life, "size") == {"a": "5", "b": "M", "c": None}


def test_an_integer_widens_to_a_number(shop):
    shop.build()
    assert values(shop.build(items=priced(b=20.5))) == {"a": 10, "b": 20.5, "c": 12}


def test_integers_stay_exact(shop):
    engine, codes = shop.build(), {"a": 1234567890123456789, "b": 1234567890123456790, "c": 3}
    put_items(engine, *[{"id": id, "fields": {"code": code}} for id, code in codes.items()])
    export = {id: {"code": code} for id, code in codes.items()}
    for life in (engine, shop.releases("reindex"), shop.build("--as-of", "now", items=export)):
        assert ids(life.retrieve(filter={"code": codes["a"]})) == ["a"]
        assert repr(sorted(values(life, "code").items())) == repr(sorted(codes.items()))
        with pytest.raises(InputError, match="whole number"):
            put_items(life, {"id": "c", "fields": {"code": 0.5}})


def test_users_fields_have_the_types_and_the_limit_that_items_have(shop):
    engine = shop.build()
    put_users(engine, {"id": "u", "fields": {"age": 30} | {f"a{n}": 1 for n in range(400)}})
    with pytest.raises(InputError, match="age` takes a number"):
        put_users(engine, {"id": "v", "fields": {"age": "thirty"}})
    with pytest.raises(InputError, match="limit of 500 fields"):
        put_users(engine, {"id": "v", "fields": {f"b{n}": 1 for n in range(400)}})


def test_of_two_workers_that_give_a_new_field_two_types_one_is_refused(shop, monkeypatch):
    first, second = shop.build(), Engine.open(shop.home)
    write = second._writer.write

    def after_the_other(change):
        put_items(first, {"id": "a", "fields": {"size": 5}})
        return write(change)

    monkeypatch.setattr(second._writer, "write", after_the_other)
    with pytest.raises(InputError, match="size` takes a number"):
        put_items(second, {"id": "b", "fields": {"size": "five"}})


def test_junk_types_block_no_known_type_and_a_build_frees_the_limit(shop):
    shop.build(logs=[[OLD, (*OLD[:2], "quote", OLD[3])]])
    (shop.home / "shortlist.toml").write_text("events.watch = 2")
    for batch in range(3):
        engine = shop.releases("reindex")
        post(engine, *[("u", "a", f"junk-{batch}-{n}") for n in range(100)])
        post(engine, *[("u", "a", kind) for kind in ("purchase", "Add to cart", "quote", "watch")])
        with pytest.raises(InputError, match="limit of 100"):
            post(engine, ("u", "a", "p.urchase"))
    assert len(history(shop.releases("reindex"), "u")) == 312


@pytest.mark.parametrize("pattern", ["2024-12-0{}", "2024-12-01 10:0{}"])
def test_the_next_days_or_minutes_file_holds_other_events(shop, pattern):
    logs = [[("u", "a", "buy", pattern.format(number))] for number in range(1, 5)]
    assert history(shop.build(logs=logs), "u") == ["a"] * 4


def test_a_text_field_that_holds_a_bar_stays_text(shop):
    garden = {id: {"category": "Home | Garden", "brand": "Acme"} for id in "ab"}
    engine = shop.build("--field-type", "category=text", items=garden)
    put_items(engine, {"id": "a", "fields": {"brand": "Black|Decker"}})
    garden["a"] = garden["a"] | {"brand": "Black|Decker"}
    assert shop.build(items=garden).get_item("a").fields == garden["a"]


def test_a_session_that_was_sent_as_a_user_is_that_user(shop):
    engine = shop.build()
    post(engine, ("v1", "a", "view"), ("v2", "b", "view"), ("v3", "a", "view"))
    put_users(engine, {"id": "member", "aliases": ["v2"]})
    engine.erase_user("member")
    rows = [("", item, "view", f"{now():%F %T}", id) for id, item in [("v1", "a"), ("v2", "b")]]
    rows.append(("", "c", "view", OLD[3], "v3"))  # Another visit, which only shares the id.
    engine = shop.build(logs=[rows], columns=(*LOG_COLUMNS[:4], "session_id"))
    popular = {item.id: item.score for item in engine.retrieve(sources=["popular"]).items}
    assert (popular, history(engine, "v3")) == ({"a": 2, "b": 0, "c": 1}, ["a"])
