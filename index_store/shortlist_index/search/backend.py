"""Array backends: the CPU or a GPU. No other module uses CuPy or Faiss's GPU classes."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from types import ModuleType
from typing import Any

import faiss
import numpy as np

from shortlist_index.errors import DeviceError

INSTALL_ADVICE = "Run `make install-gpu`, or see docs/gpu.md."


@dataclass(frozen=True)
class Backend:
    """A device that holds arrays, with the library and the precision to compute in."""

    name: str
    xp: ModuleType
    """NumPy, or a library with the same functions."""
    precision: type[np.floating[Any]]
    scores_at_once: int
    """How many scores a scan holds at a time, which bounds its memory."""
    to_host: Callable[[Any], Any]
    free_bytes: Callable[[], float]
    clone_index: Callable[[faiss.Index], faiss.Index]


HOST = Backend("cpu", np, np.float32, 1 << 19, np.asarray, lambda: np.inf, lambda index: index)


def open_gpu() -> Backend:
    """The first visible GPU. Raises DeviceError, which says what is missing."""
    installed = {package.name for package in metadata.distributions()}
    for cpu, gpu in (("faiss-cpu", "faiss-gpu-cuvs"), ("onnxruntime", "onnxruntime-gpu")):
        if {cpu, gpu} <= installed:
            raise DeviceError(
                f"{cpu} and {gpu} are both installed, over each other's files. {INSTALL_ADVICE}"
            )
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(f"CuPy cannot be imported ({error}). {INSTALL_ADVICE}") from None
    try:
        # Needs the driver, a device, the kernel compiler and cuBLAS, as every search will.
        trial = cupy.ones((8, 8), np.float16)
        cupy.asnumpy(trial @ trial)
    except (RuntimeError, ImportError, OSError) as error:
        raise DeviceError(
            f"CuPy finds no usable GPU ({error}). It needs an NVIDIA GPU, and a driver for CUDA 13."
        ) from None

    def free_bytes() -> int:
        cupy.get_default_memory_pool().free_all_blocks()
        return int(cupy.cuda.runtime.memGetInfo()[0])

    return Backend("cuda", cupy, np.float16, 1 << 27, cupy.asnumpy, free_bytes, _clone_to_gpu)


def _clone_to_gpu(index: faiss.Index) -> faiss.Index:
    if not hasattr(faiss, "StandardGpuResources"):
        raise DeviceError(
            "The vectors are too large for the GPU's exact scan, and this Faiss is built for "
            f"CPUs only. {INSTALL_ADVICE}"
        )
    options = faiss.GpuClonerOptions()
    options.use_cuvs = False  # The cloner can refuse 8-bit scalar codes under cuVS.
    options.indicesOptions = faiss.INDICES_32_BIT
    try:
        return faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), 0, index, options)
    except RuntimeError as error:  # How Faiss reports everything, a full GPU included.
        raise DeviceError(f"Faiss could not copy the index to the GPU: {error}") from None
