import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import shortlist_load
from shortlist_index.errors import InputError
from shortlist_load.api import Api
from shortlist_load.queries import sample_calls
from shortlist_load.runner import LoadTest

TRIAL_CALLS = 4
"""One of each kind, before the run."""


def run_load(url, rate, seconds, k, budget_ms, write_share=0):
    return LoadTest.prepare(url, seconds, k, budget_ms, write_share).run(rate)


def test_load_asks_for_the_releases_own_users_with_the_key(stand_in, monkeypatch):
    stand_in.key = "open-sesame"
    monkeypatch.setenv("SHORTLIST_ADMIN_KEY", stand_in.key)
    report = run_load(stand_in.url + "/", rate=200, seconds=0.3, k=7, budget_ms=None)
    assert (report.passed, report.requests, report.budget_ms) == (True, 60, 30_000)
    assert {query.get("user") for query in stand_in.queries} > set(stand_in.users)
    assert {query["k"] for query in stand_in.queries} == {7}


def test_a_backlog_appears_as_latency(stand_in):
    stand_in.service_s = 0.02
    report = run_load(stand_in.url, rate=200, seconds=0.25, k=10, budget_ms=100)
    # 50 answers take at least 1 s, and the last was due at 0.25 s. A closed loop would see 20 ms.
    assert report.latency_ms["p99"] >= 750
    assert report.achieved_rate < 60
    assert not report.passed


def test_refused_requests_are_counted_and_fail_the_run(stand_in):
    stand_in.status_of = lambda number: 503 if number in (10, 11, 12) else 200
    stand_in.flags = ["cold_start", "degraded"]
    report = run_load(stand_in.url, rate=100, seconds=0.2, k=10, budget_ms=None)
    assert (report.passed, report.errors) == (False, {"HTTP 503": 3})
    assert report.degraded == 20


def test_a_server_that_starts_hanging_up_fails_the_run(stand_in):
    stand_in.status_of = lambda number: 200 if number <= TRIAL_CALLS + 1 else None
    report = run_load(stand_in.url, rate=100, seconds=0.1, k=10, budget_ms=None)
    assert (report.passed, report.errors) == (False, {"connection failed": 10})


def test_a_release_without_users_gets_histories_of_its_items(stand_in):
    stand_in.users = []
    queries = [
        call.body for call in sample_calls(Api.from_url(stand_in.url), k=5) if call.kind == "user"
    ]
    assert {tuple(sorted(query["history"])) for query in queries} == {("a", "b", "c")}


def test_the_mix_has_filters_from_shared_values_and_writes_only_when_asked(stand_in):
    calls = sample_calls(Api.from_url(stand_in.url), k=5)
    assert {call.kind for call in calls} == {"user", "filtered", "seed", "cold"}
    filters = {json.dumps(call.body["filter"]) for call in calls if call.kind == "filtered"}
    assert filters == {'{"tags": "new"}', '{"price": {"$lte": 5}}', '{"price": 5}'}
    paths = [call.path for call in sample_calls(Api.from_url(stand_in.url), k=5, write_share=0.3)]
    assert paths.count("/v1/events") / len(paths) == pytest.approx(0.3, abs=0.02)


def test_the_locustfile_runs_under_plain_locust(stand_in, tmp_path):
    locustfile = Path(shortlist_load.__file__).with_name("locustfile.py")
    options = ["--headless", "--json", "--run-time=2", "--rate=20", f"--host={stand_in.url}"]
    command = [sys.executable, "-m", "locust", "-f", locustfile, *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True, timeout=60)
    (statistics,) = json.loads(done.stdout)
    assert (statistics["name"], statistics["num_failures"]) == ("/v1/retrieve", 0)
    assert 0 < statistics["num_requests"] <= len(stand_in.queries)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rate": 0}, "--rate"),
        ({"rate": float("nan")}, "--rate"),
        ({"seconds": float("inf")}, "--seconds"),
        ({"budget_ms": -1}, "--budget-ms"),
        ({"write_share": 1}, "--writes"),
        ({"rate": 0.1}, "0.1 requests"),
        ({"url": "127.0.0.1"}, "not a server's URL"),
    ],
)
def test_unusable_options_are_named(stand_in, change, message):
    options = {"url": stand_in.url, "rate": 10, "seconds": 1, "k": 10, "budget_ms": None}
    with pytest.raises(InputError, match=message):
        run_load(**options | change)


def test_a_missing_key_is_named(stand_in):
    stand_in.key = "open-sesame"
    with pytest.raises(InputError, match="Set SHORTLIST_ADMIN_KEY"):
        run_load(stand_in.url, rate=10, seconds=1, k=10, budget_ms=None)


def test_a_request_that_the_server_refuses_stops_the_run_before_it_starts(stand_in):
    stand_in.status_of = lambda number: 422
    with pytest.raises(InputError, match="answered 422"):
        run_load(stand_in.url, rate=10, seconds=1, k=0, budget_ms=None)
    assert len(stand_in.queries) == 1


def test_an_unreachable_server_is_named():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(InputError, match=f"Cannot reach {url}"):
            run_load(url, rate=10, seconds=1, k=10, budget_ms=None)


def test_a_missing_locust_names_the_extra(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "locust", None)
    with pytest.raises(InputError, match=r"\[load\]"):
        run_load(stand_in.url, rate=10, seconds=1, k=10, budget_ms=None)
