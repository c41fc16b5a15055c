"""Serving on a GPU: the same answers as on the CPU, whatever is wrong with the GPU."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import numpy as np
import pytest

from shortlist.api.schema import Request
from shortlist.build.pipeline import publish_empty
from shortlist.engine import Engine, Job
from shortlist.gpu import connection, device
from shortlist.retrieval.pipeline import Stopwatch
from shortlist_index.errors import DeviceError
from shortlist_index.search.gpu import may_have_gpu
from shortlist_models.onnx.session import open_session
from tests.devices import GPUS, REAL_GPU, PretendGpu, SimulatedGpu
from tests.servers import demo_home, eventually, has_ended, running
from tests.shops import ids, import_release

pytest.importorskip("numba_cuda")

from shortlist.gpu import executor
from shortlist_index.search import gpu_ivf_pq
from shortlist_index.search.fused_scan import FusedScan

REQUESTS = [
    {"user": f"u{user}", "k": 30, "filter": {"price": {"$lt": 10 + user % 7 * 20}}}
    for user in range(1, 60)
]


@pytest.fixture
def home(tmp_path):
    return demo_home(tmp_path)


@pytest.fixture
def fault(tmp_path):
    return tmp_path / "fault"


def engine_on(gpu, home):
    return Engine.open(home, device=executor.GpuReleases(gpu).load)


def answers_of(engine):
    return [ids(answer) for answer in engine.retrieve_batch(REQUESTS)]


def random_release(home, *options, seed=0, size=2000):
    random = np.random.default_rng(seed)
    vectors = random.normal(size=(20, 16))[np.arange(size) % 20] + random.normal(0, 0.4, (size, 16))
    return import_release(home, map(str, range(size)), vectors, (), *options)


def serving_on_gpu(home, fault, *options, **environment):
    arguments = "serve", "--home", home, *options
    return running(*arguments, module="tests.devices", GPU_FAULT=str(fault), **environment)


def placement(client):
    return client.get("/v1/status").json()["placement"]


@pytest.mark.parametrize("open_gpu", GPUS)
def test_a_gpu_answers_as_the_cpu_does(open_gpu, home):
    on_cpu, on_gpu = Engine.open(home), engine_on(open_gpu(), home)
    on_gpu.view.require_gpu()
    assert answers_of(on_gpu) == answers_of(on_cpu)
    assert on_gpu.retrieve(user="u1", explain=True).explain.search.name == "sweep"
    for engine in (on_cpu, on_gpu):
        engine.delete_item(ids(engine.retrieve(**REQUESTS[0]))[0])
        engine.put_items([{"id": "new", "fields": {"price": 1}}])
    assert answers_of(on_gpu) == answers_of(on_cpu)


@pytest.mark.parametrize("open_gpu", [SimulatedGpu, REAL_GPU])
def test_the_kernels_pass_the_self_check(open_gpu, tmp_path):
    engine = engine_on(open_gpu(), random_release(tmp_path / "home", size=40))
    assert engine.status().placement.search_method == "exact"


@pytest.mark.parametrize("name", ["loses a tile in ten", "ignores filters", "invents rows"])
def test_a_gpu_that_answers_wrongly_fails_its_self_check(home, fault, name, monkeypatch):
    fault.write_text(name)
    monkeypatch.setattr(device, "open_gpu", lambda: PretendGpu(fault=fault))
    monkeypatch.setattr(device, "may_have_gpu", lambda: True)
    engine = Engine.open(home, device="auto")
    assert "failed its self-check" in engine.status().placement.fallback_reason
    assert answers_of(engine) == answers_of(Engine.open(home))
    with pytest.raises(DeviceError, match="failed its self-check"):
        Engine.open(home, device="cuda")


@pytest.mark.parametrize("name", ["error", "hang", "invents rows"])
def test_an_engine_whose_gpu_goes_bad_gives_the_same_answers(home, fault, name):
    engine = engine_on(PretendGpu(fault=fault), home)
    expected = answers_of(engine)
    engine.view._gpu._loaded.patience_seconds = 0.05 if name == "hang" else 60
    fault.write_text(name)
    assert answers_of(engine) == expected
    fault.unlink()
    assert engine.status().device == ("pretend" if name == "invents rows" else "cpu")


@pytest.mark.parametrize(
    ("name", "reason"), [("loses a tile in ten", "failed its self-check"), ("missing", "No GPU")]
)
def test_a_server_that_cannot_trust_its_gpu_says_why_or_exits_2(home, fault, name, reason):
    fault.write_text(name)
    with serving_on_gpu(home, fault, "--workers", 1) as server:
        assert server.ids(**REQUESTS[0]) == answers_of(Engine.open(home))[0]
        assert reason in placement(server)["fallback_reason"]
    options = ["--home", home, "--port", "0", "--workers", "1", "--device", "cuda"]
    result = subprocess.run(
        [sys.executable, "-m", "tests.devices", "serve", *options],
        env=os.environ | {"GPU_FAULT": str(fault)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 2
    assert reason in result.stderr.partition("Error: ")[2]


def test_after_a_cuda_error_the_cpu_answers_until_the_owner_is_replaced(home, fault):
    expected = answers_of(Engine.open(home))[:20]
    with (
        serving_on_gpu(home, fault, "--workers", 2, "--device", "cuda") as server,
        ThreadPoolExecutor(8) as pool,
    ):
        owner, *_ = sorted(server.workers(), key=lambda child: child.create_time())

        def answers():
            return [*pool.map(lambda request: server.ids(**request), REQUESTS[:20])]

        assert answers() == expected
        assert placement(server)["search"] == "pretend"
        assert "shortlist_gpu_fallback 0" in server.get("/metrics").text

        fault.write_text("error")
        assert answers() == expected
        eventually(lambda: has_ended(owner))
        assert "ILLEGAL_ADDRESS" in placement(server)["fallback_reason"]
        assert "shortlist_gpu_fallback 1" in server.get("/metrics").text
        assert server.get("/readyz").status_code == 200

        fault.unlink()
        eventually(lambda: placement(server)["search"] == "pretend", seconds=60)
        explained = server.get("/v1/retrieve?user=u1&explain=true").json()["explain"]
        assert explained["search"]["name"] == "sweep"
        assert answers() == expected


def test_a_frozen_owner_is_killed_so_that_it_can_be_replaced(home, fault, monkeypatch):
    monkeypatch.setattr(connection, "_ANSWER_SECONDS", 0.1)
    with (
        tempfile.TemporaryDirectory() as folder,  # A socket's path must be short.
        serving_on_gpu(home, fault, "--workers", 1, TMPDIR=folder) as server,
    ):
        owner = min(server.workers(), key=lambda child: child.create_time())
        (socket,) = Path(folder).glob("*/gpu.socket")
        remote = connection.RemoteGpuExecutor(socket, fault, home / "releases" / "demo")
        owner.suspend()
        eventually(lambda: owner.status() == "stopped")
        with pytest.raises(DeviceError, match="does not answer"):
            remote.candidates([])
        eventually(lambda: has_ended(owner))
        assert len(server.ids(user="u1", k=5)) == 5


def test_an_empty_release_opens_on_a_gpu(tmp_path):
    publish_empty(tmp_path)
    engine = engine_on(PretendGpu(), tmp_path)
    engine.put_items([{"id": "first"}])
    assert (ids(engine.retrieve()), engine.status().device) == (["first"], "pretend")


def test_a_release_that_fits_alone_goes_live_with_no_failed_request(tmp_path, fault):
    home = random_release(tmp_path / "home", "--name", "old")
    room = executor.SPARE_BYTES + 1.3 * FusedScan.bytes_for(2000, 16)
    with serving_on_gpu(home, fault, "--workers", 1, GPU_ROOM=str(room)) as server:
        assert placement(server)["search"] == "pretend"
        is_done = threading.Event()

        def ask():
            while not is_done.wait(0.01):
                assert len(server.ids(history=["1"], k=5)) == 5

        def is_swapped():
            status = server.get("/v1/status").json()
            return (status["release"], status["placement"].get("search_method")) == ("new", "exact")

        server.ids(history=["1"], k=10_000)  # The slow path holds the old release too.
        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(ask)
            try:
                random_release(home, "--name", "new", seed=1)
                eventually(is_swapped)
            finally:
                is_done.set()
        asking.result()


def test_an_ivf_pq_release_is_searched_by_faiss_and_fits_where_codes_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_ivf_pq, "FAISS_SCRATCH_BYTES", 0)
    home = random_release(tmp_path / "home", "--index", "ivf-pq", size=6000)
    small = PretendGpu(executor.SPARE_BYTES + 1e6)
    for gpu in (PretendGpu(), small):
        assert engine_on(gpu, home).status().placement.search_method == "ivf-pq"
    small.runs_faiss = lambda: False
    engine = engine_on(small, home)
    assert "Use a larger GPU" in engine.status().placement.fallback_reason
    assert len(engine.retrieve(history=["1"], k=20).items) == 20


class _WrongTower:
    def __init__(self, path):
        self._session = open_session(path)

    def run(self, outputs, inputs):
        return [1.01 * self._session.run(outputs, inputs)[0]]


@pytest.mark.parametrize(
    ("opener", "trip_seconds", "place"),
    [(open_session, -1, "pretend"), (open_session, 1, "cpu"), (_WrongTower, -1, "cpu")],
)
def test_the_tower_runs_on_the_gpu_only_if_it_is_right_and_faster(
    home, monkeypatch, opener, trip_seconds, place
):
    monkeypatch.setattr(executor, "open_cuda_session", opener)
    monkeypatch.setattr(executor, "_TRIP_SECONDS", trip_seconds)
    engine, expected = engine_on(PretendGpu(), home), answers_of(Engine.open(home))
    assert engine.view.placement.tower == place
    assert answers_of(engine) == expected
    engine.view._gpu._loaded._tower = None  # From now on it fails.
    assert answers_of(engine) == expected


def test_cuda_with_no_gpu_exits_2_and_says_what_is_missing(home, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    options = ["--home", home, "--port", "0", "--device", "cuda"]
    command = [sys.executable, "-m", "shortlist", "serve", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr[:23]) == (2, "Error: No GPU is usable")


@pytest.mark.skipif(may_have_gpu(), reason="This machine has NVIDIA's driver.")
def test_auto_on_a_machine_with_no_driver_imports_nothing_of_cuda(home):
    script = (
        "import sys; from shortlist.engine import Engine; import shortlist.server.app;"
        "placement = Engine.open(sys.argv[1], device='auto').status().placement;"
        "print(placement.fallback_reason, {'cuda', 'numba.cuda'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, home]) == b"None set()\n"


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
