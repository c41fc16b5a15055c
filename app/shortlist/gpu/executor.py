"""The GPU executor, which runs one release's searches and tower, and the choice of a device."""

import logging
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, NamedTuple, Protocol

from shortlist.release import Release
from shortlist_index.arrays import Rows
from shortlist_index.errors import DeviceError, InputError
from shortlist_index.search.accelerated import Accelerator, load_accelerator
from shortlist_index.search.backend import Backend, open_gpu
from shortlist_index.search.batched_exact import SearchRequest
from shortlist_models.onnx.feeds import TOWER_FILE
from shortlist_models.onnx.session import Inputs, Session, open_cuda_session, open_session

logger = logging.getLogger(__name__)

DeviceName = Literal["auto", "cpu", "cuda"]

_TRIP_SECONDS = 1e-4
"""The cost of a call between processes, which is added to the tower's time on the GPU."""


class TowerPlacement(NamedTuple):
    """The device that a user tower runs on, and why that device was chosen."""

    device: str
    reason: str


class DeviceRelease(Accelerator, Session, Protocol):
    """What a View needs of a release on a device: a `GpuExecutor`, or a connection to one."""

    name: str

    def place_tower(self, outputs: list[str], inputs: Inputs) -> TowerPlacement:
        """Choose where the tower runs, by timing it on a typical batch."""


Device = Callable[[Path], DeviceRelease]
"""Loads the release in a folder. Raises DeviceError if it does not fit."""


class GpuExecutor:
    """One release on the GPU, with the only thread that may touch it.

    Any thread may call it. Searches that wait at the same time share one pass.
    """

    def __init__(self, backend: Backend, folder: Path) -> None:
        self.name, self._folder = backend.name, folder
        self._thread = ThreadPoolExecutor(1)  # Faiss's GPU indexes are not safe even to search.
        self._waiting: deque[tuple[Sequence[SearchRequest], Future[list[Rows]]]] = deque()
        self._placement: TowerPlacement | None = None
        release = Release.draft(folder)
        loading = self._thread.submit(
            load_accelerator, folder, release.vectors, release.index, backend
        )
        try:
            self._accelerator = loading.result()
        except MemoryError as error:
            raise DeviceError(f"The GPU ran out of memory for {folder.name}: {error}") from None
        self.exact = self._accelerator.exact

    def candidates(self, searches: Sequence[SearchRequest]) -> list[Rows]:
        answer: Future[list[Rows]] = Future()
        self._waiting.append((searches, answer))
        self._thread.submit(self._search_all)
        return answer.result()

    def place_tower(self, outputs: list[str], inputs: Inputs) -> TowerPlacement:
        return self._thread.submit(self._place_tower, outputs, inputs).result()

    def run(self, outputs: list[str], inputs: Inputs) -> list[Any]:
        return self._thread.submit(self._tower.run, outputs, inputs).result()

    def _search_all(self) -> None:
        batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
        try:
            found = iter(
                self._accelerator.candidates(
                    [search for searches, _ in batch for search in searches]
                )
            )
        except Exception as error:  # Raised again in each caller.
            for _, answer in batch:
                answer.set_exception(DeviceError(f"The search failed on the GPU: {error}"))
        else:
            for searches, answer in batch:
                answer.set_result([next(found) for _ in searches])

    def _place_tower(self, outputs: list[str], inputs: Inputs) -> TowerPlacement:
        if self._placement is None:  # The first worker's timing holds for all.
            path = self._folder / TOWER_FILE
            try:
                self._tower = open_cuda_session(path)
            except DeviceError as error:
                self._placement = TowerPlacement("cpu", str(error))
            else:
                on_gpu = _seconds(self._tower, outputs, inputs) + _TRIP_SECONDS
                on_cpu = _seconds(open_session(path), outputs, inputs)
                timing = f"A batch takes {1e3 * on_gpu:.2f} ms there, {1e3 * on_cpu:.2f} on a CPU."
                self._placement = TowerPlacement(self.name if on_gpu < on_cpu else "cpu", timing)
        return self._placement


def _seconds(session: Session, outputs: list[str], inputs: Inputs) -> float:
    times = []
    for _ in range(15):
        started = perf_counter()
        session.run(outputs, inputs)
        times.append(perf_counter() - started)
    return statistics.median(times)


def named_device(name: DeviceName) -> Device | None:
    """The device that a `device` option names. None is the CPU."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"`device` takes auto, cpu or cuda, not {name!r}.")
    if name == "cpu" or (name == "auto" and not find_spec("cupy")):
        return None
    try:
        return partial(GpuExecutor, open_gpu())
    except DeviceError as error:
        if name == "cuda":
            raise
        logger.warning("Serving on the CPU. %s", error)
        return None
