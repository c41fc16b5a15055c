"""The example backend, examples/shop.py, against a real server."""

import sqlite3
from contextlib import closing

from fastapi.testclient import TestClient

from examples.shop import STAFF_PICKS, create_shop
from tests.servers import demo_home, serving


def test_the_shop_reports_what_it_shows_and_outlives_shortlist(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SHORTLIST_READ_KEY", "to read")
    monkeypatch.setenv("SHORTLIST_EVENTS_KEY", "to report")
    home = demo_home(tmp_path)
    with serving(home) as server, TestClient(create_shop(server.url, 30)) as shop:
        shelf = shop.get("/home?user=ana").json()
        items, request_id = shelf["items"], shelf["request_id"]
        click = {"user": "ana", "item": items[1], "position": 2, "request_id": request_id}
        assert shop.post("/clicks", json=click).status_code == 204
        with closing(sqlite3.connect(home / "journal.sqlite")) as journal:
            query = "SELECT item_id, type FROM events WHERE request_id = ? ORDER BY position"
            reported = journal.execute(query, [request_id]).fetchall()
        assert reported == [*((item_id, "impression") for item_id in items), (items[1], "click")]
        assert len(items) == 4 and items[1] not in shop.get("/home?user=ana").json()["items"]

        server.process.terminate()
        server.process.wait()
        fallback = shop.get(f"/products/{STAFF_PICKS[0]}/related?user=ana").json()
        assert fallback == {"items": STAFF_PICKS[1:], "request_id": None}
        assert shop.post("/clicks", json=click).status_code == 204
        assert "1 events were not reported" in caplog.text
