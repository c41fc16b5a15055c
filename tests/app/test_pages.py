"""Pages of rows, cursors, and the variables `$seed` and `$user`."""

import pytest

from shortlist import Client, Engine, InputError
from shortlist.config import CONFIG_FILE
from tests.servers import demo_home, serving
from tests.shops import ids

CONFIG = """
[scenarios.same-brand]
filter = { brand = { "$seed" = "brand" } }

[scenarios.favourite]
boost = [{ filter = { category = { "$user" = "likes" } }, by = 1e6 }]

[scenarios.varied]
cap = { brand = 1 }
pin = [{ id = "sku-0003", position = 2 }, { id = "sku-0900", position = 13 }]
"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    home = demo_home(tmp_path_factory.mktemp("pages"))
    with (home / CONFIG_FILE).open("a") as file:
        file.write(CONFIG)
    return Engine.open(home)


@pytest.fixture(scope="module")
def server(engine):
    with serving(engine.home, "--budget-ms", "60000", workers=2) as server:
        yield server


def pages(api, cursor="", **request):
    while cursor is not None:
        answer = api.retrieve(cursor=cursor, **request)
        cursor = answer.cursor
        yield answer


def test_a_page_and_its_cursors_work_over_http_and_through_the_client(server, engine):
    rows = [{"k": 3}, {"k": 3}, {"seed": "sku-0148", "scenario": "same-brand", "cursor": ""}]
    expected = [ids(row) for row in engine.page(rows, user="u1").rows]
    with Client(server.url) as client:
        page = client.page(rows, user="u1")
    assert [ids(row) for row in page.rows] == expected
    shown = [item for row in expected for item in row]
    assert len({*shown}) == len(shown) == 16
    more = server.get("/v1/retrieve", params={"cursor": page.rows[2].cursor, "k": 10_000}).json()
    assert more["cursor"] is None
    assert {item["id"] for item in more["items"]} == {*ids(engine.retrieve(k=10_000))} - {*shown}
    assert "cursor" not in server.get("/v1/retrieve?k=1").json()
    assert server.get("/v1/retrieve?k=1&cursor=").json()["cursor"]
    assert server.get("/v1/retrieve?cursor=abc").status_code == 422
    assert server.get("/v1/page").status_code == 405


def test_a_cursor_ends_when_every_eligible_item_has_been_shown(engine):
    request = {"user": "u1", "filter": {"category": "shoes"}}
    shown = [item for answer in pages(engine, k=7, **request) for item in ids(answer)]
    assert sorted(shown) == sorted(ids(engine.retrieve(k=10_000, **request)))


def test_a_boost_follows_the_user(engine):
    engine.put_users([{"id": "u3", "fields": {"likes": "shoes"}}])
    answer = engine.retrieve(user="u3", scenario="favourite", fields=["category"], k=3)
    assert {item.fields["category"] for item in answer.items} == {"shoes"}
    assert ids(engine.retrieve(user="u4", scenario="favourite")) == ids(engine.retrieve(user="u4"))


def test_a_bad_row_is_named(engine):
    with pytest.raises(InputError, match=r"rows\[1\].*nope"):
        engine.page([{}, {"filter": {"nope": 1}}])
