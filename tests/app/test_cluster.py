"""Replicas behind nginx, on one PostgreSQL and one bucket."""

import json
import os
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

import fsspec
import pytest

from benchmarks.harness.processes import free_port
from shortlist_index.store.location import open_store
from tests.conftest import run_cli
from tests.servers import FULL, eventually, serving
from tests.services import PASSWORD, nginx
from tests.shops import fan, import_release

pytestmark = pytest.mark.xdist_group("s3")  # Its server is slow to start, so they share one.

ITEMS = [f"i{number}" for number in range(50)]
KEY = {"Authorization": "Bearer admin-key"}


class Cluster:
    def __init__(self, folder):
        self.folder, self.ports = folder, [free_port() for _ in range(3)]
        self.replicas, self._stacks = {}, {port: ExitStack() for port in self.ports}

    def start(self, port):
        home = self.folder / secrets.token_hex(4)
        server = serving(home, "--port", port, SHORTLIST_ADMIN_KEY="admin-key")
        self.replicas[port] = self._stacks[port].enter_context(server)
        self.replicas[port].headers.update(KEY)

    def stop(self, port):
        self._stacks[port].close()

    def build(self, name, *options):
        import_release(self.folder / "builder", ITEMS, fan(50), (), "--name", name, *options)

    def releases(self, *arguments):
        """From a machine that has nothing in its home folder."""
        return run_cli("releases", *arguments, "--home", self.folder / secrets.token_hex(4))

    def statuses(self):
        return [replica.get("/v1/status").json() for replica in self.replicas.values()]

    def await_release(self, name):
        eventually(lambda: {status["release"] for status in self.statuses()} == {name})


@pytest.fixture(scope="module")
def cluster(postgres, s3, tmp_path_factory):
    stores = {"SHORTLIST_JOURNAL": postgres.new_url(), "SHORTLIST_RELEASES": f"{s3}/cluster"}
    with mock.patch.dict(os.environ, stores), ExitStack() as stack:
        cluster = Cluster(tmp_path_factory.mktemp("cluster"))
        cluster.build("v1")
        for port in cluster.ports:
            stack.callback(cluster.stop, port)
            cluster.start(port)
        cluster.front = stack.enter_context(nginx(cluster.folder, cluster.ports))
        cluster.front.headers.update(KEY)
        yield cluster


def write_then_read(front):
    """A new user sees an item, and must not be offered it. Returns the release that answered."""
    user = secrets.token_hex(8)
    wrote = front.post("/v1/events", json={"events": [{"user": user, "item": "i7", "id": user}]})
    answer = front.post("/v1/retrieve", json={"user": user, "k": 50})
    assert (wrote.status_code, answer.status_code) == (200, 200), (wrote.text, answer.text)
    assert {item["id"] for item in answer.json()["items"]} == {*ITEMS} - {"i7"}
    return answer.json()["release"]


@contextmanager
def under_load(front):
    releases, done = [], threading.Event()

    def call():
        while not done.wait(0.01 if FULL else 0.05):
            releases.append(write_then_read(front))

    with ThreadPoolExecutor(3) as threads:
        callers = [threads.submit(call) for _ in range(3)]
        try:
            yield releases
        finally:
            done.set()
    for caller in callers:
        caller.result()
    print(f"{2 * len(releases)} requests, none failed")


def test_no_replica_reads_stale(cluster):
    with ThreadPoolExecutor(4) as threads:
        [*threads.map(write_then_read, [cluster.front] * (10_000 if FULL else 100))]
    assert all(status["latency"]["count"] for status in cluster.statuses())


def test_a_rolling_restart_and_a_promotion_fail_no_request(cluster):
    cluster.build("v2", "--no-promote")
    with under_load(cluster.front) as releases:
        for port in cluster.ports if FULL else cluster.ports[:1]:
            cluster.stop(port)
            cluster.start(port)
        assert cluster.releases("promote", "v2").status == 0
        cluster.await_release("v2")
        assert cluster.releases("rollback").status == 0
        cluster.await_release("v1")
    assert {*releases} == {"v1", "v2"}


def test_a_release_with_a_file_missing_is_never_served(cluster, s3):
    cluster.build("torn", "--no-promote")
    fsspec.filesystem("s3").rm(f"{s3}/cluster/torn/vectors.npy")
    assert "torn is damaged" in cluster.releases("promote", "torn").err
    assert cluster.releases("verify").status == 1

    open_store(cluster.folder / "careless").promote("torn")
    eventually(
        lambda: all("damaged" in (status["load_error"] or "") for status in cluster.statuses())
    )
    assert write_then_read(cluster.front) == "v1"
    assert cluster.releases("rollback").status == 0
    assert "torn" in cluster.releases("prune").out
    listed = json.loads(cluster.releases("list", "--json").out)
    assert [(release["id"], release["state"]) for release in listed] == [("v1", "live")]


def test_a_reindex_on_another_machine_takes_in_the_journal(cluster):
    write_then_read(cluster.front)
    assert cluster.releases("reindex").status == 0
    eventually(lambda: all(status["journal"]["absorbed"] for status in cluster.statuses()))


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
def test_without_postgresql_calls_get_503_and_then_recover(cluster, postgres, outage):
    """Times are printed, and held to their aims, only in a full run."""
    front, slowest = cluster.front, {}
    calls = [("GET", "/v1/retrieve?user=u", None, 503), ("GET", "/v1/users/u", None, 503)]
    calls += [("GET", path, None, 200) for path in ("/readyz", "/healthz", "/v1/status")]
    if FULL or outage == "stopped":
        calls += [("POST", "/v1/events", {"events": [{"user": "u", "item": "i1"}]}, 503)]

    def call(method, path, body, expected):
        while True:
            response = front.request(method, path, json=body)
            assert response.status_code == expected and PASSWORD not in response.text
            assert expected == 200 or response.headers["Retry-After"]
            slowest[path] = max(slowest.get(path, 0), response.elapsed.total_seconds())
            if time.monotonic() > end:
                return
            time.sleep(0.05)

    with getattr(postgres, outage)(), ThreadPoolExecutor(len(calls)) as threads:
        end = time.monotonic() + (30 if FULL else 0.3)
        [*threads.map(call, *zip(*calls, strict=True))]
    back = time.monotonic()
    event = {"events": [{"user": "other", "item": "i1"}]}
    for replica in cluster.replicas.values():
        eventually(lambda server=replica: server.post("/v1/events", json=event).status_code == 200)
        eventually(lambda server=replica: server.get("/v1/retrieve").status_code == 200)
    recovery = time.monotonic() - back
    assert front.get("/v1/users/u").status_code == 404  # No refused write was applied.
    print(f"Slowest answers, in seconds: {slowest}. Recovery took {recovery:.2f}.")
    assert not FULL or (slowest["/v1/retrieve?user=u"] < 1 and recovery < 5)
