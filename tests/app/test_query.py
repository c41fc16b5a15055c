"""The search box: what a `query` finds by its words, and in what order."""

import json
import random
import shutil
from datetime import UTC, datetime

import numpy as np
import pytest

from shortlist import Engine, InputError
from shortlist.build.pipeline import publish_empty
from shortlist_models.blend.model import BlendModel
from tests.conftest import run_cli
from tests.plain_search import plain_match
from tests.shops import fan, ids, import_release
from tests.stored_home import FIXTURES

ITEMS = [
    {"id": "red-mug", "title": "Red Enamel Mug", "brand": "Falcon", "barcode": 5012345678900},
    {"id": "blue-mug", "title": "Blue mugs, set of 2", "image": "https://example.com/zebra.png"},
    {"id": "coaster", "title": "Cork coaster", "tags": ["mug", "gift"]},
    {"id": "red-hat", "title": "Men's red hat", "part": "AB-1234"},
    {"id": "85123A", "title": "White hanging heart T-light holder", "part": "AB-12345"},
    {"id": "dish", "title": "Crème Brûlée dish 500 ml"},
    {"id": "tree", "title": "Christmas decoration"},
    {"id": "teacup", "title": "Teacup"},
    {"id": "tower", "title": "東京タワーのマグカップ"},
    {"id": "kyoto", "title": "京都の猫"},
    {"id": "lamp", "title": "Desk lamp"},
    {"id": "lamb", "title": "Toy lamb"},
    {"id": "lampshade", "title": "Lampshade for 85123A"},
    {"id": "500", "title": "Alien", "tags": ["Sci-Fi"]},
    {"id": "50", "title": "Sci fi poster"},
]
FIELDS = dict.fromkeys(name for item in ITEMS for name in item)
CONFIG = """
[scenarios.brands]
search_fields = ["brand", "barcode"]
[scenarios.promoted]
pin = [{id = "lamp", position = 1}, {id = "coaster", position = 2}]
boost = [{filter = {id = "red-hat"}, by = 1e6}]
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("query") / "home"
    home.mkdir()
    (home / "shortlist.toml").write_text(CONFIG)
    events = [("ana", "red-mug"), ("bo", "red-mug"), ("cy", "blue-mug"), ("cy", "red-hat")]
    return import_release(home, [FIELDS | item for item in ITEMS], fan(len(ITEMS)), events)


@pytest.fixture(scope="module")
def engine(home):
    with Engine.open(home) as opened:
        yield opened


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("mug", "red-mug blue-mug coaster"),
        ("MUGS", "blue-mug red-mug coaster"),
        ("mug red", "red-mug red-hat blue-mug coaster"),
        ("falcon mug", "red-mug blue-mug coaster"),
        ("creme brulee", "dish"),
        ("ćhrístmas", "tree"),
        ("chris", "tree"),
        ("chirstmas", "tree"),
        ("decarotion", "tree"),
        ("chirst", "tree"),
        ("hta", "red-hat"),
        ("lamp", "lamp lampshade"),
        ("mens hat", "red-hat"),
        ("tlight", "85123A"),
        ("tea cup", "teacup"),
        ("500ml", "dish"),
        ("85123a", "85123A lampshade"),
        ("ab-1234", "red-hat 85123A"),
        ("ab1234", "red-hat 85123A"),
        ("85124A", ""),
        ("500", "dish 500"),
        ("50", "50 dish"),
        ("sci-fi", "500 50"),
        ("sci fi", "50 500"),
        ("東京", "tower"),
        ("まぐかっぷ", "tower"),
        ("猫", "kyoto"),
        ("white heart holder mug", "85123A"),
        ("zebra", ""),
        ("xylophone", ""),
        ("* \0 ()", ""),
        ('-lamb NOT "toy', "lamb"),
    ],
)
def test_a_query_finds_these_items_and_no_others(engine, query, expected):
    answer = engine.retrieve(query=query)
    assert ids(answer) == expected.split()
    assert "exhausted" in answer.flags
    assert all(item.sources == ["query"] for item in answer.items)


def test_a_blank_query_is_no_query_and_a_long_one_is_refused(engine):
    assert ids(engine.retrieve(query=" ", user="cy")) == ids(engine.retrieve(user="cy"))
    assert ids(engine.retrieve(query="mug " * 64)) == ids(engine.retrieve(query="mug"))
    with pytest.raises(InputError, match=r"256.*query"):
        engine.retrieve(query="m" * 257)
    with pytest.raises(InputError, match="Give one"):
        engine.retrieve(sources=["query"])


def test_seen_items_are_allowed_and_lead_their_equals(engine):
    assert ids(engine.retrieve(query="red", user="ana")) == ["red-mug", "red-hat"]
    assert ids(engine.retrieve(query="red", user="cy")) == ["red-hat", "red-mug"]
    assert ids(engine.retrieve(query="red", user="cy", exclude_seen=True)) == ["red-mug"]


def test_filters_rules_and_other_sources_keep_to_the_matches(engine):
    assert ids(engine.retrieve(query="mug", filter={"brand": {"$ne": "Falcon"}}, k=1)) == [
        "blue-mug"
    ]
    promoted = engine.retrieve(query="red mug", scenario="promoted")
    assert ids(promoted) == ["red-mug", "coaster", "red-hat", "blue-mug"]
    for sources in (["query"], ["popular"], ["ann", "fresh"]):
        answer = engine.retrieve(query="mug", user="ana", sources=sources, intent="next")
        assert ids(answer) == ["red-mug", "blue-mug", "coaster"]


def test_the_parts_of_a_score_add_up(engine):
    for item in engine.retrieve(query="red mug", user="cy", explain=True).items:
        assert sum(item.parts.values()) == pytest.approx(item.score, abs=1e-3)
        assert abs(item.parts.get("base", 0)) < 32


def test_search_fields_choose_what_is_searched(engine):
    assert ids(engine.retrieve(query="mug", scenario="brands")) == []
    assert ids(engine.retrieve(query="falcon", scenario="brands")) == ["red-mug"]
    assert ids(engine.retrieve(query="5012345678900", scenario="brands")) == ["red-mug"]
    assert ids(engine.retrieve(query="5012345678900")) == []


def test_search_fields_that_name_no_attribute_are_refused(home, tmp_path):
    shutil.copytree(home, tmp_path / "home")
    (tmp_path / "home/shortlist.toml").write_text('[defaults]\nsearch_fields = ["titel"]')
    with pytest.raises(InputError, match=r"`search_fields` names 'titel'.*title"):
        Engine.open(tmp_path / "home")


def test_recommend_takes_a_query(home):
    answer = json.loads(run_cli("recommend", "--query", "lamp", "--json", "--home", home).out)
    assert [item["id"] for item in answer["items"]] == ["lamp", "lampshade"]


def test_an_older_release_says_that_it_needs_a_reindex(tmp_path):
    shutil.unpack_archive(FIXTURES / "home-release1-journal1.zip", tmp_path)
    with Engine.open(tmp_path) as engine:
        engine.put_items([{"id": "new", "fields": {"author": "Austen"}}])
        with pytest.raises(InputError, match="Run `shortlist releases reindex`"):
            engine.retrieve(query="austen")
        assert run_cli("releases", "reindex", "--home", tmp_path).status == 0
        engine.refresh()
        assert ids(engine.retrieve(query="austen")) == ["new"]


def test_a_home_that_starts_empty_is_searched_as_it_fills(tmp_path):
    publish_empty(tmp_path)
    with Engine.open(tmp_path) as engine:
        assert ids(engine.retrieve(query="mug")) == []
        engine.put_items([{"id": "bare"}, {"id": "a", "fields": {"name": "Mug"}}])
        assert ids(engine.retrieve(query="mug")) == ["a"]
        assert ids(engine.retrieve(query="bare")) == ["bare"]


def test_a_build_learns_from_its_log_how_to_order_equal_matches(tmp_path):
    """Nobody here buys a thing twice, though fixed weights would put a user's own items first."""
    rng = random.Random(0)
    items = [{"id": f"{word}{size}", "title": word} for word in WORDS for size in range(4)]
    events = [
        (f"u{user}", item["id"], "purchase", datetime(2024, 1, 1 + day, tzinfo=UTC))
        for user in range(60)
        for day, item in enumerate(rng.sample(items, 20))
    ]
    vectors = np.random.default_rng(0).normal(size=(len(items), 8))
    home = import_release(tmp_path / "home", items, vectors, events, "--name", "fixed")
    with Engine.open(home) as engine:
        engine.add_events([{"user": "new", "item": "oak2", "type": "purchase"}])
        assert ids(engine.retrieve(query="oak", user="new"))[0] == "oak2"
        import_release(home, items, vectors, events, "--trained-until", "2024-01-10")
        engine.refresh()
        assert ids(engine.retrieve(query="oak", user="new"))[-1] == "oak2"


WORDS = ("oak", "pine", "birch", "table", "chair", "shelf", "large", "small", "round")


def some_fields(rng):
    title = " ".join(rng.sample(WORDS, rng.randint(1, 3)))
    return {"title": title, "tags": rng.sample(WORDS, 1), "price": rng.randrange(100)}


def check_against_brute_force(engine, items, rng, **request):
    words, k = rng.sample(WORDS, rng.randint(1, 4)), rng.choice([3, 40, 2000])
    price, excluded = rng.choice([3, 50, 100]), rng.sample(sorted(items), 30)
    tiers = {
        item_id: tier
        for item_id, tier in plain_match(items, ["title", "tags"], words)[0].items()
        if items[item_id].get("price", 100) < price and item_id not in excluded
    }
    wanted = {"filter": {"price": {"$lt": price}}, "exclude": excluded, "k": k}
    found = ids(engine.retrieve(query=" ".join(words), **wanted, **request))
    assert len({*found}) == len(found)
    assert [tiers[item_id] for item_id in found] == sorted(tiers.values())[:k]


@pytest.fixture
def furniture(tmp_path):
    rng = random.Random(0)
    items = {f"i{number}": some_fields(rng) for number in range(1500)}
    events = [(f"u{user}", item) for user in range(40) for item in rng.sample(sorted(items), 30)]
    listed = [{"id": item_id, **fields} for item_id, fields in items.items()]
    vectors = np.random.default_rng(0).normal(size=(len(items), 8))
    with Engine.open(import_release(tmp_path / "home", listed, vectors, events)) as engine:
        yield engine, items, rng


def test_the_next_search_sees_every_write(furniture):
    engine, items, rng = furniture
    for step in range(60):
        changes = {}
        for number in rng.sample(range(1700), rng.choice([1, 1, 1, 10, 150])):
            fields = some_fields(rng)
            if f"i{number}" in items:
                fields = rng.choice([fields, {"title": None}, {"price": 1}, {"tags": ["oak"]}])
            changes[f"i{number}"] = fields
            items[f"i{number}"] = items.get(f"i{number}", {}) | fields
        engine.put_items([{"id": item_id, "fields": fields} for item_id, fields in changes.items()])
        engine.delete_item(deleted := rng.choice(sorted(items)))
        del items[deleted]
        check_against_brute_force(engine, items, rng, user=f"u{step % 40}")


def test_the_shorter_of_two_equal_titles_leads_as_they_are_written(furniture):
    engine, _, _ = furniture
    for short, long in (("a", "b"), ("b", "a")):
        titles = {short: "Stool", long: "Stool in beech"}
        engine.put_items([{"id": own, "fields": {"title": titles[own]}} for own in "ab"])
        assert ids(engine.retrieve(query="stool")) == [short, long]


def test_a_word_that_only_a_deleted_item_held_counts_as_a_typo(furniture):
    engine, _, _ = furniture
    engine.put_items([{"id": "odd", "fields": {"colour": "chain"}}])
    assert ids(engine.retrieve(query="chain")) == ids(engine.retrieve(query="chian")) == ["odd"]
    engine.delete_item("odd")
    assert ids(engine.retrieve(query="chain")) == ids(engine.retrieve(query="chair"))


def test_taste_never_lifts_a_poor_match_over_a_good_one(furniture):
    """Whatever a blend has learned: here, huge random weights."""
    engine, items, rng = furniture
    names = ("ann.taste", "history.had", "popular.damped_share", "query.coverage")
    weights = {name: rng.choice([-1e4, 1e4]) for name in names}
    engine.view.release.metadata.blends["search"] = BlendModel.linear_only(weights)
    assert max(abs(item.score) for item in engine.retrieve(query="oak", user="u0").items) == 32
    for user in range(40):
        check_against_brute_force(engine, items, rng, user=f"u{user}")


def test_among_very_many_equal_matches_the_users_own_are_found(furniture):
    engine, _, _ = furniture
    engine.put_items([{"id": f"n{number}", "fields": {"title": "Stool"}} for number in range(1200)])
    engine.add_events([{"user": "new", "item": "n1150", "type": "purchase"}])
    answer = engine.retrieve(query="stool", user="new", history=["n1100"], k=2)
    assert {*ids(answer)} == {"n1150", "n1100"}
