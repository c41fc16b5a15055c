"""The GPU's scan against brute force: in the simulator, in NumPy, and on a GPU if there is one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.search.batched_exact import SearchRequest
from tests.devices import GPUS, REAL_GPU, PretendGpu, SimulatedGpu

pytest.importorskip("numba_cuda")

from shortlist_index.kernels import gpu_scan
from shortlist_index.search import fused_scan
from shortlist_index.search.fused_scan import SAMPLE_STRIDE, FusedScan

OWN_SOURCE = [pytest.param(SimulatedGpu, id="simulator"), REAL_GPU]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def requests_for(queries, counts, masks):
    return [
        SearchRequest(query, count, Bitmap.of(mask))
        for query, count, mask in zip(queries, counts, masks, strict=True)
    ]


def assert_finds_the_best(scan, vectors, requests):
    """Every row of the true top k is among the candidates, which are allowed and distinct."""
    found = scan.candidates(requests)
    for (query, count, allowed), rows in zip(requests, found, strict=True):
        assert allowed.holds(rows).all()
        assert len(set(rows.tolist())) == len(rows) >= min(count, allowed.count)
        scores = vectors.astype(float) @ query
        best = np.sort(scores[allowed.rows()])[::-1][:count]
        np.testing.assert_array_equal(np.sort(scores[rows])[::-1][:count], best)
    return found


@pytest.mark.parametrize("open_gpu", OWN_SOURCE)
@pytest.mark.parametrize(
    ("size", "width", "batch"), [(1, 1, 1), (15, 33, 9), (16, 32, 8), (65, 128, 3), (700, 5, 17)]
)
def test_the_kernels_take_ragged_sizes_and_any_filter(open_gpu, size, width, batch):
    random, vectors = np.random.default_rng(size), normal(size, width)
    masks = [random.random(size) < (1, 0.4, 0, 0.02)[query % 4] for query in range(batch)]
    requests = requests_for(normal(batch, width, seed=1), random.integers(1, 9, batch), masks)
    found = assert_finds_the_best(FusedScan(vectors, open_gpu()), vectors, requests)
    assert max(map(len, found)) < 20


@pytest.mark.parametrize("open_gpu", [lambda: SimulatedGpu(grid=(3, 64)), REAL_GPU])
def test_the_kernels_write_what_plain_numpy_does(open_gpu, monkeypatch):
    """With several blocks and warps. It is also what lets other tests rely on the pretend GPU."""
    monkeypatch.setattr(fused_scan, "SAMPLE_STRIDE", 3)
    vectors, outputs = normal(200, 40), []
    masks = [np.arange(200) % (1 + query % 3) == 0 for query in range(10)]
    for gpu in (open_gpu(), PretendGpu()):
        scan = FusedScan(vectors, gpu)
        attempts = [fused_scan._Attempt(query, 200, query % 5, 300.0) for query in range(10)]
        codes, _ = scan._quantizer.queries(normal(10, 40, seed=1))
        parts = scan._run(attempts, codes, [*map(Bitmap.of, masks)], 200)
        outputs.append(
            [(part[1], {*zip(part[2:], part[202:][: part[0]], strict=False)}) for part in parts]
        )
    assert outputs[0] == outputs[1]
    assert all(0 < len(hits) < 100 for _, hits in outputs[0])


@pytest.mark.parametrize("open_gpu", OWN_SOURCE)
def test_the_kernels_find_ten_thousand_rows(open_gpu):
    vectors = normal(15_000, 4)
    requests = requests_for(normal(1, 4, seed=1), [10_000], [np.ones(15_000, bool)])
    (rows,) = assert_finds_the_best(FusedScan(vectors, open_gpu()), vectors, requests)
    assert len(rows) < 11_000


@pytest.mark.parametrize("open_gpu", OWN_SOURCE)
@pytest.mark.parametrize("trouble", ["overflow", "shortfall", "ties"])
def test_a_misleading_sample_costs_only_another_pass(open_gpu, trouble, monkeypatch):
    vectors = normal(2000, 2) * (trouble != "ties")
    vectors[::SAMPLE_STRIDE, 0] += {"overflow": -9, "shortfall": 9, "ties": 0}[trouble]
    scan, passes = FusedScan(vectors, open_gpu()), []
    run = scan._run
    monkeypatch.setattr(
        scan, "_run", lambda batch, *rest: passes.append(batch) or run(batch, *rest)
    )
    masks = [np.ones(2000, bool), np.arange(2000) < 50]  # The second lies next in the buffer.
    assert_finds_the_best(scan, vectors, requests_for(np.eye(2, dtype="f"), [40, 40], masks))
    assert [len(batch) for batch in passes] == [2, 1]


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (9, 0)])
def test_the_kernels_compile_to_machine_code_that_keeps_a_tile_in_registers(capability):
    from cuda.core import Linker, LinkerOptions, ObjectCode
    from numba import cuda

    scan = gpu_scan.scan_kernel(4, gpu_scan.tensor_core_multiply(capability))
    for kernel, signature, multiplies in [
        (scan, gpu_scan.SCAN_SIGNATURE, 4 if capability >= (8, 0) else 16),
        (gpu_scan.choose_thresholds, gpu_scan.THRESHOLDS_SIGNATURE, 0),
    ]:
        ptx, _ = cuda.compile_ptx(kernel, signature, cc=capability)
        assert ptx.count("mma.sync") == multiplies
        assert ".local" not in ptx and ".f64" not in ptx
        options = LinkerOptions(arch="sm_{}{}".format(*capability))
        cubin = Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin")
        assert bytes(cubin.code).startswith(b"\x7fELF")


@pytest.mark.parametrize("open_gpu", GPUS)
@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    size=st.sampled_from([1, 63, 64, 5000, 40_000]),
    scale=st.sampled_from([1e-9, 1, 1e9]),
    shape=st.sampled_from(["plain", "uneven lengths", "uneven columns", "off centre"]),
    counts_and_shares=st.lists(
        st.tuples(st.sampled_from([1, 40, 10_000]), st.sampled_from([0, 0.002, 0.1, 1])),
        min_size=1,
        max_size=20,
    ),
)
def test_a_batch_holds_the_best_rows_of_brute_force(
    open_gpu, size, scale, shape, counts_and_shares
):
    random = np.random.default_rng(size)
    vectors = normal(size, 24) + 30 * (shape == "off centre")
    if shape.startswith("uneven"):
        vectors *= random.lognormal(size=(size, 1) if shape == "uneven lengths" else 24)
    vectors *= scale
    counts, shares = zip(*counts_and_shares, strict=True)
    masks = [random.random(size) < share for share in shares]
    requests = requests_for(scale * normal(len(counts), 24, seed=1), counts, masks)
    assert_finds_the_best(FusedScan(vectors, open_gpu()), vectors, requests)


@pytest.mark.parametrize("open_gpu", GPUS)
def test_a_batch_may_exceed_a_pass_in_queries_hits_and_filters(open_gpu, monkeypatch):
    vectors, random = normal(3000, 8), np.random.default_rng(0)
    counts = [5] * 300 + [10_000] * 130
    for filter_bytes in (1 << 20, 0):
        monkeypatch.setattr(fused_scan, "_FILTER_BYTES", filter_bytes)
        masks = [Bitmap.of(random.random(3000) < 0.5) for _ in range(11)]
        requests = [
            SearchRequest(query, count, masks[random.integers(11)])
            for query, count in zip(normal(430, 8, seed=1), counts, strict=True)
        ]
        assert_finds_the_best(FusedScan(vectors, open_gpu()), vectors, requests)


@pytest.mark.parametrize("open_gpu", GPUS)
def test_a_catalogue_of_ties_is_left_to_the_cpu(open_gpu):
    scan = FusedScan(np.ones((50_000, 2), np.float32), open_gpu())
    (rows,) = scan.candidates(requests_for(normal(1, 2), [5], [np.ones(50_000, bool)]))
    assert not len(rows)


def test_any_batch_is_three_launches_of_the_kernels_compiled_at_load():
    gpu, vectors = PretendGpu(room=1e9), normal(20_000, 16)
    scan, everything = FusedScan(vectors, gpu), Bitmap.of(np.ones(20_000, bool))
    gpu.kernels = gpu.device_array = None  # Nothing more may be compiled or allocated.
    for passes, batch in enumerate((1, 8, 9, 256), start=1):
        scan.candidates([SearchRequest(query, 100, everything) for query in normal(batch, 16)])
        assert gpu.launches == 3 * passes
    assert 0.99 < (1e9 - gpu.free_bytes()) / FusedScan.bytes_for(20_000, 16) <= 1


def test_a_filter_is_copied_to_the_device_once():
    filters = fused_scan._FilterCache(100, PretendGpu())
    allowed = Bitmap.of(np.ones(100, bool))
    start = filters.start_of(allowed)
    filters.bits[start] = 7
    assert (filters.start_of(allowed), filters.bits[start]) == (start, 7)
