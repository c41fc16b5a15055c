"""Browser tokens and CORS: on the fast path, through ASGI, and in a mounted app."""

import base64
import itertools
import json
import os
import time
from unittest import mock

import httpx
import jwt
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from shortlist import Engine, InputError, create_app
from shortlist.build.pipeline import publish_empty
from shortlist.config import read_config
from shortlist.server import tokens
from shortlist.server.app import App
from shortlist.server.rate_limit import RateLimit
from tests.servers import demo_home, serving
from tests.test_docs import ROOT, blocks

SECRET, ADMIN, SHOP = "s" * 64, "admin-key", "https://shop.test"
ENVIRONMENT = {"SHORTLIST_TOKEN_SECRET": f"{SECRET}\n", "SHORTLIST_ADMIN_KEY": ADMIN}
MANUAL = ROOT / "docs" / "browser.md"
HIDDEN = ("supplier", "in_stock", "added", "tags", "category", "tier", "private")
CONFIG = f"""
{blocks(MANUAL, "toml")[0]}
[scenarios.brands]
public = true
fields = ["brand"]
[scenarios.ids]
public = true
[scenarios.by-tier]
public = true
filter = {{ supplier = {{ "$user" = "tier" }} }}
[scenarios.boosted]
public = true
boost = [{{ filter = {{ supplier = {{ "$user" = "tier" }} }}, by = 2 }}]
[scenarios.tried]
public = true
fields = ["title"]
[scenarios.private]
fields = ["supplier"]
[experiments.test]
scenario = "tried"
goal = "purchase"
variants.control = {{ share = 1, search_fields = ["supplier"] }}
variants.other = {{ share = 1, search_fields = ["title", "supplier"] }}
"""
_users = (f"shopper-{number}" for number in itertools.count())


def token(user="u1", secret=SECRET, algorithm="HS256", **claims):
    claims = {"sub": user, "exp": int(time.time()) + 3600} | claims
    return jwt.encode({k: v for k, v in claims.items() if v is not None}, secret, algorithm)


class Caller:
    """A user of its own, so that no test uses up another's rate."""

    def __init__(self, http, user=None, bearer=None):
        self.http, self.user = http, user or next(_users)
        self.headers = {"Authorization": f"Bearer {bearer or token(self.user)}", "Origin": SHOP}

    def call(self, method, path, **options):
        return self.http.request(method, path, headers=self.headers, **options)

    def retrieve(self, **request):
        return self.call("POST", "v1/retrieve", json={"scenario": "shelf"} | request)

    def page(self, *rows, **shared):
        return self.call("POST", "v1/page", json={"rows": rows, **shared})

    def each_way(self, **request):
        """As a POST, a GET, a page's row, and a page's shared fields."""
        request = {"scenario": "shelf"} | request
        query = {
            name: json.dumps(value) if isinstance(value, dict | bool) else value
            for name, value in request.items()
            if value is not None
        }
        return [
            self.retrieve(**request),
            self.call("GET", "v1/retrieve", params=query),
            self.page({"scenario": "ids"}, request),
            self.page({}, **request),
        ]

    def events(self, *events):
        whole = [{"user": self.user, "item": "sku-0001", "type": "click"} | one for one in events]
        return self.call("POST", "v1/events", json={"events": whole})


def statuses(responses):
    return {response.status_code for response in responses}


def ids(response):
    assert response.status_code == 200, response.text
    answer = response.json()
    return [item["id"] for item in answer.get("rows", [answer])[-1]["items"]]


def mount(home, **environment):
    with mock.patch.dict(os.environ, environment):
        backend, recs = FastAPI(), create_app(home, budget_ms=60_000)
        backend.mount("/recs", recs)
        assert recs.engine
    return recs, TestClient(backend, "https://api.shop.test/recs/")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = demo_home(tmp_path_factory.mktemp("tokens"))
    with Engine.open(home) as engine:
        fields = {"supplier": "Zanzibar wholesale", "in_stock": True}
        engine.put_items([{"id": "sku-0001", "fields": fields}])
        engine.put_users([{"id": "u2", "fields": {"tier": 3}}])
    (home / "shortlist.toml").write_text(CONFIG)
    return home


@pytest.fixture(scope="module")
def server(home):
    with serving(home, "--allow-origin", "HTTPS://Shop.test:443/", **ENVIRONMENT) as server:
        yield server


@pytest.fixture(scope="module")
def mounted(home):
    recs, http = mount(home, **ENVIRONMENT, SHORTLIST_ALLOW_ORIGINS=SHOP)
    with http:
        yield http
    recs.close()


@pytest.fixture(scope="module", params=["fast path", "ASGI", "mounted"])
def http(request, server, mounted):
    if request.param == "ASGI":  # The fast path is only for a connection that stays open.
        options = {"headers": {"Connection": "close"}, "trust_env": False, "timeout": 30}
        with httpx.Client(base_url=server.url, **options) as client:
            yield client
    else:
        yield mounted if request.param == "mounted" else server


@pytest.fixture
def browser(http):
    return Caller(http)


@pytest.fixture
def admin(http):
    return Caller(http, bearer=ADMIN)


@pytest.mark.parametrize(
    "request_",
    [
        {},
        {"user": "u1", "k": 100, "fields": ["id", "price"]},
        {"seed": ["sku-0148"], "history": ["sku-0002"], "exclude": ["sku-0157"], "cursor": ""},
        {"query": "trail shoes", "filter": {"$not": {"id": "sku-0148"}, "price": {"$lt": 99}}},
        {"seed": ["sku-0148"], "filter": {"price": {"$gt": {"$seed": "price"}}}},
        {"scenario": "tried"},
    ],
)
def test_a_token_gets_what_a_key_gets_for_its_user(http, admin, request_):
    by_token = Caller(http, "u1").each_way(**request_)
    by_key = admin.each_way(**request_ | {"user": "u1"})
    for index in (0, 1, 3):
        assert ids(by_token[index]) and {*ids(by_token[index])} == {*ids(by_key[index])}
    assert by_token[2].status_code == 200


def test_a_token_follows_a_cursor_and_is_told_of_a_damaged_one(browser):
    first = browser.retrieve(cursor="")
    second = ids(browser.retrieve(cursor=first.json()["cursor"]))
    assert len(second) == 10 and not {*second} & {*ids(first)}
    for refusal in browser.each_way(cursor=first.json()["cursor"][:-2]):
        assert refusal.status_code == 422 and "damaged" in refusal.text


def unsigned(header):
    parts = header, json.dumps({"sub": "u1", "exp": 4e9}).encode(), b""
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


def test_a_bad_token_gets_a_401_that_says_why(http):
    header, _, signature = token().split(".")
    bad = {
        token(exp=int(time.time()) - 1): "expired",
        token(exp=None): "exp",
        token(exp=1000 * int(time.time())): "milliseconds",
        token(exp="soon"): "exp",
        token(nbf=int(time.time()) + 3600): "not yet valid",
        token(aud="billing"): "audience",
        token(None): "sub",
        token(7): "string",
        **dict.fromkeys(map(token, ["", "\0u1", "\ud800", "é" * 257]), "`sub`"),
        token(secret="t" * 64): "verification failed",
        f"{header}.{token('u2').split('.')[1]}.{signature}": "verification failed",
        token(algorithm="HS512"): "alg",
        unsigned(b'{"alg": "none"}'): "alg",
        unsigned(b"[" * 5000): "header",
        SECRET: "no key",
    }
    for bearer, cause in bad.items():
        caller = Caller(http, "u1", bearer)
        for refusal in (caller.retrieve(), caller.page({}), caller.events({})):
            assert refusal.status_code == 401 and cause in refusal.json()["detail"], bearer
            assert refusal.headers["WWW-Authenticate"].startswith("Bearer")
    assert http.post("v1/retrieve", json={"scenario": "shelf"}).status_code == 401
    assert Caller(http, bearer=token(iat=int(time.time()) + 5)).retrieve().status_code == 200


def test_a_token_that_was_remembered_still_expires(mounted, monkeypatch):
    browser = Caller(mounted)
    assert browser.retrieve().status_code == 200
    monkeypatch.setattr(tokens, "time", lambda: time.time() + 3601)
    assert browser.retrieve().status_code == 401


def test_a_visitors_token_ends_at_login(http, browser, admin):
    owner = Caller(http)
    assert statuses([*browser.each_way(), browser.events({})]) == {200}
    login = {"users": [{"id": owner.user, "aliases": [browser.user]}]}
    admin.call("PUT", "v1/users", json=login).raise_for_status()
    costly = browser.retrieve(exclude=["sku-0001"] * 4000)
    for refusal in (*browser.each_way(), *browser.each_way(scenario="tried"), costly):
        assert refusal.status_code == 401 and "WWW-Authenticate" in refusal.headers
        assert owner.user not in refusal.text
    assert browser.events({}).status_code == 401
    assert statuses([*owner.each_way(), owner.events({})]) == {200}
    assert len(admin.call("GET", f"v1/users/{owner.user}").json()["history"]) == 2


REFUSED = [
    {"user": "u2"},
    {"scenario": "private"},
    {"scenario": "nowhere"},
    {"scenario": None},
    {"k": 101},
    {"intent": "again"},
    {"vector": [0.5] * 16},
    {"context": {"device": "phone"}},
    {"exclude_seen": False},
    {"sources": ["again"]},
    {"budget_ms": 1000},
    {"explain": True},
    {"fields": ["title", "supplier"]},
    {"fields": ["brand"]},
    {"filter": {"supplier": {"$exists": True}}},
    {"filter": {"$or": [{"price": 1}, {"$not": {"$and": [{"in_stock": True}]}}]}},
    {"filter": {"title": {"$seed": "supplier"}}},
    {"filter": {"title": {"$not": {"$in": ["a", {"$seed": "supplier"}]}}}},
    {"filter": {"price": {"$lt": {"$user": "tier"}}}},
    {"filter": {"$or": [{"price": {"$gt": number}} for number in range(24)]}},
]


def test_any_other_request_gets_a_403_that_names_nothing_hidden(http):
    for request in REFUSED:
        browser = Caller(http)
        costly = browser.retrieve(**request, history=["sku-0001"] * 4000)
        for refusal in (*browser.each_way(**request), costly):
            assert refusal.status_code == 403, (request, refusal.text)
            assert not [name for name in HIDDEN if name in refusal.text]
    assert browser.retrieve(exclude=["x" * 500] * 300).status_code == 403
    browser.headers["Shortlist-Preview"] = "true"
    assert statuses(browser.each_way()) == {403}


def test_each_row_is_held_to_its_own_scenario(browser):
    shelf, brands = {"scenario": "shelf"}, {"scenario": "brands"}
    assert browser.page(shelf, brands | {"fields": ["brand"]}, fields=["price"]).status_code == 200
    assert browser.page(shelf, brands, fields=["price"]).status_code == 403
    assert browser.page(shelf, brands, filter={"price": 5}).status_code == 403
    assert browser.page(shelf, {}).status_code == 403
    assert browser.page(shelf, scenario="private").status_code == 403
    assert browser.page(shelf | {"user": browser.user}, user="u2").status_code == 403
    assert browser.page(shelf | {"access": {"readable": ["supplier"]}}).status_code == 422


def test_no_other_route_takes_a_token(browser, admin):
    paths = admin.call("GET", "openapi.json").json()["paths"]
    others = [
        (method, path.format(id=browser.user)[1:])
        for path in paths.keys() - {"/v1/retrieve", "/v1/page", "/v1/events", "/healthz", "/readyz"}
        for method in paths[path]
    ]
    others += [("POST", "v1/batch"), ("GET", "v1/console/server"), ("GET", "v1/retrieve/")]
    assert len(others) > 12
    assert statuses(browser.call(*call) for call in others) == {403}


def test_a_query_finds_nothing_by_a_hidden_attribute(browser, admin):
    for query in ("zanzibar", "zanzi", "zanzibra", "zanzibarwholesale"):
        for scenario in ("shelf", "ids", "tried"):
            assert ids(admin.retrieve(query=query, scenario=scenario, user="u1")) == ["sku-0001"]
            assert not any(map(ids, browser.each_way(query=query, scenario=scenario)))
    assert not ids(browser.retrieve(query="shoes", scenario="ids"))
    assert ids(browser.retrieve(query="sku-0001", scenario="ids")) == ["sku-0001"]


def test_an_error_lists_only_the_scenarios_attributes(http, browser, admin):
    for refusal in browser.each_way(filter={"price": "cheap"}):
        assert refusal.status_code == 422
        assert refusal.json()["detail"].endswith("are: id (text), price (number), title (text).")
    for scenario in ("by-tier", "boosted"):  # This user's tier is a number, and no supplier.
        assert "supplier" in admin.retrieve(scenario=scenario, user="u2").text
        for refusal in Caller(http, "u2").each_way(scenario=scenario):
            assert refusal.status_code == 422
            assert not [name for name in HIDDEN if name in refusal.text]


_NAMES = st.sampled_from(["price", "title", "id", "PROBED"])
_OPERANDS = st.recursive(
    st.sampled_from([5, "Zanzibar wholesale", True, None])
    | st.dictionaries(st.sampled_from(["$seed", "$user"]), _NAMES, min_size=1, max_size=1),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            _NAMES | st.sampled_from(["$and", "$or", "$not", "$in", "$gt", "$exists"]),
            inner,
            max_size=2,
        )
    ),
    max_leaves=4,
)


@settings(max_examples=100)
@given(st.dictionaries(_NAMES | st.sampled_from(["$or", "$not"]), _OPERANDS, max_size=2))
def test_a_filter_cannot_tell_a_hidden_attribute_from_a_missing_one(mounted, filter):
    def outcome(name):
        named = json.loads(json.dumps(filter).replace("PROBED", name))
        answer = Caller(mounted).retrieve(filter=named, seed="sku-0001")
        assert answer.status_code in (200, 403, 422)
        return ids(answer) if answer.is_success else answer.json()["detail"].replace(name, "")

    assert outcome("supplier") == outcome("nonesuch")


def test_a_token_records_only_its_users_browsing(browser, admin):
    request_id = browser.retrieve().json()["request_id"]
    shown = {"type": "impression", "request_id": request_id, "position": 1, "propensity": 0.5}
    allowed = [shown, {"type": "View", "id": "once"}, {"request_id": "my own"}, {"type": "cart"}]
    assert browser.events(*allowed).json() == {"accepted": 4, "duplicates": 0}
    for event in (
        {"user": "u2"},
        {"value": 0},
        {"weight": 1e6},
        {"time": "2026-01-01"},
        *({"type": name} for name in ("purchase", "refund", "dislike", "event", "made up")),
        {"request_id": request_id.replace("shelf", "made-up")},
        {"id": "x" * 200_000},
    ):
        assert browser.events({}, event).status_code == 403, event
    assert browser.events(*[{}] * 1001).status_code == 403
    assert len(admin.call("GET", f"v1/users/{browser.user}").json()["history"]) == 4


def test_a_token_cannot_add_to_a_catalogue_that_events_make(mounted, tmp_path):
    assert Caller(mounted).events({"item": "made up"}).status_code == 200  # It has an items file.
    publish_empty(tmp_path)
    recs, http = mount(tmp_path, **ENVIRONMENT)
    recs.engine.put_items([{"id": "sku-0001"}])
    assert Caller(http).events({}, {"item": "made up"}).status_code == 403
    assert Caller(http).events({}).status_code == 200
    recs.close()


def test_a_user_cannot_flood_the_journal_even_with_a_new_token(http, browser, admin):
    assert browser.events(*[{}] * 1000).status_code == 200
    refusal = Caller(http, browser.user, token(browser.user, jti="new")).events(*[{}] * 1000)
    assert refusal.status_code == 429 and 0 < int(refusal.headers["Retry-After"]) <= 200
    assert len(admin.call("GET", f"v1/users/{browser.user}").json()["history"]) == 1000
    assert Caller(http).events({}).status_code == 200


def test_rows_count_towards_a_rate_even_when_they_are_refused(http, browser):
    answers = (browser.page(*[{"scenario": "private"}] * 20) for _ in range(500))
    count, last = next(pair for pair in enumerate(answers) if pair[1].status_code != 403)
    assert count >= 25 and last.status_code == 429 and last.headers["Retry-After"] == "1"
    assert Caller(http).retrieve().status_code == 200


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 12), st.integers(1, 8))))
def test_the_rate_limit_is_a_plain_token_bucket(calls):
    now, buckets = 0, {"a": 8, "b": 8}
    limit = RateLimit("things", 4, 8, lambda: now)
    for user, quarters, count in calls:
        now += quarters / 4
        buckets = {name: min(8, held + quarters) for name, held in buckets.items()}
        if count <= buckets[user]:
            buckets[user] -= count
            limit.spend(user, count)
        else:
            with pytest.raises(HTTPException):
                limit.spend(user, count)


def cors_of(response):
    return {name: value for name, value in response.headers.items() if "access-control" in name}


def test_only_an_allowed_origin_may_read_answers_and_errors(http, browser):
    stranger = Caller(http, bearer="bad")

    def answers():
        refused = browser.retrieve(k=0), browser.retrieve(cursor="x"), stranger.retrieve()
        return *browser.each_way(), browser.events({}), browser.retrieve(k=101), *refused

    for answer in answers():
        assert answer.headers["Vary"] == "Origin" and cors_of(answer) == {
            "access-control-allow-origin": SHOP,
            "access-control-expose-headers": "Retry-After",
        }
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
    }
    assert http.options("v1/page", headers=asking | {"Origin": SHOP}).status_code == 200
    for origin in (f"{SHOP}.other.test", "http://shop.test", "null"):
        browser.headers["Origin"] = stranger.headers["Origin"] = origin
        for answer in (*answers(), http.options("v1/page", headers=asking | {"Origin": origin})):
            assert "access-control-allow-origin" not in answer.headers


def test_both_are_off_by_default_and_the_secret_alone_turns_authentication_on(home, monkeypatch):
    recs, http = mount(home, SHORTLIST_ADMIN_KEY=ADMIN)
    assert Caller(http).retrieve().status_code == 401
    assert not cors_of(Caller(http, bearer=ADMIN).retrieve())
    recs.close()

    monkeypatch.setenv("SHORTLIST_TOKEN_SECRET", SECRET)
    recs, http = mount(home)
    assert http.get("v1/retrieve").status_code == http.get("v1/status").status_code == 401
    assert http.get("v1/status", headers={"Authorization": "Bearer "}).status_code == 401
    exec(blocks(MANUAL, "python")[0], manual := {})
    assert Caller(http, bearer=manual["token_for"]("u1")).retrieve().status_code == 200
    recs.close()


def test_with_no_key_an_allowed_origin_gets_only_a_browsers_routes(home, tmp_path, monkeypatch):
    monkeypatch.setenv("SHORTLIST_ALLOW_ORIGINS", SHOP)
    with Engine.open(home, 60_000) as engine:
        browser = Caller(TestClient(App(engine, tmp_path), "http://127.0.0.1"))
        assert statuses([*browser.each_way(), browser.events({})]) == {200}
        assert browser.call("GET", "v1/users/u1").status_code == 403
        browser.headers["Origin"] = "https://other.test"
        assert browser.retrieve().status_code == 403


def test_a_short_secret_or_a_bad_origin_stops_the_start(home, cli):
    for name, value in (("SHORTLIST_TOKEN_SECRET", "s" * 31), ("SHORTLIST_ALLOW_ORIGINS", "*")):
        with mock.patch.dict(os.environ, {name: value}):
            result = cli("serve", "--home", home, "--port", 0, "--device", "cpu")
            assert result.status == 2 and ("32" in result.err or "wildcard" in result.err)
            with pytest.raises(InputError, match=r"32|wildcard"):
                create_app(home)


def test_the_config_opens_nothing_by_accident(tmp_path):
    def config(text):
        (tmp_path / "shortlist.toml").write_text(text)
        return read_config(tmp_path)

    assert config(blocks(MANUAL, "toml")[1]).public_events == {"impression", "click", "wishlist"}
    assert "cart" in config("").public_events - config("events.cart = 9").public_events
    for text in ("defaults.public = true", "scenarios.a.public_events = []"):
        with pytest.raises(InputError, match="unknown field"):
            config(text)
