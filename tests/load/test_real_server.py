import json
import os
import shutil
import sys
from functools import partial

import pytest

from benchmarks.harness import workload, wrk
from benchmarks.harness.processes import serve_command, serving
from benchmarks.harness.recall import GroundTruth
from benchmarks.harness.releases import import_release
from benchmarks.overload.client import arrivals, offer
from benchmarks.serve import served_recall

USERS = 50


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return workload.generate(tmp_path_factory.mktemp("workload"), 1_000, seed=0, users=USERS)


@pytest.fixture(scope="module")
def server(small, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    import_release(home, small)
    command = serve_command(home, "--budget-ms=30000")
    with serving(command) as running:
        yield running


@pytest.fixture
def load(cli, server):
    return partial(cli, "load", server.api.url, "--rate=100", "--seconds=0.2")


def test_load_passes_within_the_servers_own_budget(load):
    result = load("--json")
    report = json.loads(result.out)
    assert result.status == 0
    assert (report["requests"], report["errors"], report["budget_ms"]) == (20, {}, 30_000)


def test_load_writes_when_asked_and_draws_a_page(load, server, tmp_path):
    result = load("--writes=0.7", "--html", tmp_path / "load.html")
    assert (result.status, "write" in result.out) == (0, True)
    assert server.api.get("/v1/status", dict)["journal"]["position"] > 0
    page, release = (
        (tmp_path / "load.html").read_text(),
        server.api.get("/v1/status", dict)["release"],
    )
    assert f"Release {release}" in page and ">budget</text>" in page


def test_load_refuses_a_page_that_it_cannot_write_before_it_sends_anything(load, server, tmp_path):
    position = server.api.get("/v1/status", dict)["journal"]["position"]
    result = load("--writes=0.7", "--html", tmp_path / "missing" / "load.html")
    assert (result.status, "Cannot write the report" in result.err) == (2, True)
    assert server.api.get("/v1/status", dict)["journal"]["position"] == position


@pytest.mark.skipif(sys.platform != "linux", reason="needs epoll")
def test_the_overload_client_reads_whole_answers_and_their_statuses(server):
    for k, status in [(900, 200), (0, 422)]:
        calls = offer(server.api.url, arrivals((2000, 0.02)), k, USERS)
        assert calls.outcome.tolist() == [status] * 40


def test_load_exits_with_1_on_a_miss(load):
    result = load("--budget-ms=0.001")
    assert result.status == 1
    assert "over the budget of 0.001 ms" in result.out


def test_a_small_imported_workload_is_served_exactly(small, server):
    assert served_recall(server.api, GroundTruth.of(small, 20), 20) > 0.99


@pytest.mark.skipif(not (shutil.which("wrk") and shutil.which("taskset")), reason="needs wrk")
@pytest.mark.parametrize(("k", "is_refused"), [(10, False), (0, True)])
def test_wrk_reports_refused_requests(server, k, is_refused):
    core = min(os.sched_getaffinity(0))
    timing = wrk.measure(server.api.url, k=k, connections=1, seconds=1, core=core, seed=0)
    assert timing.requests_per_s > 0
    assert (timing.failed > 0) is is_refused
