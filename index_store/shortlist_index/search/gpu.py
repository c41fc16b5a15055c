"""The GPU, as the searches use it. CUDA's libraries and Faiss are imported only when it opens."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from typing import Any, NamedTuple

from shortlist_index.errors import DeviceError

INSTALL_ADVICE = "Run `make install-gpu`, or see docs/gpu.md."

GRID = (4096, 128)
"""Blocks, and threads a block. A block of this size can launch whatever its use of registers."""
FAISS_SCRATCH_BYTES = 1 << 30


class Kernels(NamedTuple):
    """The compiled functions of `kernels/gpu_scan.py`. A call queues one on the default stream."""

    scan: Callable[..., None]
    choose_thresholds: Callable[..., None]


class Gpu:
    """The first visible GPU. Tests subclass it, to stand in for one."""

    name = "cuda"

    def __init__(self, cuda: Any) -> None:
        self.cuda = cuda
        """The `numba.cuda` module."""
        self.kernels = cache(self.compile)
        """The kernels for codes of that many steps, which are compiled once."""

    def compile(self, steps: int) -> Kernels:
        """Each kernel has one signature, so no batch can set off a compilation later."""
        from shortlist_index.kernels import gpu_scan

        multiply = gpu_scan.tensor_core_multiply(self.cuda.get_current_device().compute_capability)
        scan = self.cuda.jit(gpu_scan.SCAN_SIGNATURE)(gpu_scan.scan_kernel(steps, multiply))
        choose = self.cuda.jit(gpu_scan.THRESHOLDS_SIGNATURE)(gpu_scan.choose_thresholds)
        return Kernels(scan[GRID], choose[GRID])

    def free_bytes(self) -> float:
        context = self.cuda.current_context()
        context.memory_manager.deallocations.clear()  # numba frees dropped arrays only in batches.
        return context.get_memory_info().free

    def runs_faiss(self) -> bool:
        import faiss

        return hasattr(faiss, "GpuIndexIVFPQ")

    def copy_ivf_pq(self, index: Any) -> Any:
        """Faiss's copy of an `IndexIVFPQ`. It is for one thread at a time, even to search."""
        import faiss

        resources, config = faiss.StandardGpuResources(), faiss.GpuIndexIVFPQConfig()
        resources.setTempMemory(FAISS_SCRATCH_BYTES)
        config.use_cuvs = False
        config.interleavedLayout = True  # The only one that takes 4-bit codes.
        config.indicesOptions = faiss.INDICES_32_BIT
        copy = faiss.GpuIndexIVFPQ(resources, index, config)
        copy.referenced_objects = [resources]  # In place of `index`, which Faiss would keep alive.
        return copy


def may_have_gpu() -> bool:
    """Whether numba-cuda and NVIDIA's driver are both installed. It imports neither."""
    return find_spec("numba_cuda") is not None and _has_driver()


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def open_gpu() -> Gpu:
    """Raises DeviceError, which says what is missing."""
    installed = {package.name for package in metadata.distributions()}
    for cpu, gpu in (("faiss-cpu", "faiss-gpu-cuvs"), ("onnxruntime", "onnxruntime-gpu")):
        if {cpu, gpu} <= installed:
            raise DeviceError(
                f"{cpu} and {gpu} are both installed, over each other's files. {INSTALL_ADVICE}"
            )
    if not find_spec("numba_cuda"):
        raise DeviceError(f"No GPU is usable, since numba-cuda is not installed. {INSTALL_ADVICE}")
    try:
        from numba import cuda

        opened = Gpu(cuda)
        opened.free_bytes()
    except Exception as error:  # numba-cuda's errors share no narrower base.
        raise DeviceError(
            f"No GPU is usable ({' '.join(str(error).split()).strip(' :.')}). "
            "Shortlist needs an NVIDIA GPU, and a driver for CUDA 13."
        ) from None
    return opened
