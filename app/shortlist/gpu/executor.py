"""The releases on a GPU: what is loaded for each, its self-check, and the thread that runs it."""

import statistics
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary, finalize

import numpy as np

from shortlist.gpu.device import TowerPlacement
from shortlist.release import Release
from shortlist_index.arrays import Rows
from shortlist_index.errors import DeviceError, ReleaseError
from shortlist_index.search.accelerated import Accelerator
from shortlist_index.search.batched_exact import SearchRequest
from shortlist_index.search.fused_scan import FusedScan
from shortlist_index.search.gpu import Gpu
from shortlist_index.search.gpu_ivf_pq import GpuIvfPq
from shortlist_index.search.planner import Planner
from shortlist_index.search.self_check import disagreement
from shortlist_models.onnx.feeds import TOWER_FILE
from shortlist_models.onnx.session import Inputs, Session, open_cuda_session, open_session

_TRIP_SECONDS = 1e-4
"""The cost of a call between processes, which is added to the tower's time on the GPU."""
_HUNG_SECONDS = 5.0
"""A search that takes this long is taken for a hung GPU."""
_FIRST_SEARCH_SECONDS = 300.0
"""The same for the self-check, during which the driver may compile Faiss's kernels."""
SPARE_BYTES = 128 << 20
"""Left free for the kernels' code, and for the rounding of allocations."""


class GpuReleases:
    """The releases on one GPU. Each stays there for as long as a caller holds its executor.

    After an error, CUDA may refuse every later call in the process. So the first failure is final
    here, and `on_failure` can have the process replaced.
    """

    def __init__(self, gpu: Gpu, on_failure: Callable[[str], object] = lambda _: None) -> None:
        self.gpu, self._on_failure = gpu, on_failure
        self._room = gpu.free_bytes()
        """The memory that a release would have if it were alone."""
        self._executors: WeakValueDictionary[Path, GpuExecutor] = WeakValueDictionary()
        self._failed_checks: dict[Path, str] = {}
        self._failure: str | None = None
        self._loading = threading.Lock()

    def load(self, folder: Path) -> "GpuExecutor":
        """Raises DeviceError if the release does not fit, now or ever, or fails its self-check."""
        self.check()
        if executor := self._executors.get(folder):  # Without waiting for another one to load.
            return executor
        with self._loading:
            if folder in self._failed_checks:
                raise DeviceError(self._failed_checks[folder])
            executor = self._executors.get(folder) or self._checked(folder)
            self._executors[folder] = executor
        return executor

    def check(self) -> None:
        if self._failure:
            raise DeviceError(self._failure)

    def fail(self, error: BaseException) -> DeviceError:
        if not self._failure:
            self._failure = f"The GPU failed ({type(error).__name__}: {error})."
            self._on_failure(self._failure)
        return DeviceError(self._failure)

    def _checked(self, folder: Path) -> "GpuExecutor":
        try:
            release = Release.draft(folder)
        except (OSError, ReleaseError) as error:  # It was pruned, which is no fault of the GPU.
            raise DeviceError(f"Release {folder.name} cannot be read: {error}") from None
        try:
            executor = GpuExecutor(self, folder, self._loader(release))
            planner = Planner(folder, release.vectors, release.index)
            why = disagreement(executor, planner, release.vectors, release.index.recall_target)
        except DeviceError:
            raise
        except Exception as error:  # CUDA's and Faiss's errors share no narrower base.
            raise self.fail(error) from None
        if why:
            self._failed_checks[folder] = f"The GPU failed its self-check on {folder.name}. {why}"
            raise DeviceError(self._failed_checks[folder])
        executor.patience_seconds = _HUNG_SECONDS
        return executor

    def _loader(self, release: Release) -> Callable[[], Accelerator]:
        """Choose the search by what would fit alone, whatever else is loaded now."""
        folder, free = release.folder, self.gpu.free_bytes()
        self._room = max(self._room, free)
        needed = FusedScan.bytes_for(*release.vectors.shape) + SPARE_BYTES
        loader: Callable[[], Accelerator] = partial(FusedScan, release.vectors, self.gpu)
        advice = "Use a larger GPU, or build with --index ivf-pq and serve with Faiss's GPU build."
        has_ivf_pq = GpuIvfPq.suits(release.index) and self.gpu.runs_faiss()
        if has_ivf_pq and (release.metadata.lineage.index == "ivf-pq" or needed > self._room):
            needed, advice = GpuIvfPq.bytes_for(folder) + SPARE_BYTES, "Use a larger GPU."
            loader = partial(GpuIvfPq, folder, release.index, self.gpu)
        needs = f"Release {folder.name} needs {needed / 1e9:.1f} GB on the GPU"
        if needed > self._room:
            raise DeviceError(f"{needs}, which has {self._room / 1e9:.1f} GB of room. {advice}")
        if needed > free:
            raise DeviceError(f"{needs}, and is waiting for another release or program to leave.")
        return loader


class GpuExecutor:
    """One release on the GPU, with the only thread that may touch it.

    Any thread may call it. Searches that wait at the same time share one pass.
    """

    def __init__(
        self, releases: GpuReleases, folder: Path, loader: Callable[[], Accelerator]
    ) -> None:
        self.name, self._releases, self._folder = releases.gpu.name, releases, folder
        self._thread = ThreadPoolExecutor(1)  # Faiss's GPU indexes are not safe even to search.
        self._waiting: deque[tuple[Sequence[SearchRequest], Future[list[Rows]]]] = deque()
        self._placement: TowerPlacement | None = None
        self._placing = threading.Lock()
        # Its memory is freed on that thread too, since another may have no CUDA context.
        self._held = [self._thread.submit(loader).result()]
        finalize(self, self._thread.submit, self._held.clear).atexit = False
        self.exact = self._held[0].exact
        self.patience_seconds = _FIRST_SEARCH_SECONDS

    def check(self) -> None:
        self._releases.check()

    def candidates(self, searches: Sequence[SearchRequest]) -> list[Rows]:
        self.check()
        answer: Future[list[Rows]] = Future()
        self._waiting.append((searches, answer))
        self._thread.submit(self._search_all)
        try:
            return answer.result(self.patience_seconds)
        except TimeoutError:
            raise self._releases.fail(TimeoutError("a search has hung")) from None

    def place_tower(self, outputs: list[str], inputs: Inputs) -> TowerPlacement:
        with self._placing:  # The first worker's trial holds for all.
            self._placement = self._placement or self._try_tower(outputs, inputs)
        return self._placement

    def run(self, outputs: list[str], inputs: Inputs) -> list[Any]:
        """ONNX Runtime's sessions are safe for threads, so this one runs beside the searches."""
        try:
            return self._tower.run(outputs, inputs)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise DeviceError(f"The tower failed on the GPU: {error}") from None

    def _search_all(self) -> None:
        batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
        try:
            together = [search for searches, _ in batch for search in searches]
            found = iter(self._held[0].candidates(together))
        except Exception as error:  # Raised again in each caller.
            for _, answer in batch:
                answer.set_exception(self._releases.fail(error))
        else:
            for searches, answer in batch:
                answer.set_result([next(found) for _ in searches])

    def _try_tower(self, outputs: list[str], inputs: Inputs) -> TowerPlacement:
        path = self._folder / TOWER_FILE
        on_cpu = open_session(path)
        try:
            self._tower = open_cuda_session(path)
            found, expected = self.run(outputs, inputs)[0], on_cpu.run(outputs, inputs)[0]
            if not np.linalg.norm(found - expected) <= 1e-3 * np.linalg.norm(expected):
                raise DeviceError("On the GPU, its vectors differ from the CPU's.")
            gpu_seconds = _seconds(self, outputs, inputs) + _TRIP_SECONDS
        except DeviceError as error:
            placement = TowerPlacement("cpu", str(error))
        else:
            cpu_seconds = _seconds(on_cpu, outputs, inputs)
            timing = (
                f"A batch takes {1e3 * gpu_seconds:.2f} ms there, {1e3 * cpu_seconds:.2f} on a CPU."
            )
            placement = TowerPlacement(self.name if gpu_seconds < cpu_seconds else "cpu", timing)
        if placement.device == "cpu":
            self._tower = on_cpu  # Gives the GPU its memory back.
        return placement


def _seconds(session: Session, outputs: list[str], inputs: Inputs) -> float:
    times = []
    for _ in range(15):
        started = perf_counter()
        session.run(outputs, inputs)
        times.append(perf_counter() - started)
    return statistics.median(times)
