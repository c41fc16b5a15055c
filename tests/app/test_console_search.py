import random

import pytest
from hypothesis import given
from hypothesis import settings as test_settings
from hypothesis import strategies as st

from shortlist.engine import Engine, title_search
from shortlist.engine.title_search import find_items
from tests.shops import fan, import_release, put_items

WORDS = ["Red", "red-ish", "CRÈME", "shoe", "50%", "a.c", "abc", "(x"]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """An engine, and the titles that it should hold after some writes."""
    rng = random.Random(0)
    titles = {f"i{n}": " ".join(rng.sample(WORDS, 3)) if n % 9 else None for n in range(100)}
    items = [{"id": id, "title": title} for id, title in titles.items()]
    engine = Engine.open(import_release(tmp_path_factory.mktemp("shop") / "home", items, fan(100)))
    written = {"i1": "Renamed", "late": "Red shoe"}
    put_items(engine, *({"id": id, "fields": {"title": title}} for id, title in written.items()))
    engine.delete_item("i2")
    del titles["i2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(title_search, "ROWS_AT_ONCE", 16)
        yield engine, titles | written


@test_settings(max_examples=40)
@given(st.lists(st.sampled_from([*WORDS, "crème", "i1", "i2", "renamed"]), min_size=1, max_size=2))
def test_searching_on_finds_each_match_once(shop, words):
    engine, titles = shop
    pages = [find_items(engine, " ".join(words), 0)]
    while pages[-1].next < pages[-1].rows:
        pages.append(find_items(engine, " ".join(words), pages[-1].next))
    expected = [
        id
        for id, title in titles.items()
        if all(word.lower() in f"{id} {title or ''}".lower() for word in words)
    ]
    assert sorted(item.id for page in pages for item in page.items) == sorted(expected)


def test_a_search_that_runs_out_of_time_still_finds_an_exact_id(shop, monkeypatch):
    monkeypatch.setattr(title_search, "SCAN_SECONDS", -1)
    found = find_items(shop[0], "late", 0)
    assert ([item.id for item in found.items], found.next, found.rows) == (["late"], 16, 101)
