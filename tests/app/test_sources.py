"""Event types, shortlist.toml, and the sources that depend on time."""

import json
from datetime import UTC, datetime, timedelta
from time import perf_counter

import pyarrow.parquet as pq
import pytest

from shortlist.api.schema import Request
from shortlist.engine import Engine, Job
from shortlist.retrieval.pipeline import Stopwatch
from shortlist_index.errors import InputError
from tests.shops import fan, ids, import_release, post


def day(number):
    return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=number)


ITEMS = [
    {
        "id": name,
        "added": day(number),
        "sale": day(-number) if number < 3 else None,
        "stock": number % 2 == 0,
    }
    for number, name in enumerate("abcdef")
]
EVENTS = [
    *[(f"old{user}", "a", "view", day(0)) for user in range(9)],
    *[(f"new{user}", "b", "view", day(200)) for user in range(3)],
    ("regular", "c", "purchase", day(1)),
    ("regular", "d", "purchase", day(2)),
    ("regular", "c", "purchase", day(3)),
    ("regular", "e", "view", day(4)),
    ("fickle", "c", "purchase", day(1)),
    ("fickle", "d", "purchase", day(2)),
    ("fickle", "d", "Cancel", day(3)),
    ("fickle", "f", "dislike", day(4)),
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return import_release(tmp_path_factory.mktemp("home"), ITEMS, fan(6), EVENTS)


@pytest.fixture
def configured(home):
    def engine(text=""):
        (home / "shortlist.toml").write_text(text)
        return Engine.open(home)

    return engine


def test_trending_is_measured_from_the_newest_event(configured):
    assert ids(configured().retrieve(sources=["popular"], k=1)) == ["a"]
    (top,) = configured().retrieve(sources=["trending"], k=1).items
    assert (top.id, top.score) == ("b", 3)


def test_fresh_goes_by_the_first_time_attribute_or_the_one_named(configured):
    assert ids(configured().retrieve(sources=["fresh"], k=3)) == ["f", "e", "d"]
    answer = configured('[defaults]\nfresh = "sale"').retrieve(sources=["fresh"], k=4)
    assert (ids(answer)[:3], answer.items[3].sources) == (["a", "b", "c"], ["fill"])
    with pytest.raises(InputError, match="the time attributes are: added, sale"):
        configured('[defaults]\nfresh = "stock"').retrieve(sources=["fresh"])


def test_again_gives_purchases_though_seen_and_is_never_filled(configured):
    assert ids(configured().retrieve(user="regular", sources=["again"])) == ["c", "d"]
    assert ids(configured().retrieve(user="regular", sources=["again"], exclude=["c"])) == ["d"]
    mixed = configured().retrieve(user="regular", sources=["again", "ann"])
    assert (set(ids(mixed)[:2]), set(ids(mixed))) == ({"c", "d"}, set("abcdf"))


@pytest.mark.parametrize(
    ("logged", "table", "bought"),
    [
        (None, "", "event purchase"),
        (None, "view = 1\ncart = 4", "event purchase"),
        ("view", "", "purchase"),
        ("page_view cart", "", "purchase"),
        ("view play purchase", "", "purchase"),
        ("view play", "", "play purchase"),
        ("view cart", "rent = 8", "rent purchase"),
        ("view cart", "cart = 5", "cart purchase"),
        ("view purchase", 'purchase = "hide"', ""),
    ],
)
def test_what_counts_as_buying_is_one_rule_for_the_home(tmp_path, cli, logged, table, bought):
    """Each item is named after the type of the one live event on it."""
    names = ["event", "view", "page_view", "cart", "play", "rent", "purchase"]
    log = [(user, "a") for user in "vw"]
    log = [(*pair, name) for pair in log for name in logged.split()] if logged else log
    home = import_release(tmp_path / "home", ["a", *names], fan(8), log)
    (home / "shortlist.toml").write_text(f"[events]\n{table}")
    engine = Engine.open(home)
    post(engine, *[("u", name, name) for name in names], ("visitor", "a", "view"))
    assert cli("releases", "reindex", "--home", home).status == 0
    for opened in (engine, Engine.open(home)):
        assert ids(opened.retrieve(user="visitor", sources=["again"])) == []
        assert {*ids(opened.retrieve(user="u", sources=["again"]))} == {*bought.split()}
        assert ids(opened.retrieve(user="v", sources=["again"])) == ["a"] * (
            not {*bought.split()}.isdisjoint((logged or "event").split())
        )


def test_a_log_with_no_types_stays_bought_however_many_carts_follow(tmp_path, cli):
    home = import_release(tmp_path / "home", "abc", fan(3), [("u", "a"), ("u", "b"), ("v", "a")])
    engine = Engine.open(home)
    post(engine, *[(user, "c", name) for user in "uvw" for name in ("cart", "scroll")])
    assert cli("releases", "reindex", "--home", home).status == 0
    for opened in (engine, Engine.open(home)):
        assert {*ids(opened.retrieve(user="u", sources=["again"]))} == {"a", "b"}


def test_an_undo_takes_back_and_a_hide_always_hides(configured):
    engine = configured()
    assert ids(engine.retrieve(user="fickle", sources=["again"])) == ["c"]
    assert set(ids(engine.retrieve(user="fickle"))) == set("abde")
    assert set(ids(engine.retrieve(user="fickle", exclude_seen=False))) == set("abcde")
    popular = engine.retrieve(sources=["popular"]).items
    assert {item.id: item.score for item in popular} == {
        "a": 9,
        "b": 3,
        "c": 2,
        "d": 1,
        "e": 1,
        "f": 0,
    }


def test_the_events_table_overrides_the_presets(configured):
    engine = configured('[events]\nView = "hide"\ndislike = 1')
    assert "e" not in ids(engine.retrieve(user="regular", exclude_seen=False))
    assert "f" in ids(engine.retrieve(user="fickle", exclude_seen=False))


def test_a_request_overrides_the_defaults_but_filters_add_up(configured):
    engine = configured(
        '[defaults]\nk = 1\nfilter = { stock = true, added = { "$gt" = 2024-01-01 } }'
    )
    assert len(engine.retrieve().items) == 1
    assert set(ids(engine.retrieve(k=10))) == {"c", "e"}
    assert ids(engine.retrieve(k=10, filter={"id": {"$in": ["b", "c"]}})) == ["c"]


def test_the_default_filter_and_a_deletion_hold_however_an_item_is_placed(tmp_path, cli):
    home = import_release(tmp_path / "home", ITEMS, fan(6), EVENTS)
    (home / "shortlist.toml").write_text("""
        defaults.filter = { stock = true }
        scenarios.plain = { filter = {} }
        scenarios.pinned.pin = [{ id = "b", position = 1 }, { id = "a", position = 2 }]
        scenarios.exploring.explore = 1
        scenarios.capped.cap = { stock = 1 }
        scenarios.filled.sources = ["related"]""")
    engine = Engine.open(home)
    engine.delete_item("a")
    for scenario in ("plain", "pinned", "exploring", "capped", "filled"):
        assert set(ids(engine.retrieve(user="new0", scenario=scenario))) == {"c", "e"}
    late = Job(Request(user="new0"), perf_counter() - 60, may_degrade=True)
    degraded = json.loads(engine.answer([late], Stopwatch())[0].body)
    assert "degraded" in degraded["flags"]
    printed = json.loads(cli("recommend", "--user", "new0", "--json", "--home", home).out)
    assert [{item["id"] for item in each["items"]} for each in (degraded, printed)] == [
        {"c", "e"}
    ] * 2
    assert cli("recommend", "--all", "--output", home / "all.parquet", "--home", home).status == 0
    assert set(pq.read_table(home / "all.parquet")["item"].to_pylist()) == {"c", "e"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[default]", "unknown field `default`"),
        ("[defaults]\nkk = 1", "unknown field `kk`"),
        ("[defaults]\nk = 0", "`defaults.k`"),
        ("[events]\nview = -1", "`events.view`"),
        ("[events]\nimpression = 1", "always means"),
        ("[events", "line 1|end of document"),
    ],
)
def test_a_bad_config_is_refused_by_name(configured, text, cause):
    with pytest.raises(InputError, match=cause):
        configured(text)
