"""Pages of rows, and cursors. test_pipeline_oracle.py compares both with single requests."""

from time import perf_counter
from unittest import mock

import numpy as np
import pytest

from shortlist import Client, Engine, InputError
from shortlist.api.page import PageRequest
from shortlist.api.schema import Request
from shortlist.config import CONFIG_FILE
from shortlist.engine import Job
from shortlist.retrieval.cursors import MAX_ITEMS
from shortlist.retrieval.pipeline import Stopwatch
from tests.servers import eventually, serving
from tests.shops import fan, ids, import_release, post

CONFIG = """
[scenarios.same-brand]
filter = { brand = { "$seed" = "brand" } }

[scenarios.pinned]
k = 10
cursor = ""
pin = [{ id = "i300", position = 2 }, { id = "i900", position = 13 }]

[scenarios.exploring]
explore = 0.5
"""
KEY = "reader"
BEARER = {"Authorization": f"Bearer {KEY}"}
ITEMS = [f"i{number}" for number in range(1500)]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    items = [
        {
            "id": item_id,
            "title": f"{'running' if number % 29 == 0 else 'plain'} thing",
            "category": "shoes" if number % 74 == 0 else "other",
            "brand": f"b{number % 60}",
            "price": number % 100,
        }
        for number, item_id in enumerate(ITEMS)
    ]
    events = [(f"u{user}", f"i{user + n}", "purchase") for user in range(9) for n in range(14)]
    home = import_release(tmp_path_factory.mktemp("home"), items, fan(1500), events)
    (home / CONFIG_FILE).write_text(CONFIG)
    with Engine.open(home, budget_ms=60_000) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with serving(engine.home, workers=2, SHORTLIST_READ_KEY=KEY) as server:
        server.headers.update(BEARER)
        yield server


def pages(api, cursor="", **request):
    while cursor is not None:
        answer = api.retrieve(cursor=cursor, **request)
        cursor = answer.cursor
        yield answer


def all_ids(answers):
    return [item_id for answer in answers for item_id in ids(answer)]


# Pages


def test_the_client_and_the_engine_give_the_same_page_on_the_fast_and_the_slow_path(server, engine):
    for k in (3, 400):
        rows = [{}, {"fields": ["title", "price"]}, {"seed": "i148", "scenario": "same-brand"}]
        with Client(server.url, key=KEY) as client:
            page = client.page(rows, user="u1", k=k, explain=True)
        assert [*map(ids, page.rows)] == [*map(ids, engine.page(rows, user="u1", k=k).rows)]
        assert len({*all_ids(page.rows)}) == len(all_ids(page.rows)) > 2 * k
        assert page.rows[2].request_id.endswith(".same-brand")
        assert len({row.request_id for row in page.rows}) == 3


def test_the_tower_runs_once_for_a_page_and_reads_each_input_once(engine):
    rows = [{}, {"filter": {"category": "shoes"}}, {"seed": "i148"}, {"query": "running"}]
    tower = engine.view.tower
    with mock.patch.object(tower, "embed", wraps=tower.embed) as embed:
        engine.page([*rows, {"user": "u2"}], user="u1")
    ((users, _),) = [call.args for call in embed.call_args_list]
    assert [user.id for user in users] == ["u1", "u2"]


def test_a_rows_fields_win_but_filters_and_exclusions_add_up(engine):
    shared = {"k": 2, "filter": {"category": "shoes"}, "exclude": ["i148"], "fields": ["id"]}
    cheap = {"price": {"$lte": 80}}
    row = {"k": 500, "filter": cheap, "exclude": ["i222"]}
    (answer,) = engine.page([row], **shared).rows
    matching = ids(engine.retrieve(k=500, filter=shared["filter"] | cheap))
    assert {*ids(answer)} == {*matching} - {"i148", "i222"} != {*matching}


def test_exploration_takes_no_item_of_another_row(engine):
    page = engine.page([{}] * 20, scenario="exploring", user="u1", k=40)
    assert len({*all_ids(page.rows)}) == 800
    assert any(item.sources == ["explore"] for item in page.rows[-1].items)


def test_a_page_that_has_waited_degrades_within_its_one_budget(engine):
    page = PageRequest(user="u1", budget_ms=100, rows=[Request(), Request(scenario="pinned")])
    (done,) = engine.answer([Job(page, perf_counter() - 1, may_degrade=True)], Stopwatch())
    assert [row.answer.budget_ms for row in done.answers] == [100, 100]
    assert all("degraded" in row.retrieval.ranked.flags for row in done.answers)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "rows"),
        ({"rows": []}, "length >= 1"),
        ({"rows": [{}] * 21}, "length <= 20"),
        ({"rows": [{"rows": [{}]}]}, "unknown field `rows`"),
        ({"rows": [{}, {"filter": {"nope": 1}}]}, "In `rows[1]`"),
        ({"rows": [{}, {"scenario": "nope"}]}, "In `rows[1]`"),
        ({"rows": [{"budget_ms": 5}]}, "one budget"),
        ({"rows": [{"cursor": "abc"}]}, "damaged"),
    ],
)
def test_a_bad_page_is_refused_by_name(server, body, cause):
    response = server.post("/v1/page", json=body)
    assert (response.status_code, cause in response.json()["detail"]) == (422, True), response.text


def test_rows_that_an_experiment_gives_to_another_release_share_no_item(tmp_path):
    home = import_release(tmp_path / "home", ITEMS[:40], fan(40))
    with Engine.open(home) as engine:
        earlier = engine.view.release.id
    import_release(home, ITEMS[:50][::-1], fan(50)[::-1])
    (home / CONFIG_FILE).write_text(f"""
        [scenarios.old]
        [experiments.models]
        scenario = "old"
        goal = "click"
        variants.control.share = 0
        variants.earlier = {{ share = 1, release = "{earlier}" }}
    """)
    with Engine.open(home) as engine:
        rows = [{}, {"scenario": "old"}, {}]
        page = engine.page(rows, user="ana", vector=[1, 0], sources=["ann"], k=5)
        eventually(lambda: engine.experiments().experiments[0].variants[-1].users == 1)
    assert [row.release == earlier for row in page.rows] == [False, True, False]
    assert [row.variant for row in page.rows] == [None, "earlier", None]
    assert all_ids(page.rows) == ITEMS[:15]


# Cursors


@pytest.mark.parametrize(
    "asked",
    [
        {"filter": {"category": "shoes"}},
        {"query": "running"},
        {"intent": "again"},
        {"sources": ["again"]},
        {"intent": "together", "seed": "i148", "filter": {"category": "shoes"}},
        {"scenario": "same-brand", "seed": "i148"},
    ],
    ids=str,
)
@pytest.mark.parametrize("k", [1, 7])
def test_a_cursor_gives_every_item_once_and_no_empty_page(engine, asked, k):
    answers = [*pages(engine, user="u1", k=k, **asked)]
    everything = ids(engine.retrieve(user="u1", k=10_000, **asked))
    assert sorted(all_ids(answers)) == sorted(everything)
    assert len(answers) == -(-len(everything) // k) > 0


def test_any_worker_continues_a_cursor_in_a_get_up_to_the_limit(server):
    workers, cursor, shown = server.connections(), "", []
    while cursor is not None:
        workers.reverse()
        answer = workers[0].get(f"/v1/retrieve?user=u1&k=111&cursor={cursor}", headers=BEARER)
        assert len(str(answer.url)) < 7000  # nginx takes 8,192 by default.
        cursor = answer.json()["cursor"]
        shown += [item["id"] for item in answer.json()["items"]]
    assert len({*shown}) == len(shown) >= MAX_ITEMS
    assert "cursor" not in server.get("/v1/retrieve").json()


def test_no_item_repeats_whatever_is_written_or_released_meanwhile(tmp_path):
    rng, home = np.random.default_rng(0), import_release(tmp_path / "home", ITEMS, fan(1500))
    request, shown = {"user": "ana", "vector": [1, 0], "k": 90, "exclude_seen": False}, []
    with Engine.open(home) as engine:
        for number, answer in enumerate(pages(engine, **request)):
            shown += ids(answer)
            engine.delete_item(shown[-1])
            best = (shown[-1], shown[0], f"new-{number}")
            engine.put_items([{"id": item_id, "vector": [9, 0]} for item_id in best])
            post(engine, *(("ana", item_id) for item_id in shown[-20:]))
            if number == 5:
                import_release(home, rng.permutation(ITEMS).tolist(), rng.normal(size=(1500, 2)))
                engine.refresh()
                assert engine.view.release.id != answer.release
    assert len({*shown}) == len(shown) == 1080
    assert {"new-0", "new-10"} <= {*shown}


def test_every_damaged_cursor_is_refused(engine):
    cursor = engine.retrieve(cursor="", k=3).cursor
    places = range(len(cursor))
    changed = [cursor[:at] + "AB"[cursor[at] == "A"] + cursor[at + 1 :] for at in places]
    cut = [cursor[:at] for at in places[1:]] + [cursor[at:] for at in places[1:]]
    for damaged in (*changed, *cut, f"{cursor}=", f" {cursor}", cursor * 2, "é", "null"):
        with pytest.raises(InputError, match="`cursor` is damaged"):
            engine.retrieve(cursor=damaged)


def test_the_positions_of_pins_run_on_through_the_pages(engine):
    first = engine.retrieve(scenario="pinned", user="u1")
    second = engine.retrieve(scenario="pinned", user="u1", cursor=first.cursor)
    items = enumerate(first.items + second.items, 1)
    pins = {position: item.id for position, item in items if item.sources == ["pin"]}
    assert pins == {2: "i300", 13: "i900"}


def test_the_cursor_of_a_row_leaves_out_its_whole_page(engine):
    first = engine.page([{}, {"sources": ["trending"]}], user="u1", cursor="").rows
    second = engine.page([{}, {}], user="u1", cursor=first[0].cursor).rows
    rest = engine.retrieve(user="u1", k=10_000, cursor=second[0].cursor)
    everything = engine.retrieve(user="u1", k=10_000)
    assert sorted(all_ids([*first, *second, rest])) == sorted(ids(everything))
