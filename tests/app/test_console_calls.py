"""What the console's own calls give, against plain counts."""

import os
import random
import subprocess
from collections import Counter

import pytest

from shortlist.engine import Engine
from shortlist.engine.field_values import MAX_OFFERED, FieldValues, field_values
from shortlist.engine.preview import find_items, history, title_field
from shortlist.server.heartbeats import beat, worker_states
from tests.shops import fan, import_release, post, put_items

WORDS = ["Red", "red", "red-ish", "CRÈME", "50%", "a.c", "abc", "(x", *map(str, range(40))]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """An engine, and the fields that its items should have after some writes."""
    rng = random.Random(0)

    def fields():
        title, tags = rng.choice([*WORDS, None]), rng.sample(WORDS, rng.randrange(3))
        return {"title": title, "tags": tags, "price": rng.randrange(1, 900)}

    items = {f"i{n}": fields() for n in range(200)} | {"dear": fields() | {"price": 999}}
    home = tmp_path_factory.mktemp("shop") / "home"
    import_release(home, [{"id": id, **own} for id, own in items.items()], fan(len(items)))
    written = {id: fields() for id in ("i1", "i2", "late")}
    with Engine.open(home) as engine:
        put_items(engine, *({"id": id, "fields": own} for id, own in written.items()))
        engine.delete_item("dear")
        del items["dear"]
        yield engine, items | written


@pytest.mark.parametrize("field", ["title", "tags"])
@pytest.mark.parametrize("text", ["", "red", "Red", "crème", ".", "(", "%", "7", "none"])
def test_the_values_offered_are_the_commonest_that_hold_the_text(shop, field, text):
    engine, items = shop
    owned = [own[field] if field == "tags" else [own[field]] for own in items.values()]
    counts = Counter(value for own in owned for value in own if value)
    matching = [pair for pair in counts.items() if text.lower() in pair[0].lower()]
    matching.sort(key=lambda pair: (pair[0] != text, -pair[1], pair[0]))
    assert field_values(engine, field, text).counts == matching[:MAX_OFFERED]


def test_a_number_is_offered_by_its_range(shop):
    prices = [own["price"] for own in shop[1].values()]
    assert field_values(shop[0], "price", "") == FieldValues(low=min(prices), high=max(prices))


def test_an_item_is_found_by_its_words_or_its_id_even_if_the_defaults_leave_it_out(tmp_path):
    titles = ["Dressing Up Box (1999)", "Up (2009)", "Léon: The Professional", "Superman", "Up Too"]
    items = [{"id": f"m{n}", "title": title} for n, title in enumerate(titles)]
    home = import_release(tmp_path / "home", items, fan(5))
    (home / "shortlist.toml").write_text('[defaults]\nexclude = ["m3"]')
    with Engine.open(home) as engine:
        engine.delete_item("m4")
        found = {text: find_items(engine, text) for text in ("up", "Leon", "m3", "m4")}
    assert {text: [id for id, _ in own] for text, own in found.items()} == {
        "up": ["m1", "m0"],
        "Leon": ["m2"],
        "m3": ["m3"],
        "m4": [],
    }


def test_a_history_lists_the_events_that_the_models_see(shop):
    engine = shop[0]
    events = [("i3", "view"), ("i4", "purchase"), ("i4", "refund"), ("i5", "impression")]
    events += [("gone", "view"), ("i6", "dislike"), ("i7", "cart")]
    post(engine, *(("ana", *event) for event in events))
    post(engine, {"user": "ana", "item": "i8", "rating": 1})
    interests, everything = (history(engine, "ana", 5, others) for others in (False, True))
    assert [line.item for line in interests.lines] == ["i7", "i3"]
    assert (sum(interests.others.values()), len(everything.lines), everything.earlier) == (6, 5, 3)
    assert history(engine, "nobody", 5, False) is None


def test_a_silent_worker_is_stalled_and_one_that_ended_is_left_out(shop, tmp_path):
    beat(tmp_path, shop[0])
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        path = (tmp_path / f"{os.getpid()}.worker").rename(tmp_path / f"{other.pid}.worker")
        os.utime(path, (0, 0))
        assert sorted(state.is_stalled for state in worker_states(tmp_path, shop[0])) == [0, 1]
    assert [state.is_stalled for state in worker_states(tmp_path, shop[0])] == [False]


@pytest.mark.parametrize(
    ("fields", "title"),
    [
        ({"brand_name": "text", "subtitle": "text", "Title": "text"}, "Title"),
        ({"Description": "text", "name_length": "number"}, "Description"),
        ({"colour": "text"}, "id"),
    ],
)
def test_the_title_is_the_field_named_most_like_one(fields, title):
    assert title_field({"id": "text"} | fields) == title
