"""A request is understood whole, or refused, whoever sends it and whichever way it comes."""

import gzip
import json
import secrets
from codecs import BOM_UTF8
from contextlib import ExitStack
from email.utils import parsedate_to_datetime
from functools import cache

import pytest

from tests.callers import CLIENTS, caller
from tests.servers import demo_home, running, serving
from tests.services import nginx

pytestmark = pytest.mark.xdist_group("clients")

KEYS, ACCESS = {"SHORTLIST_ADMIN_KEY": "key"}, {"Authorization": "Bearer key"}
REQUEST = b'{"user": "u1", "k": 3, "filter": {"id": "sku-0007"}, "exclude_seen": false}'
UPGRADING = ("curl --http2", "java Fetch.java")


@pytest.fixture(scope="module")
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def url_of(stack, tmp_path_factory):
    home = demo_home(tmp_path_factory.mktemp("demo"))

    @cache
    def url_of(route):
        if route == "direct":
            return stack.enter_context(serving(home, **KEYS)).url
        if route == "nginx":
            ports = [url_of("direct").rpartition(":")[2]] * 3
            return str(stack.enter_context(nginx(tmp_path_factory.mktemp(route), ports)).base_url)
        return (
            stack.enter_context(running(home, route, module="tests.backend", **KEYS)).url + "/recs"
        )

    return url_of


@pytest.fixture(scope="module")
def open_client(stack):
    return cache(lambda client: stack.enter_context(caller(client)))


@pytest.fixture(params=CLIENTS)
def client(request):
    return request.param


@pytest.fixture(params=["direct", "nginx", "h11"])
def route(request):
    """`h11` and `httptools` are a mounted app, under plain uvicorn with that parser."""
    return request.param


@pytest.fixture
def call(open_client, client, url_of, route):
    def call(method, path, body=b"", framing="length", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        url = url_of(route) + path
        reply = open_client(client)(method, url, body, framing, ACCESS | (headers or {}))
        assert reply.cache_control == "no-store" and parsedate_to_datetime(reply.date), reply
        assert reply.date.count("GMT") == 1
        return reply

    return call


def ids(reply):
    assert reply.status == 200, reply
    return [item["id"] for item in reply.body["items"]]


def assert_refused(reply, status, cause):
    assert reply.status == status and cause in reply.body["detail"], reply


def test_a_body_is_read_however_it_is_framed(call, client):
    for framing in ("length", "expect", *["chunked"] * (client != "curl --http1.0")):
        for body in (REQUEST, b" " * 200_000 + REQUEST, BOM_UTF8 + REQUEST):
            assert ids(call("POST", "/v1/retrieve", body, framing)) == ["sku-0007"]
    assert len(ids(call("GET", "/v1/retrieve?k=4"))) == 4
    assert len(ids(call("POST", "/v1/retrieve"))) == 10


def test_writes_are_stored_whole_or_refused(call):
    name = secrets.token_hex(4)
    item, events = f"/v1/items/{name}", {"events": [{"user": name, "item": name}]}
    items = {"items": [{"id": name, "fields": {"title": "Café"}}]}
    assert_refused(call("PUT", "/v1/items?create=false", items), 422, "`create`")
    assert_refused(call("POST", "/v1/events?type=view", events), 422, "`type`")
    assert call("GET", item).status == 404

    marked = BOM_UTF8 + json.dumps(items, ensure_ascii=False).encode()
    assert call("PUT", "/v1/items", marked).status == 200
    assert call("POST", "/v1/events", events).status == 200
    assert_refused(call("DELETE", f"{item}?size=9"), 422, "`size`")
    assert_refused(call("DELETE", f"/v1/users/{name}", {"only": "views"}), 422, "no body")
    assert call("GET", item).body["fields"]["title"] == "Café"
    assert len(call("GET", f"/v1/users/{name}").body["history"]) == 1
    assert call("DELETE", item, {}).status == 200
    assert call("GET", item).status == 404


def test_what_cannot_be_read_is_refused_by_name(call, client):
    accented = '{"user": "Ã©"}'
    latin = {"Content-Type": "application/json; charset=ISO-8859-1"}
    for path in ("/v1/retrieve", "/v1/events"):
        for body, headers, status, cause in [
            (gzip.compress(REQUEST), {"Content-Encoding": "gzip"}, 415, "gzip"),
            (gzip.compress(REQUEST), {}, 422, "gzip"),
            (REQUEST.decode().encode("utf-16"), {}, 422, "UTF-16"),
            (REQUEST.decode().encode("utf-16-le"), {}, 422, "UTF-16"),
            (accented.encode("latin-1"), latin, 415, "iso-8859-1"),
        ]:
            assert_refused(call("POST", path, body, headers=headers), status, cause)
    assert_refused(call("POST", "/v1/retrieve", '{"user": "é"}'.encode("latin-1")), 422, "UTF-8")
    assert ids(call("POST", "/v1/retrieve", REQUEST, headers=latin)) == ["sku-0007"]
    utf8 = {"Content-Type": 'application/json;charset="UTF-8"'}
    assert len(ids(call("POST", "/v1/retrieve", accented.encode(), headers=utf8))) == 10
    if not client.startswith("node"):  # fetch itself refuses to send these.
        for path in ("/v1/retrieve", "/v1/retrieve?k=3", "/v1/sample"):
            assert_refused(call("GET", path, REQUEST), 422, "no body")


@pytest.mark.parametrize("route", ["httptools"])
@pytest.mark.parametrize("client", ["curl --http2"])
def test_a_body_that_the_backends_server_dropped_is_no_empty_request(call):
    """Java sends its body apart from the head, and uvicorn then races us to refuse it."""
    for framing in ("length", "chunked"):
        assert_refused(call("POST", "/v1/retrieve", REQUEST, framing), 400, "`Upgrade`")
    assert_refused(call("DELETE", "/v1/users/u1", REQUEST), 400, "`Upgrade`")
    assert len(ids(call("GET", "/v1/retrieve?k=4"))) == 4


@pytest.mark.parametrize("route", ["httptools"])
@pytest.mark.parametrize("client", [client for client in CLIENTS if client not in UPGRADING])
def test_other_clients_are_served_under_plain_uvicorn(call):
    assert ids(call("POST", "/v1/retrieve", REQUEST)) == ["sku-0007"]
