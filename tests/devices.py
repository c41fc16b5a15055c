"""What GPU code is tested on: a real GPU where there is one, and two stand-ins.

`SimulatedGpu` runs the kernels' own source, a thread for each lane. It is slow, so larger tests use
`PretendGpu`, which has the same kernels in plain NumPy, and which can be told to misbehave.
"""

import functools
import os
import sys
import threading
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from shortlist_index.errors import DeviceError
from shortlist_index.search.gpu import Gpu, Kernels, open_gpu


@functools.cache
def real_gpu():
    try:
        return open_gpu()
    except DeviceError as error:
        if os.environ.get("REQUIRE_GPU"):
            raise
        pytest.skip(str(error))


class StandIn(Gpu):
    """Its memory is the simulator's. Like the real one, it takes only the compiled signatures."""

    def __init__(self, room=np.inf):
        pytest.importorskip("numba_cuda")
        from numba.cuda import simulator

        super().__init__(self)
        self._simulator, self._room, self._arrays = simulator, room, []
        self.pinned_array, self.to_device = simulator.pinned_array, simulator.to_device
        self.launches = 0

    def device_array(self, length, dtype):
        """Filled with rubbish, as a real one may be."""
        array = self._simulator.to_device(np.full(length, 0x5B, dtype))
        self._arrays.append(weakref.ref(array))
        return array

    def free_bytes(self):
        held = [alive() for alive in self._arrays]
        return self._room - sum(array.nbytes for array in held if array is not None)

    def runs_faiss(self):
        return True

    def copy_ivf_pq(self, index):
        return index

    def compile(self, steps):
        from numba.cuda.typing.typeof import typeof

        from shortlist_index.kernels import gpu_scan

        def launch(function, signature, *arguments):
            assert tuple(map(typeof, arguments)) == signature
            self.launches += 1
            function(*arguments)

        signatures = gpu_scan.SCAN_SIGNATURE, gpu_scan.THRESHOLDS_SIGNATURE
        pairs = zip(self.functions(steps), signatures, strict=True)
        return Kernels(*(functools.partial(launch, *pair) for pair in pairs))


def _positions(shape, strides):
    """Where each lane's values lie in a column-major matrix, by one of CUTLASS's layouts."""
    coordinates = np.indices(shape[::-1]).reshape(len(shape), -1)[::-1]
    return (np.array(strides) @ coordinates).reshape(-1, 32).T


# The layouts of SM80_16x8x32_S32S8S8S32_TN. The first two axes of each make up the lane.
_A = _positions((4, 8, 4, 2, 2), (64, 1, 16, 8, 256))
_B = _positions((4, 8, 4, 2), (32, 1, 8, 128))
_C = _positions((4, 8, 2, 2), (32, 1, 16, 8))


class _Warp:
    """The tensor core's instruction, which waits for all 32 lanes and mixes their registers."""

    def __init__(self):
        self._registers = np.zeros((32, 3), np.int64)
        self._barrier = threading.Barrier(32, self._multiply, timeout=60)

    def _multiply(self):
        rows, queries = np.zeros(16 * 32, np.int32), np.zeros(8 * 32, np.int32)
        rows[_A], queries[_B] = np.split(self._registers.view(np.int8), [16], axis=1)
        self._products = (queries.reshape(32, 8).T @ rows.reshape(32, 16)).ravel()[_C]

    def multiply(self, lane, registers, sums):
        self._registers[lane] = registers
        self._barrier.wait()
        return tuple(self._products[lane] + sums)


class SimulatedGpu(StandIn):
    name = "simulator"

    def __init__(self, grid=(1, 32)):
        super().__init__()
        self._grid, self._warps = grid, [_Warp() for _ in range(grid[1] // 32)]

    def functions(self, steps):
        from shortlist_index.kernels import gpu_scan

        def multiply(first, second, queries, sums):
            warp, lane = divmod(threading.current_thread().thread_id, 32)
            return self._warps[warp].multiply(lane, (first, second, queries), sums)

        kernels = gpu_scan.scan_kernel(steps, multiply), gpu_scan.choose_thresholds
        return [functools.partial(self._simulate, kernel) for kernel in kernels]

    def _simulate(self, kernel, *arguments):
        from numba.cuda.simulator.kernel import BlockThread
        from numba.cuda.simulator.kernelapi import FakeCUDAModule

        def is_alive(thread):  # The simulator polls this, and would starve the lanes of the GIL.
            thread.join(0.001)
            return threading.Thread.is_alive(thread)

        with (
            mock.patch.object(BlockThread, "is_alive", is_alive),
            mock.patch.object(FakeCUDAModule, "syncwarp", lambda *_: None, create=True),
        ):
            self._simulator.jit(kernel)[self._grid](*arguments)


class PretendGpu(StandIn):
    """While the file `fault` exists, it has the fault that the file names."""

    name = "pretend"

    def __init__(self, room=np.inf, fault=None):
        super().__init__(room)
        self._fault_file, self._is_poisoned = fault, False

    def functions(self, steps):
        return [
            functools.partial(self._on_arrays, functools.partial(self._scan, steps)),
            functools.partial(self._on_arrays, self._choose_thresholds),
        ]

    def _on_arrays(self, function, *arguments):
        try:
            self._fault = self._fault_file.read_text() if self._fault_file else None
        except FileNotFoundError:
            self._fault = None
        self._is_poisoned |= self._fault == "error"  # As in CUDA, it lasts as long as the process.
        if self._is_poisoned:
            raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")
        while self._fault == "hang" and self._fault_file.exists():
            time.sleep(0.02)
        function(*(getattr(argument, "_ary", argument) for argument in arguments))

    def _scan(self, steps, codes, scales, queries, thresholds, filters, starts, *rest):
        batch, row_count, stride, buckets, capacity, maxima, out, floats = rest
        codes = codes.view(np.int8).reshape(-1, steps, 2, 8, 4, 2, 4).transpose(0, 5, 3, 1, 2, 4, 6)
        queries = queries.view(np.int8).reshape(-1, steps, 8, 4, 2, 4).transpose(0, 2, 1, 4, 3, 5)
        codes, queries = (array.reshape(-1, 32 * steps) for array in (codes, queries))
        sums = queries[:batch].astype(np.float32) @ codes.T.astype(np.float32)
        if self._fault == "loses a tile in ten":
            sums[:, np.arange(len(scales)) // 16 % 10 == 0] = -1e9
        for query, scores in enumerate(sums * scales):
            hits = np.flatnonzero(scores[: -(-row_count // stride)] >= thresholds[query])
            if self._fault != "ignores filters":
                words = filters[starts[query] + (hits * stride >> 6)]
                hits = hits[words >> (hits * stride & 63) & 1 == 1]
            if stride > 1:
                np.maximum.at(maxima, query * buckets + hits % buckets, scores[hits])
                continue
            start, held = query * (2 + 2 * capacity), hits[:capacity]
            out[start] += len(hits)
            out[start + 2 :][: len(held)] = held + (self._fault == "invents rows") * 10**9
            floats[start + 2 + capacity :][: len(held)] = scores[held]

    def _choose_thresholds(self, maxima, ranks, batch, buckets, capacity, thresholds, out, floats):
        for query, rank in enumerate(ranks[:batch]):
            if rank:
                thresholds[query] = np.sort(maxima[query * buckets :][:buckets])[-rank]
            start = query * (2 + 2 * capacity)
            out[start], floats[start + 1] = 0, thresholds[query]


REAL_GPU = pytest.param(real_gpu, id="cuda", marks=pytest.mark.gpu)
GPUS = [pytest.param(PretendGpu, id="pretend"), REAL_GPU]


@dataclass(frozen=True)
class Opener:
    """Opens the pretend GPU in a server's owner process."""

    room: float
    fault: Path

    def __call__(self):
        if self.fault.exists() and self.fault.read_text() == "missing":
            raise DeviceError("No GPU is usable.")
        return PretendGpu(self.room, self.fault)


if __name__ == "__main__":  # `shortlist`, with the pretend GPU in place of the real one.
    from shortlist.cli import main
    from shortlist_index.search import gpu
    from tests import devices

    room = float(os.environ.get("GPU_ROOM", "inf"))
    gpu.open_gpu = devices.Opener(room, Path(os.environ["GPU_FAULT"]))
    gpu.may_have_gpu = lambda: True
    sys.exit(main())
