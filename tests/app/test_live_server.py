"""Writes and swaps, on a server of two workers."""

import itertools
import resource
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx
import numpy as np
import psutil
import pytest

from shortlist_index.store.releases import ReleaseStore
from tests.servers import FULL, eventually, serving
from tests.shops import fan, import_release

PAIRS, SWAPS = (10_000, 50) if FULL else (300, 4)
ITEMS = [{"id": f"i{row}", "price": row} for row in range(50)]
EVENTS = [(f"u{row}", f"i{row}", "view", 1704067200 + row) for row in range(50)]
VECTORS = {"v1": fan(50), "v2": 2 * fan(50)[::-1], "v3": 3 * fan(50)}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It steers Linux's processes.")


def build(home, name):
    items = [item | {"built": name} for item in ITEMS]
    import_release(home, items, VECTORS[name], EVENTS, "--name", name, "--no-promote")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("live") / "home"
    for name in ("v1", "v2"):
        build(home, name)
    ReleaseStore(home).promote("v1")
    return home


@pytest.fixture(scope="module")
def server(home):
    with serving(home, workers=2) as server:
        yield server


@pytest.fixture
def clients(server):
    """One for each worker."""
    clients = server.connections()
    yield clients
    for client in clients:
        client.close()


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def found(client, **request):
    return [item["id"] for item in ok(client.post("/v1/retrieve", json=request))["items"]]


def post(client, *pairs):
    return client.post("/v1/events", json={"events": [{"user": u, "item": i} for u, i in pairs]})


def all_show(clients, key, condition):
    eventually(lambda: all(condition(ok(client.get("/v1/status"))[key]) for client in clients))


def all_serve(clients, release):
    all_show(clients, "release", lambda served: served == release)


@pytest.mark.parametrize("id", ["a/b", "007", "a b?c#d%2F", "i1\n", "日本語"])
def test_any_id_can_be_put_read_and_deleted(server, id):
    item, user = (f"/v1/{kind}/{quote(id, safe='')}" for kind in ("items", "users"))
    ok(server.put("/v1/items", json={"items": [{"id": id, "fields": {"price": 1}}]}))
    ok(post(server, (id, id)))
    assert ok(server.get(item)) == {"id": id, "fields": {"price": 1}, "has_vector": False}
    assert [event["item"] for event in ok(server.get(user))["history"]] == [id]
    for path in (item, user):
        ok(server.delete(path))
        assert server.get(path).status_code == 404
    ok(server.get("/v1/items/i1"))


@pytest.mark.parametrize(
    ("call", "body", "cause"),
    [
        ("POST /v1/events", "", "JSON"),
        ("POST /v1/events", '{"events": [{"user": "u"}]}', "`item`"),
        ("POST /v1/events", '{"events": [{"user": "u\\u0000", "item": 1}]}', "NUL"),
        ("POST /v1/events", '{"events": [{"user": 1, "item": 1, "type": " "}]}', "type"),
        ("POST /v1/events", '{"events": [{"user": 1, "item": 1, "time": -1e308}]}', "time"),
        ("POST /v1/events", '{"events": [' + '{"user": 1, "item": 1},' * 10_000 + "{}]}", "10000"),
        ("PUT /v1/items", '{"items": [{"id": "n", "vector": [1e39, 1]}]}', "finite"),
        ("PUT /v1/items", '{"items": [{"id": 1, "fields": {"n": 100000000000000000000}}]}', "n`"),
        ("PUT /v1/items", '{"items": [{"id": 1, "fields": {"n": {}}}]}', "fields"),
        ("PUT /v1/users", '{"users": [{"id": "u", "follows": []}]}', "follows"),
        ("DELETE /v1/users/", "", "empty"),
    ],
    ids=lambda value: value[:60],
)
def test_a_bad_write_is_refused_by_name_and_changes_nothing(server, call, body, cause):
    before = ok(server.get("/v1/status"))["journal"]["position"]
    response = server.request(*call.split(), content=body.replace(",{}]", ',{"user":1,"item":1}]'))
    assert (response.status_code, cause in response.json()["detail"]) == (422, True), response.text
    assert ok(server.get("/v1/status"))["journal"]["position"] == before


def test_the_next_request_to_another_worker_reflects_each_write(clients):
    for pair in range(PAIRS):
        writer, reader = clients[pair % 2], clients[1 - pair % 2]
        user, item = f"pair-{pair // 200}", f"i{pair // 5 % 40}"
        just_it = {"filter": {"id": item}}
        match pair % 5:
            case 0:
                assert found(reader, user=user, **just_it) == [item]
                ok(post(writer, (user, item)))
                assert found(reader, user=user, **just_it) == []
            case 1:
                ok(writer.put("/v1/items", json={"items": [{"id": "n", "fields": {"n": pair}}]}))
                assert found(reader, filter={"n": {"$gte": pair}}) == ["n"]
            case 2:
                ok(writer.delete("/v1/items/n"))
                assert found(reader, filter={"id": "n"}) == []
            case 3:
                ok(post(writer, ("visitor", item)))
                ok(writer.put("/v1/users", json={"users": [{"id": "m", "aliases": ["visitor"]}]}))
                assert found(reader, user="m", **just_it) == []
            case 4:
                ok(writer.delete("/v1/users/m"))
                assert found(reader, user="visitor", **just_it) == [item]


def test_swaps_under_load_fail_no_request_mix_no_releases_and_revive_nothing(
    server, clients, home, cli
):
    ok(server.delete("/v1/items/i49"))
    ok(server.delete("/v1/users/u48"))
    is_done, request = threading.Event(), {"vector": [1, 0], "sources": ["ann"], "k": 49}
    request |= {"user": "u48", "fields": ["built"]}

    def keep_reading(client):
        releases = []
        while not is_done.wait(0.002):
            answer = ok(client.post("/v1/retrieve", json=request))
            scores = {item["id"]: item["score"] for item in answer["items"]}
            expected = VECTORS[answer["release"]][:49, 0]
            assert np.allclose([scores[f"i{row}"] for row in range(49)], expected, atol=1e-4)
            assert {item["fields"]["built"] for item in answer["items"]} == {answer["release"]}
            releases.append(answer["release"])
        client.close()
        return releases

    def write():
        for count in itertools.count():
            if is_done.wait(0.01):
                return count
            ok(post(server, ("busy", "i0")))

    with ThreadPoolExecutor() as threads:
        readers, writer = (
            [threads.submit(keep_reading, client) for client in server.connections()],
            threads.submit(write),
        )
        try:
            for _ in range(SWAPS // 2):
                for command, release in [(["promote", "v2"], "v2"), (["rollback"], "v1")]:
                    assert cli("releases", *command, "--home", home).status == 0
                    all_serve(clients, release)
        finally:
            is_done.set()
    assert all({*reader.result()} == {"v1", "v2"} for reader in readers)
    assert len(ok(server.get("/v1/users/busy"))["history"]) == writer.result()


def test_a_release_that_fails_to_load_leaves_the_old_one_serving_until_it_is_repaired(
    clients, home, cli, tmp_path
):
    store = ReleaseStore(home)
    build(home, "v3")
    sound = shutil.copy(store.folder("v3") / "vectors.npy", tmp_path)
    shutil.copy(store.folder("v2") / "vectors.npy", store.folder("v3"))
    assert cli("releases", "verify", "--home", home).status == 1
    assert "checksum" in cli("releases", "promote", "v3", "--home", home).err
    store.promote("v3")
    all_show(clients, "load_error", lambda error: error and "vectors.npy does not match" in error)
    assert all(ok(client.get("/v1/retrieve"))["release"] == "v1" for client in clients)

    shutil.copy(sound, store.folder("v3"))
    assert cli("releases", "promote", "v3", "--home", home).status == 0
    all_serve(clients, "v3")
    all_show(clients, "load_error", lambda error: error is None)

    # A worker that went on mapping a release would keep its bytes on the disk.
    for worker in psutil.Process().children(recursive=True):
        eventually(
            lambda process=worker: (
                not any(f"{home}/releases/v1" in m.path for m in process.memory_maps())
            )
        )
    assert cli("releases", "rollback", "--home", home).status == 0
    all_serve(clients, "v1")


def test_a_full_disk_refuses_writes_keeps_reads_and_needs_no_restart(server, clients):
    def limit_files_to(size):
        for worker in server.workers():
            worker.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    ok(post(server, ("disk", "i1")))
    limit_files_to(4096)
    try:
        for client in clients:
            for refusal in (post(client, ("disk", "i2")), client.delete("/v1/users/disk")):
                assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
            assert found(client, user="disk", filter={"id": {"$in": ["i1", "i2"]}}) == ["i2"]
    finally:
        limit_files_to(resource.RLIM_INFINITY)
    for client, item in zip(clients, ["i3", "i4"], strict=True):
        ok(post(client, ("disk", item)))
    assert [event["item"] for event in ok(server.get("/v1/users/disk"))["history"]] == [
        "i1",
        "i3",
        "i4",
    ]


def test_memory_levels_off_under_events_from_new_users(server, clients):
    def private_mb_after(users):
        for start in users[::2000]:
            ok(
                post(
                    clients[0],
                    *[
                        (f"new-{number}", f"i{number % 40}")
                        for number in range(start, start + 2000)
                    ],
                )
            )
            for client, user in itertools.product(clients, range(start, start + 5)):
                found(client, user=f"new-{user}")
        return (
            np.array([(memory := w.memory_info()).rss - memory.shared for w in server.workers()])
            / 1e6
        )

    halfway = private_mb_after(range(50_000))
    # A dict of these users alone would take 8 MB.
    assert (private_mb_after(range(50_000, 150_000)) - halfway).max() < 5


def test_killing_every_worker_loses_no_acknowledged_event(server):
    acknowledged = []

    def write():
        with pytest.raises(httpx.TransportError):
            for number in range(10_000):
                ok(post(server, *[("killed", number)] * 3))
                acknowledged.append(str(number))

    with ThreadPoolExecutor() as threads:
        writer = threads.submit(write)
        eventually(lambda: len(acknowledged) > 20)
        for worker in server.workers():
            worker.kill()
    writer.result()

    def history():
        try:
            return [event["item"] for event in ok(server.get("/v1/users/killed"))["history"]]
        except httpx.TransportError:
            return None

    whole = [item_id for item_id in [*acknowledged, str(len(acknowledged))] for _ in range(3)]
    assert eventually(history) in (whole, whole[:-3])
