"""Segment's calls become events and aliases, and one that cannot be used fails no batch."""

import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from shortlist import NotFoundError, create_app
from shortlist.journal import transaction
from shortlist.journal.journal import Journal
from tests.conftest import sqlite_only
from tests.shops import fan, import_release, put_users

pytestmark = pytest.mark.usefixtures("each_database")

PATH = "/v1/events/segment"
ANSWER = "3289a6fe24482010.7.home"


@pytest.fixture
def api(tmp_path, monkeypatch):
    for role in ("admin", "events", "read"):
        monkeypatch.setenv(f"SHORTLIST_{role.upper()}_KEY", f"{role}:key")
    served = create_app(import_release(tmp_path / "home", [*"abcde"], fan(5)))
    api = TestClient(served, headers={"Authorization": "Bearer events:key"})
    api.engine = served.engine
    yield api
    served.close()


def send(api, *calls):
    response = api.post(PATH, json={"batch": calls, "sentAt": "2026-01-01T00:00:00Z"})
    assert response.status_code == 200, response.text
    return response.json()


def track(event, user="ana", **properties):
    return {"type": "track", "event": event, "userId": user, "properties": properties}


def login(user, visitor, **more):
    return {"type": "identify", "userId": user, "anonymousId": visitor} | more


def stored(api, columns):
    return Journal(api.engine.home).db.run(f"SELECT {columns} FROM events ORDER BY position")


def test_an_order_gives_an_event_for_each_line_and_a_retry_gives_none(api):
    lines = [
        {"product_id": "a", "sku": "other", "price": 19, "quantity": 2},
        {"product_id": "a", "variant": "large", "price": "21.50"},
        {"sku": 7, "price": "free"},
        {"name": "Gift wrapping", "price": 2},
    ]
    order = track("Order Completed", order_id="o1", total=99, products=lines) | {"messageId": "m1"}
    assert api.post(PATH, json=order).json()["accepted"] == 3
    receipt = send(api, order)
    assert (receipt["accepted"], receipt["duplicates"], receipt["skipped"]) == (0, 3, 0)
    assert stored(api, "item_id, value") == [("a", 38), ("a", 21.5), ("7", None)]


def test_a_call_keeps_its_time_its_rating_and_its_place_in_an_answer(api):
    shown = [{"product_id": "a", "position": 1, "price": 5}, {"id": "b", "position": "top"}]
    for call in [
        track("Product List Viewed", products=shown, request_id=ANSWER),
        track("Product Reviewed", product_id="c", rating="4"),
        track("Order Completed", products=[{"product_id": "d"}], revenue=12.5),
    ]:
        send(api, call | {"timestamp": "1970-01-03T01:00:00.000+01:00"})
    assert stored(api, "type, request_id, slot, rating, value") == [
        ("impression", ANSWER, 1, None, None),
        ("impression", ANSWER, None, None, None),
        ("product reviewed", None, None, 4, None),
        ("order completed", None, None, None, 12.5),
    ]
    assert {*stored(api, "time")} == {(2 * 86_400_000_000,)}


def test_a_visit_with_a_login_shows_in_the_history_and_in_insights(api):
    clicked = track("Product Clicked", None, product_id="a", request_id=ANSWER)
    receipt = send(
        api,
        clicked | {"anonymousId": "visitor"},
        login("ana", "visitor", traits={"email": "ana@example.com"}),
        {"type": "alias", "userId": "ana", "previousId": "phone"},
        track("Order Completed", products=[{"product_id": "a", "price": 30, "quantity": 3}]),
        track("Order Refunded", products=[{"product_id": "a", "price": 30, "quantity": 1}]),
        track("Product Removed", product_id="a", price=30),
    )
    assert (receipt["accepted"], receipt["aliases"], receipt["skipped"]) == (4, 2, 0)
    user = api.engine.get_user("visitor")
    assert (user.id, user.aliases, user.fields) == ("ana", ["phone", "visitor"], {})
    (home,) = api.engine.insights().scenarios
    assert (home.clicks, home.conversions, home.value) == (1, 1, 60)


def test_calls_that_cannot_be_used_are_skipped_and_counted(api, monkeypatch):
    monkeypatch.setattr(transaction, "MAX_NEW_EVENT_TYPES", 1)
    monkeypatch.setattr(transaction, "MAX_ALIASES", 1)
    put_users(api.engine, {"id": "bo", "aliases": ["kiosk"]})
    reasons = {
        "no_product": [track("Signed Up", id=4), track("Order Refunded", order_id="o1")],
        "other_call": [{"type": "page", "userId": "ana"}, login("ana", None)],
        "alias_refused": [login("ana", "kiosk"), login("bo", "laptop")],
        "too_many_types": [track("Sniffed", product_id="a")],
        "invalid": [
            "track",
            track("view", None, product_id="a"),
            track("view", product_id={"id": 1}),
            track("view", product_id="a") | {"timestamp": "yesterday"},
            {"type": "alias", "userId": "ana"},
        ],
    }
    unusable = [call for calls in reasons.values() for call in calls]
    usable = track("Tried On", product_id="b"), login("bo", "kiosk"), track("view", product_id="c")
    receipt = send(api, usable[0], *unusable, *usable[1:])
    assert receipt["skipped_for"] == {reason: len(calls) for reason, calls in reasons.items()}
    assert (receipt["accepted"], receipt["aliases"], receipt["skipped"]) == (2, 1, len(unusable))
    assert api.engine.get_user("kiosk").id == "bo" and api.engine.get_user("ana").aliases == []


def test_a_replay_does_not_bring_an_erased_user_back(api):
    then = {"timestamp": "2025-01-01T00:00:00Z"}
    calls = login("ana", "visitor") | then, track("view", product_id="a") | then
    send(api, *calls)
    api.engine.erase_user("ana")
    receipt = send(api, *calls)
    assert (receipt["duplicates"], receipt["skipped_for"]) == (1, {"erased": 1})
    with pytest.raises(NotFoundError):
        api.engine.get_user("visitor")
    assert send(api, login("ana", "visitor"))["aliases"] == 1


@sqlite_only
def test_the_events_key_is_a_bearer_or_a_basic_user_name_and_only_here(api):
    def status(path, key):
        return api.post(path, json={"batch": [], "events": []}, auth=(key, "")).status_code

    assert status(PATH, "events:key") == status(f"{PATH}/v1/batch", "events:key") == 200
    assert [status(PATH, key) for key in ("", "events", "read:key")] == [401, 401, 403]
    assert status("/v1/events", "events:key") == 401
    assert api.post(PATH, json={}, headers={"Authorization": "Basic a"}).status_code == 401


@sqlite_only
def test_every_call_of_any_batch_is_accounted_for(api):
    values = st.sampled_from(
        [None, True, "", "\0", "a", "nan", "1e999", "é" * 400, 0, -1, 10**30, 1e300, 2.5, [], {}]
    )
    names = "product_id", "price", "quantity", "rating", "position", "request_id", "revenue"
    product = st.fixed_dictionaries({"sku": st.just("b")}, optional=dict.fromkeys(names, values))
    names = "messageId", "anonymousId", "previousId", "timestamp"
    calls = st.fixed_dictionaries(
        {
            "type": st.sampled_from(["track", "track", "identify", "alias", None]),
            "userId": st.just("ana") | values,
            "event": st.just("view") | values,
            "properties": product
            | st.fixed_dictionaries({"products": st.tuples(product) | values}),
        },
        optional=dict.fromkeys(names, st.none() | values),
    )

    @settings(max_examples=60)
    @given(st.lists(calls, max_size=20))
    def check(batch):
        receipt = send(api, *batch)
        counts = [receipt[name] for name in ("accepted", "duplicates", "aliases", "skipped")]
        assert sum(counts) == len(batch)

    check()
    assert stored(api, "1")
