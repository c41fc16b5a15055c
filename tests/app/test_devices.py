"""Serving on a device: the same answers as on the CPU, and clear refusals."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np
import pytest

from shortlist.api.schema import Request
from shortlist.engine import Engine, Job
from shortlist.gpu import executor
from shortlist.retrieval.pipeline import Stopwatch
from shortlist_index.errors import DeviceError
from shortlist_models.onnx.session import open_session
from tests.devices import BACKENDS, pretend_gpu
from tests.servers import demo_home, running
from tests.shops import ids, import_release

REQUESTS = [
    {"user": f"u{user}", "k": 30, "filter": {"price": {"$lt": 10 + user % 7 * 20}}}
    for user in range(1, 60)
]


@pytest.mark.parametrize("open_backend", BACKENDS)
def test_a_device_answers_as_the_cpu_does(open_backend, tmp_path):
    home = demo_home(tmp_path)
    on_cpu, on_device = (
        Engine.open(home, device=device) for device in (None, device_on(open_backend()))
    )
    for request in REQUESTS:
        assert ids(on_device.retrieve(**request)) == ids(on_cpu.retrieve(**request))
    assert on_device.retrieve(user="u1", explain=True).explain.search.name == "sweep"


def device_on(backend):
    return partial(executor.GpuExecutor, backend)


def test_workers_share_one_device_process_and_say_so(tmp_path):
    home = demo_home(tmp_path)
    expected = [ids(Engine.open(home).retrieve(**request)) for request in REQUESTS[:20]]
    with running(home, module="tests.devices") as server, ThreadPoolExecutor(8) as pool:
        assert [*pool.map(lambda request: server.ids(**request), REQUESTS[:20])] == expected
        placement = server.get("/v1/status").json()["placement"]
        assert (placement["search"], placement["search_method"]) == ("numpy-fp16", "exact")

        owner = min(server.workers(), key=lambda worker: worker.create_time())
        owner.kill()
        assert server.process.wait(30) != 0


@pytest.mark.parametrize(("trip_seconds", "place"), [(-1, "numpy-fp16"), (1, "cpu")])
def test_the_tower_runs_where_it_measures_faster(tmp_path, monkeypatch, trip_seconds, place):
    monkeypatch.setattr(executor, "open_cuda_session", open_session)
    monkeypatch.setattr(executor, "_TRIP_SECONDS", trip_seconds)
    home = demo_home(tmp_path)
    engine = Engine.open(home, device=device_on(pretend_gpu()))
    assert engine.view.placement.tower == place
    assert engine.retrieve(user="u1").items == Engine.open(home).retrieve(user="u1").items


def test_a_release_that_does_not_fit_is_refused_at_load(tmp_path):
    full = replace(pretend_gpu(), free_bytes=lambda: 1000)
    with pytest.raises(DeviceError, match=r"GB on the GPU, and 0\.0 GB are free"):
        Engine.open(demo_home(tmp_path), device=device_on(full))


def test_cuda_with_no_gpu_exits_2_and_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    options = ["--home", demo_home(tmp_path), "--port", "0", "--device", "cuda"]
    command = [sys.executable, "-m", "shortlist", "serve", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr[:11]) == (2, "Error: CuPy")


def test_on_a_cpu_an_exact_batch_takes_one_matrix_product_and_gives_the_same_answers(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(6000, 16))
    engine = Engine.open(import_release(tmp_path / "home", map(str, range(6000)), vectors))
    batch = [Request(history=[str(row)], k=20, explain=True) for row in range(12)]
    outcomes = engine.answer([Job(request, perf_counter()) for request in batch], Stopwatch())
    for request, outcome in zip(batch, outcomes, strict=True):
        answer = json.loads(outcome.body)
        alone = engine.retrieve(history=request.history, k=20, explain=True)
        assert (answer["explain"]["search"]["name"], alone.explain.search.name) == ("sweep", "scan")
        assert [item["id"] for item in answer["items"]] == ids(alone)
