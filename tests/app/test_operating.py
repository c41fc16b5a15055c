"""Budgets, overload, telemetry, keys and limits, on running servers."""

import json
import signal
import socket
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from time import perf_counter, sleep

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from shortlist.api.schema import Request
from shortlist.engine import Engine, Job
from shortlist.retrieval.pipeline import Stopwatch
from tests.servers import demo_home, eventually, serving
from tests.shops import ids, import_release

GET = b"GET /v1/retrieve?user=u1&k=500 HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(demo_home(tmp_path_factory.mktemp("demo")), "--budget-ms", "20") as server:
        yield server


def connect(server):
    return socket.create_connection((server.base_url.host, server.base_url.port), timeout=30)


def read_answer(connection, reader=None):
    reader = reader or connection.makefile("rb")
    status = int(reader.readline().split()[1])
    headers = dict(line.decode().strip().split(": ", 1) for line in iter(reader.readline, b"\r\n"))
    return status, headers, json.loads(reader.read(int(headers["content-length"])))


def while_stopped(server, count):
    """The answers to requests that all arrived while the worker could not run."""
    (worker,) = server.workers()
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(server)) for _ in range(count)]
        for connection in connections:
            connection.sendall(GET)
            read_answer(connection)
        worker.suspend()
        for connection in connections:
            connection.sendall(GET)
        stopped = perf_counter()
        eventually(lambda: perf_counter() > stopped + 0.1)
        worker.resume()
        return [read_answer(connection) for connection in connections]


@pytest.mark.skipif(not hasattr(socket, "TCP_INFO"), reason="Only Linux says when bytes arrived.")
def test_the_clock_starts_when_the_bytes_arrived_and_a_lone_request_is_answered(server):
    ((status, _, answer),) = while_stopped(server, 1)
    assert (status, answer["flags"], len(answer["items"])) == (200, ["degraded"], 500)
    assert answer["took_ms"] > 80


def test_a_burst_past_the_budget_is_partly_refused_and_counted(server):
    before = server.get("/v1/status").json()["latency"]["shed"]
    answers = while_stopped(server, 200)
    statuses = Counter(status for status, _, _ in answers)
    assert statuses.keys() == {200, 503}
    _, headers, problem = next(answer for answer in answers if answer[0] == 503)
    assert (headers["retry-after"], problem["status"]) == ("1", 503)
    assert headers["cache-control"] == "no-store" and headers["date"].endswith("GMT")
    assert server.get("/v1/status").json()["latency"]["shed"] == before + statuses[503]
    assert len(server.ids(user="u1")) == 10


def test_new_connections_that_waited_are_accepted_together_and_so_meet_the_queues_limit(server):
    (worker,) = server.workers()
    with ExitStack() as stack:
        worker.suspend()
        connections = [stack.enter_context(connect(server)) for _ in range(300)]
        for connection in connections:
            connection.sendall(GET)
        worker.resume()
        assert {read_answer(connection)[0] for connection in connections} == {200, 503}


def test_refused_requests_hold_no_place_in_the_queue(server):
    for _ in range(200):
        with connect(server) as connection:
            connection.sendall(GET.replace(b"u1", b"u" * 66_000))
            assert read_answer(connection)[0] == 431
    assert len(server.ids(user="u1")) == 10


@pytest.mark.parametrize(
    ("spent", "sources"),
    [(0, "ann popular related trending"), (0.4, "ann related"), (0.9, "ann")],
)
def test_work_is_cut_in_steps_but_never_eligibility_or_count(tmp_path, spent, sources):
    engine = Engine.open(demo_home(tmp_path))
    engine.delete_item(ids(engine.retrieve(user="u1"))[0])
    fields = {"user": "u1", "k": 1000, "filter": {"price": {"$lt": 90}}, "budget_ms": 50_000}
    job = Job(Request(**fields), perf_counter() - 50 * spent, may_degrade=True)
    answer = json.loads(engine.answer([job], Stopwatch())[0].body)
    assert ("degraded" in answer["flags"], answer["budget_ms"]) == (spent > 0, 50_000)
    assert {item["id"] for item in answer["items"]} == set(ids(engine.retrieve(**fields)))
    assert {name for item in answer["items"] for name in item["sources"]} == set(sources.split())


def test_a_costly_request_holds_up_no_cheap_one(tmp_path):
    items = [{"id": str(row), "price": row / 7} for row in range(20_000)]
    home = import_release(tmp_path / "home", items, np.ones((20_000, 2)), (), "--index", "exact")
    clauses = {"$or": [{"price": {"$lt": number / 1000}} for number in range(10_000)]}
    with serving(home) as server, ThreadPoolExecutor() as pool:
        costly, cheap = pool.submit(server.ids, filter=clauses, k=100), 0
        while not costly.done():
            cheap += len(server.ids(k=1))
        assert (len(costly.result()), cheap > 30) == (70, True)


def test_status_and_metrics_report_what_was_served(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(3000, 16))
    options = "--index", "ivf-sq", "--recall", 0.6
    home = import_release(tmp_path / "home", map(str, range(3000)), vectors, (), *options)
    with serving(home) as server:
        recalls, answered = set(), 0

        def audited():
            nonlocal answered
            answered += len(server.ids(history=[str(answered % 3000)], k=10, sources=["ann"])) // 10
            recalls.add(server.get("/v1/status").json()["latency"]["live_recall"])
            return len(recalls) > 5

        eventually(audited)
        server.get("/v1/retrieve?k=0")
        latency = server.get("/v1/status").json()["latency"]
        families = text_string_to_metric_families(server.get("/metrics").text)
    assert 0.3 < latency["live_recall"] < 0.95
    assert (latency["sources"], latency["share_inside_budget"]) == ({"ann": 1}, 1)
    assert latency["scenarios"]["default"]["count"] == answered
    metrics = {sample.name: sample.value for family in families for sample in family.samples}
    assert metrics["shortlist_request_seconds_count"] == answered
    assert (metrics["shortlist_refused_total"], metrics["shortlist_items"]) == (1, 3000)


def test_each_key_opens_only_its_own_calls_and_logs_hold_none_of_them(tmp_path, capfd):
    keys = {
        f"SHORTLIST_{role.upper()}_KEY": f"{role}-key\n" for role in ("read", "events", "admin")
    }
    calls = [
        ("POST", "/v1/retrieve", {"user": "u1", "history": ["sku-0007"]}),
        ("POST", "/v1/events", {"events": []}),
        ("GET", "/v1/users/u1", None),
        ("GET", "/metrics", None),
    ]
    with serving(demo_home(tmp_path), "--log-requests", **keys) as server:

        def statuses(key):
            headers = {"Authorization": f"Bearer {key}"}
            return [
                server.request(*call[:2], json=call[2], headers=headers).status_code
                for call in calls
            ]

        assert statuses("read-key") == [200, 403, 403, 403]
        assert statuses("events-key") == [403, 200, 403, 403]
        assert statuses("admin-key") == [200] * 4
        assert statuses("admin") == [401] * 4
    log = capfd.readouterr().err
    lines = [json.loads(line) for line in log.splitlines()]
    assert Counter(line["message"] for line in lines) == {"answered": 2, "refused": 10}
    assert all(line["request_id"] for line in lines)
    assert not any(secret in log for secret in ("-key", '"u1', "/u1", "sku-0007"))


def test_limits_are_refused_by_name(server):
    def chunks():
        yield from [b" " * 100_000] * 90

    assert "8 MiB" in server.post("/v1/retrieve", content=chunks()).json()["detail"]
    many = b'{"filter":{"$or":[' + b"[]," * 2_000_000 + b"[]]}}"
    assert "10,000 values" in server.post("/v1/retrieve", content=many).json()["detail"]
    rows = {"events": [{"user": 1, "item": 1}] * 10_001}
    assert "<= 10000" in server.post("/v1/events", json=rows).json()["detail"]
    for head, status in [(b"GET / HTTP/1.1\r\nA: " + b"a" * 70_000, 431), (b"\x16\x03\x01", 400)]:
        with connect(server) as connection:
            connection.sendall(head)
            found, headers, _ = read_answer(connection)
            assert (found, headers["content-type"]) == (status, "application/problem+json")


def test_pipelined_requests_are_answered_in_order(server):
    paths = [b"/v1/retrieve?k=3", b"/readyz", b"/v1/retrieve?k=0", b"/v1/retrieve?k=2"]
    with connect(server) as connection:
        for _ in range(2):
            connection.sendall(b"".join(b"GET %s HTTP/1.1\r\n\r\n" % path for path in paths))
            reader = connection.makefile("rb")
            answers = [read_answer(connection, reader) for _ in paths]
            found = [(status, len(body.get("items", ()))) for status, _, body in answers]
            assert found == [(200, 3), (200, 0), (422, 0), (200, 2)]


def post_of(body, length=None):
    return (
        b"POST /v1/retrieve HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (length or len(body)) + body
    )


def sent_while_stopped(server, connection, data, then_close=False):
    """The worker finds all of it in one read."""
    (worker,) = server.workers()
    worker.suspend()
    try:
        connection.sendall(data)
        if then_close:
            connection.shutdown(socket.SHUT_WR)
    finally:
        worker.resume()
    return connection.makefile("rb")


def test_offers_to_upgrade_are_passed_over_wherever_the_bytes_are_split(server):
    offer = b"\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
    requests = [post_of(b'{"k": 1}'), GET.replace(b"500", b"2"), post_of(b'{"k": 3}')]
    data = b"".join(request.replace(b"\r\n", offer, 1) for request in requests)
    with connect(server) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        reader = connection.makefile("rb")
        for split in range(len(data)):
            connection.sendall(data[:split])
            server.get("/healthz")  # By its answer, the worker has read the first part.
            connection.sendall(data[split:])
            assert [len(read_answer(connection, reader)[2]["items"]) for _ in requests] == [1, 2, 3]
        connection.sendall(b"CONNECT /v1/retrieve HTTP/1.1" + offer + b"\r\n")
        assert read_answer(connection, reader)[0] == 400
    with connect(server) as connection:
        connection.sendall(requests[0].replace(b"\r\n", offer.replace(b": Up", b": close, Up"), 1))
        assert len(read_answer(connection)[2]["items"]) == 1


def test_a_write_that_is_refused_for_the_bytes_after_it_is_not_stored(server):
    write = post_of(b'{"events": [{"user": "junk", "item": "a"}]}').replace(b"retrieve", b"events")
    with connect(server) as connection:
        reader = sent_while_stopped(server, connection, write + b"}}")
        assert read_answer(connection, reader)[0] == 400
    server.post("/v1/events", json={"events": []})
    assert server.get("/v1/users/junk").status_code == 404


def test_a_body_does_not_count_towards_the_next_requests_head(server):
    with connect(server) as connection:
        reader = sent_while_stopped(server, connection, post_of(b" " * 65_000 + b"{}") + GET[:9])
        assert read_answer(connection, reader)[0] == 200
        connection.sendall(GET[9:])
        assert read_answer(connection, reader)[0] == 200


def test_a_caller_that_closes_its_side_gets_its_answers_unless_a_body_is_short(server):
    costly = post_of(b'{"k": 9000}')
    for data, statuses in [(costly, [200]), (costly + GET, [200, 200]), (post_of(b"{}", 9), [])]:
        with connect(server) as connection:
            reader = sent_while_stopped(server, connection, data, then_close=True)
            assert [read_answer(connection, reader)[0] for _ in statuses] == statuses
            assert reader.read() == b""


def test_a_pipeline_past_the_limit_ends_its_connection(server):
    with connect(server) as connection, suppress(ConnectionResetError):
        reader = sent_while_stopped(server, connection, b"GET /readyz HTTP/1.1\r\n\r\n" * 1100)
        assert reader.read() == b""
    assert len(server.ids(user="u1")) == 10


def test_a_caller_that_stalls_in_sending_or_in_reading_is_given_up_on(server):
    (worker,) = server.workers()
    large = post_of(json.dumps({"k": 600, "fields": ["title"]}).encode())
    with connect(server) as sending, connect(server) as reading:
        sending.sendall(post_of(b"{", 9))
        reading.sendall(large * 200)
        port = reading.getsockname()[1]

        def is_held():
            return any(
                connection.raddr and connection.raddr.port == port
                for connection in worker.net_connections()
            )

        assert eventually(is_held)
        started = perf_counter()
        while is_held():  # Asking for more must not buy more time.
            assert perf_counter() < started + 30
            with suppress(ConnectionError):
                reading.sendall(GET)
            assert len(server.ids(user="u1")) == 10
            sleep(0.5)
        assert read_answer(sending)[0] == 408


def test_sigterm_lets_a_request_finish(tmp_path):
    with serving(demo_home(tmp_path)) as server, connect(server) as connection:
        connection.sendall(
            b"POST /v1/retrieve HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{"
        )
        server.ids()
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(0.5)
        connection.sendall(b"}")
        assert read_answer(connection)[0] == 200
        assert server.process.wait(30) == 0
