"""The HTTP server: requests, errors, keys and workers."""

import json
import os
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from benchmarks.harness.processes import free_port
from shortlist.server.supervisor import usable_cores
from tests.servers import demo_home, eventually, has_ended, running, serving, workers_of


@pytest.fixture(scope="module")
def server():
    with running("demo") as server:
        yield server


def assert_problem(response, status, cause):
    assert response.status_code == response.json()["status"] == status
    assert response.headers["content-type"] == "application/problem+json"
    assert cause in response.json()["detail"]


@pytest.mark.parametrize(("user", "taste"), [("u1", "running"), ("u2", "baking")])
def test_the_demo_knows_its_users_tastes(server, user, taste):
    answer = server.get("/v1/retrieve", params={"user": user, "k": 5, "fields": "tags"}).json()
    assert [item["fields"]["tags"][0] for item in answer["items"]] == [taste] * 5


def test_get_and_post_take_the_same_fields(server):
    request = {
        "user": "u1",
        "k": 7,
        "history": ["sku-0001", "sku-0002"],
        "seed": "sku-0003",
        "exclude_seen": ["purchase", "cart"],
        "sources": ["ann", "related"],
        "fields": ["title", "price"],
        "filter": {"price": {"$lte": 80}},
    }
    by_get = server.get("/v1/retrieve", params=request | {"filter": json.dumps(request["filter"])})
    assert by_get.json()["items"] == server.post("/v1/retrieve", json=request).json()["items"]
    assert len(by_get.json()["items"]) == 7


def test_bad_requests_get_problem_details(server):
    assert_problem(server.post("/v1/retrieve", content=b"{"), 422, "not valid JSON")
    assert_problem(server.post("/v1/retrieve", content=b'{"user":"\xff"}'), 422, "not valid JSON")
    deep = b'{"filter":' + b'{"$not":' * 100_000
    assert_problem(server.post("/v1/retrieve", content=deep), 422, "depth 16")
    assert_problem(server.post("/v1/retrieve?k=3"), 422, "in the body")
    assert_problem(server.get("/v1/retrieve?k=many"), 422, "`k`")
    assert_problem(server.get("/v1/retrieve?k=1&k=2"), 422, "given 2 times")
    assert_problem(server.get("/v1/retrieve?filter=shoes"), 422, "must be JSON")
    assert_problem(server.get("/v1/retrieve?vector=" + "nan," * 63 + "1"), 422, "`vector`")
    twice = b'{"filter": {"price": {"$gt": 5}, "price": {"$lt": 9}}}'
    assert_problem(server.post("/v1/retrieve", content=twice), 422, "`price` is given 2 times")
    assert_problem(server.get('/v1/retrieve?filter={"id":"a","id":"b"}'), 422, "given 2 times")
    assert_problem(server.get("/v1/sample?count=1&count=2"), 422, "given 2 times")
    assert_problem(server.get("/v1/status?second=5"), 422, "`seconds`")
    assert_problem(server.get("/v1/sample?count=0"), 422, "`count`")
    assert_problem(server.put("/v1/retrieve"), 405, "POST or GET")
    assert_problem(server.get("/v2"), 404, "Not Found")


def test_a_body_past_the_limit_is_refused_before_it_is_sent(server):
    with socket.create_connection((server.base_url.host, server.base_url.port)) as connection:
        head = b"POST /v1/retrieve HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000000\r\n\r\n"
        connection.sendall(head)
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    "header",
    [
        {"Host": "shop.example"},
        {"Origin": "https://shop.example"},
        {"X-Forwarded-For": "a"},
        {"X-Forwarded-Proto": "https"},
        {"Via": "1.1 proxy"},
    ],
)
def test_with_no_key_only_local_callers_are_served(server, header):
    assert_problem(server.get("/v1/retrieve", headers=header), 403, "SHORTLIST_ADMIN_KEY")
    assert server.get("/readyz", headers=header).status_code == 200


def test_the_openapi_document_describes_retrieve(server):
    document = server.get("/openapi.json").json()
    assert document["paths"]["/v1/retrieve"].keys() == {"get", "post"}
    assert (
        document["components"]["schemas"]["Request"]["properties"]["k"]["anyOf"][0]["maximum"]
        == 10_000
    )
    assert server.get("/docs").status_code == 200


def test_a_key_is_required_once_it_is_set(tmp_path):
    with serving(demo_home(tmp_path), SHORTLIST_ADMIN_KEY="secret") as server:
        for path in ("/v1/retrieve", "/v1/status", "/v1/sample"):
            assert_problem(server.get(path), 401, "Bearer")
            assert_problem(server.get(path, headers={"Authorization": "Bearer s"}), 401, "Bearer")
            assert server.get(path, headers={"Authorization": "Bearer secret"}).status_code == 200
        assert server.get("/healthz").status_code == 200


def test_workers_share_one_status_come_back_and_end_with_their_parent(tmp_path):
    with serving(demo_home(tmp_path), "--budget-ms", "0.01", workers=2) as server:
        for _ in range(30):  # Each on a new connection, so that both workers get some.
            server.get("/v1/retrieve?user=u1", headers={"Connection": "close"})
        latency = server.get("/v1/status").json()["latency"]
        assert (latency["count"], latency["within_budget"]) == (30, False)
        assert latency["stages"]["search"]["p50_ms"] < latency["p50_ms"] <= latency["p99_ms"]

        killed = server.workers()[0]
        killed.kill()
        eventually(lambda: len(set(server.workers()) - {killed}) == 2)
        assert httpx.get(f"{server.url}/v1/retrieve", trust_env=False).status_code == 200

        workers = server.workers()
        server.process.kill()
        eventually(lambda: all(map(has_ended, workers)))


def failed_serve(*options):
    command = [sys.executable, "-m", "shortlist", "serve", *map(str, options)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    return result.stderr


def test_serve_refuses_to_start_by_name(server, tmp_path):
    home = demo_home(tmp_path)
    assert "SHORTLIST_ADMIN_KEY" in failed_serve("--home", home, "--host", "0.0.0.0")
    assert "already in use" in failed_serve("--home", home, "--port", server.base_url.port)
    assert "no live release" in failed_serve("--home", tmp_path / "empty", "--port", 0)
    (tower,) = home.glob("releases/*/user_tower.onnx")
    tower.write_bytes(tower.read_bytes()[::-1])
    assert "user_tower.onnx does not match" in failed_serve("--home", home, "--port", 0)


def test_a_port_is_held_from_before_the_first_worker_listens(tmp_path):
    home, port = demo_home(tmp_path), free_port()
    options = ["--home", str(home), "--port", str(port), "--workers", "1"]
    with subprocess.Popen([sys.executable, "-m", "shortlist", "serve", *options]) as first:
        try:
            # Its worker starts once it has the port. Held still, it never gets to listen.
            family = [psutil.Process(first.pid), *eventually(lambda: workers_of(first))]
            for process in family:
                process.suspend()
            try:
                assert "already in use" in failed_serve(*options)
            finally:
                for process in family:
                    process.resume()
        finally:
            first.terminate()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has cgroups.")
@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/system.slice/a.service", {"system.slice/a.service/cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("3:cpuset:/x\n2:cpu,cpuacct:/a\n0::/", {"cpu/a/cpu.cfs_quota_us": "400000"}, 4),
        ("2:cpu,cpuacct:/docker/1f", {"cpu/cpu.cfs_quota_us": "200000"}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_the_cores_are_those_of_the_tightest_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(groups + "\n")
    for name, text in files.items():
        path = tmp_path / "sys/fs/cgroup" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
        path.with_name("cpu.cfs_period_us").write_text("100000\n")
    assert usable_cores(tmp_path) == cores


def test_within_budget_goes_by_each_answers_own_budget(tmp_path):
    home = demo_home(tmp_path)
    (home / "shortlist.toml").write_text("[defaults]\nbudget_ms = 0.001")
    with serving(home) as server:
        server.ids(budget_ms=60_000)
        assert server.get("/v1/status").json()["latency"]["within_budget"]
        server.ids()
        latency = server.get("/v1/status").json()["latency"]
    assert (latency["within_budget"], latency["share_inside_budget"]) == (False, 0.5)
    assert latency["budget_ms"] == 0.001
