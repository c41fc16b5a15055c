"""HTTP, the two clients, the Engine and the mounted app: one behaviour, five interfaces."""

import asyncio
import inspect
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import get_type_hints

import httpx
import msgspec
import numpy as np
import pytest
from fastapi import FastAPI

import shortlist
from shortlist import AsyncClient, Client, Engine, arguments, create_app
from shortlist.api import audience, schema, writes
from shortlist.api.errors import NotFoundError
from shortlist.client import Calls, Operation
from shortlist_index.errors import DeviceError, InputError, ShortlistError
from shortlist_index.store.releases import ReleaseStore
from tests.servers import demo_home, serving
from tests.shops import fan, ids, import_release

KEY = "open sesame"
ODD_IDS = ["a/b", "/", ".", "..", "../x", "a//b/", "100%", "%2F", "a b+c", "q?x=1#y", "é☃", "a\t"]
CALLS = [name for name, member in vars(Calls).items() if isinstance(member, Operation)]


class Awaited:
    """An AsyncClient, called as the others are."""

    def __init__(self, client, runner):
        self.client, self.runner = client, runner

    def __getattr__(self, name):
        return lambda *args, **kwargs: self.runner.run(getattr(self.client, name)(*args, **kwargs))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = demo_home(tmp_path_factory.mktemp("interfaces"))
    with serving(home, SHORTLIST_ADMIN_KEY=KEY, SHORTLIST_READ_KEY="reader") as server:
        server.home, server.headers["Authorization"] = home, f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def interfaces(server):
    backend, recs = FastAPI(), create_app(server.home, 60_000)
    backend.mount("/recs", recs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHORTLIST_ADMIN_KEY", KEY)
        assert recs.engine
    remote = AsyncClient(server.url, KEY)
    mounted = AsyncClient("http://shop.test/recs/", KEY, transport=httpx.ASGITransport(backend))
    with asyncio.Runner() as loop, Client(server.url, KEY) as client:
        with Engine.open(server.home, 60_000) as engine:
            yield {
                "client": client,
                "async": Awaited(remote, loop),
                "engine": engine,
                "mounted": Awaited(mounted, loop),
            }
        loop.run(remote.aclose())
    recs.close()


@pytest.fixture(params=["client", "async", "engine", "mounted"])
def interface(request, interfaces):
    return interfaces[request.param]


def some_requests(count):
    rng = random.Random(0)
    skus = [f"sku-{number:04}" for number in range(1, 300)]
    choices = {
        "user": lambda: f"u{rng.randint(0, 400)}",
        "history": lambda: rng.sample(skus, 3),
        "seed": lambda: rng.choice(skus),
        "k": lambda: rng.choice([1, 7, 100, 2000]),
        "filter": lambda: {"price": {"$lt": rng.randint(5, 90)}},
        "exclude": lambda: rng.sample(skus, 40),
        "exclude_seen": lambda: rng.choice([False, ["purchase"]]),
        "sources": lambda: rng.sample(["ann", "related", "popular"], rng.randint(1, 3)),
        "fields": lambda: ["title", "tags", "added"],
    }
    return [{n: draw() for n, draw in choices.items() if rng.random() < 0.5} for _ in range(count)]


def lasting(answer):
    return msgspec.structs.replace(answer, request_id="", took_ms=0)


def test_every_interface_gives_the_same_answer(server, interfaces):
    for request in some_requests(40):
        sent = schema.parse(server.post("/v1/retrieve", json=request).content, schema.Answer)
        for name, interface in interfaces.items():
            assert lasting(interface.retrieve(**request)) == lasting(sent), (name, request)


def test_scores_of_any_size_are_the_same_in_process_as_over_http(interfaces):
    width = interfaces["engine"].view.items.width
    for scale in (0, 1e-9, 1e-3, -1, 40, 1e7):
        request = {"vector": [scale] * width, "sources": ["ann"], "k": 300}
        sent, made = (interfaces[name].retrieve(**request) for name in ("client", "engine"))
        assert made.items == sent.items, scale


def test_a_batch_and_many_threads_answer_as_single_requests_do(interfaces):
    engine, requests = interfaces["engine"], some_requests(150)
    alone = [engine.retrieve(**request) for request in requests]
    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(lambda request: ids(engine.retrieve(**request)), requests)] == [
            *map(ids, alone)
        ]
    for together, answer in zip(engine.retrieve_batch(iter(requests)), alone, strict=True):
        # A matrix product rounds its last digit by the size of the batch.
        scores = [item.score for item in answer.items]
        assert [item.score for item in together.items] == pytest.approx(scores, abs=1e-4)
        assert (together.flags, ids(together)[:3]) == (answer.flags, ids(answer)[:3])
    for bad in ({"k": 0}, {"filter": {"colour": "red"}}):
        with pytest.raises(InputError, match=r"requests\[70\]"):
            engine.retrieve_batch([*requests[:70], bad])


def test_writes_come_back_under_any_id(interface):
    moment = datetime(2026, 1, 2, tzinfo=UTC)
    interface.put_items(
        {"id": odd_id, "fields": {"title": odd_id, "added": moment}} for odd_id in ODD_IDS
    )
    interface.put_users([{"id": odd_id, "fields": {"nick": odd_id}} for odd_id in [*ODD_IDS, "7"]])
    now = datetime.now(UTC)  # Another interface has erased these users already.
    assert (
        interface.add_events(
            {"user": odd_id, "item": odd_id, "time": now} for odd_id in ODD_IDS
        ).accepted
        == 12
    )
    assert interface.get_user(7).id == "7"
    for name in ODD_IDS:
        item = writes.ItemRecord(name, {"title": name, "added": "2026-01-02T00:00:00Z"}, True)
        assert interface.get_item(name) == item
        assert interface.get_user(name).history == [writes.PastEvent(name, "event", now)]
        interface.delete_item(name), interface.erase_user(name)
        for get in (interface.get_item, interface.get_user):
            with pytest.raises(NotFoundError):
                get(name)


def test_arrays_are_taken_for_lists(server, interface):
    vector = np.load(server.home / "releases/demo/vectors.npy")[0]
    seen = np.array(["sku-0001", "sku-0002"])
    plain = interface.retrieve(vector=vector.tolist(), exclude=seen.tolist(), k=5)
    assert interface.retrieve(vector=vector, exclude=seen, k=np.int64(5)).items == plain.items
    assert interface.status().release == "demo" and len(interface.sample(3).users) == 3


@pytest.mark.parametrize("bad", [{"k": 0}, {"usr": 1}, {"filter": {"x": 1}}, {"user": object()}])
def test_every_interface_gives_the_same_error(interfaces, bad):
    details = set()
    for interface in interfaces.values():
        with pytest.raises(InputError) as raised:
            interface.retrieve(**bad)
        details.add(raised.value.detail)
    assert len(details) == 1


def test_an_error_carries_what_the_server_said(server):
    with Client(server.url, "reader\n") as reader, Client(server.url) as stranger:
        for call, kind, status, words in [
            (lambda: reader.retrieve(k=0), InputError, 422, "`k`"),
            (reader.status, shortlist.AccessError, 403, "SHORTLIST_ADMIN_KEY"),
            (stranger.retrieve, shortlist.AccessError, 401, "SHORTLIST_READ_KEY"),
        ]:
            with pytest.raises(kind) as raised:
                call()
            error = raised.value
            assert error.status == status and words in error.detail and error.request_id


@pytest.mark.parametrize(
    "name", ["Request", "AudienceRequest", "Event", "ItemChange", "UserChange"]
)
def test_the_typed_arguments_keep_in_step_with_the_schema(name):
    body = (vars(schema) | vars(audience) | vars(writes))[name]
    typed, fields = getattr(arguments, name), msgspec.structs.fields(body)
    assert [*get_type_hints(typed)] == [field.name for field in fields]
    assert typed.__required_keys__ == {field.name for field in fields if field.required}


@pytest.mark.parametrize("name", sorted(set(CALLS) - {"status"}))
def test_the_engine_takes_what_the_client_takes(name):
    ours, theirs = (
        inspect.signature(getattr(owner, name)).parameters for owner in (Engine, Client)
    )
    assert ours == theirs


def test_a_closed_engine_says_so_and_lets_its_release_go(tmp_path):
    home = import_release(tmp_path / "home", "abc", fan(3), (), "--name", "first")
    store = ReleaseStore(home)
    with Engine.open(home) as engine:
        assert ids(engine.retrieve(seed="a")) == ["b", "c"]
    for name in ("second", "third"):
        import_release(home, "abc", fan(3), (), "--name", name)
    assert store.prune(["first"]) == ["first"]
    engine.close()
    for call in (engine.retrieve, engine.status, lambda: engine.add_events([])):
        with pytest.raises(ShortlistError, match="closed"):
            call()


def test_a_device_that_is_missing_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pytest.raises(DeviceError, match="install-gpu"):
        Engine.open(tmp_path, device="cuda")
    with pytest.raises(InputError, match="auto, cpu or cuda"):
        Engine.open(tmp_path, device="gpu")
    with Engine.open(demo_home(tmp_path), device="auto") as engine:
        assert engine.status().device == "cpu"


def test_the_client_loads_no_search_library_and_every_export_is_there():
    script = "import sys; from shortlist import AsyncClient, Client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "httpx" in loaded
    assert not {"numpy", "faiss", "onnxruntime", "fastapi", "pyarrow"} & {*loaded}
    assert [getattr(shortlist, name).__name__ for name in shortlist.__all__] == shortlist.__all__
